#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "burnish/export.h"

namespace burnish {

namespace onnx {
struct Model;
}

/// A trained model, before any optimization. Copies are cheap.
class BURNISH_API Network {
 public:
  /// Maps the file and its external data. They must not change until the engine is saved.
  static Network from_onnx(const std::filesystem::path& path);
  /// Takes a serialized ModelProto that holds all of its weights.
  static Network from_onnx_bytes(std::string bytes);

 private:
  friend struct ApiAccess;
  explicit Network(std::shared_ptr<const onnx::Model> model) : model_(std::move(model)) {}
  std::shared_ptr<const onnx::Model> model_;
};

}  // namespace burnish
