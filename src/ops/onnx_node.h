// What an operator's importer sees of its node.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "core/fail.h"
#include "ir/functions.h"
#include "onnx/model.h"

namespace burnish::ops {

using ir::Fn;
using ir::Reduction;
using ir::Value;
using ir::Values;

class OnnxNode {
 public:
  OnnxNode(const onnx::Node& node, std::vector<std::optional<Value>> inputs, int64_t opset,
           ir::Builder& builder)
      : node_(node), inputs_(std::move(inputs)), opset_(opset), builder_(builder) {}

  ir::Builder& builder() const { return builder_; }
  int64_t opset() const { return opset_; }
  const onnx::Node& proto() const { return node_; }
  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return node_.outputs.size(); }
  bool has_output(size_t index) const {
    return index < output_count() && !node_.outputs[index].empty();
  }

  bool has_input(size_t index) const { return index < inputs_.size() && inputs_[index]; }
  Value input(size_t index) const;
  Values inputs() const;
  /// A short list of integers, of either sign. Those that depend on data are read during the run.
  Dims dims(size_t index) const;
  /// The same for integers that must not be negative, which give simpler formulas.
  Dims sizes(size_t index) const;
  /// An input that must be constant.
  Tensor constant(size_t index) const;
  /// A list that was an attribute in older opsets and is an input in newer ones.
  std::optional<Dims> list(size_t index, std::string_view attribute) const;
  /// The same for axes, made non-negative.
  std::optional<Shape> axes(size_t index, int64_t rank) const;

  bool has(std::string_view name) const { return node_.attributes.contains(name); }

  template <class T>
  const T& attribute(std::string_view name) const {
    const auto found = node_.attributes.find(name);
    if (found == node_.attributes.end()) fail("the attribute \"{}\" is missing", name);
    const T* value = std::get_if<T>(&found->second);
    if (value == nullptr) fail("the attribute \"{}\" has the wrong type", name);
    return *value;
  }

  int64_t integer(std::string_view name, int64_t fallback) const { return get(name, fallback); }
  bool flag(std::string_view name, bool fallback = false) const {
    return integer(name, fallback) != 0;
  }
  double real(std::string_view name, double fallback) const { return get(name, fallback); }
  std::string text(std::string_view name, const std::string& fallback) const {
    return get(name, fallback);
  }
  Shape integers(std::string_view name, const Shape& fallback) const { return get(name, fallback); }
  std::vector<double> reals(std::string_view name, const std::vector<double>& fallback) const {
    return get(name, fallback);
  }
  /// The "axis" attribute, made non-negative.
  int64_t axis(int64_t fallback, int64_t rank) const;

 private:
  template <class T>
  T get(std::string_view name, const T& fallback) const {
    return has(name) ? attribute<T>(name) : fallback;
  }

  const onnx::Node& node_;
  std::vector<std::optional<Value>> inputs_;
  int64_t opset_;
  ir::Builder& builder_;
};

int64_t normalize_axis(int64_t axis, int64_t rank);
/// Refuses constant indices that are out of range, or makes their range a constraint.
Value checked_indices(Value indices, Dim size);
/// Throws UnsupportedError for a type that Burnish lacks.
DType require_dtype(int64_t code);

/// The leading outputs of a node. An importer with one output returns just the Value.
struct Outputs {
  Outputs(Value value) : values{value} {}          // NOLINT(google-explicit-constructor)
  Outputs(Values all) : values(std::move(all)) {}  // NOLINT(google-explicit-constructor)
  Values values;
};

using Importer = std::function<Outputs(const OnnxNode&)>;
using OperatorTable = std::map<std::string, Importer, std::less<>>;

/// Every supported operator on tensors. Outside the default domain the key is "domain.Name".
const OperatorTable& operator_table();

}  // namespace burnish::ops
