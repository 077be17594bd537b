// Element types: their properties, and conversion between them.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <type_traits>

#include "burnish/tensor.h"

namespace burnish {

using std::int64_t;
using std::size_t;

/// "f32", "i64", "bool": the spelling in graph text and in device code.
std::string short_name(DType dtype);

constexpr bool is_float(DType dtype) { return dtype <= DType::float64; }
/// Narrow types are only moved and cast. No arithmetic is done in them, so none counts as a float.
constexpr bool is_narrow(DType dtype) { return dtype > DType::boolean; }
constexpr bool is_narrow_float(DType dtype) { return is_narrow(dtype) && dtype < DType::int4; }
constexpr bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }

/// The type in which arithmetic on `dtype` is done.
constexpr DType compute_type(DType dtype) { return is_half(dtype) ? DType::float32 : dtype; }

struct Float16 {
  std::uint16_t bits = 0;

  Float16() = default;
  /// Rounds to nearest, ties to even.
  explicit Float16(float value) {
    const auto raw = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = raw & 0x7FFFFFFFU;
    std::uint32_t result = 0;
    if (magnitude >= 0x47800000U) {
      result = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    } else if (magnitude < 0x38800000U) {
      // Next to 0.5, a float's spacing equals that of the subnormal halves, so the sum rounds.
      result = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    } else {
      result = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    }
    bits = static_cast<std::uint16_t>(result | ((raw >> 16U) & 0x8000U));
  }

  explicit operator float() const {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    const float value = magnitude < 0x400U ? static_cast<float>(magnitude) * 0x1p-24F
                        : magnitude < 0x7C00U
                            ? std::bit_cast<float>((magnitude << 13U) + 0x38000000U)
                            : std::bit_cast<float>((magnitude << 13U) | 0x7F800000U);
    return (bits & 0x8000U) != 0 ? -value : value;
  }
};

struct BFloat16 {
  std::uint16_t bits = 0;

  BFloat16() = default;
  /// Rounds to nearest, ties to even.
  explicit BFloat16(float value) {
    const auto raw = std::bit_cast<std::uint32_t>(value);
    bits = static_cast<std::uint16_t>(
        std::isnan(value) ? 0x7FC0U : (raw + 0x7FFFU + ((raw >> 16U) & 1U)) >> 16U);
  }

  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }
};

/// ONNX's Cast of one element. A float that does not fit saturates at the limits of int64 and then
/// wraps, and NaN gives 0, so that every backend can give the same answer.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_class_v<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    if (std::is_same_v<To, std::uint64_t> && value >= 0 && value < 0x1p64) {
      return static_cast<To>(value);
    }
    if (std::isnan(value)) return 0;
    if (value >= 0x1p63) return static_cast<To>(std::numeric_limits<int64_t>::max());
    if (value < -0x1p63) return static_cast<To>(std::numeric_limits<int64_t>::min());
    return static_cast<To>(static_cast<int64_t>(value));
  } else {
    return static_cast<To>(value);
  }
}

/// A caller's boolean may be any byte, and all but 0 are true. Pillow's masks hold 255.
template <class T>
T load_element(const T* source) {
  if constexpr (std::is_same_v<T, bool>) {
    return *reinterpret_cast<const unsigned char*>(source) != 0;
  } else {
    return *source;
  }
}

/// Calls `visitor` with a value of the C++ type that stores `dtype`: uint8_t for a narrow one.
template <class Visitor>
decltype(auto) visit_dtype(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::float32:
      return visitor(float{});
    case DType::float16:
      return visitor(Float16{});
    case DType::bfloat16:
      return visitor(BFloat16{});
    case DType::float64:
      return visitor(double{});
    case DType::int8:
      return visitor(std::int8_t{});
    case DType::int16:
      return visitor(std::int16_t{});
    case DType::int32:
      return visitor(std::int32_t{});
    case DType::int64:
      return visitor(std::int64_t{});
    case DType::uint16:
      return visitor(std::uint16_t{});
    case DType::uint32:
      return visitor(std::uint32_t{});
    case DType::uint64:
      return visitor(std::uint64_t{});
    case DType::boolean:
      return visitor(bool{});
    default:
      return visitor(std::uint8_t{});
  }
}

/// One element of any type: `real` holds floats, and `integer` the rest.
struct Scalar {
  double real = 0;
  int64_t integer = 0;
};

Scalar read_scalar(DType dtype, const void* data, int64_t index);
/// Rounds or wraps to `dtype`.
void write_scalar(DType dtype, void* data, int64_t index, Scalar value);
Scalar cast_scalar(Scalar value, DType from, DType to);
inline Scalar make_scalar(double value, DType dtype) {
  return cast_scalar({.real = value}, DType::float64, dtype);
}

/// The least and greatest values, which for floats are the infinities.
Scalar lowest_value(DType dtype);
Scalar highest_value(DType dtype);

void convert_elements(DType from, const void* source, DType to, void* target, int64_t count);

}  // namespace burnish
