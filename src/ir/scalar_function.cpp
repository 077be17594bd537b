#include "ir/scalar_function.h"

#include <algorithm>
#include <cmath>

#include "core/saturate.h"

namespace burnish::ir {
namespace {

using Real = double;
using Int = int64_t;
using Bits = std::uint64_t;

Int wrapping_add(Int a, Int b) { return static_cast<Int>(Bits(a) + Bits(b)); }
Int wrapping_sub(Int a, Int b) { return static_cast<Int>(Bits(a) - Bits(b)); }
Int wrapping_mul(Int a, Int b) { return static_cast<Int>(Bits(a) * Bits(b)); }

// Integer division by zero gives zero, since it must not trap.
Int truncated_div(Int a, Int b) { return b == 0 ? 0 : b == -1 ? wrapping_sub(0, a) : a / b; }
Int truncated_rem(Int a, Int b) { return b == 0 || b == -1 ? 0 : a % b; }

Int floored_mod(Int a, Int b) {
  const Int rest = truncated_rem(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

Int integer_pow(Int base, Int exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  Int result = 1;
  for (Bits rest = exponent; rest != 0; rest >>= 1U, base = wrapping_mul(base, base)) {
    if ((rest & 1U) != 0) result = wrapping_mul(result, base);
  }
  return result;
}

// clang-format off
constexpr std::array<FnInfo, static_cast<size_t>(Fn::select) + 1> kFunctions{{
    {"cast", 1, false, [](Real a, Real) { return a; }, [](Int a, Int) { return a; }},
    {"neg", 1, false, [](Real a, Real) { return -a; }, [](Int a, Int) { return wrapping_sub(0, a); }},
    {"abs", 1, false, [](Real a, Real) { return std::abs(a); }, [](Int a, Int) { return a < 0 ? wrapping_sub(0, a) : a; }},
    {"sign", 1, false, [](Real a, Real) { return a > 0 ? 1 : a < 0 ? -1 : a; }, [](Int a, Int) { return std::clamp<Int>(a, -1, 1); }},
    {"relu", 1, false, [](Real a, Real) { return a < 0 ? 0 : a; }, [](Int a, Int) { return std::max<Int>(a, 0); }},
    {"floor", 1, false, [](Real a, Real) { return std::floor(a); }, nullptr},
    {"ceil", 1, false, [](Real a, Real) { return std::ceil(a); }, nullptr},
    {"round", 1, false, [](Real a, Real) { return std::nearbyint(a); }, nullptr},
    {"saturate", 1, false, [](Real a, Real) { return a; }, nullptr},
    {"sqrt", 1, false, [](Real a, Real) { return std::sqrt(a); }, nullptr},
    {"rsqrt", 1, false, [](Real a, Real) { return 1 / std::sqrt(a); }, nullptr},
    {"exp", 1, false, [](Real a, Real) { return std::exp(a); }, nullptr},
    {"log", 1, false, [](Real a, Real) { return std::log(a); }, nullptr},
    {"expm1", 1, false, [](Real a, Real) { return std::expm1(a); }, nullptr},
    {"log1p", 1, false, [](Real a, Real) { return std::log1p(a); }, nullptr},
    {"erf", 1, false, [](Real a, Real) { return std::erf(a); }, nullptr},
    {"tanh", 1, false, [](Real a, Real) { return std::tanh(a); }, nullptr},
    {"sigmoid", 1, false, [](Real a, Real) { return 1 / (1 + std::exp(-a)); }, nullptr},
    {"softplus", 1, false, [](Real a, Real) { return (a > 0 ? a : 0) + std::log1p(std::exp(-std::abs(a))); }, nullptr},
    {"sin", 1, false, [](Real a, Real) { return std::sin(a); }, nullptr},
    {"cos", 1, false, [](Real a, Real) { return std::cos(a); }, nullptr},
    {"tan", 1, false, [](Real a, Real) { return std::tan(a); }, nullptr},
    {"asin", 1, false, [](Real a, Real) { return std::asin(a); }, nullptr},
    {"acos", 1, false, [](Real a, Real) { return std::acos(a); }, nullptr},
    {"atan", 1, false, [](Real a, Real) { return std::atan(a); }, nullptr},
    {"sinh", 1, false, [](Real a, Real) { return std::sinh(a); }, nullptr},
    {"cosh", 1, false, [](Real a, Real) { return std::cosh(a); }, nullptr},
    {"asinh", 1, false, [](Real a, Real) { return std::asinh(a); }, nullptr},
    {"acosh", 1, false, [](Real a, Real) { return std::acosh(a); }, nullptr},
    {"atanh", 1, false, [](Real a, Real) { return std::atanh(a); }, nullptr},
    {"is_nan", 1, true, [](Real a, Real) -> Real { return std::isnan(a); }, nullptr},
    {"not", 1, true, nullptr, [](Int a, Int) -> Int { return a == 0; }},
    {"add", 2, false, [](Real a, Real b) { return a + b; }, wrapping_add},
    {"sub", 2, false, [](Real a, Real b) { return a - b; }, wrapping_sub},
    {"mul", 2, false, [](Real a, Real b) { return a * b; }, wrapping_mul},
    {"div", 2, false, [](Real a, Real b) { return a / b; }, truncated_div},
    {"mod", 2, false, nullptr, floored_mod},
    {"rem", 2, false, [](Real a, Real b) { return std::fmod(a, b); }, truncated_rem},
    {"pow", 2, false, [](Real a, Real b) { return std::pow(a, b); }, integer_pow},
    {"min", 2, false, [](Real a, Real b) { return a < b || std::isnan(a) ? a : b; }, [](Int a, Int b) { return std::min(a, b); }},
    {"max", 2, false, [](Real a, Real b) { return a > b || std::isnan(a) ? a : b; }, [](Int a, Int b) { return std::max(a, b); }},
    {"equal", 2, true, [](Real a, Real b) -> Real { return a == b; }, [](Int a, Int b) -> Int { return a == b; }},
    {"less", 2, true, [](Real a, Real b) -> Real { return a < b; }, [](Int a, Int b) -> Int { return a < b; }},
    {"less_equal", 2, true, [](Real a, Real b) -> Real { return a <= b; }, [](Int a, Int b) -> Int { return a <= b; }},
    {"and", 2, true, nullptr, [](Int a, Int b) -> Int { return a != 0 && b != 0; }},
    {"or", 2, true, nullptr, [](Int a, Int b) -> Int { return a != 0 || b != 0; }},
    {"bit_and", 2, false, nullptr, [](Int a, Int b) { return a & b; }},
    {"bit_or", 2, false, nullptr, [](Int a, Int b) { return a | b; }},
    {"bit_xor", 2, false, nullptr, [](Int a, Int b) { return a ^ b; }},
    {"shift_left", 2, false, nullptr, [](Int a, Int b) { return Bits(b) < 64 ? static_cast<Int>(Bits(a) << b) : 0; }},
    {"shift_right", 2, false, nullptr, [](Int a, Int b) { return a >> std::min<Bits>(b, 63); }},
    {"bit_cast", 1, false, [](Real a, Real) { return a; }, [](Int a, Int) { return a; }},
    {"select", 3, false, [](Real a, Real) { return a; }, [](Int a, Int) { return a; }},
}};
// clang-format on

/// The functions that read the top bit of a uint64 differently from a sign.
std::optional<Bits> apply_unsigned(Fn fn, Bits a, Bits b) {
  switch (fn) {
    case Fn::abs:
    case Fn::relu:
      return a;
    case Fn::sign:
      return a != 0;
    case Fn::div:
      return b == 0 ? 0 : a / b;
    case Fn::mod:
    case Fn::rem:
      return b == 0 ? 0 : a % b;
    case Fn::min:
      return std::min(a, b);
    case Fn::max:
      return std::max(a, b);
    case Fn::less:
      return a < b;
    case Fn::less_equal:
      return a <= b;
    case Fn::shift_right:
      return b < 64 ? a >> b : 0;
    default:
      return std::nullopt;
  }
}

Scalar reinterpret(Scalar value, DType from, DType to) {
  if (to == DType::boolean) return {.integer = value.integer != 0};
  return visit_dtype(from, [&]<class From>(From stored) {
    write_scalar(from, &stored, 0, value);
    return visit_dtype(to, [&]<class To>(To result) {
      if constexpr (sizeof(To) == sizeof(From)) result = std::bit_cast<To>(stored);
      return read_scalar(to, &result, 0);
    });
  });
}

}  // namespace

const FnInfo& info(Fn fn) { return kFunctions[static_cast<size_t>(fn)]; }

std::optional<Fn> find_fn(std::string_view name) {
  const auto* found = std::ranges::find(kFunctions, name, &FnInfo::name);
  if (found == kFunctions.end()) return std::nullopt;
  return static_cast<Fn>(found - kFunctions.begin());
}

Scalar apply(Fn fn, DType operand_type, DType result_type, const std::array<Scalar, 3>& operands) {
  const auto& [a, b, c] = operands;
  if (fn == Fn::cast) return cast_scalar(a, operand_type, result_type);
  if (fn == Fn::bit_cast) return reinterpret(a, operand_type, result_type);
  if (fn == Fn::saturate) {
    const auto value = static_cast<float>(a.real);
    std::uint8_t code = 0;
    saturate_elements(&value, result_type, &code, 1);
    return read_scalar(result_type, &code, 0);
  }
  if (fn == Fn::select) return a.integer != 0 ? b : c;
  const FnInfo& function = info(fn);
  if (is_float(operand_type)) {
    const double result = function.real(a.real, b.real);
    return function.gives_boolean ? Scalar{.integer = result != 0} : Scalar{.real = result};
  }
  if (operand_type == DType::uint64) {
    if (const auto result = apply_unsigned(fn, a.integer, b.integer)) {
      return {.integer = static_cast<Int>(*result)};
    }
  }
  return {.integer = function.integer(a.integer, b.integer)};
}

Fn combiner(Reduction reduction) {
  switch (reduction) {
    case Reduction::product:
      return Fn::mul;
    case Reduction::min:
      return Fn::min;
    case Reduction::max:
      return Fn::max;
    default:
      return Fn::add;
  }
}

Scalar identity(Reduction reduction, DType dtype) {
  if (reduction == Reduction::min) return highest_value(dtype);
  if (reduction == Reduction::max) return lowest_value(dtype);
  return make_scalar(reduction == Reduction::product ? 1 : 0, dtype);
}

}  // namespace burnish::ir
