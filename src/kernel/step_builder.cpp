#include "kernel/step_builder.h"

#include <algorithm>

#include "core/fail.h"
#include "core/tensor.h"
#include "kernel/index_map.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Node;
using ir::NodeId;
using Kind = Instr::Kind;

Dims joined(Dims guards, const Dims& more) {
  for (const Dim guard : more) add_guard(guards, guard);
  return guards;
}

bool never_holds(const Dims& guards) {
  return std::ranges::any_of(guards, [](Dim guard) { return guard.range().high < 0; });
}

}  // namespace

Dim View::address(const Dims& index) const {
  Dim sum = offset;
  for (size_t i = 0; i < index.size(); ++i) sum = sum + index[i] * strides[i];
  return recombine(sum);
}

std::optional<View> strided_view(int buffer, Dim address, const Dims& variables) {
  View view{buffer, address};
  for (const Dim variable : variables) {
    const std::optional<Dim> stride = variable == 0 ? Dim(0) : slope(view.offset, variable);
    if (!stride) return std::nullopt;
    view.strides.push_back(*stride);
    view.offset = view.offset - *stride * variable;
  }
  return view;
}

std::vector<bool> sources_of_anchors(const ir::Graph& graph) {
  std::vector<bool> anchored(graph.source_names.all().size());
  for (const Node& node : graph.nodes) {
    for (const std::uint32_t source : node.is_anchor() ? node.sources : ir::Sources())
      anchored[source] = true;
  }
  return anchored;
}

Step StepBuilder::finish() {
  // A layer is named for its own work, and for its reader only if it has none.
  if (step_.sources.empty()) step_.sources = std::move(served_);
  return std::move(step_);
}

int StepBuilder::slot_for(int buffer, bool exclusive) {
  const auto next = static_cast<int>(step_.buffers.size());
  const int slot = exclusive ? next : shared_slots_.try_emplace(buffer, next).first->second;
  if (slot == next) {
    const Buffer& source = program_.buffers[buffer];
    step_.buffers.push_back(buffer);
    step_.problem.slots.push_back({source.dtype, source.elements, source.role});
  }
  return slot;
}

Operand StepBuilder::operand(const View& view, bool exclusive) {
  return {slot_for(view.buffer, exclusive), view.offset, view.strides};
}

int StepBuilder::emit(Instr instr) {
  std::vector<Instr>& body = step_.problem.kernel.body;
  for (const int position : positions_) {
    const auto mentions = [&](Dim formula) { return depends_on(formula, body[position].expr); };
    if (mentions(instr.expr) || std::ranges::any_of(instr.guards, mentions))
      instr.positions.push_back(position);
  }
  body.push_back(std::move(instr));
  return static_cast<int>(body.size()) - 1;
}

int StepBuilder::constant(DType dtype, Scalar value) {
  return emit({.kind = Kind::constant, .dtype = dtype, .value = value});
}

int StepBuilder::choose(DType dtype, const Dims& guards, int inside, int outside) {
  if (guards.empty()) return inside;
  return emit(
      {.kind = Kind::choose, .dtype = dtype, .operands = {inside, outside}, .guards = guards});
}

Dim StepBuilder::position(int pick, Dim extent) {
  const Dim variable = Dim::index(fmt::format("p{}", positions_.size()), extent);
  positions_.push_back(
      emit({.kind = Kind::position, .dtype = DType::int64, .operands = {pick}, .expr = variable}));
  return variable;
}

void StepBuilder::store(const View& view, const Dims& index, int value, const Dims& guards) {
  // A slot of its own keeps a concat's slices apart when one is computed from another.
  emit({.kind = Kind::store,
        .dtype = program_.buffers[view.buffer].dtype,
        .operands = {value},
        .slot = slot_for(view.buffer, true),
        .expr = view.address(index),
        .guards = guards});
}

void StepBuilder::store_update(NodeId scatter, const View& view, const Dims& index) {
  const Node& node = graph_[scatter];
  add_sources(scatter);
  const auto picks = index.begin() + node.as<ir::Scatter>()->axis;
  const auto picks_end = picks + graph_.operand(node, 1).type.rank();
  Dims target(index.begin(), picks);
  Dims guards;
  for (size_t i = 1; i + 1 < node.inputs.size(); ++i) {
    const Dim size = node.type.shape[target.size()];
    target.push_back(position(read(node.inputs[i], {picks, picks_end}), size + 1));
    guards.push_back(size - 1 - target.back());
  }
  target.insert(target.end(), picks_end, index.end());
  store(view, target, read(node.inputs.back(), index), guards);
}

int StepBuilder::read(NodeId id, const Dims& index, const Dims& guards) {
  const Node& node = graph_[id];
  const auto* held = node.as<ir::Constant>();
  const bool literal = held != nullptr && product(node.type.shape) == 1;
  std::string key = literal ? std::to_string(id)
                            : fmt::format("{} {} {}", id, to_string(index), to_string(guards));
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  int result = 0;
  if (literal || product(node.type.shape) == 0) {
    result = constant(node.type.dtype, literal ? element(held->weight->load(), 0) : Scalar{});
  } else if (const std::optional<View> view = locate_(id)) {
    result = emit({.kind = Kind::load,
                   .dtype = node.type.dtype,
                   .slot = slot_for(view->buffer, false),
                   .expr = view->address(index),
                   .guards = guards});
  } else {
    result = compute(id, index, guards);
  }
  known_.emplace(std::move(key), result);
  return result;
}

