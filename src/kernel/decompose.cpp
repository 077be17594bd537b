#include "ir/functions.h"
#include "ir/key_counts.h"
#include "ir/rewrite.h"
#include "kernel/integer_products.h"
#include "kernel/prepare.h"
#include "kernel/stems.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::map;
using ir::Reduction;
using ir::Value;
using ir::Values;

/// Attention kernels keep a query's whole result in registers.
constexpr int64_t kWidestHead = 256;
/// Of a CPU, in floats.
constexpr int64_t kWidestVector = 16;

bool is_accelerated(DType dtype) { return compute_type(dtype) == DType::float32; }
Value widened(Value x) { return cast(x, compute_type(x.dtype())); }

Value softmax(Value x, int64_t axis) {
  const Value wide = widened(x);
  const Value powers = map(Fn::exp, {wide - reduce(Reduction::max, wide, {axis})});
  const Value total = reduce(Reduction::sum, powers, {axis});
  return map(Fn::mul, x.dtype(), {powers, literal(total, 1) / total});
}

Value norm(Value x, const ir::Norm& op) {
  Value wide = widened(x);
  if (op.center) wide = wide - reduce(Reduction::mean, wide, op.axes);
  const Value variance = reduce(Reduction::mean, wide * wide, op.axes);
  return map(Fn::mul, x.dtype(), {wide, map(Fn::rsqrt, {variance + op.epsilon})});
}

Value window(Value x, const ir::Sliding& sliding, Scalar fill) {
  const Tensor scalar(x.dtype(), {});
  write_scalar(x.dtype(), scalar.data(), 0, fill);
  return x.builder->emit(ir::Window{sliding}, {x, x.builder->constant(scalar)});
}

Value pool(Value x, const ir::Pool& op, const Dims& shape) {
  const Value windows = window(x, op.sliding, identity(op.kind, x.dtype()));
  const Shape axes = ir::axis_range(x.rank(), windows.rank());
  const Dims none(op.sliding.rank(), 0);
  if (op.kind != Reduction::mean || (op.sliding.before == none && op.sliding.after == none)) {
    return reshape(reduce(op.kind, windows, axes), shape);
  }
  const Value inside = window(broadcast(literal(x, 1), x.shape()), op.sliding, {});
  const Values sums{reduce(Reduction::sum, widened(windows), axes),
                    reduce(Reduction::sum, inside, axes)};
  return reshape(map(Fn::div, x.dtype(), sums), shape);
}

Value sum_of_products(Value a, Value b, const Shape& axes, const Dims& shape) {
  const Value products = map(Fn::mul, compute_type(a.dtype()), {a, b});
  return reshape(map(Fn::mul, a.dtype(), {reduce(Reduction::sum, products, axes), literal(a, 1)}),
                 shape);
}

Value with_axis(Value x, int64_t position) {
  Dims shape = x.shape();
  shape.insert(shape.begin() + position, 1);
  return reshape(x, shape);
}

Value matmul_by_reduction(Value a, Value b) {
  Dims shape = a.shape();
  shape.back() = b.shape().back();
  if (a.shape().back() == 0) return broadcast(a.builder->scalar(0, a.dtype()), shape);
  return sum_of_products(with_axis(a, a.rank()), with_axis(b, b.rank() - 2), {a.rank() - 1}, shape);
}

/// Both operands are viewed as [image, group, filter, channel, positions, window].
Value conv_by_reduction(Value x, Value w, const ir::Conv& op, const Dims& shape) {
  const auto rank = static_cast<int64_t>(op.sliding.rank());
  const Value windows = window(x, op.sliding, {});
  Dims left{shape[0], op.groups, 1, w.shape()[1]};
  left.insert(left.end(), windows.shape().begin() + 2, windows.shape().end());
  Dims right{1, op.groups, shape[1] / op.groups, w.shape()[1]};
  right.insert(right.end(), rank, 1);
  right.insert(right.end(), w.shape().begin() + 2, w.shape().end());
  Shape axes = ir::axis_range(4 + rank, 4 + 2 * rank);
  axes.insert(axes.begin(), 3);
  return sum_of_products(reshape(windows, left), reshape(w, right), axes, shape);
}

