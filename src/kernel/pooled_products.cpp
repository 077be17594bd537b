#include <algorithm>

#include "ir/functions.h"
#include "ir/rewrite.h"
#include "kernel/merge_steps.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Node;
using ir::NodeId;
using ir::Reduction;
using ir::Value;

bool is_global_mean(const Node& node) {
  const auto* op = node.as<ir::Reduce>();
  return op != nullptr && op->kind == Reduction::mean && node.type.rank() >= 4 &&
         op->axes == ir::axis_range(2, node.type.rank());
}

/// Whether it multiplies a few vectors by constant weights, and is too small to need tensor cores.
bool is_tiny_product(const ir::Graph& graph, const Node& node) {
  constexpr int64_t kMostRows = 4;
  constexpr int64_t kMostTerms = 4 << 20U;
  if (!node.is<ir::Conv, ir::MatMul>() ||
      compute_type(graph.operand(node, 0).type.dtype) != DType::float32 ||
      !graph.operand(node, 1).is<ir::Constant>())
    return false;
  const Dims& x = graph.operand(node, 0).type.shape;
  const Dims& w = graph.operand(node, 1).type.shape;
  const auto* conv = node.as<ir::Conv>();
  const bool takes_vectors =
      conv == nullptr ? x.size() == 2 && w.size() == 2
                      : conv->groups == 1 && product(w) == w[0] * w[1] &&
                            product(x) == x[0] * x[1] && product(node.type.shape) == x[0] * w[0] &&
                            conv->sliding.before == Dims(conv->sliding.rank(), 0);
  return takes_vectors && x[1].is_constant() && product(w) != 0 && x[0].range().high <= kMostRows &&
         (x[0] * product(w)).range().high <= kMostTerms;
}

/// For each node, whether it is a global mean or follows from one by pointwise work and tiny
/// products.
std::vector<bool> find_pooled(const ir::Graph& graph) {
  std::vector<bool> pooled(graph.nodes.size());
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph[id];
    const auto passes_on = [&](NodeId operand) {
      return pooled[operand] && product(graph[operand].type.shape) == product(node.type.shape);
    };
    pooled[id] = is_global_mean(node) ||
                 (node.is<ir::Map, ir::Reshape>() && std::ranges::any_of(node.inputs, passes_on)) ||
                 (node.is_anchor() && pooled[node.inputs[0]] && is_tiny_product(graph, node));
  }
  return pooled;
}

bool has_bands(const ir::Type& image) {
  return compute_type(image.dtype) == DType::float32 &&
         ir::is_static({image.shape.begin() + 1, image.shape.end()}) && product(image.shape) != 0;
}

/// Whether pointwise work alone lies between a depthwise convolution and the value.
bool follows_depthwise(const ir::Graph& graph, NodeId id) {
  const Dims& shape = graph[id].type.shape;
  const auto is_whole = [&](NodeId operand) { return graph[operand].type.shape == shape; };
  while (graph[id].is<ir::Map>() && std::ranges::any_of(graph[id].inputs, is_whole))
    id = *std::ranges::find_if(graph[id].inputs, is_whole);
  const auto* conv = graph[id].as<ir::Conv>();
  return conv != nullptr && conv->groups > 1 && shape[1] == conv->groups;
}

/// If only this reader takes the value, and it is a global mean over static sizes: that mean.
std::optional<NodeId> own_mean(const ir::Rewriter& rewriter, NodeId id) {
  const ir::Graph& graph = rewriter.old();
  const Dims& vectors = graph[id].type.shape;
  for (; rewriter.uses().single(id); id = graph[id].inputs[0]) {
    const Node& node = graph[id];
    if (compute_type(node.type.dtype) != DType::float32) break;
    if (is_global_mean(node)) {
      const ir::Type& image = graph.operand(node, 0).type;
      const bool fits =
          has_bands(image) && image.shape[0] == vectors[0] && image.shape[1] == vectors[1];
      return fits ? std::optional(id) : std::nullopt;
    }
    if (!node.is<ir::Reshape>() && !node.is(Fn::cast)) break;
  }
  return std::nullopt;
}

