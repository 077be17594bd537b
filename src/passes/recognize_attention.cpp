#include <algorithm>

#include "ir/functions.h"
#include "ir/rewrite.h"
#include "passes/constants.h"
#include "passes/passes.h"

namespace burnish::passes {
namespace {

using namespace ir;

/// A fill this low swallows any score that is added to it, so adding it equals selecting it.
constexpr double kMaskFill = -1e30;
constexpr int kLongestScoreChain = 12;

/// A node between the first product and the softmax, and which of its operands is the scores.
struct Step {
  NodeId node = 0;
  size_t side = 0;
};

struct Scores {
  NodeId product = 0;
  std::vector<Step> steps;  // From the product on.
};

class AttentionMatcher {
 public:
  explicit AttentionMatcher(Rewriter& rewriter)
      : rewriter_(rewriter), graph_(rewriter.old()), uses_(rewriter.uses()) {}

  std::optional<Value> replace(NodeId id) {
    const Node& result = graph_[id];
    if (!is_batched_product(result) || !result.type.shape.back().is_constant()) return std::nullopt;
    absorb(id);
    const std::optional<NodeId> softmax = find_softmax(result.inputs[0]);
    if (!softmax) return std::nullopt;
    const std::optional<Scores> scores = find_scores(graph_[*softmax].inputs[0], 0);
    if (!scores) return std::nullopt;
    absorb(scores->product);
    const NodeId q = without_scale(graph_[scores->product].inputs[0]);
    const NodeId k = without_scale(graph_[scores->product].inputs[1]);
    for (const Step& step : scores->steps) {
      op_.scale *= factor(graph_[step.node]).value_or(ScalarOperand{0, 1}).value;
      absorb(step.node);
    }
    if (op_.scale <= 0 || !fits(op_.scale, DType::float32)) return std::nullopt;

    rewriter_.builder().set_sources(sources_);
    // Broadcasting the scores is the same as broadcasting the queries and keys that make them.
    const Dims& spread = graph_[*softmax].type.shape;
    const Dims& weights = graph_.operand(result, 0).type.shape;
    const auto widen = [&](Value x, size_t kept_axis) {
      Dims from = spread;
      Dims to = weights;
      from[kept_axis] = to[kept_axis] = x.shape()[kept_axis];
      return reshape(broadcast(x, from), to);
    };
    Values operands{widen(rewriter_[q], spread.size() - 1),
                    swap_last_axes(widen(rewriter_[k], spread.size() - 2)),
                    rewriter_[result.inputs[1]]};
    if (operands[0].dtype() != operands[2].dtype()) {
      for (Value& operand : operands) operand = cast(operand, DType::float32);
    }
    if (const std::optional<Value> total = bias(*scores)) {
      Dims shape = total->shape();
      if (shape.back() != 1) shape.back() = weights.back();
      operands.push_back(reshape(*total, shape));
    }
    std::ranges::transform(operands, operands.begin(), with_heads);
    const Value attended = rewriter_.builder().emit(op_, operands);
    return cast(reshape(attended, result.type.shape), result.type.dtype);
  }

 private:
  static bool is_single_or_half(const Node& node) {
    return compute_type(node.type.dtype) == DType::float32;
  }

  static Value with_heads(Value x) {
    Dims shape = x.shape();
    if (shape.size() == 3) shape.insert(shape.begin() + 1, 1);
    return reshape(x, shape);
  }

  bool is_batched_product(const Node& node) const {
    const int64_t rank = node.type.rank();
    return node.is<MatMul>() && is_single_or_half(node) && (rank == 3 || rank == 4) &&
           graph_.operand(node, 1).type.rank() == rank;
  }

  void absorb(NodeId id) { merge_sources(sources_, graph_[id].sources); }

  /// For a product with a number or a division by one: the factor, and what it multiplies.
  std::optional<ScalarOperand> factor(const Node& node) const {
    if (!node.is(Fn::mul) && !node.is(Fn::div)) return std::nullopt;
    const std::optional<ScalarOperand> found = scalar_operand(graph_, node);
    if (!found || node.is(Fn::mul)) return found;
    if (found->other != node.inputs[0]) return std::nullopt;
    return ScalarOperand{found->other, 1 / found->value};
  }

  NodeId without_scale(NodeId id) {
    while (uses_.single(id)) {
      const std::optional<ScalarOperand> found = factor(graph_[id]);
      if (!found || found->value <= 0 || graph_[found->other].type != graph_[id].type) break;
      op_.scale *= found->value;
      absorb(id);
      id = found->other;
    }
    return id;
  }

