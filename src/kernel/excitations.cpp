// Squeeze-and-excite on a processor whose cores each hold some lines of the image in their caches.
#include <algorithm>

#include "ir/functions.h"
#include "ir/rewrite.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::Node;
using ir::NodeId;
using ir::Value;

bool is_large_image(const ir::Type& type) {
  constexpr int64_t kLeastElements = 1 << 16U;
  return type.dtype == DType::float32 && type.rank() >= 4 && ir::is_static(type.shape) &&
         type.shape[0] == 1 && product(type.shape).value() >= kLeastElements;
}

/// Sums bands of lines first. Threads would otherwise share out the channels, and each read all
/// the others' lines.
std::optional<Value> mean_by_bands(ir::Rewriter& rewriter, const Node& node) {
  constexpr int64_t kMostBands = 16;
  constexpr int64_t kLeastBandPixels = 64;
  const ir::Type& image = rewriter.old().operand(node, 0).type;
  const ir::Reduce& op = *node.as<ir::Reduce>();
  if (op.kind != ir::Reduction::mean || !is_large_image(image) ||
      op.axes != ir::axis_range(2, image.rank()))
    return std::nullopt;
  const Dims& shape = image.shape;
  const int64_t pixels = product({shape.begin() + 2, shape.end()}).value();
  int64_t bands = std::min(kMostBands, pixels / kLeastBandPixels);
  while (bands > 1 && shape[2].value() % bands != 0) --bands;
  if (bands <= 1) return std::nullopt;
  const Value x = reshape(rewriter[node.inputs[0]], {1, shape[1], bands, pixels / bands});
  const Value means = stored(transpose(reduce(op.kind, x, {3}), {0, 2, 3, 1}));
  return reshape(reduce(op.kind, means, {1}), node.type.shape);
}

/// Scales a convolution's weights in place of its input's channels, if they are far fewer.
std::optional<Value> scale_weights(ir::Rewriter& rewriter, const Node& node) {
  constexpr int64_t kLeastSaving = 8;
  const ir::Graph& graph = rewriter.old();
  const Node& scaled = graph.operand(node, 0);
  const Node& weights = graph.operand(node, 1);
  // Winograd's method and the stems need weights that are constant.
  if (!scaled.is(ir::Fn::mul) || !rewriter.uses().single(node.inputs[0]) ||
      !is_large_image(scaled.type) || !weights.is<ir::Constant>() ||
      product(weights.type.shape) != node.type.shape[1] * scaled.type.shape[1] ||
      node.as<ir::Conv>()->groups != 1 ||
      kLeastSaving * product(weights.type.shape).value() > product(scaled.type.shape).value())
    return std::nullopt;
  Dims channels(scaled.type.rank(), 1);
  channels[1] = scaled.type.shape[1];
  for (const int side : {0, 1}) {
    const NodeId x = scaled.inputs[side];
    const NodeId scale = scaled.inputs[1 - side];
    if (graph[x].type != scaled.type || graph[scale].type != ir::Type{DType::float32, channels})
      continue;
    return rewriter.builder().emit(node.op,
                                   {rewriter[x], rewriter[node.inputs[1]] * rewriter[scale]});
  }
  return std::nullopt;
}

}  // namespace

ir::Graph localize_excitations(ir::Graph graph) {
  if (std::ranges::none_of(graph.nodes, &Node::is<ir::Conv>)) return graph;
  return ir::Rewriter::run(graph, [&](ir::Rewriter& rewriter, NodeId id) -> std::optional<Value> {
    if (graph[id].is<ir::Reduce>()) return mean_by_bands(rewriter, graph[id]);
    return graph[id].is<ir::Conv>() ? scale_weights(rewriter, graph[id]) : std::nullopt;
  });
}

}  // namespace burnish::kernel
