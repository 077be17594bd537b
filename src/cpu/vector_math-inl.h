// Float32 functions on vectors. Highway includes this file once for each instruction set.
#if defined(BURNISH_CPU_VECTOR_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_VECTOR_MATH_INL_H
#undef BURNISH_CPU_VECTOR_MATH_INL_H
#else
#define BURNISH_CPU_VECTOR_MATH_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>
#include <cstdint>

#include "ir/scalar_function.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
using Vector = hn::Vec<hn::ScalableTag<float>>;
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kFloats));

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

/// Highway's portable form starts from the least finite float, and so never gives -infinity.
HWY_INLINE float greatest_lane(Vector v) {
  if (hn::AllTrue(kFloats, hn::Eq(v, splat(-INFINITY)))) return -INFINITY;
  return hn::GetLane(hn::MaxOfLanes(kFloats, v));
}

/// The coefficients start with that of the highest power.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float first, Rest... rest) {
  Vector sum = splat(first);
  ((sum = hn::MulAdd(sum, x, splat(rest))), ...);
  return sum;
}

HWY_INLINE Vector exp(Vector x) {
  constexpr hn::ScalableTag<std::int32_t> kIntegers;
  // Some processors take a hundred cycles over a product that underflows, and masks hold -inf.
  const auto vanishes = hn::Lt(x, splat(-104.0F));
  const Vector bounded =
      hn::IfThenElse(hn::Gt(x, splat(89.0F)), splat(89.0F), hn::IfThenZeroElse(vanishes, x));
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Vector magic = splat(0x1.8p23F);
  const Vector shifted = hn::MulAdd(bounded, splat(1.44269504F), magic);
  const Vector n = hn::Sub(shifted, magic);
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Vector rest =
      hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), bounded));
  const Vector series =
      polynomial(rest, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  // 2^n is applied in two halves, as it may lie outside the normal floats.
  const auto biased =
      hn::Add(hn::Sub(hn::BitCast(kIntegers, shifted), hn::BitCast(kIntegers, magic)),
              hn::Set(kIntegers, 2 * 127));
  const auto half = hn::ShiftRight<1>(biased);
  const Vector first = hn::BitCast(kFloats, hn::ShiftLeft<23>(half));
  const Vector second = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::Sub(biased, half)));
  return hn::IfThenZeroElse(vanishes, hn::Mul(hn::Mul(series, first), second));
}

/// The polynomials are least-squares fits at Chebyshev nodes: of erf(x) / x - 1 in x² below 1, and
/// of log(erfc(x)) in x - 1 from there to 4, where erf rounds to 1.
HWY_INLINE Vector erf(Vector x) {
  const Vector one = splat(1.0F);
  const Vector size = hn::Abs(x);
  const auto far = hn::Gt(size, one);
  const Vector near_zero =
      hn::MulAdd(x,
                 polynomial(hn::Mul(x, x), 7.84725926e-5F, -8.00818903e-4F, 5.18809911e-3F,
                            -2.68536918e-2F, 0.112835824F, -0.37612626F, 0.128379166F),
                 x);
  const Vector logarithm =
      polynomial(hn::Sub(hn::Min(size, splat(4.0F)), one), 1.53278277e-4F, -1.70857261e-3F,
                 9.74113308e-3F, -4.1419223e-2F, -0.843136728F, -2.63896537F, -1.84960556F);
  return hn::IfThenElse(far, hn::CopySignToAbs(hn::Sub(one, exp(logarithm)), x), near_zero);
}

/// The polynomial is a least-squares fit of (tanh(x) - x) / x³ in x².
HWY_INLINE Vector tanh(Vector x) {
  const Vector one = splat(1.0F);
  const Vector size = hn::Abs(x);
  const Vector square = hn::Mul(x, x);
  const Vector fit = polynomial(square, -5.7040425e-3F, 2.06378624e-2F, -5.37391566e-2F,
                                0.133314312F, -0.333332807F);
  const Vector near_zero = hn::MulAdd(hn::Mul(fit, square), size, size);
  const Vector far = hn::Sub(one, hn::Div(splat(2.0F), hn::Add(exp(hn::Add(size, size)), one)));
  return hn::CopySign(hn::IfThenElse(hn::Lt(size, splat(0.625F)), near_zero, far), x);
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector one = splat(1.0F);
  const Vector small = exp(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0.0F)), small, one), hn::Add(one, small));
}

/// ir::apply on vectors, with booleans as 0 and 1.
template <ir::Fn kFn>
HWY_INLINE Vector apply(Vector a, Vector b, Vector c) {
  using enum ir::Fn;
  const Vector zero = splat(0.0F);
  const Vector one = splat(1.0F);
  switch (kFn) {
    case neg:
      return hn::Neg(a);
    case abs:
      return hn::Abs(a);
    case relu:
      return hn::IfThenZeroElse(hn::Lt(a, zero), a);
    case floor:
      return hn::Floor(a);
    case ceil:
      return hn::Ceil(a);
    case sqrt:
      return hn::Sqrt(a);
    case rsqrt:
      return hn::Div(one, hn::Sqrt(a));
    case exp:
      return HWY_NAMESPACE::exp(a);
    case erf:
      return HWY_NAMESPACE::erf(a);
    case tanh:
      return HWY_NAMESPACE::tanh(a);
    case sigmoid:
      return HWY_NAMESPACE::sigmoid(a);
    case is_nan:
      return hn::IfThenElseZero(hn::IsNaN(a), one);
    case logical_not:
      return hn::Sub(one, a);
    case add:
      return hn::Add(a, b);
    case sub:
      return hn::Sub(a, b);
    case mul:
    case logical_and:
      return hn::Mul(a, b);
    case div:
      return hn::Div(a, b);
    case min:
      return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
    case max:
    case logical_or:
      return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
    case equal:
      return hn::IfThenElseZero(hn::Eq(a, b), one);
    case less:
      return hn::IfThenElseZero(hn::Lt(a, b), one);
    case less_equal:
      return hn::IfThenElseZero(hn::Le(a, b), one);
    case select:
      return hn::IfThenElse(hn::Eq(a, zero), c, b);
    default:
      return a;
  }
}

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
