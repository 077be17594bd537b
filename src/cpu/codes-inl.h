// The loops that multiply 8-bit codes, for each instruction set. Codes in simd.h has the method.
#if defined(BURNISH_CPU_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_CODES_INL_H
#undef BURNISH_CPU_CODES_INL_H
#else
#define BURNISH_CPU_CODES_INL_H
#endif

#include <algorithm>
#include <cstring>
#include <optional>

#include "cpu/multiply-inl.h"
#include "cpu/vnni.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

HWY_INLINE Integers load_words(const float* words) {
  return hn::BitCast(kIntegers, hn::LoadU(kFloats, words));
}

HWY_INLINE Integers splat_word(const float* word) { return hn::BitCast(kIntegers, splat(*word)); }

HWY_INLINE std::uint32_t read_word(const void* source) {
  std::uint32_t word = 0;
  std::memcpy(&word, source, sizeof(word));
  return word;
}

HWY_INLINE void write_word(std::uint32_t word, void* target) {
  std::memcpy(target, &word, sizeof(word));
}

/// Each lane as two int16.
struct Pairs {
  // Constructors that the compiler writes would be for another instruction set.
  HWY_INLINE Pairs() : words(hn::Zero(kIntegers)) {}
  HWY_INLINE Pairs(Integers bits) : words(bits) {}

  Integers words;

#if HWY_TARGET == HWY_SCALAR
  static HWY_INLINE Integers join(Integers low, Integers high) {
    return hn::Or(hn::And(low, hn::Set(kIntegers, 0xFFFF)), hn::ShiftLeft<16>(high));
  }
  HWY_INLINE Pairs operator+(Pairs x) const { return {join(low() + x.low(), high() + x.high())}; }
  HWY_INLINE Pairs operator-(Pairs x) const { return {join(low() - x.low(), high() - x.high())}; }
#else
  HWY_INLINE auto halves() const { return hn::BitCast(hn::ScalableTag<std::int16_t>(), words); }
  HWY_INLINE Pairs operator+(Pairs x) const {
    return {hn::BitCast(kIntegers, halves() + x.halves())};
  }
  HWY_INLINE Pairs operator-(Pairs x) const {
    return {hn::BitCast(kIntegers, halves() - x.halves())};
  }
#endif
  HWY_INLINE Integers low() const { return hn::ShiftRight<16>(hn::ShiftLeft<16>(words)); }
  HWY_INLINE Integers high() const { return hn::ShiftRight<16>(words); }

  /// Adds both products in each lane to `sum`.
  HWY_INLINE Integers add_product(Pairs x, Integers sum) const {
#if HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    Integers unused = sum;
    return hn::ReorderWidenMulAccumulate(kIntegers, halves(), x.halves(), sum, unused);
#else
    return sum + hn::Mul(low(), x.low()) + hn::Mul(high(), x.high());
#endif
  }
};

struct TwoToAWord {
  static constexpr int64_t kWords = 2;

  static HWY_INLINE Integers add(const float* a, const float* b, int64_t width, Integers sum) {
    const Pairs first = Pairs{splat_word(a)} + Pairs{load_words(b + width)};
    return first.add_product(Pairs{splat_word(a + 1)} + Pairs{load_words(b)}, sum);
  }
  template <int kVectors>
  static HWY_INLINE void correct(const float* a, const float* b, int64_t /*aside*/,
                                 Integers (&sums)[kVectors]) {
    BURNISH_FOR(v, kVectors) sums[v] += splat_word(a) + load_words(b + v * kLanes);
  }
};

