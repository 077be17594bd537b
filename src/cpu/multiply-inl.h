// The loops that multiply strips of floats, for each instruction set.
#if defined(BURNISH_CPU_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_MULTIPLY_INL_H
#undef BURNISH_CPU_MULTIPLY_INL_H
#else
#define BURNISH_CPU_MULTIPLY_INL_H
#endif

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "cpu/tail-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

/// A strip's sums, a row of b and one element of a must all fit in the 32 or 16 registers.
constexpr int kPanelVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
/// Without these instruction sets, Highway's float16 conversions mishandle rounding and infinity.
constexpr bool kConvertsHalves = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;

template <class T>
HWY_INLINE Vector load_widened(const T* source) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::Load(kFloats, source);
  } else {
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, hn::ScalableTag<float>>(), source));
  }
}

/// Asks for the memory that a strip touches only at its end.
template <int kRows, int kVectors>
HWY_INLINE void prefetch_ending(const Strip& strip) {
  constexpr int64_t kLine = 16;
  constexpr int64_t kLines = (kVectors * kLanes + kLine - 1) / kLine;
  const Tail* tail = strip.ending.tail;
  if (tail == nullptr) return;
  const float* result = strip.result.data + strip.rows_ahead * strip.result.stride;
  BURNISH_EACH(r, kRows, v, kLines)
  __builtin_prefetch(result + r * strip.result.stride + v * kLine, 1);
  if (tail->addend == nullptr || tail->addend_type != DType::float32) return;
  const float* addend = static_cast<const float*>(tail->addend) +
                        (strip.ending.row + strip.rows_ahead) * tail->addend_stride +
                        strip.ending.column;
  BURNISH_EACH(r, kRows, v, kLines)
  __builtin_prefetch(addend + r * tail->addend_stride + v * kLine);
}

/// Finds where a tap's rows start. It is false if all are in the padding.
template <int kRows>
HWY_INLINE bool find_rows(const Strip& strip, int64_t tap, const float* (&a)[kRows]) {
  const float* const* rows = strip.a + tap * strip.tap_stride;
  BURNISH_FOR(r, kRows) a[r] = rows[r] + strip.offset;
  return rows[0] != strip.zeros || std::count(rows, rows + kRows, strip.zeros) < kRows;
}

/// Adds the terms of one tap, and moves `b` and `prefetch` on.
template <class T, int kRows, int kVectors>
HWY_INLINE void add_depth(const float* const (&a)[kRows], int64_t depth, const T*& b,
                          const char*& prefetch, int64_t prefetch_step,
                          Vector (&sums)[kRows][kVectors]) {
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, b += kVectors * kLanes, prefetch += prefetch_step) {
    __builtin_prefetch(prefetch, 0, 2);
    Vector row[kVectors];
    for (int v = 0; v < kVectors; ++v) row[v] = load_widened(b + v * kLanes);
    BURNISH_EACH(r, kRows, v, kVectors)
    sums[r][v] = hn::MulAdd(splat(a[r][k]), row[v], sums[r][v]);
  }
}

/// For panels whose elements are T.
template <class T>
struct FloatLoop {
  template <int kRows, int kVectors>
  static HWY_INLINE void run(const Strip& strip) {
    const int64_t depth = strip.depth;
    const int64_t prefetch_step = strip.prefetch_step;
    const auto* b = static_cast<const T*>(strip.b);
    const char* prefetch = strip.prefetch;
    prefetch_ending<kRows, kVectors>(strip);

    Vector sums[kRows][kVectors];
    BURNISH_EACH(r, kRows, v, kVectors) sums[r][v] = hn::Zero(kFloats);
    for (int64_t tap = 0; tap < strip.taps; ++tap) {
      const float* a[kRows];
      if (!find_rows(strip, tap, a)) {
        b += depth * kVectors * kLanes;
        continue;
      }
      add_depth(a, depth, b, prefetch, prefetch_step, sums);
    }
    // Adding earlier sums last keeps the rounding error of a long product small.
    if (const auto* earlier = static_cast<const float*>(strip.earlier.data)) {
      BURNISH_EACH(r, kRows, v, kVectors)
      sums[r][v] += hn::LoadU(kFloats, earlier + r * strip.earlier.row_stride + v * kLanes);
    }
    store_sums(sums, strip.ending, strip.result.data, strip.result.stride);
  }

