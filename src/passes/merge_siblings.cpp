#include <algorithm>
#include <map>
#include <tuple>

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/functions.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "ir/text.h"
#include "passes/constants.h"
#include "passes/passes.h"

namespace burnish::passes {
namespace {

using namespace ir;

/// Each slice of the merged result then starts on a 16-byte boundary.
constexpr int64_t kWidthMultiple = 8;

/// A layer with its bias and activation, where it has them.
struct Chain {
  NodeId anchor = 0;
  NodeId last = 0;
  /// If the weights are coded, these are the codes.
  WeightRef weights;
  WeightRef bias;
  std::optional<Fn> activation;
  int64_t width = 0;
  Sources sources;
  /// What a folded norm has left. It comes before the bias.
  std::optional<NodeId> row_scale{};
  std::optional<CodedWeight> coded{};
};

std::optional<Chain> find_chain(const Graph& graph, const Uses& uses, NodeId id) {
  const Node& anchor = graph[id];
  Chain chain{id, id, layer_weights(graph, anchor), nullptr, {}, 0, anchor.sources};
  if (anchor.is<Conv>() || (anchor.is<MatMul>() && graph.operand(anchor, 1).type.rank() == 2))
    chain.coded = coded_weight(graph, graph.operand(anchor, 1));
  if (chain.coded) chain.weights = chain.coded->codes;
  if (!chain.weights || (anchor.is<Conv>() && anchor.as<Conv>()->groups != 1)) return std::nullopt;
  const ChannelAxes axes = channel_axes(anchor);
  chain.width = chain.weights->shape[axes.weight];
  if (chain.width == 0 || chain.width % kWidthMultiple != 0) return std::nullopt;

  const auto next_map = [&]() -> const Node* {
    const Node* next = uses.single(chain.last) ? &graph[uses.consumers(chain.last)[0]] : nullptr;
    return next != nullptr && next->is<Map>() && next->type == anchor.type ? next : nullptr;
  };
  const auto extend = [&] {
    chain.last = uses.consumers(chain.last)[0];
    merge_sources(chain.sources, graph[chain.last].sources);
  };
  if (const Node* next = next_map(); next != nullptr && next->is(Fn::mul) &&
                                     graph.operand(*next, 1).is<Stage>() &&
                                     graph.operand(*next, 1).type.shape[axes.result] == 1) {
    chain.row_scale = next->inputs[1];
    extend();
  }
  chain.bias = through_bias(graph, uses, anchor, chain.last).bias;
  if (chain.bias) extend();
  if (const Node* next = next_map(); next != nullptr && next->inputs.size() == 1) {
    chain.activation = next->as<Map>()->fn;
    extend();
  }
  // Alone, the layer would take that Map into its epilogue.
  const auto is_map = [&](NodeId reader) { return graph[reader].is<Map, Quantize>(); };
  if (std::ranges::any_of(uses.consumers(chain.last), is_map)) return std::nullopt;
  return chain;
}

/// Equal for coded weights that stay so when they are joined.
std::string form_of(const Chain& chain, int64_t axis) {
  if (!chain.coded) return "";
  const auto& [op, codes, scale, zero] = *chain.coded;
  Shape layout = scale->shape;
  layout[axis] = op.block > 1 && op.axis == axis ? chain.anchor : 0;
  return fmt::format("{} {} {} {} {}", short_name(codes->dtype), op.axis, op.block,
                     to_string(layout), zero != nullptr);
}

std::vector<std::vector<Chain>> find_families(const Graph& graph, bool spare_large) {
  using Kinship =
      std::tuple<NodeId, std::string, Attributes, std::optional<Fn>, std::optional<NodeId>>;
  const Uses uses(graph);
  std::map<Kinship, std::vector<Chain>> by_kinship;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    std::optional<Chain> chain = find_chain(graph, uses, id);
    if (chain && !(spare_large && !chain->coded && is_large(*chain->weights))) {
      const Op& op = graph[id].op;
      const Kinship kinship{
          graph[id].inputs[0],
          std::string(name_of(op)) + form_of(*chain, channel_axes(graph[id]).weight),
          attributes_of(op), chain->activation, chain->row_scale};
      by_kinship[kinship].push_back(*std::move(chain));
    }
  }
  std::vector<std::vector<Chain>> families;
  for (auto& entry : by_kinship) {
    if (entry.second.size() > 1) families.push_back(std::move(entry.second));
  }
  return families;
}

Value merged_layer(Rewriter& rewriter, const std::vector<Chain>& family) {
  Builder& builder = rewriter.builder();
  const Node& anchor = rewriter.old()[family[0].anchor];
  Values weights;
  Values biases;
  Sources sources;
  for (const Chain& chain : family) {
    weights.push_back(chain.coded ? chain.coded->emit(builder) : builder.constant(chain.weights));
    biases.push_back(chain.bias ? reshape(builder.constant(chain.bias), {chain.width})
                                : builder.constant(filled(anchor.type.dtype, {chain.width}, {})));
    merge_sources(sources, chain.sources);
  }
  builder.set_sources(sources);
  const ChannelAxes axes = channel_axes(anchor);
  Value y = builder.emit(anchor.op, {rewriter[anchor.inputs[0]], concat(weights, axes.weight)});
  if (const std::optional<NodeId> scale = family[0].row_scale) y = y * rewriter[*scale];
  if (std::ranges::any_of(family, [](const Chain& chain) { return chain.bias != nullptr; })) {
    y = y + along_axis(concat(biases, 0), axes.result, y.rank());
  }
  const std::optional<Fn> activation = family[0].activation;
  return activation ? map(*activation, {y}) : y;
}

/// Where a chain's result lies in its family's.
struct Share {
  const std::vector<Chain>* family = nullptr;
  const Chain* chain = nullptr;
  int64_t start = 0;
};

}  // namespace

Graph merge_siblings(Graph graph, bool spare_large) {
  const std::vector<std::vector<Chain>> families = find_families(graph, spare_large);
  std::map<NodeId, Share> shares;
  for (const std::vector<Chain>& family : families) {
    int64_t start = 0;
    for (const Chain& chain : family) {
      shares[chain.last] = {&family, &chain, start};
      start += chain.width;
    }
  }
  if (shares.empty()) return graph;
  std::map<const std::vector<Chain>*, Value> layers;
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeId id) -> std::optional<Value> {
    const auto found = shares.find(id);
    if (found == shares.end()) return std::nullopt;
    const auto& [family, chain, start] = found->second;
    const auto [merged, first] = layers.try_emplace(family);
    if (first) merged->second = merged_layer(rewriter, *family);
    rewriter.builder().set_sources(chain->sources);
    return slice(merged->second, channel_axes(graph[chain->anchor]).result, start, chain->width);
  });
}

}  // namespace burnish::passes
