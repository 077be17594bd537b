#include <algorithm>
#include <set>

#include "api/access.h"
#include "burnish/calibration.h"
#include "burnish/tensor_file.h"
#include "core/fail.h"
#include "core/text.h"
#include "onnx/model.h"

namespace burnish {

Samples samples_in(const std::filesystem::path& folder, const Network& network) {
  const onnx::Model& model = ApiAccess::model(network);
  std::set<std::string> weights;
  for (const onnx::TensorData& tensor : model.initializers) weights.insert(tensor.name);
  std::vector<std::string> inputs;
  for (const onnx::ValueInfo& input : model.inputs) {
    if (!weights.contains(input.name)) inputs.push_back(input.name);
  }

  std::error_code error;
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::filesystem::path& path = entry.path();
    const bool is_hidden = path.filename().string().starts_with('.');
    if (!is_hidden && (path.extension() == ".npy" || path.extension() == ".npz"))
      files.push_back(path);
  }
  if (error)
    fail("{}: cannot read it as a folder of samples: {}", folder.string(), error.message());
  if (files.empty()) {
    fail("{}: the folder has no .npy or .npz file; save each sample there, with an array for {}",
         folder.string(), quoted_list(inputs));
  }
  std::ranges::sort(files);
  const auto read = [files, inputs](std::size_t number) -> Sample {
    const std::filesystem::path& path = files.at(number);
    Sample sample{path.filename().string()};
    if (path.extension() == ".npz") {
      sample.inputs = load_tensors(path);
      // This is what numpy.savez calls an array that it is given without a name.
      if (inputs.size() == 1 && sample.inputs.size() == 1 && sample.inputs.contains("arr_0"))
        sample.inputs = {{inputs[0], sample.inputs.at("arr_0")}};
    } else if (inputs.size() == 1) {
      sample.inputs[inputs[0]] = load_tensor(path);
    } else {
      fail(
          "{}: it holds one array, but the model has the inputs {}; save them together with "
          "numpy.savez",
          path.string(), quoted_list(inputs));
    }
    return sample;
  };
  return {files.size(), read};
}

}  // namespace burnish