  /// Whether the node is select(is_nan(p), 0, p), and nothing else reads p.
  bool replaces_nans(const Node& node) const {
    if (!node.is(Fn::select)) return false;
    const Node& condition = graph_.operand(node, 0);
    const NodeId p = node.inputs[2];
    return condition.is(Fn::is_nan) && condition.inputs[0] == p && uses_.single(node.inputs[0]) &&
           uniform_real(graph_.operand(node, 1)) == 0 && graph_[p].type.shape == node.type.shape &&
           uses_.consumers(p).size() == 2 && !uses_.is_output(p);
  }

  /// A reshape that keeps every other axis only gives the last one's size another name.
  bool renames_keys(const Node& node) const {
    if (!node.is<Reshape>()) return false;
    const Dims& from = graph_.operand(node, 0).type.shape;
    return from.size() == node.type.shape.size() &&
           std::equal(from.begin(), from.end() - 1, node.type.shape.begin());
  }

  std::optional<NodeId> find_softmax(NodeId id) {
    for (bool is_private = uses_.single(id); is_private && is_single_or_half(graph_[id]);) {
      const Node& node = graph_[id];
      absorb(id);
      if (const auto* softmax = node.as<Softmax>()) {
        return softmax->axis == node.type.rank() - 1 ? std::optional(id) : std::nullopt;
      }
      if (replaces_nans(node)) {
        op_.zero_masked_rows = true;
        absorb(node.inputs[0]);
        id = node.inputs[2];
      } else {
        if (!node.is(Fn::cast) && !renames_keys(node)) break;
        id = node.inputs[0];
        is_private = uses_.single(id);
      }
    }
    return std::nullopt;
  }

  /// Whether the node only broadcasts, casts, scales, shifts or masks that operand.
  bool passes_scores(const Node& node, size_t side) const {
    if (node.is<Broadcast>()) return true;
    if (std::ranges::count(node.inputs, node.inputs[side]) > 1 ||
        graph_.operand(node, side).type.shape != node.type.shape) {
      return false;
    }
    if (node.is(Fn::select)) {
      return side > 0 && uniform_real(graph_.operand(node, 3 - side)).value_or(0) <= kMaskFill;
    }
    if (const std::optional<ScalarOperand> found = factor(node)) {
      return found->other == node.inputs[side] && found->value > 0;
    }
    return node.is(Fn::cast) || node.is(Fn::add) || (node.is(Fn::sub) && side == 0);
  }

  std::optional<Scores> find_scores(NodeId id, int depth) const {
    const Node& node = graph_[id];
    if (!uses_.single(id) || !is_single_or_half(node) || depth > kLongestScoreChain) {
      return std::nullopt;
    }
    if (is_batched_product(node) && graph_.operand(node, 0).type.shape.back().is_constant()) {
      return Scores{id, {}};
    }
    for (size_t side = 0; side < node.inputs.size(); ++side) {
      if (!passes_scores(node, side)) continue;
      if (std::optional<Scores> scores = find_scores(node.inputs[side], depth + 1)) {
        scores->steps.push_back({id, side});
        return scores;
      }
    }
    return std::nullopt;
  }

  /// What the steps make of a product that is zero, in float32.
  std::optional<Value> bias(const Scores& scores) {
    const Value zero = rewriter_.builder().scalar(0, DType::float32);
    std::optional<Value> total;
    for (const auto& [id, side] : scores.steps) {
      const Node& node = graph_[id];
      if (node.is<Broadcast>() && total) {
        Dims shape = total->shape();
        for (size_t i = 0; i < shape.size(); ++i)
          shape[i] = shape[i] == 1 ? shape[i] : node.type.shape[i];
        total = broadcast(*total, shape);
      }
      if (node.is<Broadcast>() || node.is(Fn::cast) || (!total && factor(node))) continue;
      Values operands;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        operands.push_back(i == side ? total.value_or(zero) : rewriter_[node.inputs[i]]);
      }
      const bool is_first_term = !total && node.is(Fn::add);
      total = is_first_term ? operands[1 - side] : map(node.as<Map>()->fn, zero.dtype(), operands);
    }
    return total;
  }

  Rewriter& rewriter_;
  const Graph& graph_;
  const Uses& uses_;
  Attention op_;
  Sources sources_;
};

}  // namespace

Graph recognize_attention(Graph graph) {
  if (std::ranges::none_of(graph.nodes, &Node::is<Softmax>)) return graph;
  return Rewriter::run(
      graph, [](Rewriter& rewriter, NodeId id) { return AttentionMatcher(rewriter).replace(id); });
}

}  // namespace burnish::passes
