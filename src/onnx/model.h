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

struct Axis {
  std::int64_t size = -1;  // Negative if it varies.
  std::string name;
};

/// A tensor, a sequence of tensors, or an optional one of either.
struct ValueInfo {
  std::string name;
  std::int64_t type_code = 0;  // Of the tensors, or 0 for any other kind of value.
  std::optional<std::vector<Axis>> shape;
  bool is_sequence = false;
  bool is_optional = false;
};

struct Graph;
using Subgraph = std::shared_ptr<const Graph>;

/// In a function's body, the value of the caller's attribute with this name.
struct AttributeReference {
  std::string name;
  std::int64_t kind = 0;  // Its number in AttributeType.
};

/// A sparse tensor is held as a dense one, a type as a ValueInfo, and an attribute of a kind that
/// no supported operator takes as std::monostate.
using Attribute = std::variant<std::monostate, std::int64_t, double, std::string, TensorData,
                               std::vector<std::int64_t>, std::vector<double>,
                               std::vector<std::string>, Subgraph, ValueInfo, AttributeReference>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

struct Node {
  std::string name;
  std::string op_type;
  std::string domain;  // Empty for the default one.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attributes attributes;
  std::string overload;  // Tells apart functions of one name.
};

/// Its name, or else that of its first output.
std::string name_of(const Node& node);
/// "Conv", or "com.microsoft.Attention".
std::string full_type(const Node& node);

struct Graph {
  std::vector<Node> nodes;
  std::vector<TensorData> initializers;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
};

/// Versions by domain, for the domains other than the default one.
using Opsets = std::map<std::string, std::int64_t, std::less<>>;

/// An operator that the model defines itself. The inputs and outputs of its body have only names.
struct Function {
  std::string name;
  std::string domain;
  std::string overload;
  std::int64_t opset = 0;  // Of the default domain, or 0 for the model's.
  Opsets opsets;
  Attributes defaults;
  std::vector<std::string> needed_attributes;  // Those without a default.
  Graph body;
};

struct Model : Graph {
  std::string origin;      // The file's path, for messages.
  std::int64_t opset = 0;  // Of the default domain.
  Opsets opsets;
  std::vector<Function> functions;
  std::vector<std::shared_ptr<const MappedFile>> files;
  std::string producer;
  /// The file that it was read from, as long as it has not been changed since.
  std::filesystem::path path;
};

/// How deep subgraphs and function calls may lie in each other.
constexpr int kDeepestNesting = 64;

Model read_model(const std::filesystem::path& path);
Model read_model_bytes(std::string bytes);
/// Large weights go into a file beside it if the model would outgrow a protobuf message.
void write_model(const std::filesystem::path& path, const Model& model);
/// Bytes that give a serialized model these further outputs when they are appended to it.
std::string outputs_to_append(const std::vector<std::string>& names);
/// A serialized TensorProto that holds its own data.
Tensor read_tensor(std::string_view bytes);

}  // namespace burnish::onnx
