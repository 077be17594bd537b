// Applies a Tail to a block of vectors, for each instruction set.
#if defined(BURNISH_CPU_TAIL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_TAIL_INL_H
#undef BURNISH_CPU_TAIL_INL_H
#else
#define BURNISH_CPU_TAIL_INL_H
#endif

#include <type_traits>

#include "cpu/activations-inl.h"
#include "cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<std::int32_t> kIntegers;
using Integers = hn::Vec<decltype(kIntegers)>;

/// The nearest integers, which give the right codes when they are narrowed with saturation.
template <class Code>
HWY_INLINE Integers round_for(Vector x) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  // The conversion gives the least integer for a NaN, and for all that is out of its range.
  if constexpr (std::is_signed_v<Code>) x = hn::IfThenZeroElse(hn::IsNaN(x), x);
  x = hn::Min(splat(256), x);
#if HWY_TARGET == HWY_AVX3
  return {_mm512_cvtps_epi32(x.raw)};
#else
  return {_mm256_cvtps_epi32(x.raw)};
#endif
#else
  x = hn::Min(hn::Max(hn::IfThenZeroElse(hn::IsNaN(x), x), splat(-256)), splat(256));
  return hn::ConvertTo(kIntegers, hn::Round(x));
#endif
}

template <class Code>
HWY_INLINE void store_codes(Vector x, Code* codes) {
  constexpr hn::Rebind<Code, decltype(kIntegers)> kCodes;
  hn::StoreU(hn::DemoteTo(kCodes, round_for<Code>(x)), kCodes, codes);
}

template <class Code, int kVectors>
HWY_INLINE void store_codes(const Vector (&x)[kVectors], Code* codes) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kVectors == 4) {
    const __m512i first = _mm512_packs_epi32(round_for<Code>(x[0]).raw, round_for<Code>(x[1]).raw);
    const __m512i last = _mm512_packs_epi32(round_for<Code>(x[2]).raw, round_for<Code>(x[3]).raw);
    const __m512i bytes =
        std::is_signed_v<Code> ? _mm512_packs_epi16(first, last) : _mm512_packus_epi16(first, last);
    // Packing works within each quarter of a vector.
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm512_storeu_si512(codes, _mm512_permutexvar_epi32(order, bytes));
  }
#elif HWY_TARGET == HWY_AVX2
  if constexpr (kVectors == 2) {
    const __m256i both = _mm256_packs_epi32(round_for<Code>(x[0]).raw, round_for<Code>(x[1]).raw);
    const __m256i bytes =
        std::is_signed_v<Code> ? _mm256_packs_epi16(both, both) : _mm256_packus_epi16(both, both);
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 0, 4, 1, 5);
    return _mm_storeu_si128(reinterpret_cast<__m128i*>(codes),
                            _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(bytes, order)));
  }
#endif
  BURNISH_FOR(v, kVectors) store_codes(x[v], codes + v * kLanes);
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
HWY_INLINE void add_bias(Vector (&sums)[kRows][kVectors], const Tail& tail, int64_t column) {
  if (tail.bias == nullptr) return;
  const float* bias = tail.bias + column;
  BURNISH_EACH(v, kVectors, r, kRows) sums[r][v] += hn::LoadU(kFloats, bias + v * kLanes);
}

template <int kRows, int kVectors>
HWY_INLINE void add_floats(Vector (&sums)[kRows][kVectors], const Tail& tail, int64_t row,
                           int64_t column) {
  const int64_t down = tail.addend_stride;
  const float* addend = static_cast<const float*>(tail.addend) + row * down + column;
  BURNISH_EACH(r, kRows, v, kVectors)
  sums[r][v] += hn::LoadU(kFloats, addend + r * down + v * kLanes);
}

template <int kRows, int kVectors>
HWY_INLINE void clamp_sums(Vector (&sums)[kRows][kVectors], const Tail& tail) {
  if (!tail.clamps) return;
  const Vector low = splat(tail.low);
  const Vector high = splat(tail.high);
  BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] = clamp(sums[r][v], low, high);
}

template <int kRows, int kVectors>
HWY_INLINE void add_and_clamp(Vector (&sums)[kRows][kVectors], const Ending& ending) {
  const Tail& tail = *ending.tail;
  if (tail.addend_type == DType::uint8) {
    add_codes<std::uint8_t>(sums, ending);
  } else if (tail.addend_type == DType::int8) {
    add_codes<std::int8_t>(sums, ending);
  } else if (tail.addend != nullptr) {
    add_floats(sums, tail, ending.row, ending.column);
  }
  clamp_sums(sums, tail);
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
  BURNISH_FOR(r, kRows) store_codes(sums[r], codes + r * down);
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
    add_bias(sums, *tail, ending.column);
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
