#include <algorithm>
#include "ir/functions.h"
#include "ir/rewrite.h"
#include "passes/constants.h"
#include "passes/passes.h"

namespace burnish::passes {
namespace {

using namespace ir;

class NormMatcher {
 public:
  explicit NormMatcher(Rewriter& rewriter)
      : rewriter_(rewriter), graph_(rewriter.old()), uses_(rewriter.uses()) {}

  std::optional<Value> replace(NodeId id) {
    const Node& node = graph_[id];
    if (!is_float(node.type.dtype)) return std::nullopt;
    if (node.is(Fn::div)) {
      if (const std::optional<Value> result = softmax(node)) return result;
      return norm(node, node.inputs[0], operand_of(Fn::sqrt, node.inputs[1]));
    }
    if (!node.is(Fn::mul)) return std::nullopt;
    for (const size_t side : {0, 1}) {
      const std::optional<NodeId> radicand = under_inverse_root(node.inputs[1 - side]);
      if (const auto result = norm(node, node.inputs[side], radicand)) return result;
    }
    return std::nullopt;
  }

 private:
  bool is_private(Fn fn, NodeId id) const { return graph_[id].is(fn) && uses_.single(id); }

  bool has_two_readers(NodeId id) const {
    return uses_.consumers(id).size() == 2 && !uses_.is_output(id);
  }

  std::optional<NodeId> operand_of(Fn fn, NodeId id) const {
    return is_private(fn, id) ? std::optional(graph_[id].inputs[0]) : std::nullopt;
  }

  /// The reduction at `id`, if it is of that kind and has one reader.
  const Reduce* private_reduction(Reduction kind, NodeId id) const {
    const auto* op = graph_[id].as<Reduce>();
    return op != nullptr && op->kind == kind && uses_.single(id) ? op : nullptr;
  }

  /// The v of rsqrt(v) or 1 / sqrt(v).
  std::optional<NodeId> under_inverse_root(NodeId id) const {
    if (is_private(Fn::div, id) && uniform_real(graph_.operand(graph_[id], 0)) == 1 &&
        graph_[id].type.shape == graph_.operand(graph_[id], 1).type.shape) {
      return operand_of(Fn::sqrt, graph_[id].inputs[1]);
    }
    return operand_of(Fn::rsqrt, id);
  }

  /// The x of x - reduce(x).
  std::optional<NodeId> before_shift(NodeId id, Reduction kind, const Shape& axes) const {
    const Node& node = graph_[id];
    if (!node.is(Fn::sub)) return std::nullopt;
    const Reduce* shift = private_reduction(kind, node.inputs[1]);
    const bool found = shift != nullptr && shift->axes == axes &&
                       graph_.operand(node, 1).inputs[0] == node.inputs[0];
    return found ? std::optional(node.inputs[0]) : std::nullopt;
  }

  /// `deviation` over the root of `radicand`, where that is mean(deviation²) + epsilon.
  std::optional<Value> norm(const Node& result, NodeId deviation, std::optional<NodeId> radicand) {
    if (!radicand) return std::nullopt;
    std::optional<ScalarOperand> sum = ScalarOperand{*radicand, 0};
    if (is_private(Fn::add, *radicand)) sum = scalar_operand(graph_, graph_[*radicand]);
    const Reduce* mean = sum ? private_reduction(Reduction::mean, sum->other) : nullptr;
    if (!sum || mean == nullptr) return std::nullopt;
    const NodeId square = graph_[sum->other].inputs[0];
    if (!is_private(Fn::mul, square) ||
        graph_[square].inputs != std::vector{deviation, deviation}) {
      return std::nullopt;
    }
    // A deviation that others read stays, and what follows it is an RMS norm.
    const std::optional<NodeId> x = has_two_readers(deviation)
                                        ? before_shift(deviation, Reduction::mean, mean->axes)
                                        : std::nullopt;
    return composite(Norm{mean->axes, sum->value, x.has_value()}, x.value_or(deviation), result);
  }

  /// Without the subtraction of the maximum it overflows, which Softmax does not.
  std::optional<Value> softmax(const Node& result) {
    const NodeId powers = result.inputs[0];
    const Reduce* total = private_reduction(Reduction::sum, result.inputs[1]);
    if (total == nullptr || total->axes.size() != 1 ||
        graph_.operand(result, 1).inputs[0] != powers || !graph_[powers].is(Fn::exp) ||
        !has_two_readers(powers) || !uses_.single(graph_[powers].inputs[0])) {
      return std::nullopt;
    }
    const auto x = before_shift(graph_[powers].inputs[0], Reduction::max, total->axes);
    if (!x) return std::nullopt;
    return composite(Softmax{total->axes[0]}, *x, result);
  }

  Value composite(const Op& op, NodeId operand, const Node& result) {
    Value x = rewriter_[operand];
    if (x.dtype() != result.type.dtype) x = cast(x, compute_type(x.dtype()));
    return cast(rewriter_.builder().emit(op, {x}), result.type.dtype);
  }

  Rewriter& rewriter_;
  const Graph& graph_;
  const Uses& uses_;
};

}  // namespace

Graph recognize_norms(Graph graph) {
  if (std::ranges::none_of(graph.nodes, &Node::is<Reduce>)) return graph;
  return Rewriter::run(
      graph, [](Rewriter& rewriter, NodeId id) { return NormMatcher(rewriter).replace(id); });
}

}  // namespace burnish::passes