bool has_bias(const Values& in, const ir::Attention& op) {
  return in.size() == (op.key_counts ? 5 : 4);
}

Value attention_by_products(const Values& in, const ir::Attention& op) {
  const auto per_query_head = [&](Value x) {
    const Dims& from = x.shape();
    const Dim heads = in[0].shape()[1];
    const Value repeated =
        broadcast(with_axis(x, 2), {from[0], from[1], heads / from[1], from[2], from[3]});
    return reshape(repeated, {from[0], heads, from[2], from[3]});
  };
  const auto times = [](Value a, Value b) {
    return is_accelerated(a.dtype()) ? matmul(a, b) : matmul_by_reduction(a, b);
  };
  // Unscaled scores can overflow a 16-bit float.
  Value scores = times(widened(in[0]), swap_last_axes(per_query_head(widened(in[1])))) * op.scale;
  if (has_bias(in, op)) scores = scores + cast(in[3], scores.dtype());
  if (op.key_counts) scores = mask_scores(scores, in.back(), -INFINITY);
  Value weights = softmax(scores, 3);
  if (op.zero_masked_rows)
    weights = select(map(Fn::is_nan, {weights}), literal(weights, 0), weights);
  if (op.key_counts) weights = mask_scores(weights, in.back(), 0);
  const Value values = op.key_counts ? mask_values(in[2], in.back()) : in[2];
  return times(cast(weights, values.dtype()), per_query_head(values));
}

bool has_attention_kernel(const Values& in, const ir::Attention& op) {
  const auto fits = [](Dim width) {
    return width.is_constant() && width.value() > 0 && width.value() <= kWidestHead;
  };
  return is_accelerated(in[0].dtype()) && (!has_bias(in, op) || is_accelerated(in[3].dtype())) &&
         fits(in[0].shape()[3]) && fits(in[2].shape()[3]) && in[1].shape()[2] != 0;
}

std::optional<Value> decompose_node(ir::Rewriter& graph, ir::NodeId id, const Target& target) {
  const ir::Node& node = graph.old()[id];
  if (!node.is_anchor() && !node.is<ir::Softmax, ir::Norm, ir::Pool>()) return std::nullopt;
  if (node.is<ir::PackedMatMul>()) return std::nullopt;
  const Values in = graph.operands(id);
  if (const auto* op = node.as<ir::Softmax>()) return softmax(in[0], op->axis);
  if (const auto* op = node.as<ir::Norm>()) return norm(in[0], *op);
  if (const auto* op = node.as<ir::Pool>()) return pool(in[0], *op, node.type.shape);
  if (const auto* op = node.as<ir::Attention>()) {
    return has_attention_kernel(in, *op) ? std::nullopt
                                         : std::optional(attention_by_products(in, *op));
  }
  if (const auto* op = node.as<ir::Conv>()) {
    const bool depthwise = op->groups > 1 && in[1].shape()[1] == 1;
    // The CPU has a routine for fixed filters, one to a channel, whose channels fill its vectors.
    const bool slides = !target.vector_operands && op->groups >= kWidestVector &&
                        in[1].shape()[0] == op->groups &&
                        graph.old().operand(node, 1).is<ir::Constant>();
    if (is_accelerated(node.type.dtype) && (!depthwise || slides)) return std::nullopt;
    return conv_by_reduction(in[0], in[1], *op, node.type.shape);
  }
  if (is_accelerated(node.type.dtype) && in[0].shape().back() != 0) return std::nullopt;
  return matmul_by_reduction(in[0], in[1]);
}

}  // namespace

ir::Graph decompose(const ir::Graph& graph, const Target& target) {
  const auto rule = [&](ir::Rewriter& rewriter, ir::NodeId id) -> std::optional<Value> {
    if (target.has_stems && is_stem_pool(rewriter.old(), rewriter.uses(), rewriter.old()[id]))
      return std::nullopt;
    return decompose_node(rewriter, id, target);
  };
  return ir::Rewriter::run(float_integer_products(graph), rule);
}

}  // namespace burnish::kernel
