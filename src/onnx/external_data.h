// Where a model may keep its weights.
#pragma once

#include <filesystem>
#include <string>

namespace burnish::onnx {

/// The file that `location` names in `model`. It throws unless that lies in the model's folder
/// once links are followed, or among the blobs of the Hugging Face cache that holds the model.
std::filesystem::path find_external_data(const std::filesystem::path& model,
                                         const std::string& location);

}  // namespace burnish::onnx
