// Operators that write elements to chosen places, and running totals.
#include <algorithm>
#include <limits>

#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using Kind = ir::Constraint::Kind;

/// Declares that `x` has this shape, which constraints make true.
Value fitted(Value x, const Dims& shape, std::string_view name) {
  const auto may_agree = [](Dim a, Dim b) {
    return a == b || !a.is_constant() || !b.is_constant();
  };
  if (!std::ranges::equal(x.shape(), shape, may_agree))
    fail("{} must have the shape {}, not {}", name, to_string(shape), to_string(x.shape()));
  for (size_t i = 0; i < shape.size(); ++i) x.builder->require(Kind::equal, x.shape()[i], shape[i]);
  return x.builder->emit(ir::Reshape{shape}, {x});
}

Value positions(ir::Builder& builder, const Dims& shape, int64_t axis) {
  return broadcast(along_axis(iota(builder, shape[axis]), axis, std::ssize(shape)), shape);
}

/// Writes along the leading axes.
Value scatter(const ir::Scatter& op, Value data, Values indices, Value updates) {
  indices.insert(indices.begin(), data);
  indices.push_back(updates);
  return data.builder->emit(op, indices);
}

Value scatter_mean(Value data, const Values& indices, Value updates) {
  if (data.dtype() == DType::boolean) fail("a mean of booleans is not defined");
  const DType wide = is_float(data.dtype())          ? DType::float64
                     : data.dtype() == DType::uint64 ? DType::uint64
                                                     : DType::int64;
  const auto sum = [&](Value start, Value terms) {
    return scatter({0, true, Reduction::sum}, start, indices, terms);
  };
  const Value x = cast(data, wide);
  const Value terms = cast(updates, wide);
  const Value counts =
      sum(broadcast(literal(x, 1), x.shape()), broadcast(literal(x, 1), terms.shape()));
  if (is_float(wide)) return cast(sum(x, terms) / counts, data.dtype());
  // Dividing each term first keeps the sum in range. The remainders then round it down.
  Values picks = indices;
  picks.insert(picks.begin(), counts);
  const Value shares = x.builder->emit(ir::Gather{0}, picks);
  const Value rest = sum(map(Fn::rem, {x, counts}), map(Fn::rem, {terms, shares}));
  return cast(sum(x / counts, terms / shares) + (rest - map(Fn::mod, {rest, counts})) / counts,
              data.dtype());
}

Value scatter_by_reduction(const OnnxNode& node, Value data, const Values& indices, Value updates) {
  static const std::map<std::string, Reduction> kinds{{"add", Reduction::sum},
                                                      {"mul", Reduction::product},
                                                      {"min", Reduction::min},
                                                      {"max", Reduction::max}};
  const std::string name = node.text("reduction", "none");
  if (name == "none") return scatter({}, data, indices, updates);
  if (name == "mean") return scatter_mean(data, indices, updates);
  if (!kinds.contains(name))
    fail("\"{}\" is not a reduction; use none, add, mul, min, max or mean", name);
  return scatter({0, true, kinds.at(name)}, data, indices, updates);
}

/// Drops the trailing axes along which the indices only repeat, over all of the data. Exporters
/// write a scatter of whole rows so, and it then needs one index for each row.
Value without_repeats(Value indices, const Dims& data, int64_t axis) {
  if (!indices.node().is<ir::Broadcast>()) return indices;
  Dims shape = indices.shape();
  Dims source = indices.operand(0).shape();
  while (std::ssize(shape) > axis + 1 && source.back() == 1 &&
         shape.back() == data[shape.size() - 1]) {
    shape.pop_back();
    source.pop_back();
  }
  return broadcast(reshape(indices.operand(0), source), shape);
}

Value scatter_elements(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value chosen = node.input(1);
  if (chosen.rank() != data.rank())
    fail("data has rank {}, but indices {}", data.rank(), chosen.rank());
  const int64_t axis = node.axis(0, data.rank());
  const Value rows = without_repeats(chosen, data.shape(), axis);
  Values indices;
  for (int64_t i = 0; i < rows.rank(); ++i) {
    if (i != axis) node.builder().require(Kind::at_most, rows.shape()[i], data.shape()[i]);
    indices.push_back(i == axis ? checked_indices(rows, data.shape()[i])
                                : positions(node.builder(), rows.shape(), i));
  }
  return scatter_by_reduction(node, data, indices,
                              fitted(node.input(2), chosen.shape(), "updates"));
}

