#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "burnish/export.h"
#include "burnish/tensor.h"

namespace burnish {

namespace onnx {
struct Model;
}

/// A trained model, before any optimization. Copies are cheap, and independent of each other.
class BURNISH_API Network {
  struct Family;

 public:
  /// An input, a constant or a node's output. A default one stands for an omitted optional input.
  class Value {
    friend class Network;
    std::shared_ptr<const Family> family_;
    std::string name_;
  };

  /// A fixed size, -1 for one that varies, or a name. Axes of one name have one size.
  using Axis = std::variant<std::int64_t, std::string>;

  /// A DType becomes ONNX's number for it, a tensor is copied, and a Network is from `subgraph`.
  using Attribute =
      std::variant<std::int64_t, double, std::string, std::vector<std::int64_t>,
                   std::vector<double>, std::vector<std::string>, DType, TensorView, Network>;
  using Attributes = std::map<std::string, Attribute>;

  /// Maps the file and its external data. They must not change until the engine is saved.
  static Network from_onnx(const std::filesystem::path& path);
  /// Takes a serialized ModelProto that holds all of its weights.
  static Network from_onnx_bytes(std::string bytes);

  /// An empty network, whose operators mean what they do in this version of ONNX's operator set.
  explicit Network(int opset);

  Value add_input(const std::string& name, DType dtype, const std::vector<Axis>& shape);

  /// The elements must not change before `build` returns, nor while an engine borrows them.
  Value add_constant(const Tensor& tensor);
  /// The same for host or GPU memory with any strides. It waits for the work on that GPU, and
  /// keeps `owner` for as long as the memory is used.
  Value add_constant(const TensorView& tensor, std::shared_ptr<const void> owner);

  /// `op` is "Name" in the default domain and else "domain.Name". The node's `name` appears in
  /// errors and layers, and is what `layer_precisions` matches. `build` checks types and shapes.
  Value add_node(const std::string& op, const std::vector<Value>& inputs,
                 const Attributes& attributes = {}, const std::string& name = {});
  std::vector<Value> add_multi_output_node(const std::string& op, const std::vector<Value>& inputs,
                                           std::size_t output_count,
                                           const Attributes& attributes = {},
                                           const std::string& name = {});

  void add_output(const std::string& name, const Value& value);

  /// Writes an ONNX file atomically. Weights too large for one go into a file beside it.
  void save(const std::filesystem::path& path) const;

  /// An empty body for an If, a Loop or a Scan. Its nodes may read this network's values.
  Network subgraph() const;

 private:
  friend struct ApiAccess;
  explicit Network(onnx::Model model);
  onnx::Model& edit();
  Value new_value(const std::string& name = {});
  const std::string& name_of(const Value& value) const;

  std::shared_ptr<onnx::Model> model_;
  std::shared_ptr<Family> family_;  // Null if the network was read from ONNX.
  bool is_subgraph_ = false;
};

/// The built-in operators in alphabetical order, spelled as `add_node` takes them.
BURNISH_API std::vector<std::string> supported_operators();

}  // namespace burnish
