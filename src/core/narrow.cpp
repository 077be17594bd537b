#include "core/narrow.h"

#include <algorithm>
#include <array>

#include "core/fail.h"

namespace burnish {
namespace {

constexpr unsigned kMantissaBits = 23;
constexpr std::uint32_t kMagnitude = 0x7FFFFFFFU;
/// 2^-127, the least float8_e8m0fnu, which is a subnormal float32.
constexpr std::uint32_t kLeastPower = 0x400000U;

bool is_signed_integer(DType dtype) {
  return dtype == DType::int4 || dtype == DType::int2 ||
         (dtype >= DType::int8 && dtype <= DType::int64);
}

float decode_float(const NarrowFloat& format, unsigned code) {
  const unsigned sign = 1U << (format.bits - 1U);
  const unsigned magnitude = code & (sign - 1);
  if (format.nan == sign && code == sign) return NAN;
  float value = 0;
  if (magnitude > format.largest) {
    value = magnitude == format.overflow && magnitude != format.nan ? INFINITY : NAN;
  } else if (magnitude >> format.mantissa == 0) {
    value = std::ldexp(static_cast<float>(magnitude), 1 - format.bias - format.mantissa);
  } else {
    value = std::bit_cast<float>((magnitude << (kMantissaBits - format.mantissa)) +
                                 ((127U - format.bias) << kMantissaBits));
  }
  return (code & sign) != 0 ? -value : value;
}

unsigned encode_float(const NarrowFloat& format, float value) {
  const unsigned sign = 1U << (format.bits - 1U);
  const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(value) & kMagnitude;
  unsigned code = 0;
  if (std::isnan(value)) {
    code = format.nan;
  } else if (magnitude < (128U - format.bias) << kMantissaBits) {
    const float steps = std::ldexp(std::abs(value), format.bias - 1 + format.mantissa);
    code = static_cast<unsigned>(std::nearbyint(steps));
  } else {
    const unsigned dropped = kMantissaBits - format.mantissa;
    const std::uint32_t rebased = magnitude - ((127U - format.bias) << kMantissaBits);
    code = (rebased + (1U << (dropped - 1)) - 1 + ((rebased >> dropped) & 1U)) >> dropped;
    if (code > format.largest) code = format.overflow;
  }
  return std::signbit(value) && (code != 0 || format.nan != sign) ? code | sign : code;
}

float decode_power(unsigned code) {
  return code == 0xFF ? NAN : std::bit_cast<float>(code == 0 ? kLeastPower : code << kMantissaBits);
}

unsigned encode_power(float value) {
  if (std::isnan(value)) return 0xFF;
  const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(value) & kMagnitude;
  return magnitude <= kLeastPower ? 0 : std::min((magnitude + 0x7FFFFFU) >> kMantissaBits, 0xFEU);
}

}  // namespace

int bit_width(DType dtype) {
  if (dtype >= DType::int2) return 2;
  if (dtype >= DType::float4_e2m1fn) return 4;
  return dtype >= DType::float6_e2m3fn ? 6 : static_cast<int>(8 * size_of(dtype));
}

const NarrowFloat& narrow_float(DType dtype) {
  static constexpr std::array<std::pair<DType, NarrowFloat>, 7> kFormats{{
      {DType::float8_e4m3fn, {8, 3, 7, 0x7E, 0x7F, 0x7F}},
      {DType::float8_e4m3fnuz, {8, 3, 8, 0x7F, 0x80, 0x80}},
      {DType::float8_e5m2, {8, 2, 15, 0x7B, 0x7C, 0x7E}},
      {DType::float8_e5m2fnuz, {8, 2, 16, 0x7F, 0x80, 0x80}},
      {DType::float6_e2m3fn, {6, 3, 1, 0x1F, 0x1F, 0}},
      {DType::float6_e3m2fn, {6, 2, 3, 0x1F, 0x1F, 0}},
      {DType::float4_e2m1fn, {4, 1, 1, 0x7, 0x7, 0}},
  }};
  for (const auto& [type, format] : kFormats) {
    if (type == dtype) return format;
  }
  fail("{} is not a narrow float with a sign and a mantissa", to_string(dtype));
}

FiniteRange finite_range(DType dtype) {
  if (dtype == DType::float8_e8m0fnu) return {decode_power(0), decode_power(0xFE)};
  if (is_narrow_float(dtype)) {
    const double largest = decode_narrow(dtype, narrow_float(dtype).largest);
    return {-largest, largest};
  }
  const double count = std::ldexp(1.0, bit_width(dtype));
  const double low = is_signed_integer(dtype) ? -count / 2 : 0;
  return {low, low + count - 1};
}

float decode_narrow(DType dtype, unsigned code) {
  if (dtype == DType::float8_e8m0fnu) return decode_power(code);
  if (is_narrow_float(dtype)) return decode_float(narrow_float(dtype), code);
  const unsigned count = 1U << bit_width(dtype);
  code %= count;
  return static_cast<float>(code) -
         static_cast<float>(is_signed_integer(dtype) && code >= count / 2 ? count : 0);
}

unsigned encode_narrow(DType dtype, double value) {
  if (dtype == DType::float8_e8m0fnu) return encode_power(round_to_odd(value));
  if (is_narrow_float(dtype)) return encode_float(narrow_float(dtype), round_to_odd(value));
  const auto [low, high] = finite_range(dtype);
  const bool fits = value > low - 1 && value < high + 1;
  return fits ? static_cast<unsigned>(static_cast<int>(value)) % (1U << bit_width(dtype)) : 0;
}

float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const auto bits = std::bit_cast<std::uint32_t>(nearest);
  return std::bit_cast<float>((std::abs(nearest) > std::abs(value) ? bits - 1 : bits) | 1U);
}

}  // namespace burnish
