#include "kernel/integer_products.h"

#include <algorithm>

#include "core/narrow.h"
#include "core/tensor.h"
#include "ir/functions.h"
#include "ir/rewrite.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Value;

/// float32 holds every integer up to this.
constexpr double kExactLimit = 1 << 24;
/// Parts that are multiples of this keep the rows of their operands aligned.
constexpr int64_t kDepthStep = 32;
constexpr int64_t kMostParts = 256;

bool is_integer_product(const ir::Node& node) {
  return node.is<ir::MatMul, ir::Conv>() && node.type.dtype == DType::int32;
}

/// The values of a constant, of a widened 8-bit integer, or of the difference of two of those.
std::optional<FiniteRange> range_of(Value x, bool may_subtract = true) {
  while (x.node().is<ir::Reshape, ir::Transpose, ir::Broadcast, ir::Slice>()) x = x.operand(0);
  if (x.node().is(Fn::cast)) {
    const DType from = x.operand(0).dtype();
    if (from == DType::int8 || from == DType::uint8) return finite_range(from);
  } else if (x.node().is(Fn::sub) && may_subtract) {
    const std::optional<FiniteRange> a = range_of(x.operand(0), false);
    const std::optional<FiniteRange> b = range_of(x.operand(1), false);
    if (a && b) return FiniteRange{a->low - b->high, a->high - b->low};
  } else if (const std::optional<Tensor> tensor = constant_of(x); tensor && tensor->size() > 0) {
    const auto* values = tensor->data<std::int32_t>();
    const auto [least, most] = std::minmax_element(values, values + tensor->size());
    return FiniteRange{static_cast<double>(*least), static_cast<double>(*most)};
  }
  return std::nullopt;
}

/// How many products of their elements float32 can sum exactly.
int64_t exact_depth(Value a, Value b) {
  double largest = 1;
  for (const Value operand : {a, b}) {
    const std::optional<FiniteRange> range = range_of(operand);
    if (!range) return 0;
    largest *= std::max({-range->low, range->high, 1.0});
  }
  return static_cast<int64_t>(kExactLimit / largest) / kDepthStep * kDepthStep;
}

Value as_float(Value x) { return cast(x, DType::float32); }

std::optional<Value> matmul_in_parts(Value a, Value b, int64_t longest) {
  const Dim depth = a.shape().back();
  const int64_t most = depth.range().high;
  if (most <= longest) return cast(matmul(as_float(a), as_float(b)), DType::int32);
  if (!depth.is_constant() || most > longest * kMostParts) return std::nullopt;
  const int64_t step = round_up(ceil_div(most, ceil_div(most, longest)), kDepthStep);
  Value total = a.builder->scalar(0, DType::int32);
  for (int64_t start = 0; start < most; start += step) {
    const int64_t size = std::min(step, most - start);
    const Value part = matmul(as_float(slice(a, a.rank() - 1, start, size)),
                              as_float(slice(b, b.rank() - 2, start, size)));
    total = total + cast(part, DType::int32);
  }
  return total;
}

/// As matrix products, since a library may take a convolution through a transform that rounds.
std::optional<Value> conv_in_parts(Value x, Value w, const ir::Conv& op, const Dims& shape,
                                   int64_t longest) {
  ir::Builder& builder = *x.builder;
  const Dim depth = product({w.shape().begin() + 1, w.shape().end()});
  if (op.groups > 1 && w.shape()[1] == 1 && depth.range().high <= longest) {
    return cast(builder.emit(op, {as_float(x), as_float(w)}), DType::int32);
  }
  const auto rank = static_cast<int64_t>(op.sliding.rank());
  const Value windows =
      builder.emit(ir::Window{op.sliding}, {as_float(x), builder.scalar(0, DType::float32)});
  // From [image, group, channel, positions, window] to [group, image, positions, channel, window].
  Dims grouped = windows.shape();
  grouped[1] = w.shape()[1];
  grouped.insert(grouped.begin() + 1, op.groups);
  Shape order = ir::axis_range(0, 3 + 2 * rank);
  std::swap(order[0], order[1]);
  std::rotate(order.begin() + 2, order.begin() + 3, order.begin() + 3 + rank);
  const Dim pixels = product({shape.begin() + 2, shape.end()});
  const Dim filters = shape[1] / op.groups;
  const std::optional<Value> sums = matmul_in_parts(
      reshape(transpose(reshape(windows, grouped), order), {op.groups, shape[0] * pixels, depth}),
      swap_last_axes(reshape(w, {op.groups, filters, depth})), longest);
  if (!sums) return std::nullopt;
  return reshape(transpose(reshape(*sums, {op.groups, shape[0], pixels, filters}), {1, 0, 3, 2}),
                 shape);
}

std::optional<Value> replace_product(ir::Rewriter& graph, ir::NodeId id) {
  const ir::Node& node = graph.old()[id];
  if (!is_integer_product(node)) return std::nullopt;
  const ir::Values in = graph.operands(id);
  const int64_t longest = exact_depth(in[0], in[1]);
  if (longest == 0) return std::nullopt;
  const auto* conv = node.as<ir::Conv>();
  return conv != nullptr ? conv_in_parts(in[0], in[1], *conv, node.type.shape, longest)
                         : matmul_in_parts(in[0], in[1], longest);
}

}  // namespace

ir::Graph float_integer_products(const ir::Graph& graph) {
  const bool any = std::ranges::any_of(graph.nodes, is_integer_product);
  return any ? ir::Rewriter::run(graph, replace_product) : graph;
}

}  // namespace burnish::kernel
