// Reductions over sliding windows.
#include <algorithm>

#include "core/tensor.h"
#include "ops/sliding.h"

namespace burnish::ops {
namespace {

using ir::map;

Value scalar_of(ir::Builder& builder, DType dtype, Scalar value) {
  return builder.constant(filled(dtype, {}, value));
}

ir::Sliding read_window(const OnnxNode& node) {
  return read_sliding(node, node.input(0).shape(), node.attribute<Shape>("kernel_shape"));
}

/// The padding that ceil_mode adds. It is never counted, and no window may start inside padding.
Dims overhang(const OnnxNode& node, const ir::Sliding& sliding) {
  Dims extra(sliding.rank(), 0);
  for (size_t i = 0; i < extra.size() && node.flag("ceil_mode"); ++i) {
    const Dim input = node.input(0).shape()[i + 2];
    const Dim reach = Dim(sliding.dilation[i]) * (sliding.size[i] - 1) + 1;
    if ((input + sliding.before[i] + sliding.after[i] - reach) % sliding.step[i] != 0)
      extra[i] = min(sliding.step[i] - 1, max(reach - 1 - sliding.after[i], 0));
  }
  return extra;
}

ir::Sliding extended(ir::Sliding sliding, const Dims& extra) {
  for (size_t i = 0; i < extra.size(); ++i) sliding.after[i] = sliding.after[i] + extra[i];
  return sliding;
}

ir::Sliding whole_window(const OnnxNode& node) {
  const ir::Sliding sliding = read_window(node);
  return extended(sliding, overhang(node, sliding));
}

Value pool(Reduction kind, Value x, const ir::Sliding& sliding) {
  return require_positions(x.builder->emit(ir::Pool{kind, sliding}, {x}));
}

Value average_pool(const OnnxNode& node) {
  if (!node.flag("count_include_pad"))
    return pool(Reduction::mean, node.input(0), whole_window(node));
  ir::Sliding sliding = read_window(node);
  const Dims extra = overhang(node, sliding);
  const auto with_leading = [](Dims amounts) {
    amounts.insert(amounts.begin(), 2, 0);
    return amounts;
  };
  const Value padded =
      pad_with_zeros(node.input(0), with_leading(sliding.before), with_leading(sliding.after));
  sliding.before = Dims(sliding.rank(), 0);
  sliding.after = extra;
  return pool(Reduction::mean, padded, sliding);
}

/// The row-major place in its plane of the first element of each window that equals `largest`.
Value first_match(Value x, Value largest, const ir::Sliding& sliding) {
  ir::Builder& builder = *x.builder;
  const Dims plane(x.shape().begin() + 2, x.shape().end());
  const Value nowhere = builder.dim_values({DType::int64, {}}, {product(plane)});
  const Value places =
      builder.emit(ir::Window{sliding}, {reshape(iota(builder, product(plane)), plane), nowhere});
  const Value windows = builder.emit(ir::Window{sliding},
                                     {x, scalar_of(builder, x.dtype(), lowest_value(x.dtype()))});
  Dims shape = largest.shape();
  shape.resize(windows.rank(), 1);
  Value matches = map(Fn::equal, {windows, reshape(largest, shape)});
  if (is_float(x.dtype())) matches = map(Fn::logical_or, {matches, map(Fn::is_nan, {windows})});
  const Value first = reduce(Reduction::min, select(matches, places, nowhere),
                             ir::axis_range(x.rank(), windows.rank()));
  return reshape(first, largest.shape());
}

Value column_major(Value place, const Dims& plane) {
  Value result = literal(place, 0);
  for (size_t i = plane.size(); i-- > 0;) {
    const Value size = size_value(place, plane[i]);
    result = result * size + map(Fn::mod, {place, size});
    place = place / size;
  }
  return result;
}

Outputs max_pool(const OnnxNode& node) {
  const Value x = node.input(0);
  const ir::Sliding sliding = whole_window(node);
  const Value y = pool(Reduction::max, x, sliding);
  if (!node.has_output(1)) return y;
  const Dims plane(x.shape().begin() + 2, x.shape().end());
  Value place = first_match(x, y, sliding);
  if (node.flag("storage_order")) place = column_major(place, plane);
  Dims planes{x.shape()[0], x.shape()[1]};
  planes.resize(x.rank(), 1);
  const Value number = reshape(iota(node.builder(), product(planes)), planes);
  return Values{y, number * size_value(place, product(plane)) + place};
}

/// The p-norm of the elements that `sum` adds up.
template <class Sum>
Value lp_norm(const OnnxNode& node, const Sum& sum) {
  const double p = node.opset() < 2 ? node.real("p", 2) : static_cast<double>(node.integer("p", 2));
  if (p <= 0) fail("its p is {}, but must be positive", p);
  const Value x = widen(node.input(0));
  const Value powers = p == 2 ? x * x : map(Fn::pow, {map(Fn::abs, {x}), literal(x, p)});
  const Value total = sum(powers);
  return cast(p == 2 ? map(Fn::sqrt, {total}) : map(Fn::pow, {total, literal(x, 1 / p)}),
              node.input(0).dtype());
}

Value lp_pool(const OnnxNode& node) {
  return lp_norm(node, [&](Value x) { return pool(Reduction::sum, x, whole_window(node)); });
}

Value global_lp_pool(const OnnxNode& node) {
  return lp_norm(node,
                 [](Value x) { return reduce(Reduction::sum, x, ir::axis_range(2, x.rank())); });
}

Value local_response_norm(const OnnxNode& node) {
  const Value x = widen(node.input(0));
  const int64_t size = node.attribute<int64_t>("size");
  if (x.rank() < 2) fail("its input has the shape {}, with no channels", to_string(x.shape()));
  if (size < 1) fail("its size is {}, but must be at least 1", size);
  const Shape ones(x.rank() - 1, 1);
  ir::Sliding channels{ones, ones, ones, Dims(ones.size(), 0), Dims(ones.size(), 0)};
  channels.size[0] = size;
  channels.before[0] = (size - 1) / 2;
  channels.after[0] = size / 2;
  const Value squares = node.builder().emit(ir::Pool{Reduction::sum, channels}, {x * x});
  const Value base =
      squares * (node.real("alpha", 1e-4F) / static_cast<double>(size)) + node.real("bias", 1);
  const double beta = node.real("beta", 0.75);
  // Nearly every model has this exponent, and two roots cost far less than a power.
  const Value root = map(Fn::rsqrt, {base});
  const Value scale =
      beta == 0.75 ? root * map(Fn::sqrt, {root}) : map(Fn::pow, {base, literal(base, -beta)});
  return cast(x * scale, node.input(0).dtype());
}

}  // namespace

OperatorTable pooling_operators() {
  return {
      {"AveragePool", average_pool}, {"GlobalLpPool", global_lp_pool},
      {"LRN", local_response_norm},  {"LpPool", lp_pool},
      {"MaxPool", max_pool},
  };
}

}  // namespace burnish::ops
