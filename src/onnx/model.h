// An ONNX model as plain structs. Weights are views of the file.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/file.h"
#include "ir/weight.h"

namespace burnish::onnx {

/// The type with ONNX's number `code`, if Burnish has it.
std::optional<DType> dtype_from_code(std::int64_t code);
/// ONNX's name for the type, for messages.
std::string type_name(std::int64_t code);

struct TensorData {
  std::string name;
  std::int64_t type_code = 0;
  ir::WeightRef weight;  // Null if Burnish lacks the type.
};

/// An attribute of a kind that no supported operator takes is held as std::monostate.
using Attribute = std::variant<std::monostate, std::int64_t, double, std::string, TensorData,
                               std::vector<std::int64_t>, std::vector<double>>;

struct Node {
  std::string name;
  std::string op_type;
  std::string domain;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;
};

struct Axis {
  std::int64_t size = -1;  // Negative if it varies.
  std::string name;
};

struct ValueInfo {
  std::string name;
  std::int64_t type_code = 0;  // 0 if it is not a tensor.
  std::optional<std::vector<Axis>> shape;
};

struct Model {
  std::string origin;  // The file's path, for messages.
  std::int64_t opset = 0;
  std::vector<Node> nodes;
  std::vector<TensorData> initializers;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::vector<std::shared_ptr<const MappedFile>> files;
};

Model read_model(const std::filesystem::path& path);
Model read_model_bytes(std::string bytes);
/// A serialized TensorProto that holds its own data.
Tensor read_tensor(std::string_view bytes);

}  // namespace burnish::onnx
