// The loops that read 4- and 8-bit weights, for each instruction set.
#if defined(BURNISH_CPU_CODED_WEIGHTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_CODED_WEIGHTS_INL_H
#undef BURNISH_CPU_CODED_WEIGHTS_INL_H
#else
#define BURNISH_CPU_CODED_WEIGHTS_INL_H
#endif

#include <algorithm>

#include "cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

constexpr int64_t kCodedColumns = kCodedVectors * kLanes;

/// Calls `visit(k, v, codes)` for the positions from `begin` to `end`, which are even.
template <class Visit>
HWY_INLINE void for_each_code(const CodedSlab& b, int64_t begin, int64_t end, const Visit& visit) {
  constexpr hn::Rebind<std::uint8_t, decltype(kIntegers)> kBytes;
  constexpr int64_t kAhead = 2048;
  const std::uint8_t* codes = b.codes + begin * b.bits / 8 * kCodedColumns;
  if (b.bits == 8) {
    for (int64_t k = begin; k < end; ++k, codes += kCodedColumns) {
      __builtin_prefetch(codes + kAhead);
      BURNISH_FOR(v, kCodedVectors)
      visit(
          k, v,
          hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, hn::LoadU(kBytes, codes + v * kLanes))));
    }
    return;
  }
  for (int64_t k = begin; k < end; k += 2, codes += kCodedColumns) {
    __builtin_prefetch(codes + kAhead);
    BURNISH_FOR(v, kCodedVectors) {
      const Integers both = hn::PromoteTo(kIntegers, hn::LoadU(kBytes, codes + v * kLanes));
      visit(k, v, hn::ConvertTo(kFloats, hn::And(both, hn::Set(kIntegers, 15))));
      visit(k + 1, v, hn::ConvertTo(kFloats, hn::ShiftRight<4>(both)));
    }
  }
}

/// The scale and the zero are applied once to each group's sum.
inline void multiply_coded(const CodedSlab& b, const float* a, float* sums) {
  std::fill_n(sums, kCodedColumns, 0.0F);
  const float* table = b.table;
  for (int64_t begin = 0; begin < b.depth; begin += b.group, table += b.table_stride) {
    const int64_t end = std::min(begin + b.group, b.depth);
    Vector parts[kCodedVectors];
    BURNISH_FOR(v, kCodedVectors) parts[v] = splat(0);
    float total = 0;
    for_each_code(b, begin, end, [&](int64_t k, int64_t v, Vector codes) HWY_ATTR {
      if (v == 0) total += a[k];
      parts[v] = hn::MulAdd(splat(a[k]), codes, parts[v]);
    });
    BURNISH_FOR(v, kCodedVectors) {
      const Vector zero = hn::LoadU(kFloats, table + kCodedColumns + v * kLanes);
      hn::StoreU(
          hn::MulAdd(hn::NegMulAdd(zero, splat(total), parts[v]),
                     hn::LoadU(kFloats, table + v * kLanes), hn::LoadU(kFloats, sums + v * kLanes)),
          kFloats, sums + v * kLanes);
    }
  }
}

inline void decode(const CodedSlab& b, float* panels) {
  const int64_t depth = b.depth;
  const float* table = b.table;
  for (int64_t begin = 0; begin < depth; begin += b.group, table += b.table_stride) {
    for_each_code(
        b, begin, std::min(begin + b.group, depth),
        [&](int64_t k, int64_t v, Vector codes) HWY_ATTR {
          const Vector centered = codes - hn::LoadU(kFloats, table + kCodedColumns + v * kLanes);
          hn::Store(centered * hn::LoadU(kFloats, table + v * kLanes), kFloats,
                    panels + ((v / kPanelVectors * depth + k) * kPanelVectors + v % kPanelVectors) *
                                 kLanes);
        });
  }
}

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
