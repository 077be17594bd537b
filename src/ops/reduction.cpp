// Reductions and softmax.
#include <algorithm>

#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using ir::map;
using Reducer = std::function<Value(Value, const Shape&)>;

Value widened(Value x) { return cast(x, compute_type(x.dtype())); }
Value sum(Value x, const Shape& axes) { return reduce(Reduction::sum, x, axes); }

Importer reduction(Reducer reducer) {
  return [reducer = std::move(reducer)](const OnnxNode& node) {
    const Value x = node.input(0);
    Shape axes = node.axes(1, x.rank()).value_or(Shape{});
    if (axes.empty() && !node.flag("noop_with_empty_axes")) axes = ir::axis_range(0, x.rank());
    std::ranges::sort(axes);
    axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
    const Value result = cast(reducer(x, axes), x.dtype());
    if (node.flag("keepdims", true)) return result;
    Dims kept;
    for (int64_t i = 0; i < x.rank(); ++i) {
      if (!std::ranges::binary_search(axes, i)) kept.push_back(x.shape()[i]);
    }
    return reshape(result, kept);
  };
}

Importer reduction(Reduction kind) {
  return reduction([kind](Value x, const Shape& axes) { return reduce(kind, x, axes); });
}

Value as_real(Value x) { return is_float(x.dtype()) ? widened(x) : cast(x, DType::float64); }
Value sum_of_squares(Value x, const Shape& axes) { return sum(widened(x) * widened(x), axes); }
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
  const Value shifted = widened(x) - reduce(Reduction::max, widened(x), {axis});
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
