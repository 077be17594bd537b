#include <algorithm>

#include "core/tensor.h"
#include "ir/functions.h"
#include "ir/rewrite.h"
#include "kernel/coded_products.h"
#include "kernel/prepare.h"
#include "kernel/stems.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Value;

struct Convolution {
  ir::Conv op;
  Value x;
  Value w;
};

int64_t whole_vectors(int64_t channels, DType dtype) {
  return round_up(channels, static_cast<int64_t>(16 / size_of(dtype)));
}

Value pad_axis(Value x, int64_t axis, Dim size) {
  Dims after(x.rank(), 0);
  after[axis] = size - x.shape()[axis];
  return pad_with_zeros(x, Dims(x.rank(), 0), after);
}

/// Cuts each spatial axis, from `before` on, into `blocks` of `step` and moves the steps to the
/// channels.
Value space_to_depth(Value x, const Shape& step, const Dims& before, const Dims& blocks) {
  const auto rank = std::ssize(step);
  Dims front{0, 0};
  Dims back{0, 0};
  Dims cut{x.shape()[0], x.shape()[1]};
  Dims result{x.shape()[0], x.shape()[1] * element_count(step)};
  Shape perm{0, 1};
  for (int64_t i = 0; i < rank; ++i) {
    front.push_back(before[i]);
    back.push_back(blocks[i] * step[i] - before[i] - x.shape()[i + 2]);
    cut.insert(cut.end(), {blocks[i], step[i]});
    result.push_back(blocks[i]);
    perm.push_back(3 + 2 * i);
  }
  for (int64_t i = 0; i < rank; ++i) perm.push_back(2 + 2 * i);
  return reshape(transpose(reshape(pad_with_zeros(x, front, back), cut), perm), result);
}

/// A strided convolution over few channels, such as a stem or a patch embedding, is a stride-1 one
/// over blocks of pixels. That fills the vectors with data, where padding would fill them with
/// zeros.
Convolution fold_stride(const Convolution& conv, const Dims& result) {
  const ir::Sliding& sliding = conv.op.sliding;
  const size_t rank = sliding.rank();
  ir::Conv op = conv.op;
  op.sliding = {{}, Shape(rank, 1), Shape(rank, 1), Dims(rank, 0), Dims(rank, 0)};
  Dims blocks;
  for (size_t i = 0; i < rank; ++i) {
    op.sliding.size.push_back(ceil_div(sliding.size[i], sliding.step[i]));
    blocks.push_back(result[i + 2] + op.sliding.size[i] - 1);
  }
  const int64_t channels = conv.w.shape()[1].value();
  const DType dtype = conv.w.dtype();
  if (sliding.dilation != Shape(rank, 1) ||
      whole_vectors(channels * element_count(sliding.step), dtype) *
              element_count(op.sliding.size) >=
          whole_vectors(channels, dtype) * element_count(sliding.size)) {
    return conv;
  }
  return {op, space_to_depth(conv.x, sliding.step, sliding.before, blocks),
          space_to_depth(conv.w, sliding.step, Dims(rank, 0), ir::to_dims(op.sliding.size))};
}

/// Recomputes a convolution and its simple epilogue with extra zero filters, so that no copy has to
/// add them.
std::optional<Value> widen_producer(ir::Rewriter& graph, ir::NodeId id, Dim channels) {
  const ir::Node& node = graph.old()[id];
  const Value value = graph[id];
  if (!graph.uses().single(id) || value.node().op.index() != node.op.index()) return std::nullopt;
  if (const auto* conv = value.node().as<ir::Conv>();
      conv != nullptr && conv->groups == 1 && value.operand(1).node().is<ir::Constant>()) {
    value.builder->set_sources(node.sources);
    return value.builder->emit(*conv, {value.operand(0), pad_axis(value.operand(1), 0, channels)});
  }
  const bool affine = (node.is(Fn::add) || node.is(Fn::mul)) &&
                      is_parameter(graph.old(), graph.old().operand(node, 1)) &&
                      value.operand(0).shape() == value.shape();
  if (!affine && !node.is(Fn::relu) && !node.is(Fn::saturate)) return std::nullopt;
  const std::optional<Value> wider = widen_producer(graph, node.inputs[0], channels);
  if (!wider) return std::nullopt;
  ir::Values operands{*wider};
  if (affine) {
    const Value constant = graph[node.inputs[1]];
    operands.push_back(constant.shape()[1] == 1 ? constant : pad_axis(constant, 1, channels));
  }
  value.builder->set_sources(node.sources);
  return value.builder->emit(node.op, operands);
}

std::optional<Value> pad_convolution(ir::Rewriter& graph, ir::NodeId id) {
  const ir::Node& node = graph.old()[id];
  const auto* op = node.as<ir::Conv>();
  if (op == nullptr || op->groups != 1 || !graph.old().operand(node, 1).is<ir::Constant>())
    return std::nullopt;
  const Convolution original{*op, graph[node.inputs[0]], graph[node.inputs[1]]};
  const DType dtype = original.w.dtype();
  const int64_t given = original.w.shape()[1].value();
  if (whole_vectors(given, dtype) == given) return std::nullopt;

  const Convolution conv = fold_stride(original, node.type.shape);
  const Dim channels = whole_vectors(conv.w.shape()[1].value(), dtype);
  const std::optional<Value> wider =
      conv.x == original.x ? widen_producer(graph, node.inputs[0], channels) : std::nullopt;
  graph.builder().set_sources(node.sources);
  return graph.builder().emit(
      conv.op, {wider ? *wider : pad_axis(conv.x, 1, channels), pad_axis(conv.w, 1, channels)});
}

}  // namespace

ir::Graph pad_channels(const ir::Graph& graph, const Target& target) {
  return ir::Rewriter::run(graph, [&](ir::Rewriter& rewriter, ir::NodeId id) {
    return target.has_stems && is_stem(graph, graph[id]) ? std::nullopt
                                                         : pad_convolution(rewriter, id);
  });
}

}  // namespace burnish::kernel
