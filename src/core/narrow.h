// The encodings of the types of at most 8 bits. A Scalar of such a type holds its code.
#pragma once

#include "core/dtype.h"

namespace burnish {

/// The bits of an element that carry its value. A narrow type has them at the low end of its byte.
int bit_width(DType dtype);

/// A narrow float with a sign, an exponent and a mantissa, which float8_e8m0fnu is not.
struct NarrowFloat {
  int bits = 8;
  int mantissa = 0;
  int bias = 0;
  unsigned largest = 0;   ///< The code of the largest finite value.
  unsigned overflow = 0;  ///< The code for anything larger: infinity, NaN or `largest`.
  unsigned nan = 0;       ///< The sign bit where NaN takes the place of -0, and 0 without a NaN.
};

const NarrowFloat& narrow_float(DType dtype);

struct FiniteRange {
  double low = 0;
  double high = 0;
};

/// For a narrow type, or an integer of at most 32 bits.
FiniteRange finite_range(DType dtype);

/// Exact. The unused bits of the byte are ignored.
float decode_narrow(DType dtype, unsigned code);
/// Floats round to nearest, ties to even, but float8_e8m0fnu rounds up and saturates. Integers
/// truncate, and are 0 for a value that they cannot hold.
unsigned encode_narrow(DType dtype, double value);

/// The types of the codes that tensor cores multiply.
constexpr bool is_code(DType dtype) {
  return dtype == DType::int8 || dtype == DType::uint8 || dtype == DType::float8_e4m3fn;
}

/// Truncates, and sets the last bit if anything was lost. Rounding the result again, to fewer bits,
/// gives what rounding `value` once would.
float round_to_odd(double value);

}  // namespace burnish
