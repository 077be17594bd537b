// Arithmetic, comparisons and activations.
#include <numbers>

#include "ops/conversion.h"

namespace burnish::ops {
namespace {

using ir::map;

Value as_real(Value x) {
  if (is_float(x.dtype())) return x;
  return cast(x, is_narrow(x.dtype()) ? DType::float32 : DType::float64);
}

Importer direct(Fn fn) {
  return [fn](const OnnxNode& node) {
    const Values x = node.inputs();
    if (std::ssize(x) != info(fn).arity) fail("it has {} inputs, not {}", x.size(), info(fn).arity);
    return map(fn, x);
  };
}

Importer swapped(Fn fn) {
  return [fn](const OnnxNode& node) { return map(fn, {node.input(1), node.input(0)}); };
}

Value accumulate(Fn fn, const OnnxNode& node) {
  const Values terms = node.inputs();
  Value total = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) total = map(fn, {total, terms[i]});
  return total;
}

Importer variadic(Fn fn) {
  return [fn](const OnnxNode& node) { return accumulate(fn, node); };
}

Value mean(const OnnxNode& node) {
  const Value total = accumulate(Fn::add, node);
  return total / literal(total, static_cast<double>(node.inputs().size()));
}

Value reciprocal(const OnnxNode& node) {
  const Value x = node.input(0);
  return map(Fn::div, x.dtype(), {literal(x, 1), x});
}

Value power(const OnnxNode& node) {
  const Value base = node.input(0);
  const Value exponent = node.input(1);
  DType dtype = base.dtype();
  if (!is_float(dtype)) dtype = is_float(exponent.dtype()) ? DType::float64 : DType::int64;
  return cast(map(Fn::pow, {cast(base, dtype), cast(exponent, compute_type(dtype))}), base.dtype());
}

Value modulo(const OnnxNode& node) {
  if (node.flag("fmod")) return map(Fn::rem, node.inputs());
  if (!is_float(node.input(0).dtype())) return map(Fn::mod, node.inputs());
  // The result takes the divisor's sign, even where it is zero.
  const Value rest = map(Fn::rem, node.inputs());
  const Value divisor = node.input(1);
  const Value zero = literal(rest, 0);
  const Value negative = less(divisor, zero);
  const Value shifted = select(map(Fn::equal, {less(rest, zero), negative}), rest, rest + divisor);
  return map(Fn::select, rest.dtype(),
             {map(Fn::equal, {rest, zero}), select(negative, literal(rest, -0.0), zero), shifted});
}

Value is_infinite(const OnnxNode& node) {
  const Value x = as_real(node.input(0));
  Value result = broadcast(node.builder().scalar(0, DType::boolean), x.shape());
  for (const auto& [name, limit] :
       {std::pair{"detect_positive", INFINITY}, {"detect_negative", -INFINITY}}) {
    if (node.flag(name, true))
      result = map(Fn::logical_or, {result, map(Fn::equal, {x, literal(x, limit)})});
  }
  return result;
}

Value exclusive_or(const OnnxNode& node) {
  return map(Fn::logical_not, {map(Fn::equal, {node.input(0), node.input(1)})});
}

Value clip(const OnnxNode& node) {
  Value x = node.input(0);
  const auto limit = [&](Fn fn, size_t index, std::string_view name) {
    if (node.has_input(index)) x = map(fn, {x, reshape(node.input(index), {})});
    if (node.has(name)) x = map(fn, {x, literal(x, node.real(name, 0))});
  };
  limit(Fn::max, 1, "min");
  limit(Fn::min, 2, "max");
  return x;
}

Value where_negative(Value x, Value replacement) {
  return select(less(x, literal(x, 0)), replacement, x);
}

Value leaky_relu(const OnnxNode& node) {
  return where_negative(node.input(0), node.input(0) * node.real("alpha", 0.01F));
}

Value prelu(const OnnxNode& node) {
  return where_negative(node.input(0), node.input(0) * node.input(1));
}

Value exponential_linear(Value x, double alpha, double input_scale = 1) {
  return where_negative(x, (map(Fn::exp, {x * input_scale}) - 1) * alpha);
}

Value elu(const OnnxNode& node) { return exponential_linear(node.input(0), node.real("alpha", 1)); }

Value celu(const OnnxNode& node) {
  const double alpha = node.real("alpha", 1);
  return exponential_linear(node.input(0), alpha, 1 / alpha);
}

Value selu(const OnnxNode& node) {
  return exponential_linear(node.input(0), node.real("alpha", 1.67326319217681884765625)) *
         node.real("gamma", 1.05070102214813232421875);
}

Value thresholded_relu(const OnnxNode& node) {
  const Value x = node.input(0);
  return select(less(literal(x, node.real("alpha", 1)), x), x, literal(x, 0));
}

Value hard_sigmoid(const OnnxNode& node) {
  return clamp(node.input(0) * node.real("alpha", 0.2F) + node.real("beta", 0.5F), 0, 1);
}

Value hard_swish(const OnnxNode& node) {
  const Value x = node.input(0);
  return x * clamp(x * (1.0 / 6) + 0.5, 0, 1);
}

Value swish(const OnnxNode& node) {
  const Value x = node.input(0);
  return x * map(Fn::sigmoid, {x * node.real("alpha", 1)});
}

Value mish(const OnnxNode& node) {
  const Value x = node.input(0);
  return x * map(Fn::tanh, {map(Fn::softplus, {x})});
}

Value softsign(const OnnxNode& node) {
  const Value x = node.input(0);
  return x / (map(Fn::abs, {x}) + 1);
}

Value gelu(const OnnxNode& node) {
  const Value x = node.input(0);
  const std::string approximation = node.text("approximate", "none");
  if (approximation == "none") {
    return x * (map(Fn::erf, {x * (1 / std::numbers::sqrt2)}) * 0.5 + 0.5);
  }
  if (approximation != "tanh") fail("its approximation is \"{}\"; use none or tanh", approximation);
  // The cube overflows a 16-bit float.
  const Value wide = computable(x);
  const Value inner = wide * (wide * wide * 0.044715 + 1) * std::sqrt(2 / std::numbers::pi);
  return x * (map(Fn::tanh, {inner}) * 0.5 + 0.5);
}

/// The attributes are real numbers even if `x` holds integers.
Value shrink(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value real = as_real(x);
  const double limit = node.real("lambd", 0.5);
  const double bias = node.real("bias", 0);
  const auto plus = [&](double step) {
    return step == std::trunc(step) ? x + step : cast(real + step, x.dtype());
  };
  return select(less(real, literal(real, -limit)), plus(bias),
                select(less(literal(real, limit), real), plus(-bias), literal(x, 0)));
}

Value error_function(const OnnxNode& node) {
  return cast(map(Fn::erf, {as_real(node.input(0))}), node.input(0).dtype());
}

}  // namespace

