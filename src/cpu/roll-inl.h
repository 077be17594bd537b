// The loop of depthwise convolutions whose weights fit the registers, for each instruction set.
#if defined(BURNISH_CPU_ROLL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BURNISH_CPU_ROLL_INL_H
#undef BURNISH_CPU_ROLL_INL_H
#else
#define BURNISH_CPU_ROLL_INL_H
#endif

#include <array>

#include "cpu/activations-inl.h"
#include "cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace burnish::cpu::HWY_NAMESPACE {

/// One vector of channels. Each value is loaded once, and added to every sum that is still open.
template <int kStep, int kLines>
HWY_INLINE void roll_vector(const Roll& roll, const Tail& tail, int64_t channel) {
  Vector weights[kLines][kRollTaps];
  BURNISH_EACH(l, kLines, t, kRollTaps) {
    weights[l][t] =
        hn::LoadU(kFloats, roll.weights + (l * kRollTaps + t) * roll.result.columns + channel);
  }
  const Vector bias = tail.bias != nullptr ? hn::LoadU(kFloats, tail.bias + channel) : splat(0);
  const float* x = roll.x + channel;
  const auto value = [&](int64_t line, int64_t pixel) HWY_ATTR {
    return hn::LoadU(kFloats, x + line * roll.line_stride + pixel * roll.pixel_stride);
  };
  const auto add = [&](Vector sum, int64_t pixel, int tap) HWY_ATTR {
    BURNISH_FOR(l, kLines) sum = hn::MulAdd(value(l, pixel), weights[l][tap], sum);
    return sum;
  };
  float* result = roll.result.data + channel;
  const auto store = [&](Vector sum) HWY_ATTR {
    hn::StoreU(clamp(sum, splat(tail.low), splat(tail.high)), kFloats, result);
    result += roll.result.stride;
  };

  Vector sum = add(roll.starts_inside ? add(bias, -1, 0) : bias, 0, 1);
  Vector next = kStep == 1 ? add(bias, 0, 0) : bias;
  for (int64_t left = roll.result.rows - 1; left > 0; --left, x += kStep * roll.pixel_stride) {
    Vector fresh = bias;
    BURNISH_FOR(l, kLines) {
      const Vector shared = value(l, 1);
      sum = hn::MulAdd(shared, weights[l][2], sum);
      if constexpr (kStep == 1) next = hn::MulAdd(shared, weights[l][1], next);
      fresh = hn::MulAdd(shared, weights[l][0], fresh);
    }
    store(sum);
    sum = kStep == 1 ? next : add(fresh, 2, 1);
    next = fresh;
  }
  store(roll.ends_inside ? add(sum, 1, 2) : sum);
}

template <int kStep, int kLines>
void roll_channels(const Roll& shared) {
  // Vector stores may alias anything but a local.
  const Roll roll = shared;
  const Tail tail = *roll.tail;
  for (int64_t c = 0; c < roll.result.columns; c += kLanes)
    roll_vector<kStep, kLines>(roll, tail, c);
}

inline void roll(const Roll& roll) {
  static constexpr std::array kTable{roll_channels<1, 1>, roll_channels<1, 2>, roll_channels<1, 3>,
                                     roll_channels<2, 1>, roll_channels<2, 2>, roll_channels<2, 3>};
  kTable[(roll.step - 1) * kRollTaps + roll.lines - 1](roll);
}

}  // namespace burnish::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
