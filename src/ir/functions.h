// Plain functions that build graphs with NumPy's broadcasting, and record what they assume.
#pragma once

#include "ir/builder.h"

namespace burnish::ir {

Dims broadcast_shapes(Builder& builder, const Dims& a, const Dims& b);

/// The result type is boolean for a comparison, and else that of the operands.
Value map(Fn fn, const Values& operands);
Value map(Fn fn, DType dtype, const Values& operands);
Value cast(Value x, DType dtype);
/// In the type that arithmetic on it is done in, so that intermediate results are not rounded.
inline Value widen(Value x) { return cast(x, compute_type(x.dtype())); }
/// A scalar to compute with `x`. It is float32 beside a 16-bit float, so it is not rounded.
Value literal(Value x, double value);
/// A size as a scalar to compute with `x`.
Value size_value(Value x, Dim size);

inline Value operator+(Value a, Value b) { return map(Fn::add, {a, b}); }
inline Value operator-(Value a, Value b) { return map(Fn::sub, {a, b}); }
inline Value operator*(Value a, Value b) { return map(Fn::mul, {a, b}); }
inline Value operator/(Value a, Value b) { return map(Fn::div, {a, b}); }
inline Value operator+(Value a, double b) { return a + literal(a, b); }
inline Value operator-(Value a, double b) { return a - literal(a, b); }
inline Value operator*(Value a, double b) { return a * literal(a, b); }
inline Value less(Value a, Value b) { return map(Fn::less, {a, b}); }
inline Value at_most(Value a, Value b) { return map(Fn::less_equal, {a, b}); }
inline Value select(Value condition, Value a, Value b) {
  return map(Fn::select, {condition, a, b});
}
Value clamp(Value x, double low, double high);

Value reshape(Value x, const Dims& shape);
/// Puts axes of size 1 in front.
Value with_rank(Value x, int64_t rank);
/// A vector, shaped to broadcast along `axis` of a tensor of that rank.
Value along_axis(Value vector, int64_t axis, int64_t rank);
Value transpose(Value x, const Shape& perm);
Value swap_last_axes(Value x);
Value broadcast(Value x, const Dims& shape);
Value slice(Value x, int64_t axis, Dim start, Dim size, int64_t step = 1);
Value pad_with_zeros(Value x, const Dims& before, const Dims& after);
Value concat(const Values& parts, int64_t axis);
Value reduce(Reduction kind, Value x, const Shape& axes);
Value iota(Builder& builder, Dim length);
/// NumPy's matmul.
Value matmul(Value a, Value b);

/// first, first + 1, ..., last - 1.
Shape axis_range(int64_t first, int64_t last);

}  // namespace burnish::ir
