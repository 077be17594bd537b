// The loop that takes each strip across many panels, for each instruction set.
#if defined(BURNISH_CPU_SWEEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_SWEEP_INL_H
#undef BURNISH_CPU_SWEEP_INL_H
#else
#define BURNISH_CPU_SWEEP_INL_H
#endif

#include <array>
#include <utility>

#include "cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

/// Takes the columns from `first` to `end`, whose panels have kVectors each. Without the loop
/// over taps, all that a panel needs stays in registers.
template <bool kTapped, int kRows, int kVectors>
void sweep_panels(const Strip& shared, int64_t first, int64_t end) {
  constexpr int64_t kLine = 16;
  // Vector stores may alias anything but a local.
  const Strip strip = shared;
  const Tail tail = *strip.ending.tail;
  const char* prefetch = strip.prefetch;
  const int64_t ahead = strip.rows_ahead * strip.result.stride;
  for (int64_t top = 0; top < strip.count * kRows; top += kRows) {
    const float* b = static_cast<const float*>(strip.b) + first * strip.taps * strip.depth;
    for (int64_t left = first; left < end; left += kVectors * kLanes) {
      Vector sums[kRows][kVectors];
      BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] = hn::Zero(kFloats);
      for (int64_t tap = 0; tap < (kTapped ? strip.taps : 1); ++tap) {
        const float* a[kRows];
        BURNISH_FOR(r, kRows) a[r] = strip.a[tap * strip.tap_stride + top + r];
        add_depth(a, strip.depth, b, prefetch, strip.prefetch_step, sums);
      }
      const int64_t column = strip.ending.column + left;
      add_bias(sums, tail, column);
      if (tail.addend != nullptr) add_floats(sums, tail, strip.ending.row + top, column);
      clamp_sums(sums, tail);
      if (tail.activation != Activation::none) activate(sums, tail.activation);
      float* result = strip.result.data + top * strip.result.stride + left;
      BURNISH_FOR(r, kRows) {
        BURNISH_FOR(v, kVectors) hn::StoreU(sums[r][v], kFloats, result + v * kLanes);
        for (int64_t c = 0; c < kVectors * kLanes; c += kLine)
          __builtin_prefetch(result + ahead + c, 1);
        result += strip.result.stride;
      }
    }
  }
}

template <bool kTapped, int... kShapes>
void sweep_shapes(const Strip& strip, std::integer_sequence<int, kShapes...> /*shapes*/) {
  static constexpr std::array kTable{
      &sweep_panels<kTapped, kShapes / kPanelVectors + 1, kShapes % kPanelVectors + 1>...};
  constexpr int64_t kWidth = kPanelVectors * kLanes;
  const auto* loops = &kTable[(strip.result.rows - 1) * kPanelVectors];
  const int64_t columns = strip.result.columns;
  const int64_t whole = columns / kWidth * kWidth;
  if (whole > 0) loops[kPanelVectors - 1](strip, 0, whole);
  if (whole < columns) loops[(columns - whole) / kLanes - 1](strip, whole, columns);
}

inline void sweep(const Strip& strip) {
  constexpr std::make_integer_sequence<int, kStripRows * kPanelVectors> kShapes;
  if (strip.taps > 1) return sweep_shapes<true>(strip, kShapes);
  sweep_shapes<false>(strip, kShapes);
}

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
