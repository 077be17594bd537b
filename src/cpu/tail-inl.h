// Applies a Tail to a block of vectors, for each instruction set.
#if defined(BURNISH_CPU_TAIL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_TAIL_INL_H
#undef BURNISH_CPU_TAIL_INL_H
#else
#define BURNISH_CPU_TAIL_INL_H
#endif

#include "cpu/activations-inl.h"
#include "cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<std::int32_t> kIntegers;
using Integers = hn::Vec<decltype(kIntegers)>;

template <class Code>
HWY_INLINE void store_codes(Vector x, Code* codes) {
  constexpr hn::Rebind<Code, decltype(kIntegers)> kCodes;
  const Vector held =
      hn::Min(hn::Max(hn::IfThenZeroElse(hn::IsNaN(x), x), splat(-256)), splat(256));
  hn::StoreU(hn::DemoteTo(kCodes, hn::ConvertTo(kIntegers, hn::Round(held))), kCodes, codes);
}

template <class Code, int kRows, int kVectors>
HWY_INLINE void add_codes(Vector (&sums)[kRows][kVectors], const Ending& ending) {
  constexpr hn::Rebind<Code, decltype(kIntegers)> kCodes;
  const int64_t down = ending.tail->addend_stride;
  const Code* codes =
      static_cast<const Code*>(ending.tail->addend) + ending.row * down + ending.column;
  const float* scale = ending.tail->addend_scale + ending.column;
  BURNISH_EACH(r, kRows, v, kVectors) {
    const Integers wide =
        hn::PromoteTo(kIntegers, hn::LoadU(kCodes, codes + r * down + v * kLanes));
    sums[r][v] = hn::MulAdd(hn::ConvertTo(kFloats, wide), hn::LoadU(kFloats, scale + v * kLanes),
                            sums[r][v]);
  }
}

template <int kRows, int kVectors>
HWY_INLINE void add_and_clamp(Vector (&sums)[kRows][kVectors], const Ending& ending) {
  const Tail& tail = *ending.tail;
  if (tail.addend_type == DType::uint8) {
    add_codes<std::uint8_t>(sums, ending);
  } else if (tail.addend_type == DType::int8) {
    add_codes<std::int8_t>(sums, ending);
  } else if (tail.addend != nullptr) {
    const int64_t down = tail.addend_stride;
    const float* addend =
        static_cast<const float*>(tail.addend) + ending.row * down + ending.column;
    BURNISH_EACH(r, kRows, v, kVectors)
    sums[r][v] += hn::LoadU(kFloats, addend + r * down + v * kLanes);
  }
  if (!tail.clamps) return;
  const Vector low = splat(tail.low);
  const Vector high = splat(tail.high);
  BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] = clamp(sums[r][v], low, high);
}

template <int kRows, int kVectors>
HWY_INLINE void activate(Vector (&sums)[kRows][kVectors], Activation activation) {
#if HWY_TARGET == HWY_AVX3
  if (activation == Activation::silu) {
    BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] = short_silu(sums[r][v]);
    return;
  }
#endif
  constexpr int kCount = kRows * kVectors;
  constexpr int kGroup = kCount % 6 == 0 ? 6 : kCount % 5 == 0 ? 5 : 4;
  Vector values[(kCount + kGroup - 1) / kGroup * kGroup];
  for (size_t i = kCount; i < std::size(values); ++i) values[i] = splat(0);
  BURNISH_EACH(r, kRows, v, kVectors) values[r * kVectors + v] = sums[r][v];
  const auto function = activation == Activation::silu ? silu<kGroup> : gelu<kGroup>;
  for (int i = 0; i < kCount; i += kGroup) function(values + i);
  BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] = values[r * kVectors + v];
}

template <class Code, int kRows, int kVectors>
HWY_INLINE void store_as(Vector (&sums)[kRows][kVectors], const Ending& ending) {
  const int64_t down = ending.tail->codes_stride;
  Code* codes = static_cast<Code*>(ending.tail->codes) + ending.row * down + ending.column;
  BURNISH_EACH(r, kRows, v, kVectors) store_codes(sums[r][v], codes + r * down + v * kLanes);
}

/// Stores the sums at `result`, after their tail if they have one.
template <int kRows, int kVectors>
HWY_INLINE void store_sums(Vector (&sums)[kRows][kVectors], const Ending& ending, float* result,
                           int64_t stride) {
  if (const Tail* tail = ending.tail) {
    if (tail->scale != nullptr) {
      const float* scale = tail->scale + ending.column;
      BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] *= hn::LoadU(kFloats, scale + v * kLanes);
    }
    if (tail->bias != nullptr) {
      const float* bias = tail->bias + ending.column;
      BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] += hn::LoadU(kFloats, bias + v * kLanes);
    }
    add_and_clamp(sums, ending);
    if (tail->activation != Activation::none) activate(sums, tail->activation);
    if (tail->codes != nullptr) {
      if (tail->codes_type == DType::int8) return store_as<std::int8_t>(sums, ending);
      return store_as<std::uint8_t>(sums, ending);
    }
  }
  BURNISH_EACH(r, kRows, v, kVectors)
  hn::StoreU(sums[r][v], kFloats, result + r * stride + v * kLanes);
}

template <int kRows>
HWY_INLINE void finish_rows(const Plane& sums, Ending ending, const Rows& result, int64_t top) {
  const float* from = static_cast<const float*>(sums.data) + top * sums.row_stride;
  ending.row += top;
  for (int64_t c = 0; c < result.columns; c += kLanes, ending.column += kLanes) {
    Vector block[kRows][1];
    BURNISH_EACH(r, kRows, v, 1) block[r][v] = hn::LoadU(kFloats, from + r * sums.row_stride + c);
    store_sums(block, ending, result.data + top * result.stride + c, result.stride);
  }
}

inline void finish(const Plane& sums, const Ending& ending, const Rows& result) {
  int64_t top = 0;
  for (; top + 4 <= result.rows; top += 4) finish_rows<4>(sums, ending, result, top);
  for (; top < result.rows; ++top) finish_rows<1>(sums, ending, result, top);
}

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