/// [image, band, channel]: each band of whole lines' share of the mean. A band is
/// short enough for the kernel that makes the image to sum it up.
Value band_means(Value x) {
  const Dims& shape = x.shape();
  const int64_t lines = product({shape.begin() + 2, shape.end() - 1}).value();
  const int64_t width = shape.back().value();
  int64_t height = std::max<int64_t>(kLongestBand / width, 1);
  while (lines % height != 0) --height;
  const Dims bands{shape[0], shape[1], lines / height, height * width};
  const Value sums = reduce(Reduction::sum, widen(reshape(x, bands)), {3});
  const Value means = sums * (1.0 / static_cast<double>(lines * width));
  return stored(transpose(reshape(means, {shape[0], shape[1], bands[2]}), {0, 2, 1}));
}

Value as_reduction(ir::Rewriter& rewriter, const Node& node) {
  constexpr int64_t kMostRepeatedTerms = 1 << 20U;
  constexpr int64_t kShortSum = 64;
  const Dims& vectors = rewriter.old().operand(node, 0).type.shape;
  const Dim rows = vectors[0];
  const Dim depth = vectors[1];
  const Dim columns = node.type.shape[1];
  const Value weights = node.is<ir::Conv>() ? reshape(rewriter[node.inputs[1]], {columns, depth})
                                            : swap_last_axes(rewriter[node.inputs[1]]);
  const auto sum = [&](Value a, Value b, const Shape& axes) {
    const Value total = reduce(Reduction::sum, ir::map(Fn::mul, DType::float32, {a, b}), axes);
    return reshape(ir::map(Fn::mul, node.type.dtype, {total, literal(total, 1)}), node.type.shape);
  };
  if (const std::optional<NodeId> mean = own_mean(rewriter, node.inputs[0])) {
    const Value bands = band_means(rewriter[rewriter.old()[*mean].inputs[0]]);
    const Dim count = bands.shape()[1];
    if ((count * depth * columns).value() <= kMostRepeatedTerms) {
      return sum(reshape(bands, {rows, 1, count, depth}), reshape(weights, {1, columns, 1, depth}),
                 {2, 3});
    }
  }
  const Value x = stored(rewriter[node.inputs[0]]);
  // Threads lie along the longer axis of the weights.
  if (depth.value() <= kShortSum && depth.value() < columns.value()) {
    return sum(reshape(x, {rows, depth, 1}), reshape(swap_last_axes(weights), {1, depth, columns}),
               {1});
  }
  return sum(reshape(x, {rows, 1, depth}), reshape(weights, {1, columns, depth}), {2});
}

}  // namespace

ir::Graph reduce_pooled_products(ir::Graph graph) {
  if (std::ranges::none_of(graph.nodes, is_global_mean)) return graph;
  const std::vector<bool> pooled = find_pooled(graph);
  return ir::Rewriter::run(graph, [&](ir::Rewriter& rewriter, NodeId id) -> std::optional<Value> {
    const Node& node = graph[id];
    if (pooled[id] && node.is_anchor()) return as_reduction(rewriter, node);
    if (!is_global_mean(node)) return std::nullopt;
    const ir::Type& image = graph.operand(node, 0).type;
    if (!has_bands(image) || !follows_depthwise(graph, node.inputs[0]) ||
        image.shape.back().value() > kLongestBand ||
        product({image.shape.begin() + 2, image.shape.end()}).value() <= kLongestBand)
      return std::nullopt;
    const Value mean = reduce(Reduction::sum, band_means(rewriter[node.inputs[0]]), {1});
    return reshape(cast(mean, node.type.dtype), node.type.shape);
  });
}

}  // namespace burnish::kernel
