// Rounding floats to the codes of quantized tensors.
#pragma once

#include "core/dtype.h"

namespace burnish {

/// To the nearest integer, ties to even, for magnitudes below 2^22. Unlike rint, it vectorizes with
/// any instruction set.
inline float round_small(float x) {
  constexpr float kShift = 0x1.8p23F;
  return (x + kShift) - kShift;
}

/// The nearest finite float8_e4m3fn, or its NaN.
inline std::uint8_t saturate_to_e4m3(float x) {
  constexpr std::uint32_t kLargest = 0x43E00000;
  constexpr std::uint32_t kLeastNormal = 0x3C800000;
  const auto raw = std::bit_cast<std::uint32_t>(x);
  const std::uint32_t magnitude = raw & 0x7FFFFFFFU;
  const std::uint32_t held = magnitude < kLargest ? magnitude : kLargest;
  // Next to 2^14, a float's spacing equals that of the subnormals, so the sum rounds.
  const auto subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(held) + 0x1p14F);
  const std::uint32_t normal = (held - 0x3C000000U + 0x7FFFFU + ((held >> 20U) & 1U)) >> 20U;
  const std::uint32_t code = held < kLeastNormal ? subnormal : normal;
  return static_cast<std::uint8_t>((magnitude > 0x7F800000U ? 0x7FU : code) | (raw >> 31U << 7U));
}

/// Gives the nearest value of an integer type of at most 8 bits, or of float8_e4m3fn. NaN gives an
/// integer 0.
void saturate_elements(const float* source, DType to, void* target, int64_t count);

}  // namespace burnish