OperatorTable elementwise_operators() {
  return {
      {"Abs", direct(Fn::abs)},
      {"Acos", direct(Fn::acos)},
      {"Acosh", direct(Fn::acosh)},
      {"Add", direct(Fn::add)},
      {"And", direct(Fn::logical_and)},
      {"Asin", direct(Fn::asin)},
      {"Asinh", direct(Fn::asinh)},
      {"Atan", direct(Fn::atan)},
      {"Atanh", direct(Fn::atanh)},
      {"Ceil", direct(Fn::ceil)},
      {"Celu", celu},
      {"Clip", clip},
      {"Cos", direct(Fn::cos)},
      {"Cosh", direct(Fn::cosh)},
      {"Div", direct(Fn::div)},
      {"Elu", elu},
      {"Equal", direct(Fn::equal)},
      {"Erf", error_function},
      {"Exp", direct(Fn::exp)},
      {"Expm1", direct(Fn::expm1)},
      {"Floor", direct(Fn::floor)},
      {"Gelu", gelu},
      {"Greater", swapped(Fn::less)},
      {"GreaterOrEqual", swapped(Fn::less_equal)},
      {"HardSigmoid", hard_sigmoid},
      {"HardSwish", hard_swish},
      {"Identity", [](const OnnxNode& node) { return node.input(0); }},
      {"IsInf", is_infinite},
      {"IsNaN", [](const OnnxNode& node) { return map(Fn::is_nan, {as_real(node.input(0))}); }},
      {"LeakyRelu", leaky_relu},
      {"Less", direct(Fn::less)},
      {"LessOrEqual", direct(Fn::less_equal)},
      {"Log", direct(Fn::log)},
      {"Log1p", direct(Fn::log1p)},
      {"Max", variadic(Fn::max)},
      {"Mean", mean},
      {"Min", variadic(Fn::min)},
      {"Mish", mish},
      {"Mod", modulo},
      {"Mul", direct(Fn::mul)},
      {"Neg", direct(Fn::neg)},
      {"Not", direct(Fn::logical_not)},
      {"Or", direct(Fn::logical_or)},
      {"PRelu", prelu},
      {"Pow", power},
      {"Reciprocal", reciprocal},
      {"Relu", direct(Fn::relu)},
      {"Round", direct(Fn::round)},
      {"Selu", selu},
      {"Shrink", shrink},
      {"Sigmoid", direct(Fn::sigmoid)},
      {"Sign", direct(Fn::sign)},
      {"Sin", direct(Fn::sin)},
      {"Sinh", direct(Fn::sinh)},
      {"Softplus", direct(Fn::softplus)},
      {"Softsign", softsign},
      {"Sqrt", direct(Fn::sqrt)},
      {"Sub", direct(Fn::sub)},
      {"Sum", variadic(Fn::add)},
      {"Swish", swish},
      {"Tan", direct(Fn::tan)},
      {"Tanh", direct(Fn::tanh)},
      {"ThresholdedRelu", thresholded_relu},
      {"Where", direct(Fn::select)},
      {"Xor", exclusive_or},
  };
}

}  // namespace burnish::ops
