// The elementwise functions. Their names are stored in engine files, so their meanings are fixed.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/dtype.h"

namespace burnish::ir {

enum class Fn : std::uint8_t {
  cast,
  neg,
  abs,
  sign,
  relu,
  floor,
  ceil,
  round,
  saturate,  ///< To the nearest int8, uint8 or finite float8_e4m3fn. NaN gives an integer 0.
  sqrt,
  rsqrt,
  exp,
  log,
  expm1,
  log1p,
  erf,
  tanh,
  sigmoid,
  softplus,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  asinh,
  acosh,
  atanh,
  is_nan,
  logical_not,
  add,
  sub,
  mul,
  div,
  mod,
  rem,
  pow,
  min,
  max,
  equal,
  less,
  less_equal,
  logical_and,
  logical_or,
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  bit_cast,
  select,
};

struct FnInfo {
  std::string_view name;
  int arity;
  bool gives_boolean;
  /// Null where the function does not take that kind of operand. Integers wrap.
  double (*real)(double, double);
  int64_t (*integer)(int64_t, int64_t);
};

const FnInfo& info(Fn fn);
std::optional<Fn> find_fn(std::string_view name);

/// `operand_type` is that of the last operand. The result is not yet rounded to `result_type`,
/// unless the function is a cast.
Scalar apply(Fn fn, DType operand_type, DType result_type, const std::array<Scalar, 3>& operands);

enum class Reduction : std::uint8_t { sum, mean, product, min, max };

/// The function that joins two partial results. A mean is a sum that is divided afterwards.
Fn combiner(Reduction reduction);
Scalar identity(Reduction reduction, DType dtype);

}  // namespace burnish::ir
