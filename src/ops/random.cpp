// The random operators. Each value is a hash of the seed, the node, the run and the element's
// position, so it needs no state, fuses with its readers, and has the same bits on every device.
#include <numbers>

#include "core/hash.h"
#include "ops/conversion.h"

namespace burnish::ops {
namespace {

/// One step of the SplitMix64 generator: its output for this counter.
Value scrambled(Value counter) {
  Value x = counter * bits_like(counter, 0x9E3779B97F4A7C15U);
  x = map(Fn::bit_xor, {x, shifted_right(x, 30)}) * bits_like(x, 0xBF58476D1CE4E5B9U);
  x = map(Fn::bit_xor, {x, shifted_right(x, 27)}) * bits_like(x, 0x94D049BB133111EBU);
  return map(Fn::bit_xor, {x, shifted_right(x, 31)});
}

/// An integer for Dropout, and a float for the others.
double seed_of(const OnnxNode& node) {
  return node.proto().op_type == "Dropout" ? static_cast<double>(node.integer("seed", 0))
                                           : node.real("seed", 0);
}

/// A uint64 for each element. No two calls give related values.
Value random_bits(const OnnxNode& node, const Dims& shape) {
  ir::Builder& builder = node.builder();
  // Names repeat where a function is inlined twice, but the graph has grown by then.
  const std::uint64_t stream = checksum(
      fmt::format("{} {} {}", seed_of(node), node.proto().outputs.front(), builder.size()));
  const Value run = cast(builder.emit(ir::Nonce{}, {}), DType::uint64);
  const Value position = cast(reshape(iota(builder, product(shape)), shape), DType::uint64);
  return scrambled(position + scrambled(run + bits_like(run, stream)));
}

/// The top bits as a multiple of 2^-24 in float32, or 2^-53 in float64, in [0, 1).
Value fraction(Value bits, DType dtype) {
  const int kept = dtype == DType::float64 ? 53 : 24;
  return cast(shifted_right(bits, 64 - kept), dtype) * std::ldexp(1.0, -kept);
}

Value uniform(const OnnxNode& node, const Dims& shape, DType dtype) {
  return fraction(random_bits(node, shape), compute_type(dtype));
}

double largest_below(double limit, DType dtype) {
  double gap = std::numeric_limits<double>::denorm_min();
  while (make_scalar(limit - gap, dtype).real >= limit) gap *= 2;
  return make_scalar(limit - gap, dtype).real;
}

Value random_uniform(const OnnxNode& node, const Dims& shape, DType dtype) {
  const double low = node.real("low", 0);
  const double high = node.real("high", 1);
  if (!std::isfinite(high - low)) fail("its bounds are {} and {}; give finite ones", low, high);
  const Value x = uniform(node, shape, dtype) * (high - low) + low;
  // Rounding must not reach the upper bound.
  return cast(low < high ? map(Fn::min, {x, literal(x, largest_below(high, dtype))}) : x, dtype);
}

/// The Box-Muller transform. One hash has bits enough for both of its float32 fractions.
Value random_normal(const OnnxNode& node, const Dims& shape, DType dtype) {
  const DType wide = compute_type(dtype);
  const Value bits = random_bits(node, shape);
  const Value more = wide == DType::float64 ? random_bits(node, shape) : shifted_left(bits, 32);
  const Value above_zero = literal(fraction(bits, wide), 1) - fraction(bits, wide);
  const Value radius = map(Fn::sqrt, {map(Fn::log, {above_zero}) * -2});
  const Value x = radius * map(Fn::cos, {fraction(more, wide) * (2 * std::numbers::pi)});
  return cast(x * node.real("scale", 1) + node.real("mean", 0), dtype);
}

DType result_type(const OnnxNode& node, DType fallback) {
  return node.has("dtype") ? require_dtype(node.integer("dtype", 0)) : fallback;
}

DType require_float(DType dtype) {
  if (!is_float(dtype)) fail("it needs a float type, not {}", to_string(dtype));
  return dtype;
}

using Distribution = Value (*)(const OnnxNode&, const Dims&, DType);

Importer shaped(Distribution draw) {
  return [draw](const OnnxNode& node) {
    const auto& shape = node.attribute<Shape>("shape");
    for (const int64_t size : shape) {
      if (size < 0) fail("its shape, {}, has a negative size", to_string(shape));
    }
    return draw(node, ir::to_dims(shape), require_float(result_type(node, DType::float32)));
  };
}

Importer like_input(Distribution draw) {
  return [draw](const OnnxNode& node) {
    const Value x = node.input(0);
    return draw(node, x.shape(), require_float(result_type(node, x.dtype())));
  };
}

Value bernoulli(const OnnxNode& node) {
  const Value chance = node.input(0);
  const Value drawn = uniform(node, chance.shape(), require_float(chance.dtype()));
  return cast(less(drawn, chance), result_type(node, chance.dtype()));
}

/// A sample is the number of classes whose running total a uniform value has reached.
Value multinomial(const OnnxNode& node) {
  const Value logits = cast(node.input(0), DType::float64);
  const int64_t samples = node.integer("sample_size", 1);
  if (logits.rank() != 2) {
    fail("its input has the shape {}, not [batch, classes]", to_string(logits.shape()));
  }
  if (samples < 0) fail("its sample_size is {}, which is negative", samples);
  const Dim batch = logits.shape()[0];
  const Dim classes = logits.shape()[1];
  node.builder().require(ir::Constraint::Kind::at_most, 1, classes);
  const Value weights = map(Fn::exp, {logits - reduce(Reduction::max, logits, {1})});
  const Value totals =
      reshape(node.builder().emit(ir::Cumulate{Reduction::sum, 1}, {weights}), {batch, 1, classes});
  const Value drawn =
      uniform(node, {batch, samples, 1}, DType::float64) * slice(totals, 2, classes - 1, 1);
  const Value reached = map(Fn::less_equal, {slice(totals, 2, 0, classes - 1), drawn});
  const Value counts = reduce(Reduction::sum, cast(reached, DType::int32), {2});
  return cast(reshape(counts, {batch, samples}), result_type(node, DType::int32));
}

Outputs dropout(const OnnxNode& node) {
  ir::Builder& builder = node.builder();
  const Value x = node.input(0);
  const DType mask_type = node.opset() < 10 ? x.dtype() : DType::boolean;
  const Value training =
      node.has_input(2) ? reshape(node.input(2), {}) : builder.scalar(0, DType::boolean);
  if (const auto known = uniform_value(training.node()); known && known->integer == 0) {
    return Values{x, broadcast(builder.scalar(1, mask_type), x.shape())};
  }
  const Value wide = computable(x);
  const Value given = node.has_input(1) ? reshape(node.input(1), {}) : literal(wide, 0.5);
  const Value ratio = select(training, cast(given, wide.dtype()), literal(wide, 0));
  const Value kept = map(Fn::less_equal, {ratio, uniform(node, x.shape(), wide.dtype())});
  const Value factor = cast(kept, wide.dtype()) / (literal(wide, 1) - ratio);
  return Values{cast(wide * factor, x.dtype()), kept};
}

}  // namespace

OperatorTable random_operators() {
  return {
      {"Bernoulli", bernoulli},
      {"Dropout", dropout},
      {"Multinomial", multinomial},
      {"RandomNormal", shaped(random_normal)},
      {"RandomNormalLike", like_input(random_normal)},
      {"RandomUniform", shaped(random_uniform)},
      {"RandomUniformLike", like_input(random_uniform)},
  };
}

}  // namespace burnish::ops
