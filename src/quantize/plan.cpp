#include "quantize/plan.h"

#include <algorithm>
#include <optional>

#include "core/tensor.h"
#include "ir/functions.h"
#include "passes/constants.h"

namespace burnish::quantize {
namespace {

using namespace ir;

/// Codes are multiplied in vectors of this many. A narrower layer is faster in floats.
constexpr int64_t kVector = 16;
constexpr int64_t kLeastChannels = 8;

/// Marks what follows from a mean over whole images. Such layers take next to no time, and their
/// errors are not averaged away.
std::vector<bool> find_pooled(const Graph& graph) {
  std::vector<bool> pooled(graph.nodes.size());
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph[id];
    const Dims& shape = node.type.shape;
    if (node.is<Reduce, Pool>() && shape.size() >= 4 &&
        product({shape.begin() + 2, shape.end()}) == 1) {
      pooled[id] = true;
      continue;
    }
    const auto is_pooled = [&](NodeId each) -> bool { return pooled[each]; };
    pooled[id] = std::ranges::any_of(node.inputs, is_pooled) &&
                 std::ranges::all_of(node.inputs, [&](NodeId each) {
                   return is_pooled(each) || graph[each].is<Constant>();
                 });
  }
  return pooled;
}

bool gains(const Node& node, const Weight& weights, Quantization quantization) {
  const auto* conv = node.as<Conv>();
  if (element_count(weights.shape) == 0 || compute_type(weights.dtype) != DType::float32)
    return false;
  if (!codes_activations(quantization)) return conv == nullptr && weights.shape[0] % 8 == 0;
  if (conv == nullptr) return weights.shape[0] % kVector == 0;
  return conv->groups == 1 ? weights.shape[1] >= kLeastChannels : weights.shape[1] % kVector == 0;
}

/// Keeps the tensors of a convolutional network in 8 bits between its layers.
class Sharing {
 public:
  Sharing(const Graph& graph, const Limits& limits, Plan& plan)
      : graph_(graph), uses_(graph), limits_(limits), plan_(plan) {}

  void run() {
    for (auto id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) {
      const Node& node = graph_[id];
      if (node.is(Fn::add)) share_residual(id);
      if (!node.is<Pool, Concat>() || !plan_.tensors.contains(id)) continue;
      for (const NodeId operand : node.inputs) {
        const auto* pool = node.as<Pool>();
        // The greatest of some codes is the code of the greatest, if the scale is the same.
        if (pool != nullptr && layer_behind(operand))
          add(operand, pool->kind == Reduction::max ? plan_.tensors.at(id).measured : operand);
        share(operand, id);
      }
    }
  }

 private:
  /// The quantized convolution in whose epilogue the value is made, and for one reader.
  std::optional<NodeId> layer_behind(NodeId id) const {
    const auto varies = [&](NodeId each) { return !graph_[each].is<Constant>(); };
    for (; uses_.single(id); id = *std::ranges::find_if(graph_[id].inputs, varies)) {
      const Node& node = graph_[id];
      if (node.is<Conv>() && plan_.layers.contains(id)) return id;
      if (!node.is<Map>() || std::ranges::count_if(node.inputs, varies) != 1) break;
    }
    return std::nullopt;
  }

  void add(NodeId tensor, NodeId measured) {
    if (limits_.has_range(measured))
      plan_.tensors.try_emplace(tensor, CodedTensor{.measured = measured});
  }

  void share(NodeId tensor, NodeId reader) {
    const auto found = plan_.tensors.find(tensor);
    if (found != plan_.tensors.end() && !feeds_only_matrices(graph_, found->second))
      found->second.sharers.insert(reader);
  }

  /// The later layer adds the other term in its epilogue.
  void share_residual(NodeId id) {
    const std::vector<NodeId>& terms = graph_[id].inputs;
    const std::optional<NodeId> first = layer_behind(terms[0]);
    const std::optional<NodeId> second = layer_behind(terms[1]);
    if (first == second || graph_[terms[0]].type != graph_[terms[1]].type) return;
    const NodeId residual = terms[first < second ? 0 : 1];
    if (first && second) add(residual, residual);
    share(residual, id);
  }

  const Graph& graph_;
  Uses uses_;
  const Limits& limits_;
  Plan& plan_;
};

}  // namespace

NodeId input_of(const Graph& graph, NodeId layer) {
  NodeId id = graph[layer].inputs[0];
  while (graph[layer].is<MatMul>() && graph[id].is<Reshape>()) {
    const Dims& before = graph.operand(graph[id], 0).type.shape;
    if (before.empty() || before.back() != graph[id].type.shape.back()) break;
    id = graph[id].inputs[0];
  }
  return id;
}

std::vector<NodeId> joined_parts(const Graph& graph, NodeId tensor) {
  while (graph[tensor].is<Reshape, Transpose>()) tensor = graph[tensor].inputs[0];
  std::vector<NodeId> parts =
      graph[tensor].is<Concat>() ? graph[tensor].inputs : std::vector<NodeId>{};
  std::erase_if(parts, [&](NodeId part) { return graph[part].is<Constant>(); });
  return parts;
}

bool feeds_only_matrices(const Graph& graph, const CodedTensor& tensor) {
  return !tensor.layers.empty() && std::ranges::all_of(tensor.layers, [&](NodeId layer) {
    return graph[layer].is<MatMul>();
  });
}

std::optional<int64_t> channel_axis(const Graph& graph, NodeId id, const CodedTensor& tensor) {
  if (feeds_only_matrices(graph, tensor)) return graph[id].type.rank() - 1;
  const bool is_image =
      std::ranges::all_of(tensor.layers, [&](NodeId layer) { return graph[layer].is<Conv>(); });
  return is_image ? std::optional(1) : std::nullopt;
}

Plan make_plan(const Graph& graph, Quantization quantization, const Limits& limits) {
  Plan plan;
  if (quantization == Quantization::none) return plan;
  const std::vector<bool> pooled = find_pooled(graph);
  std::vector<NodeId> layers;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const WeightRef weights = passes::layer_weights(graph, graph[id]);
    if (weights && gains(graph[id], *weights, quantization)) layers.push_back(id);
  }
  // A language model's head is a small share of its weights, and its errors reach the logits as
  // they are. In GPT-2 it would cost twenty times the perplexity that all the other layers do.
  if (!codes_activations(quantization) && layers.size() > 1) layers.pop_back();
  for (const NodeId id : layers) {
    if (limits.is_lifted(id)) continue;
    if (codes_activations(quantization)) {
      const NodeId input = input_of(graph, id);
      if (pooled[id] || graph[input].is<Constant, Dequantize>() || !limits.has_range(input))
        continue;
      plan.tensors.try_emplace(input, CodedTensor{.measured = input})
          .first->second.layers.push_back(id);
    }
    plan.layers.insert(id);
  }
  // Three bits of mantissa are too few for a sum that runs through the whole network.
  if (quantization == Quantization::int8) Sharing(graph, limits, plan).run();
  return plan;
}

}  // namespace burnish::quantize
