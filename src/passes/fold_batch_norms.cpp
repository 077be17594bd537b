#include <algorithm>
#include <map>

#include "ir/functions.h"
#include "ir/origin.h"
#include "ir/rewrite.h"
#include "passes/constants.h"
#include "passes/passes.h"

namespace burnish::passes {
namespace {

using namespace ir;

/// Scales that are all below this would push the weights out of float16's range.
constexpr double kLeastScale = 0x1p-10;
/// Adding this much and taking it off again is a way to round, which folding would undo.
constexpr double kRoundingShift = 0x1p22;

struct Link {
  NodeId node = 0;
  NodeId constant = 0;
};

/// A layer, and the per-channel arithmetic that alone reads it.
struct Chain {
  NodeId anchor = 0;
  std::vector<Link> links;
};

std::optional<Link> next_link(const Graph& graph, const Uses& uses, NodeId id, const Node& anchor) {
  if (!uses.single(id)) return std::nullopt;
  const NodeId reader = uses.consumers(id)[0];
  const Node& node = graph[reader];
  const bool comes_first = node.inputs[0] == id;
  const bool is_affine = node.is(Fn::add) || node.is(Fn::mul) ||
                         (comes_first && (node.is(Fn::sub) || node.is(Fn::div)));
  if (!is_affine || node.type != anchor.type) return std::nullopt;
  const NodeId other = node.inputs[comes_first ? 1 : 0];
  return is_per_channel(graph[other], anchor) ? std::optional(Link{reader, other}) : std::nullopt;
}

/// By last node. A layer with only a bias has nothing to fold.
std::map<NodeId, Chain> find_chains(const Graph& graph, bool spare_large) {
  const Uses uses(graph);
  std::map<NodeId, Chain> chains;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const WeightRef weights = layer_weights(graph, graph[id]);
    if (!weights || (spare_large && graph[id].is<MatMul>() && is_large(*weights))) continue;
    Chain chain{id, {}};
    NodeId last = id;
    while (const std::optional<Link> link = next_link(graph, uses, last, graph[id])) {
      chain.links.push_back(*link);
      last = link->node;
    }
    if (chain.links.size() > (graph[last].is(Fn::add) ? 1 : 0)) chains[last] = std::move(chain);
  }
  return chains;
}

Tensor elements(Value constant) { return constant.node().as<Constant>()->weight->load(); }

bool can_scale(const Weight& weights, const Tensor& scale) {
  const Tensor reals = scale.converted(DType::float32);
  const double largest = largest_magnitude(reals);
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!std::all_of(reals.data<float>(), reals.data<float>() + reals.size(), is_finite) ||
      largest < kLeastScale) {
    return false;
  }
  return weights.dtype != DType::float16 || largest <= 1 ||
         fits(largest * largest_magnitude(load_unordered(weights)), weights.dtype);
}

std::optional<Value> fold_chain(Rewriter& rewriter, const Chain& chain) {
  const Graph& graph = rewriter.old();
  Builder& builder = rewriter.builder();
  const Node& anchor = graph[chain.anchor];
  const DType dtype = anchor.type.dtype;

  Value scale = builder.scalar(1, compute_type(dtype));
  std::optional<Value> shift;
  Sources sources = anchor.sources;
  for (const Link& link : chain.links) {
    const Fn fn = graph[link.node].as<Map>()->fn;
    const Value constant = rewriter[link.constant];
    if (fn == Fn::mul || fn == Fn::div) {
      scale = map(fn, {scale, constant});
    } else if (largest_magnitude(elements(constant)) >= kRoundingShift) {
      return std::nullopt;
    } else if (!shift) {
      shift = literal(scale, 0);
    }
    if (shift) shift = map(fn, {*shift, constant});
    merge_sources(sources, graph[link.node].sources);
  }
  if (!can_scale(*layer_weights(graph, anchor), elements(scale))) return std::nullopt;

  builder.set_sources(sources);
  const Value weights = rewriter[anchor.inputs[1]];
  const Value scaled = weights * along_axis(scale, channel_axes(anchor).weight, weights.rank());
  const Value layer = builder.emit(anchor.op, {rewriter[anchor.inputs[0]], scaled});
  if (!shift) return layer;
  return layer + (fits(largest_magnitude(elements(*shift)), dtype) ? cast(*shift, dtype) : *shift);
}

}  // namespace

Graph fold_batch_norms(Graph graph, bool spare_large) {
  const std::map<NodeId, Chain> chains = find_chains(graph, spare_large);
  if (chains.empty()) return graph;
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeId id) {
    const auto found = chains.find(id);
    return found == chains.end() ? std::nullopt : fold_chain(rewriter, found->second);
  });
}

}  // namespace burnish::passes
