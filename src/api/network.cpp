#include "burnish/network.h"

#include "onnx/model.h"

namespace burnish {

Network Network::from_onnx(const std::filesystem::path& path) {
  return Network(std::make_shared<const onnx::Model>(onnx::read_model(path)));
}

Network Network::from_onnx_bytes(std::string bytes) {
  return Network(std::make_shared<const onnx::Model>(onnx::read_model_bytes(std::move(bytes))));
}

}  // namespace burnish
