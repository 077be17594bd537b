#include "kernel/in_place.h"

#include <algorithm>

#include "core/tensor.h"
#include "ir/functions.h"
#include "kernel/direct.h"
#include "kernel/index_map.h"
#include "kernel/layout.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Node;
using ir::NodeId;
using ir::Value;
using ir::Values;

Dims row_major(const Dims& shape) {
  return strides_in_order(shape, ir::axis_range(0, std::ssize(shape)));
}

bool keeps_memory(const Node& node) {
  return node.is<ir::Reshape, ir::Transpose, ir::Scatter, ir::Stage>();
}

/// The offset in the input of one element of a value that is made of it by such nodes.
Dim offset_in_input(const ir::Graph& graph, NodeId id, Dims index) {
  for (; keeps_memory(graph[id]); id = graph[id].inputs[0]) {
    Dims guards;
    if (is_view(graph[id]))
      index = source_index(graph[id], graph.operand(graph[id], 0).type.shape, index, guards);
  }
  return View{-1, 0, row_major(graph[id].type.shape)}.address(index);
}

std::optional<int64_t> step_of_constant(const Tensor& constant, int64_t axis) {
  const Shape values = to_integers(constant);
  const Shape& shape = constant.shape();
  const int64_t stride = element_count(Shape(shape.begin() + axis + 1, shape.end()));
  const auto step_at = [&](int64_t i) {
    return static_cast<int64_t>(static_cast<std::uint64_t>(values[i + stride]) - values[i]);
  };
  for (int64_t i = 0; i + stride < std::ssize(values); ++i) {
    if (i / stride % shape[axis] + 1 < shape[axis] && step_at(i) != step_at(0)) return std::nullopt;
  }
  return step_at(0) == 0 || step_at(0) == 1 ? std::optional(step_at(0)) : std::nullopt;
}

/// By how much an int64 tensor grows from one position on the axis to the next, if that is known.
std::optional<int64_t> step_along(Value x, int64_t axis, int depth = 0) {
  constexpr int kDeepest = 8;
  const Node& node = x.node();
  if (x.shape()[axis] == 1) return 0;
  if (node.is<ir::Iota>()) return 1;
  if (depth == kDeepest) return std::nullopt;
  if (const std::optional<Tensor> constant = constant_of(x))
    return step_of_constant(*constant, axis);
  if (node.is<ir::Broadcast>()) {
    const Dim size = x.operand(0).shape()[axis];
    if (size == 1 || size == x.shape()[axis]) return step_along(x.operand(0), axis, depth + 1);
  } else if (node.is<ir::Reshape>()) {
    for (const AxisGroup& group : match_axes(x.shape(), x.operand(0).shape())) {
      if (std::cmp_equal(group.from_begin, axis) && group.from_end == group.from_begin + 1 &&
          group.to_end == group.to_begin + 1) {
        return step_along(x.operand(0), static_cast<int64_t>(group.to_begin), depth + 1);
      }
    }
  } else if (node.is(Fn::add)) {
    const std::optional<int64_t> left = step_along(x.operand(0), axis, depth + 1);
    const std::optional<int64_t> right = step_along(x.operand(1), axis, depth + 1);
    if (left && right) return *left + *right;
  }
  return std::nullopt;
}

/// Two updates first differ on some axis. They do not meet if an index counts along that axis,
/// ignores the later ones, and does not run so far that a negative value wraps onto another.
bool never_meet(const Values& indices, const Dims& sizes,
                const std::vector<ir::Constraint>& constraints) {
  const Dims& picks = indices[0].shape();
  const auto separates = [&](size_t i, int64_t axis) {
    for (int64_t later = axis + 1; later < std::ssize(picks); ++later) {
      if (step_along(indices[i], later) != 0) return false;
    }
    const auto bounds = [&](const ir::Constraint& each) {
      return each.kind == ir::Constraint::Kind::at_most && each.left == picks[axis] &&
             each.right == sizes[i];
    };
    return step_along(indices[i], axis) == 1 &&
           (provably_le(picks[axis], sizes[i]) || std::ranges::any_of(constraints, bounds));
  };
  for (int64_t axis = 0; axis < std::ssize(picks); ++axis) {
    bool apart = picks[axis] == 1;
    for (size_t i = 0; i < indices.size() && !apart; ++i) apart = separates(i, axis);
    if (!apart) return false;
  }
  return true;
}

