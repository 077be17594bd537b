#include "cpu/typed_maps.h"

#include <algorithm>
#include <array>
#include <functional>

#include "core/narrow.h"
#include "core/saturate.h"
#include "cpu/bytecode.h"

namespace burnish::cpu {
namespace {

using ir::Fn;
using Bits = std::uint64_t;

bool is_integer(DType dtype) { return dtype >= DType::int8 && dtype <= DType::uint64; }

template <class T>
T at(const Plane& plane, int64_t row, int64_t column) {
  return static_cast<const T*>(plane.data)[row * plane.row_stride + column * plane.column_stride];
}

template <class Out, class Element>
bool fill(const BlockMap& map, const Element& element) {
  auto* target = static_cast<Out*>(map.target);
  const int64_t columns = map.columns;
  for (int64_t r = 0; r < map.rows; ++r, target += columns) {
    for (int64_t c = 0; c < columns; ++c) target[c] = static_cast<Out>(element(r, c));
  }
  return true;
}

template <class In, class Out, class Function>
bool unary(const BlockMap& map, const Function& function) {
  return fill<Out>(
      map, [&, a = map.operands[0]](int64_t r, int64_t c) { return function(at<In>(a, r, c)); });
}

template <class In, class Out = In, class Function>
bool binary(const BlockMap& map, const Function& function) {
  return fill<Out>(map, [&, a = map.operands[0], b = map.operands[1]](int64_t r, int64_t c) {
    return function(at<In>(a, r, c), at<In>(b, r, c));
  });
}

/// The functions that depend on whether the top bit is a sign.
template <class T>
bool ordered(const BlockMap& map) {
  switch (map.fn) {
    case Fn::min:
      return binary<T>(map, [](T a, T b) { return std::min(a, b); });
    case Fn::max:
      return binary<T>(map, [](T a, T b) { return std::max(a, b); });
    case Fn::less:
      return binary<T, float>(map, std::less{});
    case Fn::less_equal:
      return binary<T, float>(map, std::less_equal{});
    case Fn::shift_right:
      return binary<T>(map, [](T a, Bits b) { return b < 64 ? a >> b : a >> 63U >> 1U; });
    case Fn::cast:
      if (map.to == DType::float32) return unary<T, float>(map, std::identity{});
      if (map.to == DType::float64) return unary<T, double>(map, std::identity{});
      return is_integer(map.to) && unary<Bits, Bits>(map, std::identity{});
    default:
      return false;
  }
}

bool of_integers(const BlockMap& map) {
  switch (map.fn) {
    case Fn::add:
      return binary<Bits>(map, std::plus{});
    case Fn::sub:
      return binary<Bits>(map, std::minus{});
    case Fn::mul:
      return binary<Bits>(map, std::multiplies{});
    case Fn::bit_and:
      return binary<Bits>(map, std::bit_and{});
    case Fn::bit_or:
      return binary<Bits>(map, std::bit_or{});
    case Fn::bit_xor:
      return binary<Bits>(map, std::bit_xor{});
    case Fn::shift_left:
      return binary<Bits>(map, [](Bits a, Bits b) { return b < 64 ? a << b : 0; });
    case Fn::equal:
      return binary<Bits, float>(map, std::equal_to{});
    case Fn::select:
      return fill<Bits>(map, [x = map.operands](int64_t r, int64_t c) {
        return at<Bits>(x[at<float>(x[0], r, c) != 0 ? 1 : 2], r, c);
      });
    case Fn::bit_cast:
      // A Scalar would pass the float through a double, which changes a signalling NaN.
      return map.to == DType::float32 && unary<Bits, float>(map, [](Bits a) {
               return std::bit_cast<float>(static_cast<std::uint32_t>(a));
             });
    default:
      return map.from == DType::uint64 ? ordered<Bits>(map) : ordered<int64_t>(map);
  }
}

bool of_floats(const BlockMap& map) {
  if (map.fn == Fn::saturate) {
    if (is_narrow(map.to)) return unary<float, int64_t>(map, saturate_to_e4m3);
    const float low = map.to == DType::int8 ? -128 : 0;
    return unary<float, int64_t>(map, [low](float a) {
      return std::isnan(a) ? 0 : static_cast<int>(round_small(std::clamp(a, low, low + 255)));
    });
  }
  if (map.fn == Fn::round) return unary<float, float>(map, [](float a) { return std::rint(a); });
  if (map.fn == Fn::bit_cast && map.from == DType::float32 && is_integer(map.to)) {
    return unary<float, Bits>(map, [](float a) { return std::bit_cast<std::uint32_t>(a); });
  }
  return map.fn == Fn::cast && is_integer(map.to) && map.to != DType::uint64 &&
         unary<float, int64_t>(map, [](float a) { return convert<int64_t>(a); });
}

bool decode_e4m3(const BlockMap& map) {
  static const auto values = [] {
    std::array<float, 256> all{};
    for (unsigned code = 0; code < all.size(); ++code)
      all.at(code) = decode_narrow(DType::float8_e4m3fn, code);
    return all;
  }();
  return unary<Bits, float>(map, [](Bits code) { return values[code % values.size()]; });
}

}  // namespace

bool run_typed(const BlockMap& map) {
  if (map.fn == Fn::cast && map.from == DType::float8_e4m3fn && map.to == DType::float32)
    return decode_e4m3(map);
  if (is_integer(map.from) ? !of_integers(map) : !held_as_float(map.from) || !of_floats(map)) {
    return false;
  }
  visit_dtype(map.to, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) < 8) {
      auto* values = static_cast<int64_t*>(map.target);
      std::transform(values, values + map.rows * map.columns, values,
                     [](int64_t value) { return static_cast<T>(value); });
    }
  });
  return true;
}

}  // namespace burnish::cpu
