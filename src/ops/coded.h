// Quantize and Dequantize for the importers. Each gives nothing where its primitive does not serve,
// as with scales that are not constant, and the caller then spells the arithmetic out.
#pragma once

#include <optional>

#include "ops/onnx_node.h"

namespace burnish::ops {

/// The scale and the zero point broadcast to the tensor, but along `axis` each serves a block.
struct Scaling {
  Value scale;
  std::optional<Value> zero{};
  int64_t axis = 0;
  int64_t block = 1;
};

std::optional<Value> as_quantize(Value x, const Scaling& scaling, DType codes);
std::optional<Value> as_dequantize(Value codes, const Scaling& scaling, DType dtype);

/// com.microsoft.MatMulNBits.
Value multiply_by_bits(const OnnxNode& node);

}  // namespace burnish::ops
