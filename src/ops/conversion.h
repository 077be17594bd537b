// Conversions and bit arithmetic that several families of operators share.
#pragma once

#include "ops/onnx_node.h"

namespace burnish::ops {

/// `x` in a type that arithmetic is done in, with every value kept.
Value computable(Value x);
/// A cast that turns whatever is too large for a narrow float into its largest finite value.
Value saturating_cast(Value x, DType dtype);

/// An integer scalar of `x`'s type with these bits. A double, as `literal` takes, has too few.
Value bits_like(Value x, std::uint64_t bits);
inline Value masked(Value x, std::uint64_t mask) {
  return map(Fn::bit_and, {x, bits_like(x, mask)});
}
inline Value shifted_left(Value x, unsigned count) {
  return map(Fn::shift_left, {x, bits_like(x, count)});
}
inline Value shifted_right(Value x, unsigned count) {
  return map(Fn::shift_right, {x, bits_like(x, count)});
}
inline Value bit_cast(Value x, DType dtype) { return map(Fn::bit_cast, dtype, {x}); }

}  // namespace burnish::ops
