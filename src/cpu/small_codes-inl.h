// Exact products of unsigned codes by x86's instruction that saturates. Codes in simd.h has the
// method.
#if defined(BURNISH_CPU_SMALL_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_SMALL_CODES_INL_H
#undef BURNISH_CPU_SMALL_CODES_INL_H
#else
#define BURNISH_CPU_SMALL_CODES_INL_H
#endif

#include <algorithm>
#include <bit>
#include <optional>

#include "cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_AVX2
/// An entry of a list has the codes in its odd bytes, where they lay. The even bytes say how many
/// words before the row's end that was.
constexpr std::int32_t kSecondCodes = ~0x00FF00FF;

struct SmallBytes {
  static constexpr int64_t kWords = 1;

  /// Highway has no form of the first instruction. And left to itself, the compiler copies each sum
  /// between registers.
  static HWY_INLINE Integers add(Integers a, Integers b, Integers sum) {
    const Integers ones = hn::Set(kIntegers, 0x10001);
#if HWY_TARGET == HWY_SSE4
    asm("pmaddubsw %2, %1; pmaddwd %3, %1; paddd %1, %0"
        : "+x"(sum.raw), "+&x"(a.raw)
        : "x"(b.raw), "x"(ones.raw));
#else
    asm("vpmaddubsw %2, %1, %%ymm15; vpmaddwd %3, %%ymm15, %%ymm15; vpaddd %%ymm15, %0, %0"
        : "+x"(sum.raw)
        : "x"(a.raw), "x"(b.raw), "x"(ones.raw)
        : "xmm15");
#endif
    return sum;
  }
  static HWY_INLINE Integers add(const float* a, const float* b, int64_t /*width*/, Integers sum) {
    return add(splat_word(a), load_words(b), sum);
  }
  template <int kVectors>
  static HWY_INLINE void correct(const float* a, const float* b, int64_t aside,
                                 Integers (&sums)[kVectors]) {
    for (std::uint32_t i = read_word(a); HWY_UNLIKELY(i > 0); --i) {
      const auto* entry = reinterpret_cast<const std::uint8_t*>(a + aside - i);
      const int64_t back = entry[0] + 256 * entry[2];
      const Integers codes = hn::And(splat_word(a + aside - i), hn::Set(kIntegers, kSecondCodes));
      BURNISH_FOR(v, kVectors)
      sums[v] = add(codes, load_words(b + (v - back * kVectors) * kLanes), sums[v]);
    }
  }
};

constexpr hn::ScalableTag<std::int16_t> kHalves;
constexpr int kLargestPair = 256;

/// A bit for each word.
HWY_INLINE std::uint64_t words_with_large_pairs(hn::Vec<decltype(kHalves)> pairs) {
  const auto low = hn::Set(kHalves, 0xFF);
  const auto sums = hn::And(pairs, low) + hn::And(hn::ShiftRight<8>(pairs), low);
  const auto large = hn::VecFromMask(kHalves, sums > hn::Set(kHalves, kLargestPair));
  std::uint8_t bits[8]{};
  hn::StoreMaskBits(kIntegers, hn::BitCast(kIntegers, large) != hn::Zero(kIntegers), bits);
  return bits[0];
}

inline void set_aside(const void* codes, int64_t count, float* words, int64_t aside) {
  const auto* from = static_cast<const std::uint8_t*>(codes);
  const int64_t end = (count + 3) / 4;
  std::uint32_t length = 0;
  const auto put = [&](int64_t i, std::uint32_t word) {
    const auto excess = [](std::uint32_t pair) {
      return (pair & 0xFFU) + (pair >> 8U) > kLargestPair ? pair & 0xFF00U : 0;
    };
    const std::uint32_t second = excess(word & 0xFFFFU) | excess(word >> 16U) << 16U;
    const auto back = static_cast<std::uint32_t>(end - i);
    write_word(word - second, words + i);
    // The next entry replaces an empty one.
    write_word(second | (back & 0xFFU) | (back & 0xFF00U) << 8U, words + end + aside - 1 - length);
    length += second != 0 ? 1 : 0;
  };
  const int64_t whole = count / (4 * kLanes) * kLanes;
  int64_t i = 0;
  while (i < whole) {
    const int64_t first = i;
    std::uint64_t found = 0;
    for (; i < std::min(first + 64, whole); i += kLanes) {
      const auto pairs = hn::LoadU(kHalves, reinterpret_cast<const std::int16_t*>(from + 4 * i));
      hn::StoreU(hn::BitCast(kFloats, pairs), kFloats, words + i);
      found |= words_with_large_pairs(pairs) << (i - first);
    }
    for (; found != 0; found &= found - 1) {
      const int64_t at = first + std::countr_zero(found);
      put(at, read_word(from + 4 * at));
    }
  }
  for (; i < end; ++i) {
    std::uint32_t word = 0;
    for (int64_t j = std::min(4 * i + 4, count); j-- > 4 * i;) word = word << 8U | from[j];
    put(i, word);
  }
  write_word(length, words + end);
}

inline std::optional<Codes> codes_set_aside() {
  return Codes{
      .per_word = 4, .multiply = multiplier<CodeLoop<SmallBytes>, 5>(), .set_aside = set_aside};
}
#else
inline std::optional<Codes> codes_set_aside() { return std::nullopt; }
#endif

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
