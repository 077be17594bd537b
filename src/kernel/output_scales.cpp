#include <algorithm>

#include "ir/functions.h"
#include "ir/rewrite.h"
#include "kernel/coded_products.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Node;
using ir::NodeId;
using ir::Value;

/// Passes a positive factor on to constants.
class Scaler {
 public:
  Scaler(ir::Rewriter& rewriter, NodeId factor)
      : rewriter_(rewriter), graph_(rewriter.old()), factor_(factor) {}

  bool absorbs(NodeId id, int reach = kLongestChain) const {
    const Node& node = graph_[id];
    if (compute_type(node.type.dtype) != DType::float32 || reach == 0) return false;
    if (is_parameter(graph_, node)) return true;
    // Each reader of dequantized codes computes them for itself.
    if (!rewriter_.uses().single(id) && !decodes(graph_, node)) return false;
    if (node.is(Fn::mul)) return is_parameter(graph_, graph_.operand(node, 1));
    const bool commutes = node.is(Fn::cast) || node.is(Fn::relu) || node.is(Fn::add) ||
                          node.is(Fn::sub) || node.is(Fn::min) || node.is(Fn::max);
    return commutes && std::ranges::all_of(node.inputs, [&](NodeId operand) {
             return absorbs(operand, reach - 1);
           });
  }

  Value scaled(NodeId id) const {
    const Node& node = graph_[id];
    if (is_parameter(graph_, node)) return as_parameter(constant(id) * constant(factor_));
    if (node.is(Fn::mul))
      return map(Fn::mul, DType::float32, {rewriter_[node.inputs[0]], scaled(node.inputs[1])});
    ir::Values operands;
    for (const NodeId operand : node.inputs) operands.push_back(scaled(operand));
    return map(node.as<ir::Map>()->fn, DType::float32, operands);
  }

 private:
  static constexpr int kLongestChain = 8;

  Value constant(NodeId id) const {
    return widen(rewriter_[graph_[id].is<ir::Stage>() ? graph_[id].inputs[0] : id]);
  }

  ir::Rewriter& rewriter_;
  const ir::Graph& graph_;
  NodeId factor_;
};

bool is_positive(const ir::Graph& graph, const Node& node) {
  const auto* constant = (node.is<ir::Stage>() ? graph.operand(node, 0) : node).as<ir::Constant>();
  if (constant == nullptr || node.type.dtype != DType::float32) return false;
  const Tensor values = constant->weight->load();
  return std::all_of(values.data<float>(), values.data<float>() + values.size(),
                     [](float each) { return each > 0; });
}

std::optional<Value> fold_scale(ir::Rewriter& rewriter, NodeId id) {
  const ir::Graph& graph = rewriter.old();
  const Node& node = graph[id];
  if (!node.is(Fn::saturate)) return std::nullopt;
  const Node& last = graph.operand(node, 0);
  const bool shifts = last.is(Fn::add);
  const NodeId product = shifts ? last.inputs[0] : node.inputs[0];
  if (!graph[product].is(Fn::mul) || !rewriter.uses().single(product) ||
      !rewriter.uses().single(node.inputs[0]) ||
      !is_positive(graph, graph.operand(graph[product], 1))) {
    return std::nullopt;
  }
  const Scaler scaler(rewriter, graph[product].inputs[1]);
  if (!scaler.absorbs(graph[product].inputs[0])) return std::nullopt;
  Value x = scaler.scaled(graph[product].inputs[0]);
  if (shifts) x = x + rewriter[last.inputs[1]];
  if (node.type.dtype == DType::uint8 && x.node().is(Fn::relu)) x = x.operand(0);
  return map(Fn::saturate, node.type.dtype, {x});
}

}  // namespace

ir::Graph fold_output_scales(const ir::Graph& graph) {
  return ir::Rewriter::run(graph, fold_scale);
}

}  // namespace burnish::kernel
