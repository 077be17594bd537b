// Reductions and softmax.
#include <algorithm>

#include "ops/run_time_axes.h"

namespace burnish::ops {
namespace {

using ir::map;
using Reducer = std::function<Value(Value, const Shape&)>;

Value sum(Value x, const Shape& axes) { return reduce(Reduction::sum, x, axes); }

Value drop_axes(Value x, const Shape& axes) {
  Dims kept;
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (std::ranges::count(axes, i) == 0) kept.push_back(x.shape()[i]);
  }
  return reshape(x, kept);
}

/// Each axis becomes a kept one and a reduced one, and the run gives one of the two the size 1.
Value reduce_run_time_axes(const Reducer& reducer, Value x, const Values& listed, bool keep) {
  using Repeats = AxisList::Repeats;
  ir::Builder& builder = *x.builder;
  const AxisList axes(builder, listed, x.rank(), keep ? Repeats::allowed : Repeats::refused);
  const Value one = scalar_of(builder, 1);
  Dims kept;
  Dims pairs;
  Shape reduced;
  for (int64_t i = 0; i < x.rank(); ++i) {
    const Dim size = x.shape()[i];
    const Value whole = scalar_of(builder, size);
    const bool usually = i + std::ssize(listed) >= x.rank();
    kept.push_back(
        axes.read_size(select(axes.contains(i), one, whole), usually ? 1 : size, max(size, 1)));
    pairs.push_back(kept.back());
    pairs.push_back(
        axes.read_size(select(axes.contains(i), whole, one), usually ? size : 1, max(size, 1)));
    reduced.push_back(2 * i + 1);
  }
  if (!keep) kept = axes.remove_from(x.shape());
  return reshape(cast(reducer(reshape(x, pairs), reduced), x.dtype()), kept);
}

Importer reduction(Reducer reducer) {
  return [reducer = std::move(reducer)](const OnnxNode& node) {
    const Value x = node.input(0);
    const bool keep = node.flag("keepdims", true);
    const Values listed = scalars(node, 1, "axes").value_or(Values{});
    if (!numbers_of(listed)) return reduce_run_time_axes(reducer, x, listed, keep);
    Shape axes = node.axes(1, x.rank()).value_or(Shape{});
    if (axes.empty() && !node.flag("noop_with_empty_axes")) axes = ir::axis_range(0, x.rank());
    std::ranges::sort(axes);
    axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
    const Value result = cast(reducer(x, axes), x.dtype());
    return keep ? result : drop_axes(result, axes);
  };
}

Importer reduction(Reduction kind) {
  return reduction([kind](Value x, const Shape& axes) { return reduce(kind, x, axes); });
}

Value as_real(Value x) { return is_float(x.dtype()) ? widen(x) : cast(x, DType::float64); }
Value sum_of_squares(Value x, const Shape& axes) { return sum(widen(x) * widen(x), axes); }
Value l1_norm(Value x, const Shape& axes) { return sum(map(Fn::abs, {x}), axes); }
Value l2_norm(Value x, const Shape& axes) {
  return map(Fn::sqrt, {sum_of_squares(as_real(x), axes)});
}
Value log_sum(Value x, const Shape& axes) { return map(Fn::log, {sum(as_real(x), axes)}); }

Value log_sum_exp(Value x, const Shape& axes) {
  x = as_real(x);
  const Value top = reduce(Reduction::max, x, axes);
  const Value shift = select(less(map(Fn::abs, {top}), literal(x, INFINITY)), top, literal(x, 0));
  return log_sum(map(Fn::exp, {x - shift}), axes) + shift;
}

Importer global_pool(Reduction kind) {
  return [kind](const OnnxNode& node) {
    return reduce(kind, node.input(0), ir::axis_range(2, node.input(0).rank()));
  };
}

/// The first or last position of the extreme along the axis. A NaN is the extreme.
Value find_extreme(Reduction kind, Value x, int64_t axis, bool last) {
  ir::Builder& builder = *x.builder;
  const Dim size = x.shape()[axis];
  Value found = map(Fn::equal, {x, reduce(kind, x, {axis})});
  if (is_float(x.dtype())) found = map(Fn::logical_or, {found, map(Fn::is_nan, {x})});
  const Value position = along_axis(iota(builder, size), axis, x.rank());
  return reduce(last ? Reduction::max : Reduction::min,
                select(found, position, scalar_of(builder, last ? 0 : size - 1)), {axis});
}

Importer position_of(Reduction kind) {
  return [kind](const OnnxNode& node) {
    const int64_t axis = node.axis(0, node.input(0).rank());
    Dims others = node.input(0).shape();
    const Dim size = std::exchange(others[axis], 1);
    node.builder().require(ir::Constraint::Kind::at_most, min(product(others), 1), size);
    const Value found = find_extreme(kind, node.input(0), axis, node.flag("select_last_index"));
    return node.flag("keepdims", true) ? found : drop_axes(found, {axis});
  };
}

Value hardmax(Value x, int64_t axis) {
  const Value position = along_axis(iota(*x.builder, x.shape()[axis]), axis, x.rank());
  return cast(map(Fn::equal, {position, find_extreme(Reduction::max, x, axis, false)}), x.dtype());
}

/// Before opset 13, the axes from `axis` on count as one.
Importer along_one_axis(Value (*function)(Value, int64_t)) {
  return [function](const OnnxNode& node) {
    const Value x = node.input(0);
    if (node.opset() >= 13) return function(x, node.axis(-1, x.rank()));
    const int64_t axis = node.axis(1, x.rank());
    Dims flat(x.shape().begin(), x.shape().begin() + axis);
    flat.push_back(product({x.shape().begin() + axis, x.shape().end()}));
    return reshape(function(reshape(x, flat), axis), x.shape());
  };
}

Value softmax(Value x, int64_t axis) { return x.builder->emit(ir::Softmax{axis}, {x}); }

Value log_softmax(Value x, int64_t axis) {
  const Value shifted = widen(x) - reduce(Reduction::max, widen(x), {axis});
  // The maximum's own term, 1, would swallow the small ones, so it joins them only in log(1 +
  // rest).
  const Value is_top = map(Fn::equal, {shifted, literal(x, 0)});
  const Value ties = sum(cast(is_top, shifted.dtype()), {axis}) - 1;
  const Value rest = sum(select(is_top, literal(x, 0), map(Fn::exp, {shifted})), {axis}) + ties;
  return cast(shifted - map(Fn::softplus, {map(Fn::log, {rest})}), x.dtype());
}

}  // namespace

OperatorTable reduction_operators() {
  return {
      {"GlobalAveragePool", global_pool(Reduction::mean)},
      {"GlobalMaxPool", global_pool(Reduction::max)},
      {"ArgMax", position_of(Reduction::max)},
      {"ArgMin", position_of(Reduction::min)},
      {"Hardmax", along_one_axis(hardmax)},
      {"LogSoftmax", along_one_axis(log_softmax)},
      {"ReduceL1", reduction(l1_norm)},
      {"ReduceL2", reduction(l2_norm)},
      {"ReduceLogSum", reduction(log_sum)},
      {"ReduceLogSumExp", reduction(log_sum_exp)},
      {"ReduceMax", reduction(Reduction::max)},
      {"ReduceMean", reduction(Reduction::mean)},
      {"ReduceMin", reduction(Reduction::min)},
      {"ReduceProd", reduction(Reduction::product)},
      {"ReduceSum", reduction(Reduction::sum)},
      {"ReduceSumSquare", reduction(sum_of_squares)},
      {"Softmax", along_one_axis(softmax)},
  };
}

}  // namespace burnish::ops
