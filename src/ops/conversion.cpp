// Casts, and the operators on bits.
#include "ops/conversion.h"

#include "core/narrow.h"
#include "core/tensor.h"

namespace burnish::ops {
namespace {

/// A cast to float8_e8m0fnu rounds up and saturates, so the other modes come first.
Value to_power_of_two(Value x, const std::string& mode, bool saturate) {
  constexpr DType kPower = DType::float8_e8m0fnu;
  constexpr std::uint64_t kMantissa = (std::uint64_t{1} << 52U) - 1;
  if (mode != "up" && mode != "down" && mode != "nearest") {
    fail("its round_mode is \"{}\"; use up, down or nearest", mode);
  }
  if (mode == "up" && saturate) return cast(x, kPower);
  const Value size = map(Fn::abs, {cast(x, DType::float64)});
  const Value bits = bit_cast(size, DType::uint64);
  const std::uint64_t carry = mode == "up" ? kMantissa : mode == "nearest" ? kMantissa / 2 + 1 : 0;
  const Value rounded = bit_cast(masked(bits + bits_like(bits, carry), ~kMantissa), DType::float64);
  const auto [low, high] = finite_range(kPower);
  const Value valid = map(Fn::equal, {size, saturate ? size : clamp(size, low, high)});
  return cast(select(valid, rounded, literal(size, NAN)), kPower);
}

Value cast_as(const OnnxNode& node, DType dtype) {
  const Value x = node.input(0);
  if (x.dtype() == dtype) return x;
  const bool saturate = node.flag("saturate", true);
  if (dtype == DType::float8_e8m0fnu) {
    return to_power_of_two(x, node.text("round_mode", "up"), saturate);
  }
  return saturate ? saturating_cast(x, dtype) : cast(x, dtype);
}

Value cast_to(const OnnxNode& node) {
  return cast_as(node, require_dtype(node.attribute<int64_t>("to")));
}

Value reinterpret(const OnnxNode& node) {
  const Value x = node.input(0);
  const DType dtype = require_dtype(node.attribute<int64_t>("to"));
  if (bit_width(dtype) != bit_width(x.dtype())) {
    fail("{} has {} bits, and {} has {}; use Cast to change the width", to_string(x.dtype()),
         bit_width(x.dtype()), to_string(dtype), bit_width(dtype));
  }
  return dtype == x.dtype() ? x : bit_cast(x, dtype);
}

Importer bitwise(Fn fn) {
  return [fn](const OnnxNode& node) { return map(fn, {node.input(0), node.input(1)}); };
}

Value bitwise_not(const OnnxNode& node) {
  return map(Fn::bit_xor, {node.input(0), bits_like(node.input(0), ~std::uint64_t{0})});
}

Value bit_shift(const OnnxNode& node) {
  const auto& direction = node.attribute<std::string>("direction");
  if (direction != "LEFT" && direction != "RIGHT") {
    fail("its direction is \"{}\"; use LEFT or RIGHT", direction);
  }
  return map(direction == "LEFT" ? Fn::shift_left : Fn::shift_right,
             {node.input(0), node.input(1)});
}

}  // namespace

Value computable(Value x) {
  if (!is_narrow(x.dtype())) return cast(x, compute_type(x.dtype()));
  return cast(x, is_narrow_float(x.dtype()) ? DType::float32 : DType::int32);
}

Value saturating_cast(Value x, DType dtype) {
  if (!is_narrow_float(dtype) || bit_width(dtype) < 8) return cast(x, dtype);
  const auto [low, high] = finite_range(dtype);
  return cast(clamp(x.dtype() == DType::float64 ? x : cast(x, DType::float32), low, high), dtype);
}

Value bits_like(Value x, std::uint64_t bits) {
  return x.builder->constant(filled(x.dtype(), {}, {.integer = static_cast<int64_t>(bits)}));
}

OperatorTable conversion_operators() {
  return {
      {"BitCast", reinterpret},
      {"BitShift", bit_shift},
      {"BitwiseAnd", bitwise(Fn::bit_and)},
      {"BitwiseNot", bitwise_not},
      {"BitwiseOr", bitwise(Fn::bit_or)},
      {"BitwiseXor", bitwise(Fn::bit_xor)},
      {"Cast", cast_to},
      {"CastLike", [](const OnnxNode& node) { return cast_as(node, node.input(1).dtype()); }},
  };
}

}  // namespace burnish::ops