Value scatter_nd(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value tuples = node.input(1);
  // The ranks give the length of a tuple even where the last size is not fixed.
  const int64_t depth = tuples.rank() - 1 + data.rank() - node.input(2).rank();
  if (tuples.rank() == 0 || depth < 0 || depth > data.rank()) {
    fail("the updates {} do not fit the indices {} and the data {}",
         to_string(node.input(2).shape()), to_string(tuples.shape()), to_string(data.shape()));
  }
  node.builder().require(Kind::equal, tuples.shape().back(), depth);
  const Dims picks(tuples.shape().begin(), tuples.shape().end() - 1);
  Dims shape = picks;
  shape.insert(shape.end(), data.shape().begin() + depth, data.shape().end());
  const Value updates = fitted(node.input(2), shape, "updates");
  if (depth == 0) {
    const Value first = broadcast(node.builder().scalar(0, DType::int64), picks);
    return reshape(scatter_by_reduction(node, with_rank(data, data.rank() + 1), {first}, updates),
                   data.shape());
  }
  Values indices;
  for (int64_t i = 0; i < depth; ++i) {
    indices.push_back(
        checked_indices(reshape(slice(tuples, tuples.rank() - 1, i, 1), picks), data.shape()[i]));
  }
  return scatter_by_reduction(node, data, indices, updates);
}

Value tensor_scatter(const OnnxNode& node) {
  const Value cache = node.input(0);
  const int64_t axis = node.axis(-2, cache.rank());
  if (axis == 0) fail("the axis is 0, which is the batch; name the sequence axis");
  const std::string mode = node.text("mode", "linear");
  if (mode != "linear" && mode != "circular")
    fail("\"{}\" is not a mode; use linear or circular", mode);
  Dims shape = cache.shape();
  if (node.input(1).rank() == cache.rank()) shape[axis] = node.input(1).shape()[axis];
  const Value update = fitted(node.input(1), shape, "the update");
  node.builder().require(Kind::at_most, shape[axis], cache.shape()[axis]);
  shape.resize(axis + 1);
  Values indices;
  for (int64_t i = 0; i <= axis; ++i) indices.push_back(positions(node.builder(), shape, i));
  Value& step = indices.back();
  if (node.has_input(2))
    step = step + along_axis(fitted(node.input(2), {shape[0]}, "write_indices"), 0, axis + 1);
  if (mode == "circular") step = map(Fn::mod, {step, size_value(step, cache.shape()[axis])});
  return scatter({}, cache, indices, update);
}

/// An attribute of `count` values, none below `least`, which is also their default.
Shape spatial_list(const OnnxNode& node, std::string_view name, size_t count, int64_t least) {
  Shape values = node.integers(name, Shape(count, least));
  if (values.size() != count || std::ranges::any_of(values, [&](int64_t x) { return x < least; }))
    fail("{} needs {} values of at least {}, not {}", name, count, least, to_string(values));
  return values;
}

Value max_unpool(const OnnxNode& node) {
  const Value x = node.input(0);
  const size_t rank = node.attribute<Shape>("kernel_shape").size();
  if (x.shape().size() != rank + 2)
    fail("kernel_shape has {} values, but the input has rank {}", rank, x.rank());
  const Shape kernel = spatial_list(node, "kernel_shape", rank, 1);
  const Shape strides = spatial_list(node, "strides", rank, 1);
  const Shape pads = spatial_list(node, "pads", 2 * rank, 0);
  Dims shape = x.shape();
  for (size_t i = 0; i < rank; ++i)
    shape[i + 2] = (shape[i + 2] - 1) * strides[i] + kernel[i] - pads[i] - pads[i + rank];
  if (node.has_input(2)) shape = node.sizes(2);
  if (std::ssize(shape) != x.rank())
    fail("output_shape has {} values, but the input has rank {}", shape.size(), x.rank());
  for (const Dim size : shape) node.builder().require(Kind::at_most, 0, size);
  const Value zeros = broadcast(node.builder().scalar(0, x.dtype()), {product(shape)});
  const Value indices =
      checked_indices(fitted(node.input(1), x.shape(), "indices"), product(shape));
  return reshape(scatter({}, zeros, {indices}, x), shape);
}

