// Quantize and Dequantize on tensors, and the constants that are kept as codes.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

namespace burnish::ir {

Tensor quantize(const Quantize& op, const std::vector<Tensor>& operands);
Tensor dequantize(const Dequantize& op, const std::vector<Tensor>& operands);

/// A Dequantize of constants. It is not folded, so that engines store the codes and kernels can
/// multiply them.
struct CodedWeight {
  Dequantize op;
  WeightRef codes;
  WeightRef scale;
  WeightRef zero;  ///< Null if it is 0.

  std::vector<WeightRef> operands() const;
  Value emit(Builder& builder) const;
  /// Whether all the codes of each position on `axis` share their scale and zero point.
  bool is_scaled_along(int64_t axis) const;
};

std::optional<CodedWeight> coded_weight(const Graph& graph, const Node& node);
std::optional<CodedWeight> coded_weight(Value value);

/// The same Dequantize with another result type.
Value retyped(Value dequantized, DType dtype);

/// Moves a narrowing cast into a Dequantize, and a Transpose or Concat into coded weights.
std::optional<Value> simplify_coded(const Op& op, const Values& operands);

}  // namespace burnish::ir