  /// The processor's own prefetching does best here.
  static void run_row(const Strip& strip, int64_t panel_stride) {
    constexpr int64_t kWidth = kPanelVectors * kLanes;
    const auto* b = static_cast<const T*>(strip.b);
    Vector sums[kStreams][kPanelVectors];
    BURNISH_EACH(p, kStreams, v, kPanelVectors) sums[p][v] = hn::Zero(kFloats);
    for (int64_t tap = 0; tap < strip.taps; ++tap) {
      const float* a = strip.a[tap * strip.tap_stride] + strip.offset;
      for (int64_t k = 0; k < strip.depth; ++k, b += kWidth) {
        BURNISH_EACH(p, kStreams, v, kPanelVectors)
        sums[p][v] =
            hn::MulAdd(splat(a[k]), load_widened(b + p * panel_stride + v * kLanes), sums[p][v]);
      }
    }
    HWY_ALIGN float row[kStreams * kWidth];
    BURNISH_EACH(p, kStreams, v, kPanelVectors)
    hn::Store(sums[p][v], kFloats, row + p * kWidth + v * kLanes);
    finish({row, 0, 1}, strip.ending, {strip.result.data, 0, 1, kStreams * kWidth});
  }
};

template <class Loop, int kRows, int kVectors>
void run_strips(const Strip& first) {
  // Vector stores may alias anything but a local.
  Strip strip = first;
  const int64_t fetched = strip.taps * strip.depth * strip.prefetch_step;
  for (int64_t i = 0; i < strip.count; ++i) {
    Loop::template run<kRows, kVectors>(strip);
    strip.a += kRows;
    strip.result.data += kRows * strip.result.stride;
    if (strip.earlier.data != nullptr)
      strip.earlier.data =
          static_cast<const float*>(strip.earlier.data) + kRows * strip.earlier.row_stride;
    strip.ending.row += kRows;
    strip.prefetch += fetched;
  }
}

template <class Loop, int... kShapes>
void run_loop(const Strip& strip) {
  static constexpr std::array kTable{
      &run_strips<Loop, kShapes / kPanelVectors + 1, kShapes % kPanelVectors + 1>...};
  kTable[(strip.result.rows - 1) * kPanelVectors + strip.result.columns / kLanes - 1](strip);
}

/// The loop at every shape of up to kRows rows.
template <class Loop, int kRows>
Multiplier multiplier() {
  return []<int... kShapes>(std::integer_sequence<int, kShapes...>) {
    return Multiplier{&run_loop<Loop, kShapes...>, kRows};
  }(std::make_integer_sequence<int, kRows * kPanelVectors>{});
}

/// From three rows on, it is faster to widen a panel of 16-bit floats once for all of them.
template <class T>
Multiplier float_multiplier() {
  Multiplier loops;
  if constexpr (std::is_same_v<T, float> || kConvertsHalves) {
    loops = multiplier<FloatLoop<T>, std::is_same_v<T, float> ? kStripRows : 2>();
    loops.run_row = FloatLoop<T>::run_row;
  }
  return loops;
}

/// For kRows rows that are `apart` rows apart.
template <int kRows>
HWY_INLINE void dot_rows(const Plane& x, const float* y, int64_t first, int64_t apart,
                         int64_t columns, float* result) {
  const float* row = static_cast<const float*>(x.data) + first * x.row_stride;
  Vector sums[kRows];
  BURNISH_FOR(r, kRows) sums[r] = splat(0);
  for (int64_t c = 0; c < columns; c += kLanes) {
    BURNISH_FOR(r, kRows)
    sums[r] = hn::MulAdd(hn::LoadU(kFloats, row + r * apart * x.row_stride + c),
                         hn::LoadU(kFloats, y + c), sums[r]);
  }
  BURNISH_FOR(r, kRows) result[first + r * apart] = hn::GetLane(hn::SumOfLanes(kFloats, sums[r]));
}

inline void dot_each_row(const Plane& x, const float* y, int64_t rows, int64_t columns,
                         float* result) {
  const int64_t apart = rows / kStreams;
  for (int64_t r = 0; r < apart; ++r) dot_rows<kStreams>(x, y, r, apart, columns, result);
  for (int64_t r = apart * kStreams; r < rows; ++r) dot_rows<1>(x, y, r, 0, columns, result);
}

inline void dot_each_column(const Plane& x, const float* y, int64_t rows, int64_t columns,
                            float* result) {
  std::fill_n(result, columns, 0.0F);
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = static_cast<const float*>(x.data) + r * x.row_stride;
    const Vector weight = splat(y[r]);
    for (int64_t c = 0; c < columns; c += kLanes)
      hn::StoreU(hn::MulAdd(hn::LoadU(kFloats, row + c), weight, hn::LoadU(kFloats, result + c)),
                 kFloats, result + c);
  }
}

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
