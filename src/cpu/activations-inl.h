// Exponentials of several vectors at once, for each instruction set. One vector alone would spend
// most of the time waiting for its own results.
#if defined(BURNISH_CPU_ACTIVATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_ACTIVATIONS_INL_H
#undef BURNISH_CPU_ACTIVATIONS_INL_H
#else
#define BURNISH_CPU_ACTIVATIONS_INL_H
#endif

#include <array>
#include <cmath>

#include "cpu/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

/// A NaN stays one.
HWY_INLINE Vector clamp(Vector x, Vector low, Vector high) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  // These instructions give their second operand if either is a NaN.
  return hn::Min(high, hn::Max(low, x));
#else
  return hn::IfThenElse(hn::Lt(x, low), low, hn::IfThenElse(hn::Gt(x, high), high, x));
#endif
}

/// Two loops as straight-line code, so that arrays of vectors stay in registers.
#define BURNISH_EACH(r, rows, v, vectors)                          \
  _Pragma("GCC unroll 8") for (int64_t r = 0; (r) < (rows); ++(r)) \
      _Pragma("GCC unroll 8") for (int64_t v = 0; (v) < (vectors); ++(v))
#define BURNISH_FOR(i, count) _Pragma("GCC unroll 8") for (int64_t i = 0; (i) < (count); ++(i))

constexpr float kLog2E = 1.44269504F;
/// The fit of 2^x with the least relative error, 1e-7, on [-1/2, 1/2]. The highest power is first.
constexpr std::array kPowerSeries{1.32647461e-3F, 9.6715204e-3F, 5.55073377e-2F,
                                  0.24022242F,    0.693146978F,  1.0F};

/// 2^x for x in [-127, 128], where the ends give 0 and infinity.
template <int kCount>
HWY_INLINE void raise_two(Vector (&x)[kCount]) {
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  const Vector magic = splat(0x1.8p23F + 127);
  Vector shifted[kCount];
  Vector series[kCount];
  BURNISH_FOR(i, kCount) shifted[i] = x[i] + magic;
  BURNISH_FOR(i, kCount) x[i] -= shifted[i] - magic;
  BURNISH_FOR(i, kCount) series[i] = splat(kPowerSeries[0]);
  BURNISH_EACH(k, 5, i, kCount) series[i] = hn::MulAdd(series[i], x[i], splat(kPowerSeries[k + 1]));
  BURNISH_FOR(i, kCount) {
    const auto bits = hn::BitCast(hn::ScalableTag<std::uint32_t>(), shifted[i]);
    x[i] = series[i] * hn::BitCast(kFloats, hn::ShiftLeft<23>(bits));
  }
}

/// x / (1 + e^-x) in place.
template <int kCount>
HWY_NOINLINE void silu(Vector* x) {
  Vector powers[kCount];
  BURNISH_FOR(i, kCount) powers[i] = clamp(x[i] * splat(-kLog2E), splat(-64), splat(128));
  raise_two(powers);
  BURNISH_FOR(i, kCount) x[i] /= powers[i] + splat(1);
}

#if HWY_TARGET == HWY_AVX3
/// With an instruction for the fraction and one for the power, it is short enough to run inline.
HWY_INLINE Vector short_silu(Vector x) {
  const Vector exponent = hn::Max(splat(-64), x * splat(-kLog2E));
  const Vector fraction{_mm512_reduce_ps(exponent.raw, _MM_FROUND_NO_EXC)};
  Vector series = splat(kPowerSeries[0]);
  BURNISH_FOR(i, 5) series = hn::MulAdd(series, fraction, splat(kPowerSeries[i + 1]));
  return x / (Vector{_mm512_scalef_ps(series.raw, (exponent - fraction).raw)} + splat(1));
}
#endif

/// x Φ(x) in place, as max(x, 0) - |x| Φ(-|x|). The polynomial is a fit of log2 Φ(-|x|) up to 6,
/// and is within 1e-7 in Φ. Beyond that, Φ is taken as 0.
template <int kCount>
HWY_NOINLINE void gelu(Vector* x) {
  Vector sizes[kCount];
  Vector tails[kCount];
  BURNISH_FOR(i, kCount) sizes[i] = hn::Abs(x[i]);
  BURNISH_FOR(i, kCount) sizes[i] = hn::IfThenZeroElse(hn::Gt(sizes[i], splat(6)), sizes[i]);
  BURNISH_FOR(i, kCount) tails[i] = splat(7.93496822e-6F);
  for (const float coefficient : {-5.02780686e-5F, -4.29344974e-4F, 7.39483507e-3F, -5.26882477e-2F,
                                  -0.459157892F, -1.15110944F, -1.0F})
    BURNISH_FOR(i, kCount) tails[i] = hn::MulAdd(tails[i], sizes[i], splat(coefficient));
  raise_two(tails);
  // As in the formula with erf, -infinity times 0 gives a NaN.
  BURNISH_FOR(i, kCount) {
    const Vector step = hn::IfThenElseZero(hn::Gt(x[i], splat(0)), splat(1));
    x[i] = hn::NegMulAdd(sizes[i], tails[i], x[i] * step);
  }
}

template <int kCount>
HWY_INLINE Vector add_powers(float* scores, Vector greatest, Vector total) {
  Vector powers[kCount];
  // Powers that are not normal floats would slow the product that follows.
  BURNISH_FOR(i, kCount) {
    const Vector exponent = (hn::LoadU(kFloats, scores + i * kLanes) - greatest) * splat(kLog2E);
    powers[i] = hn::IfThenElse(hn::Lt(exponent, splat(-100)), splat(-127), exponent);
  }
  raise_two(powers);
  BURNISH_FOR(i, kCount) hn::StoreU(powers[i], kFloats, scores + i * kLanes);
  BURNISH_FOR(i, kCount - 1) powers[kCount - 1] += powers[i];
  return total + powers[kCount - 1];
}

inline float soften(float* scores, float scale, const float* bias, int64_t count) {
  Vector greatest = splat(-INFINITY);
  int64_t end = 0;
  for (; end + kLanes <= count; end += kLanes) {
    const Vector added = bias != nullptr ? hn::LoadU(kFloats, bias + end) : splat(0);
    const Vector x = hn::MulAdd(hn::LoadU(kFloats, scores + end), splat(scale), added);
    hn::StoreU(x, kFloats, scores + end);
    greatest = hn::Max(greatest, x);
  }
  for (; end < count || end % kLanes != 0; ++end) {
    scores[end] =
        end >= count ? -INFINITY : scores[end] * scale + (bias != nullptr ? bias[end] : 0);
    greatest = hn::Max(greatest, splat(scores[end]));
  }
  // A NaN that the maximum drops still reaches the sum.
  greatest = splat(greatest_lane(greatest));
  Vector total = splat(0);
  int64_t i = 0;
  for (; i + 4 * kLanes <= end; i += 4 * kLanes) total = add_powers<4>(scores + i, greatest, total);
  for (; i < end; i += kLanes) total = add_powers<1>(scores + i, greatest, total);
  return hn::GetLane(hn::SumOfLanes(kFloats, total));
}

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