/// Each pixel sums the block elements that cover it, so nothing is written twice.
Value col2im(const OnnxNode& node) {
  ir::Builder& builder = node.builder();
  const Value x = node.input(0);
  const Dims image = node.sizes(1);
  const Dims block = node.sizes(2);
  const int64_t rank = std::ssize(image);
  if (x.rank() != 3 || block.size() != image.size())
    fail("it needs an input of rank 3, and an image_shape and a block_shape of one length");
  const Shape strides = spatial_list(node, "strides", rank, 1);
  const Shape dilations = spatial_list(node, "dilations", rank, 1);
  const Shape pads = spatial_list(node, "pads", 2 * rank, 0);

  // These three have the axes [pixel on each axis, candidate on each axis].
  const Value zero = builder.scalar(0, DType::int64);
  Value tap = zero;
  Value window = zero;
  Value covers = builder.scalar(1, DType::boolean);
  const auto number = [&](Dim value) { return size_value(zero, value); };
  Dim windows = 1;
  for (int64_t i = 0; i < rank; ++i) {
    const Dim span = (block[i] - 1) * dilations[i] + 1;
    const Dim padded = image[i] + pads[i] + pads[i + rank];
    builder.require(Kind::at_most, 1, block[i]);
    builder.require(Kind::at_most, span, padded);
    const Dim count = (padded - span) / strides[i] + 1;
    const Value step = number(strides[i]);
    const Value pixel = along_axis(iota(builder, image[i]), i, 2 * rank) + number(pads[i]);
    // Without dilation, only every stride-th tap can land on a given pixel.
    const bool dense = dilations[i] == 1;
    const Dim candidates = dense ? ceil_div(block[i], Dim(strides[i])) : block[i];
    Value k = along_axis(iota(builder, candidates), rank + i, 2 * rank);
    if (dense) k = k * step + map(Fn::mod, {pixel, step});
    const Value start = pixel - k * number(dilations[i]);
    for (const Value test : {less(k, number(block[i])), map(Fn::less_equal, {zero, start}),
                             less(start, number(count * strides[i])),
                             map(Fn::equal, {map(Fn::mod, {start, step}), zero})}) {
      covers = map(Fn::logical_and, {covers, test});
    }
    tap = tap * number(block[i]) + k;
    window = window * number(count) + start / step;
    windows = windows * count;
  }
  const Dim taps = product(block);
  Dims shape{x.shape()[0], x.shape()[1] / max(taps, 1)};
  const Value columns = reshape(fitted(x, {shape[0], shape[1] * taps, windows}, "the input"),
                                {shape[0], shape[1], taps * windows});
  const Value terms = builder.emit(ir::Gather{2}, {columns, tap * number(windows) + window});
  shape.insert(shape.end(), image.begin(), image.end());
  return reshape(reduce(Reduction::sum, select(covers, terms, builder.scalar(0, x.dtype())),
                        ir::axis_range(2 + rank, 2 + 2 * rank)),
                 shape);
}

/// Moves the elements `distance` places up the axis.
Value shifted(Value x, int64_t axis, Dim distance, double fill) {
  ir::Pad op{Dims(x.rank(), 0), Dims(x.rank(), 0)};
  op.before[axis] = distance;
  return slice(x.builder->emit(op, {x, x.builder->scalar(fill, x.dtype())}), axis, 0,
               x.shape()[axis]);
}

Value cumulate_along(const OnnxNode& node, Reduction kind, int64_t axis) {
  Value x = node.input(0);
  const Dim length = x.shape()[axis];
  if (product(x.shape()) == 0) return x;
  const auto oriented = [&](Value value) {
    return node.flag("reverse") ? slice(value, axis, length - 1, length, -1) : value;
  };
  x = oriented(x);
  if (node.flag("exclusive")) x = shifted(x, axis, 1, kind == Reduction::product ? 1 : 0);
  return oriented(node.builder().emit(ir::Cumulate{kind, axis}, {x}));
}

Value cumulate(const OnnxNode& node, Reduction kind) {
  const int64_t rank = node.input(0).rank();
  const Dims given = node.dims(1);
  if (given.size() != 1) fail("it takes one axis, not {}", given.size());
  if (given[0].is_constant() || rank == 0)
    return cumulate_along(node, kind, normalize_axis(given[0].constant_term(), rank));
  node.builder().require(Kind::at_most, -rank, given[0]);
  node.builder().require(Kind::at_most, given[0], rank - 1);
  // An axis that comes with the data chooses among the results for all axes.
  const Value axis = node.builder().dim_values({DType::int64, {}}, {(given[0] + rank) % rank});
  Value result = cumulate_along(node, kind, 0);
  for (int64_t i = 1; i < rank; ++i) {
    result =
        select(map(Fn::equal, {axis, size_value(axis, i)}), cumulate_along(node, kind, i), result);
  }
  return result;
}

/// No one offset keeps the powers of every prefix in range, so this joins spans that double.
Value log_cum_sum_exp(const OnnxNode& node) {
  constexpr int64_t kLongest = int64_t{1} << 28U;
  const Value x = node.input(0);
  const int64_t axis = node.axis(0, x.rank());
  const Dim length = x.shape()[axis];
  const int64_t most = length.range().high == kUnbounded ? kLongest : length.range().high;
  node.builder().require(Kind::at_most, length, most);
  Value y = cast(x, compute_type(x.dtype()));
  for (int64_t span = 1; span < most; span *= 2) {
    const Value earlier = shifted(y, axis, span, -std::numeric_limits<double>::infinity());
    const Value high = map(Fn::max, {y, earlier});
    const Value low = map(Fn::min, {y, earlier});
    // Equal infinities have no difference.
    const Value gap = select(map(Fn::equal, {low, high}), literal(y, 0), low - high);
    y = high + map(Fn::softplus, {gap});
  }
  return cast(y, x.dtype());
}

}  // namespace

OperatorTable scatter_operators() {
  return {
      {"Col2Im", col2im},
      {"CumProd", [](const OnnxNode& node) { return cumulate(node, Reduction::product); }},
      {"CumSum", [](const OnnxNode& node) { return cumulate(node, Reduction::sum); }},
      {"LogCumSumExp", log_cum_sum_exp},
      {"MaxUnpool", max_unpool},
      {"Scatter", scatter_elements},
      {"ScatterElements", scatter_elements},
      {"ScatterND", scatter_nd},
      {"TensorScatter", tensor_scatter},
  };
}

}  // namespace burnish::ops
