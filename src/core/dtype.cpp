#include "core/dtype.h"

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "core/narrow.h"

namespace burnish {
namespace {

struct Names {
  const char* full;
  const char* brief;
  const char* alias;
};

constexpr std::array<Names, 25> kNames{{
    {"float32", "f32", "fp32"},
    {"float16", "f16", "fp16"},
    {"bfloat16", "bf16", "bf16"},
    {"float64", "f64", "fp64"},
    {"int8", "i8", "i8"},
    {"int16", "i16", "i16"},
    {"int32", "i32", "i32"},
    {"int64", "i64", "i64"},
    {"uint8", "u8", "u8"},
    {"uint16", "u16", "u16"},
    {"uint32", "u32", "u32"},
    {"uint64", "u64", "u64"},
    {"bool", "bool", "boolean"},
    {"float8_e4m3fn", "f8e4m3", "fp8"},
    {"float8_e4m3fnuz", "f8e4m3uz", "f8e4m3uz"},
    {"float8_e5m2", "f8e5m2", "f8e5m2"},
    {"float8_e5m2fnuz", "f8e5m2uz", "f8e5m2uz"},
    {"float8_e8m0fnu", "f8e8m0", "f8e8m0"},
    {"float6_e2m3fn", "f6e2m3", "f6e2m3"},
    {"float6_e3m2fn", "f6e3m2", "f6e3m2"},
    {"float4_e2m1fn", "f4e2m1", "fp4"},
    // In device code, i4 and i2 are index variables.
    {"int4", "i4b", "i4"},
    {"uint4", "u4b", "u4"},
    {"int2", "i2b", "i2"},
    {"uint2", "u2b", "u2"},
}};

template <class T>
Scalar widen(T value) {
  if constexpr (std::is_integral_v<T>) {
    return {.integer = convert<int64_t>(value)};
  } else {
    return {.real = convert<double>(value)};
  }
}

/// `convert`, without rounding twice on the way to a 16-bit float.
template <class To, class From>
To convert_once(From value) {
  if constexpr (std::is_class_v<To> && sizeof(From) >= 4 && !std::is_same_v<From, float>) {
    return To(round_to_odd(static_cast<double>(value)));
  } else {
    return convert<To>(value);
  }
}

Scalar cast_to_narrow(Scalar value, DType from, DType to) {
  if (is_float(from) || is_narrow_float(to)) {
    return {.integer = encode_narrow(to, cast_scalar(value, from, DType::float64).real)};
  }
  return {.integer = static_cast<int64_t>(static_cast<std::uint64_t>(value.integer) %
                                          (1U << bit_width(to)))};
}

Scalar cast_from_narrow(Scalar value, DType from, DType to) {
  const float real = decode_narrow(from, value.integer);
  return is_narrow_float(from)
             ? cast_scalar({.real = real}, DType::float32, to)
             : cast_scalar({.integer = static_cast<int64_t>(real)}, DType::int64, to);
}

void convert_narrow(DType from, const void* source, DType to, void* target, int64_t count) {
  constexpr int kCodes = 256;
  if (!is_narrow(from) || count < kCodes) {
    for (int64_t i = 0; i < count; ++i) {
      write_scalar(to, target, i, cast_scalar(read_scalar(from, source, i), from, to));
    }
    return;
  }
  visit_dtype(to, [&]<class To>(To) {
    std::array<To, kCodes> table{};
    for (int code = 0; code < kCodes; ++code) {
      write_scalar(to, table.data(), code, cast_scalar({.integer = code}, from, to));
    }
    const auto* codes = static_cast<const std::uint8_t*>(source);
    std::transform(codes, codes + count, static_cast<To*>(target),
                   [&](std::uint8_t code) { return table[code]; });
  });
}

Scalar extreme_value(DType dtype, bool highest) {
  return visit_dtype(dtype, [&]<class T>(T) -> Scalar {
    if constexpr (std::is_integral_v<T>) {
      return widen(highest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min());
    } else {
      return {.real = highest ? INFINITY : -INFINITY};
    }
  });
}

}  // namespace

size_t size_of(DType dtype) {
  return visit_dtype(dtype, [](auto value) { return sizeof(value); });
}

std::string to_string(DType dtype) { return kNames.at(static_cast<size_t>(dtype)).full; }
std::string short_name(DType dtype) { return kNames.at(static_cast<size_t>(dtype)).brief; }

DType parse_dtype(std::string_view name) {
  std::vector<std::string> known;
  for (const Names& names : kNames) {
    if (name == names.full || name == names.brief || name == names.alias) {
      return static_cast<DType>(known.size());
    }
    known.emplace_back(names.full);
  }
  fail("\"{}\" is not an element type; use one of {}", name, fmt::join(known, ", "));
}

Scalar read_scalar(DType dtype, const void* data, int64_t index) {
  return visit_dtype(
      dtype, [&]<class T>(T) { return widen(load_element(static_cast<const T*>(data) + index)); });
}

void write_scalar(DType dtype, void* data, int64_t index, Scalar value) {
  visit_dtype(dtype, [&]<class T>(T) {
    static_cast<T*>(data)[index] =
        std::is_integral_v<T> ? convert<T>(value.integer) : convert<T>(value.real);
  });
}

Scalar cast_scalar(Scalar value, DType from, DType to) {
  if (is_narrow(from)) return from == to ? value : cast_from_narrow(value, from, to);
  if (is_narrow(to)) return cast_to_narrow(value, from, to);
  return visit_dtype(to, [&]<class T>(T) {
    if (is_float(from)) return widen(convert_once<T>(value.real));
    if (from == DType::uint64) {
      return widen(convert_once<T>(static_cast<std::uint64_t>(value.integer)));
    }
    return widen(convert_once<T>(value.integer));
  });
}

Scalar lowest_value(DType dtype) { return extreme_value(dtype, false); }
Scalar highest_value(DType dtype) { return extreme_value(dtype, true); }

void convert_elements(DType from, const void* source, DType to, void* target, int64_t count) {
  if (is_narrow(from) || is_narrow(to)) return convert_narrow(from, source, to, target, count);
  visit_dtype(from, [&]<class From>(From) {
    visit_dtype(to, [&]<class To>(To) {
      const auto* in = static_cast<const From*>(source);
      auto* out = static_cast<To*>(target);
      for (int64_t i = 0; i < count; ++i) out[i] = convert_once<To>(load_element(in + i));
    });
  });
}

}  // namespace burnish