template <class Method>
struct CodeLoop {
  template <int kRows, int kVectors>
  static HWY_INLINE void run(const Strip& strip) {
    constexpr int64_t kWidth = kVectors * kLanes;
    const int64_t depth = strip.depth;
    const int64_t prefetch_step = strip.prefetch_step * Method::kWords;
    const auto* b = static_cast<const float*>(strip.b);
    const char* prefetch = strip.prefetch;

    Integers sums[kRows][kVectors];
    BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] = hn::Zero(kIntegers);
    for (int64_t tap = 0; tap < strip.taps; ++tap) {
      const float* a[kRows];
      if (!find_rows(strip, tap, a)) {
        b += (depth + (strip.corrects ? 1 : 0)) * kWidth;
        continue;
      }
      for (int64_t k = 0; k < depth; k += Method::kWords, b += Method::kWords * kWidth) {
        __builtin_prefetch(prefetch, 0, 2);
        prefetch += prefetch_step;
        BURNISH_EACH(r, kRows, v, kVectors)
        sums[r][v] = Method::add(a[r] + k, b + v * kLanes, kWidth, sums[r][v]);
      }
      if (!strip.corrects) continue;
      BURNISH_FOR(r, kRows) Method::correct(a[r] + depth, b, strip.aside, sums[r]);
      b += kWidth;
    }
    if (const auto* earlier = static_cast<const float*>(strip.earlier.data)) {
      BURNISH_EACH(r, kRows, v, kVectors)
      sums[r][v] += load_words(earlier + r * strip.earlier.row_stride + v * kLanes);
    }
    const bool ends = strip.ending.tail != nullptr;
    Vector totals[kRows][kVectors];
    BURNISH_EACH(r, kRows, v, kVectors)
    totals[r][v] = ends ? hn::ConvertTo(kFloats, sums[r][v]) : hn::BitCast(kFloats, sums[r][v]);
    store_sums(totals, strip.ending, strip.result.data, strip.result.stride);
  }
};

inline void spread_pairs(const void* codes, bool is_signed, int64_t count, float* words) {
  auto* halves = reinterpret_cast<std::int16_t*>(words);
  if (is_signed) {
    std::copy_n(static_cast<const std::int8_t*>(codes), count, halves);
  } else {
    std::copy_n(static_cast<const std::uint8_t*>(codes), count, halves);
  }
  for (int64_t i = count; i % 4 != 0; ++i) halves[i] = 0;
}

inline void correct_pairs(float* words, int64_t count) {
  std::uint32_t total = 0;
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  Integers sums = hn::Zero(kIntegers);
  for (; i + kLanes <= count; i += kLanes) {
    const Integers some = load_words(words + i);
    sums = Pairs{some}.add_product({hn::Shuffle2301(some)}, sums);
  }
  total = hn::GetLane(hn::SumOfLanes(kIntegers, hn::OddEven(sums, hn::Zero(kIntegers))));
#endif
  for (; i < count; i += 2) {
    std::int16_t four[4];
    std::memcpy(four, words + i, sizeof(four));
    total += four[0] * four[2] + four[1] * four[3];
  }
  write_word(-total, words + count);
}

inline Codes codes_in_pairs() {
  return {2, multiplier<CodeLoop<TwoToAWord>, 4>(), spread_pairs, correct_pairs};
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
struct FourToAWord {
  static constexpr int64_t kWords = 1;

  /// Highway has no form of this instruction, and the two vector widths encode it differently.
  static HWY_INLINE Integers add(const float* a, const float* b, int64_t /*width*/, Integers sum) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(splat_word(a).raw), "v"(load_words(b).raw));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0"
        : "+x"(sum.raw)
        : "x"(splat_word(a).raw), "x"(load_words(b).raw));
#endif
    return sum;
  }
  template <int kVectors>
  static HWY_INLINE void correct(const float* a, const float* b, int64_t /*aside*/,
                                 Integers (&sums)[kVectors]) {
    BURNISH_FOR(v, kVectors) sums[v] += hn::Mul(splat_word(a), load_words(b + v * kLanes));
  }
};

inline void spread_fours(const void* codes, bool is_signed, int64_t count, float* words) {
  const std::uint8_t flip = is_signed ? 0x80 : 0;
  const auto* from = static_cast<const std::uint8_t*>(codes);
  auto* to = reinterpret_cast<std::uint8_t*>(words);
  for (int64_t i = 0; i < count; ++i) to[i] = from[i] ^ flip;
  for (int64_t i = count; i % 4 != 0; ++i) to[i] = 0;
}

/// Nothing, if the processor lacks VNNI at this width.
inline std::optional<Codes> codes_in_fours() {
  if (!has_vnni(HWY_TARGET == HWY_AVX3)) return std::nullopt;
  return Codes{4, multiplier<CodeLoop<FourToAWord>, kStripRows>(), spread_fours};
}
#else
inline std::optional<Codes> codes_in_fours() { return std::nullopt; }
#endif

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
