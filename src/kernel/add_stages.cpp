#include "ir/functions.h"
#include "ir/rewrite.h"
#include "kernel/direct.h"
#include "kernel/prepare.h"

namespace burnish::kernel {
namespace {

using ir::Value;
using ir::Values;

constexpr int64_t kAnyStrides = -1;

Value stage(Value x, int64_t fastest) { return x.builder->emit(ir::Stage{fastest}, {x}); }

Value staged_matmul(const ir::Node& node, Value a, Value b, const Target& target) {
  const Dim depth = a.shape().back();
  const Dim batch = product({b.shape().begin(), b.shape().end() - 2});
  // With one right-hand matrix for all, the batch is just more rows.
  const Dim rows =
      b.rank() == 2 ? product({a.shape().begin(), a.shape().end() - 1}) : a.shape()[a.rank() - 2];
  if (b.rank() > 2) b = reshape(b, {batch, depth, b.shape().back()});
  const Values operands{stage(reshape(a, {batch, rows, depth}), 2),
                        stage(b, target.vector_operands ? b.rank() - 2 : kAnyStrides)};
  return reshape(a.builder->emit(node.op, operands), node.type.shape);
}

}  // namespace

ir::Graph add_stages(const ir::Graph& graph, const Target& target) {
  ir::Graph staged =
      ir::Rewriter::run(graph, [&](ir::Rewriter& rewriter, ir::NodeId id) -> std::optional<Value> {
        const ir::Node& node = graph[id];
        if (node.is_direct()) return stage_direct(node.op, node.type, rewriter.operands(id));
        if (!node.is_anchor()) return std::nullopt;
        Values in = rewriter.operands(id);
        if (node.is<ir::MatMul>()) return staged_matmul(node, in[0], in[1], target);
        if (node.is<ir::Conv>()) {
          in = {stage(in[0], 1), stage(in[1], target.vector_operands ? 1 : kAnyStrides)};
        } else {
          for (size_t i = 0; i < in.size(); ++i) in[i] = stage(in[i], i < 3 ? 3 : kAnyStrides);
        }
        return rewriter.builder().emit(node.op, in);
      });
  for (size_t i = 0; i < staged.outputs.size(); ++i) {
    ir::NodeId& node = staged.outputs[i].node;
    node = staged.add(ir::Stage{kAnyStrides, static_cast<int64_t>(i)}, {node});
  }
  return staged;
}

}  // namespace burnish::kernel
