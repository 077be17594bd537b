// Operators that make tensors, read shapes, or rearrange elements without choosing among them.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/tensor.h"
#include "ir/size_faults.h"
#include "ops/run_time_axes.h"

namespace burnish::ops {
namespace {

using ir::map;
using Kind = ir::Constraint::Kind;

Value tensor_attribute(const OnnxNode& node) {
  const auto& tensor = node.attribute<onnx::TensorData>("value");
  require_dtype(tensor.type_code);
  return node.builder().constant(tensor.weight);
}

Value constant(const OnnxNode& node) {
  ir::Builder& builder = node.builder();
  if (node.has("value")) return tensor_attribute(node);
  if (node.has("value_float")) return builder.scalar(node.real("value_float", 0), DType::float32);
  if (node.has("value_int"))
    return builder.constant(integer_tensor({}, {node.integer("value_int", 0)}));
  if (node.has("value_ints")) {
    const Shape values = node.integers("value_ints", {});
    return builder.constant(integer_tensor({std::ssize(values)}, values));
  }
  if (!node.has("value_floats")) fail<UnsupportedError>("string constants are not supported");
  const auto& values = node.attribute<std::vector<double>>("value_floats");
  const Tensor view(DType::float64, {std::ssize(values)}, values.data(), nullptr);
  return builder.constant(view.converted(DType::float32));
}

Value constant_of_shape(const OnnxNode& node) {
  const Value value =
      node.has("value") ? tensor_attribute(node) : node.builder().scalar(0, DType::float32);
  return broadcast(reshape(value, {}), node.sizes(0));
}

/// A scalar as an int64, if it is an integer or a float that was plainly made from one.
std::optional<Value> as_integer(Value x) {
  if (!is_float(x.dtype())) return elements_of(x).front();
  // Above this, float32 does not hold every integer.
  constexpr int64_t kExact = int64_t{1} << 24U;
  if (const std::optional<Tensor> number = constant_of(x)) {
    const double value = element(*number, 0).real;
    if (value != std::floor(value) || std::abs(value) > kExact) return std::nullopt;
    return cast(x, DType::int64);
  }
  while (x.node().is<ir::Reshape>()) x = x.operand(0);
  if (!x.node().is(Fn::cast) || size_of(x.dtype()) < 4) return std::nullopt;
  const std::optional<Dim> size = formula_of(x.operand(0));
  if (!size) return std::nullopt;
  x.builder->require(Kind::at_most, max(*size, -*size), kExact);
  return scalar_of(*x.builder, *size);
}

/// How many steps of `delta` stay short of `span`.
Value count_steps(Value span, Value delta) {
  ir::Builder& builder = *span.builder;
  const std::optional<Dim> known_span = formula_of(span);
  const std::optional<Shape> step = numbers_of({delta});
  if (step == Shape{0}) fail("its delta is 0");
  if (known_span && step) {
    const int sign = step->front() < 0 ? -1 : 1;
    const Dim count = ceil_div(*known_span * sign, Dim(step->front()) * sign);
    return scalar_of(builder, at_least_zero(builder, count));
  }
  Value count = span;
  if (is_float(span.dtype())) {
    count = cast(map(Fn::ceil, {span / delta}), DType::int64);
  } else if (step != Shape{1}) {
    count = (span + delta - map(Fn::sign, {delta})) / delta;
  }
  return select(map(Fn::equal, {delta, literal(delta, 0)}), scalar_of(builder, ir::kZeroStep),
                map(Fn::relu, {count}));
}

Value range(const OnnxNode& node) {
  constexpr int64_t kTypicalLength = 128;
  Values given;
  Values exact;
  for (size_t i = 0; i < 3; ++i) {
    given.push_back(reshape(node.input(i), {}));
    if (const std::optional<Value> whole = as_integer(given[i])) exact.push_back(*whole);
  }
  if (exact.size() < given.size()) {
    exact.clear();
    for (const Value each : given) exact.push_back(cast(each, DType::float64));
  }
  const Value count = count_steps(exact[1] - exact[0], exact[2]);
  const Dim length = node.builder().read_size(count, kTypicalLength);
  const DType dtype = given[0].dtype();
  const bool stashed =
      is_half(dtype) && require_dtype(node.integer("stash_type", 1)) == DType::float64;
  const DType wide = stashed ? DType::float64 : compute_type(dtype);
  const Value positions = cast(iota(node.builder(), length), wide);
  return cast(positions * cast(given[2], wide) + cast(given[0], wide), dtype);
}

Value eye_like(const OnnxNode& node) {
  const Value x = node.input(0);
  if (x.rank() != 2) fail("its input must be a matrix, but the shape is {}", to_string(x.shape()));
  ir::Builder& builder = node.builder();
  const Value row = along_axis(iota(builder, x.shape()[0]), 0, 2);
  const Value offset = iota(builder, x.shape()[1]) - row;
  return cast(map(Fn::equal, {offset, scalar_of(builder, node.integer("k", 0))}),
              node.has("dtype") ? require_dtype(node.integer("dtype", 0)) : x.dtype());
}

Value shape(const OnnxNode& node) {
  const Dims& all = node.input(0).shape();
  const auto rank = std::ssize(all);
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = bound(node.integer("start", 0));
  const int64_t end = std::max(start, bound(node.integer("end", rank)));
  return node.builder().dim_values({DType::int64, {end - start}},
                                   {all.begin() + start, all.begin() + end});
}

Value size(const OnnxNode& node) {
  return node.builder().dim_values({DType::int64, {}}, {product(node.input(0).shape())});
}

/// The size that `others` lack to hold as much as `shape`. Sizes that both have cancel first, which
/// leaves an answer even when they are 0.
Dim missing_size(Dims shape, const Dims& others) {
  Dim divisor = 1;
  for (const Dim size : others) {
    const auto twin = std::ranges::find(shape, size);
    if (twin == shape.end()) {
      divisor = divisor * size;
    } else {
      shape.erase(twin);
    }
  }
  if (divisor == 0) fail("the -1 in its shape could be any size, as another size is 0");
  return product(shape) / divisor;
}

/// Reads the sizes in `entries` that data sets, one of which may be -1 unless `inferred` is.
void read_target(Value x, const Values& entries, std::optional<size_t> inferred, Dims& target) {
  ir::Builder& builder = *x.builder;
  const auto is_open = [](Value entry) { return map(Fn::equal, {entry, literal(entry, -1)}); };
  Value rest = scalar_of(builder, 1);
  for (const Value entry : entries) rest = rest * select(is_open(entry), literal(entry, 1), entry);
  const Value missing = scalar_of(builder, product(x.shape())) / rest;
  Dim unclaimed = product(x.shape()) / max(product(target), 1);
  for (size_t i = entries.size(); i-- > 0;) {
    const Value entry = entries[i];
    if (formula_of(entry)) continue;
    const Value size =
        inferred || never_negative(entry) ? entry : select(is_open(entry), missing, entry);
    target[i] = builder.read_size(size, inferred ? 1 : std::exchange(unclaimed, 1));
  }
}

Value reshape_to(const OnnxNode& node) {
  const Value x = node.input(0);
  ir::Builder& builder = node.builder();
  Values entries = elements_of(node.input(1));
  const bool zero_copies = !node.flag("allowzero");
  Dims target(entries.size(), 1);
  std::optional<size_t> inferred;
  bool complete = true;
  for (size_t i = 0; i < entries.size(); ++i) {
    const bool copies = zero_copies && i < x.shape().size();
    const std::optional<Dim> known = formula_of(entries[i]);
    if (!known) {
      complete = false;
      if (!copies) continue;
      const Value is_zero = map(Fn::equal, {entries[i], scalar_of(builder, 0)});
      entries[i] = select(is_zero, scalar_of(builder, x.shape()[i]), entries[i]);
    } else if (*known == -1) {
      if (inferred) fail("its shape has more than one -1");
      inferred = i;
    } else if (*known == 0 && zero_copies) {
      if (!copies) fail("the 0 at position {} copies no axis of {}", i, to_string(x.shape()));
      target[i] = x.shape()[i];
      entries[i] = scalar_of(builder, target[i]);
    } else {
      // A formula that comes to 0 is the size of an empty tensor, and is not asking for a copy.
      builder.require(Kind::at_most, 0, *known);
      target[i] = *known;
    }
  }
  if (!complete) read_target(x, entries, inferred, target);
  if (inferred) target[*inferred] = missing_size(x.shape(), target);
  return reshape(x, target);
}

Value flatten(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = node.integer("axis", 1) == x.rank() ? x.rank() : node.axis(1, x.rank());
  const auto middle = x.shape().begin() + axis;
  return reshape(x, {product({x.shape().begin(), middle}), product({middle, x.shape().end()})});
}

Value squeeze(const OnnxNode& node) {
  const Value x = node.input(0);
  const std::optional<Values> listed = scalars(node, 1, "axes");
  if (listed && !numbers_of(*listed))
    return reshape(x, AxisList(node.builder(), *listed, x.rank()).remove_from(x.shape()));
  const std::optional<Shape> axes = node.axes(1, x.rank());
  Dims kept;
  for (int64_t i = 0; i < x.rank(); ++i) {
    const Dim size = x.shape()[i];
    if (axes ? std::ranges::count(*axes, i) > 0 : size == 1) {
      node.builder().require(Kind::equal, size, 1);
      continue;
    }
    // Without axes the rank would depend on the input, so a size that varies must not be 1.
    if (!axes && !size.is_constant())
      node.builder().require(Kind::at_most, 1, max(size - 1, 1 - size));
    kept.push_back(size);
  }
  return reshape(x, kept);
}

Value unsqueeze(const OnnxNode& node) {
  const Value x = node.input(0);
  const Values listed = scalars(node, 1, "axes").value_or(Values{});
  const int64_t rank = x.rank() + std::ssize(listed);
  if (!numbers_of(listed))
    return reshape(x, AxisList(node.builder(), listed, rank).insert_into(x.shape()));
  Shape axes = node.axes(1, rank).value_or(Shape{});
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) fail("an axis is listed twice");
  Dims result = x.shape();
  for (const int64_t axis : axes) result.insert(result.begin() + axis, 1);
  return reshape(x, result);
}

Value permute(const OnnxNode& node) {
  const Value x = node.input(0);
  Shape reversed = ir::axis_range(0, x.rank());
  std::ranges::reverse(reversed);
  return transpose(x, node.integers("perm", reversed));
}

Value expand(const OnnxNode& node) {
  const Value x = node.input(0);
  return broadcast(x, broadcast_shapes(node.builder(), x.shape(), node.sizes(1)));
}

Dims tile_repeats(const OnnxNode& node, int64_t rank) {
  constexpr int64_t kTypicalRepeats = 2;
  ir::Builder& builder = node.builder();
  const Values given = elements_of(node.input(1));
  // Before opset 6 it repeats along one axis.
  const Values axes = node.has_input(2) ? elements_of(node.input(2)) : Values{};
  if (std::ssize(given) != (axes.empty() ? rank : std::ssize(axes)))
    fail("it has {} repeats for rank {}", given.size(), rank);
  const AxisList list(builder, axes, rank);
  Dims repeats;
  for (int64_t i = 0; i < rank; ++i) {
    const Value count = axes.empty() ? given[i] : list.entry_for(i, given, scalar_of(builder, 1));
    repeats.push_back(list.read_size(count, kTypicalRepeats));
    builder.require(Kind::at_most, 0, repeats.back());
  }
  return repeats;
}

Value tile(const OnnxNode& node) {
  const Value x = node.input(0);
  const Dims repeats = tile_repeats(node, x.rank());
  Dims spaced;
  Dims repeated;
  Dims result;
  for (size_t i = 0; i < repeats.size(); ++i) {
    spaced.insert(spaced.end(), {1, x.shape()[i]});
    repeated.insert(repeated.end(), {repeats[i], x.shape()[i]});
    result.push_back(repeats[i] * x.shape()[i]);
  }
  return reshape(broadcast(reshape(x, spaced), repeated), result);
}

Value concatenate(const OnnxNode& node) {
  return concat(node.inputs(),
                normalize_axis(node.attribute<int64_t>("axis"), node.input(0).rank()));
}

}  // namespace

OperatorTable shape_operators() {
  return {
      {"Concat", concatenate}, {"Constant", constant},   {"ConstantOfShape", constant_of_shape},
      {"Expand", expand},      {"EyeLike", eye_like},    {"Flatten", flatten},
      {"Range", range},        {"Reshape", reshape_to},  {"Shape", shape},
      {"Size", size},          {"Squeeze", squeeze},     {"Tile", tile},
      {"Transpose", permute},  {"Unsqueeze", unsqueeze},
  };
}

}  // namespace burnish::ops
