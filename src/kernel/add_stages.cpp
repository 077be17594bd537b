#include <algorithm>
#include <set>

#include "ir/functions.h"
#include "ir/origin.h"
#include "ir/rewrite.h"
#include "kernel/direct.h"
#include "kernel/in_place.h"
#include "kernel/prepare.h"
#include "kernel/stems.h"

namespace burnish::kernel {
namespace {

using ir::Value;
using ir::Values;

constexpr int64_t kAnyStrides = -1;

Value stage(Value x, int64_t fastest) { return x.builder->emit(ir::Stage{fastest}, {x}); }

/// Whether it is a weight whose source has each column contiguous, so that order needs no copy.
bool is_stored_by_columns(Value b) {
  const auto* constant = b.node().as<ir::Constant>();
  return constant != nullptr && b.rank() == 2 && ir::view_of(constant->weight).strides[0] == 1;
}

Value staged_matmul(const ir::Node& node, Value a, Value b, const Target& target) {
  const Dim depth = a.shape().back();
  const Dim batch = product({b.shape().begin(), b.shape().end() - 2});
  // With one right-hand matrix for all, the batch is just more rows.
  const Dim rows =
      b.rank() == 2 ? product({a.shape().begin(), a.shape().end() - 1}) : a.shape()[a.rank() - 2];
  if (b.rank() > 2) b = reshape(b, {batch, depth, b.shape().back()});
  const Values operands{
      stage(reshape(a, {batch, rows, depth}), 2),
      stage(b, target.vector_operands || is_stored_by_columns(b) ? b.rank() - 2 : kAnyStrides)};
  return reshape(a.builder->emit(node.op, operands), node.type.shape);
}

Value staged_packed(const ir::Node& node, Values in) {
  const Dims& shape = in[0].shape();
  in[0] = stage(reshape(in[0], {1, product({shape.begin(), shape.end() - 1}), shape.back()}), 2);
  for (size_t i = 1; i < in.size(); ++i) in[i] = stage(in[i], kAnyStrides);
  return reshape(in[0].builder->emit(node.op, in), node.type.shape);
}

bool has_stages(const ir::Node& node) { return node.is_anchor() || node.is_direct(); }

Value with_stages(const ir::Node& node, Values in, const Target& target) {
  if (node.is_direct()) return stage_direct(node.op, node.type, in);
  if (node.is<ir::MatMul>()) return staged_matmul(node, in[0], in[1], target);
  if (node.is<ir::PackedMatMul>()) return staged_packed(node, in);
  if (node.is<ir::Conv>()) {
    in = {stage(in[0], 1), stage(in[1], target.vector_operands ? 1 : kAnyStrides)};
  } else {
    for (size_t i = 0; i < in.size(); ++i) in[i] = stage(in[i], i < 3 ? 3 : kAnyStrides);
  }
  return in[0].builder->emit(node.op, in);
}

/// Whether anything but the Scatter reads the elements that it replaces.
bool shares_data(const ir::Rewriter& rewriter, ir::NodeId scatter) {
  const ir::Graph& graph = rewriter.old();
  const std::vector<ir::NodeId>& operands = graph[scatter].inputs;
  for (ir::NodeId id = operands[0]; rewriter.uses().single(id); id = graph[id].inputs[0]) {
    if (graph[id].is<ir::Input, ir::Scatter>())
      return std::ranges::count(operands, operands[0]) > 1;
  }
  return true;
}

}  // namespace

ir::Graph add_stages(ir::Graph graph, const Target& target) {
  std::set<ir::NodeId> in_place;
  for (ir::Port& output : graph.outputs) {
    const std::vector<ir::NodeId> scatters = in_place_scatters(graph, output);
    if (scatters.empty()) output.overwrites = -1;
    in_place.insert(scatters.begin(), scatters.end());
  }
  const auto rule = [&](ir::Rewriter& rewriter, ir::NodeId id) -> std::optional<Value> {
    if (!has_stages(graph[id])) return std::nullopt;
    if (target.has_stems && is_stem(graph, graph[id])) {
      const Values in = rewriter.operands(id);
      return in[0].builder->emit(graph[id].op,
                                 {stage(in[0], kAnyStrides), stage(in[1], kAnyStrides)});
    }
    if (!in_place.contains(id)) return with_stages(graph[id], rewriter.operands(id), target);
    return stage_in_place(*graph[id].as<ir::Scatter>(), rewriter.operands(id),
                          shares_data(rewriter, id), graph.constraints);
  };
  if (std::ranges::any_of(graph.nodes, has_stages)) graph = ir::Rewriter::run(graph, rule);
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    ir::NodeId& node = graph.outputs[i].node;
    node = graph.add(ir::Stage{kAnyStrides, static_cast<int64_t>(i)}, {node});
  }
  return graph;
}

}  // namespace burnish::kernel
