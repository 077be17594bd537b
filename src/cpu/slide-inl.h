// The loop of depthwise and narrowly grouped convolutions, for each instruction set.
#if defined(BURNISH_CPU_SLIDE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_SLIDE_INL_H
#undef BURNISH_CPU_SLIDE_INL_H
#else
#define BURNISH_CPU_SLIDE_INL_H
#endif

#include <algorithm>

#include "cpu/tail-inl.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

/// Adds the terms of channel kMember of each group, and of those after it.
template <int kGroup, int kMember, int kPixels, int kVectors>
HWY_INLINE void add_members(const float* x, int64_t step, const float* weights, int64_t channels,
                            Vector (&sums)[kPixels][kVectors]) {
  BURNISH_EACH(v, kVectors, p, kPixels) {
    Vector value = hn::LoadU(kFloats, x + p * step + v * kLanes);
    if constexpr (kGroup > 1) value = hn::Broadcast<kMember>(value);
    sums[p][v] = hn::MulAdd(value, hn::LoadU(kFloats, weights + v * kLanes), sums[p][v]);
  }
  if constexpr (kMember + 1 < kGroup)
    add_members<kGroup, kMember + 1>(x, step, weights + channels, channels, sums);
}

/// Adds a line of taps, and loads each value once for all of them.
template <int kLine, int kPixels, int kVectors>
HWY_INLINE void add_line(const float* x, int64_t step, const float* weights, int64_t channels,
                         Vector (&sums)[kPixels][kVectors]) {
  for (int v = 0; v < kVectors; ++v) {
    Vector factors[kLine];
    BURNISH_FOR(t, kLine) factors[t] = hn::LoadU(kFloats, weights + t * channels + v * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kPixels + kLine - 1; ++i) {
      const Vector value = hn::LoadU(kFloats, x + i * step + v * kLanes);
      BURNISH_FOR(t, kLine) {
        if (t <= i && i - t < kPixels)
          sums[i - t][v] = hn::MulAdd(value, factors[t], sums[i - t][v]);
      }
    }
  }
}

template <int kGroup, int kLine, int kPixels, int kVectors>
HWY_INLINE void slide_block(const Slide& slide, int64_t pixel, int64_t channel) {
  constexpr int64_t kCacheLine = 16;
  const int64_t channels = slide.result.columns;
  const int64_t done = pixel * channels + channel * kPixels;
  const float* prefetch = slide.prefetch + done * slide.prefetch_step;
  for (int64_t i = 0; i < kPixels * kVectors * kLanes * slide.prefetch_step; i += kCacheLine)
    __builtin_prefetch(prefetch + i, 0, 2);
  const float* x = slide.x + pixel * slide.step + channel;
  Vector sums[kPixels][kVectors];
  BURNISH_EACH(p, kPixels, v, kVectors) sums[p][v] = hn::Zero(kFloats);
  for (size_t t = 0; t < slide.taps.size(); t += kLine) {
    const float* weights = slide.weights + slide.taps[t].weight + channel;
    if constexpr (kLine > 1) {
      add_line<kLine>(x + slide.taps[t].value, slide.step, weights, channels, sums);
    } else {
      add_members<kGroup, 0>(x + slide.taps[t].value, slide.step, weights, channels, sums);
    }
  }
  const auto [tail, row, column] = slide.ending;
  store_sums(sums, {tail, row + pixel, column + channel},
             slide.result.data + pixel * slide.result.stride + channel, slide.result.stride);
}

template <int kGroup, int kLine, int kPixels, int kVectors>
void slide_pixels(const Slide& shared, int64_t pixel) {
  // Vector stores may alias anything but a local.
  const Slide slide = shared;
  const int64_t channels = slide.result.columns;
  int64_t c = 0;
  for (; c + kVectors * kLanes <= channels; c += kVectors * kLanes)
    slide_block<kGroup, kLine, kPixels, kVectors>(slide, pixel, c);
  // The last vector may overlap the one before.
  for (; c < channels; c += kLanes)
    slide_block<kGroup, kLine, kPixels, 1>(slide, pixel, std::min(c, channels - kLanes));
}

template <int kGroup, int kLine>
void slide_groups(const Slide& slide) {
  if constexpr (kGroup <= kLanes) {
    const int64_t pixels = slide.result.rows;
    int64_t pixel = 0;
    if constexpr (kLine == 3) {
      for (; pixel + 6 <= pixels; pixel += 6) slide_pixels<kGroup, kLine, 6, 2>(slide, pixel);
      for (; pixel + 5 <= pixels; pixel += 5) slide_pixels<kGroup, kLine, 5, 2>(slide, pixel);
    }
    for (; pixel + 4 <= pixels; pixel += 4) slide_pixels<kGroup, kLine, 4, 2>(slide, pixel);
    for (; pixel + 2 <= pixels; pixel += 2) slide_pixels<kGroup, 1, 2, 4>(slide, pixel);
    if (pixel < pixels) slide_pixels<kGroup, 1, 1, 4>(slide, pixel);
  }
}

inline void slide(const Slide& slide) {
  if (slide.group != 1) return slide_groups<4, 1>(slide);
  if (slide.line == 3) return slide_groups<1, 3>(slide);
  if (slide.line == 5) return slide_groups<1, 5>(slide);
  if (slide.line == 7) return slide_groups<1, 7>(slide);
  slide_groups<1, 1>(slide);
}
}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