/// Marks the last update of each place. Caches that share their indices share this work too.
Value last_updates(const Values& indices, const Dims& sizes) {
  ir::Builder& builder = *indices[0].builder;
  const Dims& picks = indices[0].shape();
  const Value numbers = reshape(iota(builder, product(picks)), picks);
  Values operands = indices;
  operands.insert(operands.begin(), broadcast(builder.scalar(0, DType::int64), sizes));
  operands.push_back(numbers);
  operands[0] = stage_direct(ir::Scatter{}, {DType::int64, sizes}, operands);
  operands.pop_back();
  return map(Fn::equal, {builder.emit(ir::Gather{0}, operands), numbers});
}

Value resolved(Value index, Dim size) {
  if (counts_within(index, size)) return index;
  const Value zero = index.builder->scalar(0, DType::int64);
  const Value end = size_value(zero, size);
  const Value wrapped = select(less(index, zero), index + end, index);
  return select(less(wrapped, zero), end, map(Fn::min, {wrapped, end}));
}

bool touches(const Step& step, int buffer) { return std::ranges::count(step.buffers, buffer) > 0; }

}  // namespace

std::optional<View> view_in_input(const ir::Graph& graph, NodeId scatter) {
  const Dims variables = axis_variables("i", graph[scatter].type.shape);
  return strided_view(-1, offset_in_input(graph, scatter, variables), variables);
}

std::vector<NodeId> in_place_scatters(const ir::Graph& graph, const ir::Port& output) {
  if (output.overwrites < 0) return {};
  const Dims& shape = graph[output.node].type.shape;
  std::vector<NodeId> scatters;
  NodeId id = output.node;
  for (; keeps_memory(graph[id]); id = graph[id].inputs[0]) {
    if (graph[id].is<ir::Scatter>()) scatters.push_back(id);
  }
  if (id != graph.inputs[output.overwrites].node || product(shape) == 0) return {};
  const auto suits = [&](NodeId scatter) {
    const Node& node = graph[scatter];
    return !node.as<ir::Scatter>()->combine && product(graph[node.inputs.back()].type.shape) != 0 &&
           view_in_input(graph, scatter);
  };
  const Dims index = axis_variables("i", shape);
  const bool stays =
      offset_in_input(graph, output.node, index) == View{-1, 0, row_major(shape)}.address(index);
  return stays && std::ranges::all_of(scatters, suits) ? scatters : std::vector<NodeId>{};
}

Value stage_in_place(const ir::Scatter& op, Values operands, bool data_is_shared,
                     const std::vector<ir::Constraint>& constraints) {
  ir::Builder& builder = *operands[0].builder;
  Values indices(operands.begin() + 1, operands.end() - 1);
  for (Value& index : indices) index = cast(index, DType::int64);
  const auto first = operands[0].shape().begin() + op.axis;
  const Dims sizes(first, first + std::ssize(indices));
  for (size_t i = 0; i < indices.size(); ++i) operands[i + 1] = resolved(indices[i], sizes[i]);
  if (!never_meet(indices, sizes, constraints)) {
    operands[1] =
        select(last_updates(indices, sizes), operands[1], size_value(operands[1], sizes[0]));
  }
  for (size_t i = 1; data_is_shared && i < operands.size(); ++i)
    operands[i] = builder.emit(ir::Stage{}, {operands[i]});
  return builder.emit(op, operands);
}

bool is_in_place_scatter(const ir::Graph& graph, const Node& node) {
  return node.is<ir::Scatter>() && !graph.operand(node, 0).is<ir::Stage>();
}

std::vector<int> order_overwrites(Program& program, const std::vector<Overwrite>& overwrites) {
  std::vector<Step>& steps = program.steps;
  const auto writer = [&](const Overwrite& each) {
    return std::ranges::find_if(steps, [&](const Step& step) {
      return step.buffers[step.problem.written_slot()] == each.after;
    });
  };
  const auto past_readers = [&](const Overwrite& each) {
    return std::find_if(steps.rbegin(), steps.rend(),
                        [&](const Step& step) { return touches(step, each.before); })
        .base();
  };
  for (auto each = overwrites.rbegin(); each != overwrites.rend(); ++each) {
    const auto step = writer(*each);
    const auto end = past_readers(*each);
    const auto needs_result = [&](const Step& other) { return touches(other, each->after); };
    if (step < end && std::none_of(step + 1, end, needs_result)) std::rotate(step, step + 1, end);
  }
  std::vector<int> unsafe;
  for (const Overwrite& each : overwrites) {
    if (writer(each) < past_readers(each)) unsafe.push_back(each.output);
  }
  return unsafe;
}

bool is_in_place(const Program& program, int output) {
  return std::ranges::none_of(program.buffers, [&](const Buffer& buffer) {
    return buffer.role == Role::output && buffer.port == output;
  });
}

}  // namespace burnish::kernel