int StepBuilder::compute(NodeId id, const Dims& index, const Dims& guards) {
  const Node& node = graph_[id];
  const bool only_moves = node.is<ir::Stage>() || is_view(node) || node.is(Fn::cast);
  if (!only_moves) add_sources(id);
  for (const std::uint32_t source : only_moves ? node.sources : ir::Sources())
    ir::merge_sources(anchored_[source] ? served_ : step_.sources, {source});
  if (node.is_anchor() || node.is<ir::Pool>())
    return emit({.kind = Kind::accumulator, .value = {.integer = id == second_anchor_ ? 1 : 0}});
  if (node.is<ir::Stage>()) return read(node.inputs[0], index, guards);
  if (node.is<ir::Iota>())
    return emit({.kind = Kind::index, .dtype = DType::int64, .expr = index[0]});
  if (const auto* op = node.as<ir::DimValue>()) return compute_dim_value(*op, index);
  if (node.is<ir::Concat>()) return compute_concat(node, index, guards);
  if (node.is<ir::Gather>()) return compute_gather(node, index, guards);
  if (node.is<ir::Reduce>()) return compute_reduce(node, index);
  if (is_view(node)) return compute_view(id, index, guards);

  Instr instr{.kind = Kind::map, .dtype = node.type.dtype, .fn = std::get<ir::Map>(node.op).fn};
  for (const NodeId operand : node.inputs) {
    instr.operands.push_back(
        read(operand, broadcast_index(index, node.type.shape, graph_[operand].type.shape), guards));
  }
  if (const DType given = graph_.operand(node, 0).type.dtype;
      instr.fn == Fn::bit_cast && step_.problem.kernel.body[instr.operands[0]].dtype != given) {
    // A sum or a widened value is held in another type than its node has, with other bits.
    instr.operands = {emit({.kind = Kind::map, .dtype = given, .operands = instr.operands})};
  }
  // Widening a 16-bit float is no work, as it is held in a float32 already.
  const bool widens = instr.fn == Fn::cast && instr.dtype == DType::float32 &&
                      is_half(graph_.operand(node, 0).type.dtype);
  return widens ? instr.operands[0] : emit(std::move(instr));
}

int StepBuilder::compute_view(NodeId id, const Dims& index, const Dims& guards) {
  const Node& node = graph_[id];
  if (const auto fixed = move_sources_.find(id); fixed != move_sources_.end()) {
    return read(node.inputs[0], fixed->second, guards);
  }
  Dims inside;
  const Dims source = source_index(node, graph_.operand(node, 0).type.shape, index, inside);
  if (never_holds(inside)) return read(node.inputs[1], {}, guards);
  const int value = read(node.inputs[0], source, joined(guards, inside));
  if (inside.empty()) return value;
  return choose(node.type.dtype, inside, value, read(node.inputs[1], {}, guards));
}

int StepBuilder::compute_concat(const Node& node, const Dims& index, const Dims& guards) {
  const int64_t axis = node.as<ir::Concat>()->axis;
  std::optional<int> result;
  Dim start = 0;
  for (const NodeId part : node.inputs) {
    const Dim size = graph_[part].type.shape[axis];
    Dims at = index;
    at[axis] = index[axis] - start;
    start = start + size;
    const Dims inside = joined({}, {at[axis], size - 1 - at[axis]});
    if (never_holds(inside)) continue;
    const int value = read(part, at, joined(guards, inside));
    result = result ? choose(node.type.dtype, inside, value, *result) : value;
  }
  return result ? *result : constant(node.type.dtype, {});
}

int StepBuilder::compute_gather(const Node& node, const Dims& index, Dims guards) {
  const int64_t axis = node.as<ir::Gather>()->axis;
  const Dims& data = graph_.operand(node, 0).type.shape;
  const auto picks_end = index.begin() + axis + graph_.operand(node, 1).type.rank();
  Dims source(index.begin(), index.begin() + axis);
  for (size_t i = 1; i < node.inputs.size(); ++i) {
    const int pick = read(node.inputs[i], {index.begin() + axis, picks_end}, guards);
    const Dim size = data[source.size()];
    source.push_back(position(pick, size));
    add_guard(guards, size - 1);
  }
  source.insert(source.end(), picks_end, index.end());
  return read(node.inputs[0], source, guards);
}

int StepBuilder::compute_reduce(const Node& node, Dims index) {
  const ir::Reduce& op = *node.as<ir::Reduce>();
  const DType dtype = compute_type(node.type.dtype);
  Dim count = 1;
  for (const int64_t axis : op.axes) {
    index[axis] = reduced_index_[axis];
    count = count * graph_.operand(node, 0).type.shape[axis];
  }
  const bool mean = op.kind == ir::Reduction::mean;
  const int total = emit({.kind = Kind::reduce,
                          .dtype = dtype,
                          .operands = {read(node.inputs[0], index)},
                          .reduction = mean ? ir::Reduction::sum : op.kind});
  if (!mean) return total;
  // The mean of nothing is 0.
  const int size = emit({.kind = Kind::index, .dtype = DType::int64, .expr = max(count, 1)});
  const int divisor = emit({.kind = Kind::map, .dtype = dtype, .operands = {size}, .fn = Fn::cast});
  return emit({.kind = Kind::map, .dtype = dtype, .operands = {total, divisor}, .fn = Fn::div});
}

int StepBuilder::compute_dim_value(const ir::DimValue& op, const Dims& index) {
  const Dim flat = reshape_index(index, op.type.shape, {std::ssize(op.values)})[0];
  int result = -1;
  for (int64_t i = 0; i < std::ssize(op.values); ++i) {
    const int value = emit({.kind = Kind::index, .dtype = DType::int64, .expr = op.values[i]});
    result = i == 0 ? value : choose(DType::int64, joined({}, {flat - i}), value, result);
  }
  if (op.type.dtype == DType::int64) return result;
  return emit({.kind = Kind::map, .dtype = op.type.dtype, .operands = {result}, .fn = Fn::cast});
}

}  // namespace burnish::kernel
