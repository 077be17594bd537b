// Gives each stored value its memory, and each group its step.
#include "kernel/lower.h"

#include <algorithm>
#include <set>

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/functions.h"
#include "ir/origin.h"
#include "kernel/bundles.h"
#include "kernel/fusion.h"
#include "kernel/gates.h"
#include "kernel/in_place.h"
#include "kernel/index_map.h"
#include "kernel/layout.h"
#include "kernel/merge_steps.h"
#include "kernel/prepare.h"
#include "kernel/stems.h"
#include "kernel/step_builder.h"
#include "kernel/taps.h"

namespace burnish::kernel {
namespace {

using ir::Node;
using ir::NodeId;

ir::WeightRef reordered(const ir::WeightRef& weight, const Shape& order) {
  Shape moving = order;
  std::erase_if(moving, [&](int64_t axis) { return weight->shape[axis] == 1; });
  return std::ranges::is_sorted(moving) ? weight : ir::transposed(weight, order);
}

/// Of the window that slides over `input` to give `output`.
std::vector<WindowAxis> window_axes(const ir::Sliding& sliding, const Dims& input,
                                    const Dims& output) {
  std::vector<WindowAxis> axes;
  for (size_t i = 0; i < sliding.rank(); ++i) {
    axes.push_back({input[i + 2], output[i + 2], sliding.size[i], sliding.step[i],
                    sliding.dilation[i], sliding.before[i]});
  }
  return axes;
}

/// Gives an epilogue its variables, and returns them as an index.
Dims set_domain(StepBuilder& step, Dim rows, const Product& product) {
  const Dims domain{Dim::index("batch", product.batch), Dim::index("row", rows),
                    Dim::index("column", product.columns)};
  step.problem().kernel.outer = domain;
  return broadcast_index(domain, extents(domain), extents(domain));
}

/// The same for a convolution's, with an index into its result of this shape.
Dims set_image_domain(StepBuilder& step, Dims shape, const Product& conv) {
  shape.erase(shape.begin() + 1);
  const Dims place = set_domain(step, product(shape), conv);
  Dims index = unflatten(place[1], shape);
  index.insert(index.begin() + 1, place[0] * conv.columns + place[2]);
  return index;
}

class Assembler {
 public:
  Assembler(const ir::Graph& graph, const Target& target)
      : graph_(graph),
        target_(target),
        uses_(graph),
        groups_(choose_groups(graph, uses_, target)),
        orders_(choose_axis_orders(graph, uses_)),
        anchored_(sources_of_anchors(graph)),
        views_(graph.nodes.size()) {}

  Program run() {
    for (size_t i = 0; i < graph_.inputs.size(); ++i)
      allocate(graph_.inputs[i].node, Role::input, static_cast<int>(i));
    for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
      if (graph_.outputs[i].overwrites >= 0) {
        lend_input(i);
      } else {
        allocate(graph_.outputs[i].node, Role::output, i);
        lend_output(graph_.outputs[i].node);
      }
    }
    // Outer concats first, so that nested ones share their memory.
    for (auto entry = groups_.rbegin(); entry != groups_.rend(); ++entry) {
      if (graph_[entry->first].is<ir::Concat>()) lend_slices(entry->first);
    }
    for (const auto& [id, group] : groups_) {
      const Node& node = graph_[id];
      if (node.is<ir::Stage>() && !views_[id]) views_[id] = view_in_place(id);
      if (node.is<ir::Stage>() && views_[id] && !uses_.is_output(id)) continue;
      if (!views_[id]) allocate(id, Role::activation);
      if (product(node.type.shape) == 0 || lent_outputs_.contains(id)) continue;
      if (node.is<ir::Concat>()) {
        add_concat_copies(id);
      } else if (node.is<ir::Attention>()) {
        add_attention(id);
      } else if (is_in_place_scatter(graph_, node)) {
        add_updates(id);
      } else if (node.is_direct()) {
        add_direct(id);
      } else if (group.anchor && runs_as_stem(*group.anchor)) {
        add_stem(id, group);
      } else if (group.anchor) {
        add_product(id, group);
      } else {
        add_kernel(id, group);
      }
    }
    program_.taps = find_taps(graph_, views_, program_.buffers);
    return std::move(program_);
  }

  const std::vector<Overwrite>& overwrites() const { return overwrites_; }

 private:
  const View& allocate(NodeId id, Role role, int port = -1, ir::WeightRef weight = nullptr) {
    const ir::Type& type = graph_[id].type;
    program_.buffers.push_back(
        {type.dtype, product(type.shape), role, port, std::move(weight), type.shape});
    return views_[id].emplace(View{static_cast<int>(program_.buffers.size()) - 1, 0,
                                   strides_in_order(type.shape, orders_[id])});
  }

  const View& allocate_weight(NodeId id, const ir::Constant& constant) {
    return allocate(id, Role::weight, -1, reordered(constant.weight, orders_[id]));
  }

  std::optional<View> locate(NodeId id) {
    const auto* constant = graph_[id].as<ir::Constant>();
    return constant != nullptr && !views_[id] ? allocate_weight(id, *constant) : views_[id];
  }

  StepBuilder start_step() {
    return {graph_, program_, anchored_, [this](NodeId id) { return locate(id); }};
  }

  /// Lets a direct primitive write the caller's buffer, if nothing else reads its result.
  void lend_output(NodeId output) {
    NodeId id = graph_[output].inputs[0];
    while (uses_.single(id) && graph_[id].is<ir::Reshape>() && !groups_.contains(id))
      id = graph_[id].inputs[0];
    if (!uses_.single(id) || !graph_[id].is_direct()) return;
    views_[id] = View{views_[output].value().buffer, 0,
                      strides_in_order(graph_[id].type.shape, orders_[id])};
    lent_outputs_.insert(output);
  }

  /// Lets scatters write the caller's input. Each state of that memory is a buffer of its own.
  void lend_input(int output) {
    const ir::Port& port = graph_.outputs[output];
    int before = views_[graph_.inputs[port.overwrites].node].value().buffer;
    const std::vector<NodeId> scatters = in_place_scatters(graph_, port);
    for (auto id = scatters.rbegin(); id != scatters.rend(); ++id) {
      const int after = allocate(*id, Role::input, port.overwrites).buffer;
      views_[*id].emplace(view_in_input(graph_, *id).value()).buffer = after;
      overwrites_.push_back({std::exchange(before, after), after, output});
    }
    views_[port.node] =
        View{before, 0, strides_in_order(graph_[port.node].type.shape, orders_[port.node])};
    lent_outputs_.insert(port.node);
  }

  /// The part of a concat's memory that each operand fills.
  std::vector<View> slices(NodeId concat) const {
    const int64_t axis = graph_[concat].as<ir::Concat>()->axis;
    std::vector<View> parts;
    View next = views_[concat].value();
    for (const NodeId part : graph_[concat].inputs) {
      parts.push_back(next);
      next.offset = next.offset + next.strides[axis] * graph_[part].type.shape[axis];
    }
    return parts;
  }

  void lend_slices(NodeId concat) {
    if (!views_[concat]) allocate(concat, Role::activation);
    const std::vector<View> parts = slices(concat);
    for (size_t i = 0; i < parts.size(); ++i) {
      const NodeId part = graph_[concat].inputs[i];
      // A pool or a matrix product ends in a Reshape, which is not stored.
      const bool reshapes = graph_[part].is<ir::Reshape>() && !groups_.contains(part);
      const NodeId stored = reshapes ? graph_[part].inputs[0] : part;
      const Node& node = graph_[stored];
      if (!groups_.contains(stored) || views_[stored] || node.is<ir::Attention>() ||
          node.is_direct() || (reshapes && !node.is<ir::Reduce, ir::MatMul>())) {
        continue;
      }
      if (reshapes) {
        const Dims index = axis_variables("i", node.type.shape);
        const Dims place = reshape_index(index, node.type.shape, graph_[part].type.shape);
        views_[stored] = strided_view(parts[i].buffer, parts[i].address(place), index);
        if (!views_[stored]) continue;
      }
      views_[part] = parts[i];
      orders_[part] = orders_[concat];
    }
  }

  void add_concat_copies(NodeId concat) {
    const std::vector<View> parts = slices(concat);
    for (size_t i = 0; i < parts.size(); ++i) {
      const NodeId part = graph_[concat].inputs[i];
      const std::optional<View>& found = views_[part];
      if (found && found->buffer == parts[i].buffer && found->offset == parts[i].offset) continue;
      StepBuilder step = start_step();
      step.add_sources(concat);
      const Dims index = axis_variables("i", graph_[part].type.shape);
      step.store(parts[i], index, step.read(part, index));
      finish_kernel(step, index, orders_[concat], {});
    }
  }

  bool runs_as_stem(NodeId id) const { return target_.has_stems && is_stem(graph_, graph_[id]); }

  /// The strides with which a Stage's operand already lies in memory, if an anchor can read it
  /// there.
  std::optional<View> view_in_place(NodeId stage) {
    const Node& node = graph_[stage];
    if (const auto* constant = graph_.operand(node, 0).as<ir::Constant>())
      return allocate_weight(stage, *constant);
    if (product(node.type.shape) == 0) return std::nullopt;
    const Dims variables = axis_variables("i", node.type.shape);
    Dims index = variables;
    Dims guards;
    NodeId base = node.inputs[0];
    const bool for_stems =
        !uses_.is_output(stage) &&
        std::ranges::all_of(uses_.consumers(stage), [&](NodeId id) { return runs_as_stem(id); });
    for (; !groups_.contains(base); base = graph_[base].inputs[0]) {
      if (for_stems && is_stem_cast(graph_, graph_[base], node.type.dtype)) continue;
      if (!is_view(graph_[base])) break;
      const auto* slice = graph_[base].as<ir::Slice>();
      if (slice != nullptr &&
          std::ranges::any_of(slice->step, [](int64_t step) { return step < 0; }))
        return std::nullopt;
      index = source_index(graph_[base], graph_.operand(graph_[base], 0).type.shape, index, guards);
    }
    std::optional<View> view = locate(base);
    if (!view || !guards.empty()) return std::nullopt;
    // Only our own kernels may read the caller's memory. For a cache that is worth losing cuDNN.
    const auto reads_ports = [&](NodeId id) {
      const Node& reader = graph_[id];
      if (const auto* attention = reader.as<ir::Attention>())
        return attention->key_counts || graph_[base].is<ir::Scatter>();
      return reader.is_direct() && !is_in_place_scatter(graph_, reader);
    };
    if (program_.buffers[view->buffer].role == Role::input && !for_stems &&
        !std::ranges::all_of(uses_.consumers(stage), reads_ports)) {
      return std::nullopt;
    }

    view = strided_view(view->buffer, view->address(index), variables);
    return view && suits_readers(stage, *view) ? view : std::nullopt;
  }

  bool suits_readers(NodeId stage, View& view) const {
    const Node& node = graph_[stage];
    const Dims& shape = node.type.shape;
    const Dims dense = strides_in_order(shape, orders_[stage]);
    for (size_t i = 0; i < shape.size(); ++i) {
      if (shape[i] == 1) view.strides[i] = dense[i];
    }
    for (const NodeId reader : uses_.consumers(stage)) {
      if (graph_[reader].is<ir::Conv>() && graph_[reader].inputs[1] == stage &&
          view.strides != dense)
        return false;
    }
    const int64_t fastest = node.as<ir::Stage>()->fastest;
    if (fastest < 0) return true;
    const auto whole = [&](Dim count) {
      return provably_multiple(count, static_cast<int64_t>(16 / size_of(node.type.dtype)));
    };
    const bool aligned = whole(view.offset) && std::ranges::all_of(view.strides, [&](Dim stride) {
                           return stride == 1 || whole(stride);
                         });
    // A copy can mend the alignment only if the rows are whole vectors.
    return view.strides[fastest] == 1 &&
           (aligned || !target_.vector_operands || !whole(shape[fastest]));
  }

  void add_kernel(NodeId id, const Group& group) {
    StepBuilder step = start_step();
    const Dims index = axis_variables("i", graph_[id].type.shape);
    Dims inner;
    if (group.reduction) {
      const Node& reduction = graph_[*group.reduction];
      const Shape& axes = reduction.as<ir::Reduce>()->axes;
      const Dims reduced =
          group.stores_rows ? index : axis_variables("r", graph_.operand(reduction, 0).type.shape);
      for (const int64_t axis : orders_[group.stores_rows ? id : reduction.inputs[0]]) {
        if (std::ranges::count(axes, axis) > 0 && reduced[axis] != 0)
          inner.push_back(reduced[axis]);
      }
      step.set_reduced_index(reduced);
    }
    step.store(views_[id].value(), index, step.compute(id, index));
    finish_kernel(step, index, orders_[id], inner);
  }

  void add_updates(NodeId scatter) {
    StepBuilder step = start_step();
    const ir::Type& updates = graph_[graph_[scatter].inputs.back()].type;
    const Dims index = axis_variables("i", updates.shape);
    step.store_update(scatter, views_[scatter].value(), index);
    finish_kernel(step, index, ir::axis_range(0, updates.rank()), {});
  }

  void finish_kernel(StepBuilder& step, const Dims& index, const Shape& order, const Dims& inner) {
    Kernel& kernel = step.problem().kernel;
    kernel.inner = inner;
    for (const int64_t axis : order) {
      if (index[axis] != 0 && std::ranges::count(inner, index[axis]) == 0)
        kernel.outer.push_back(index[axis]);
    }
    kernel = simplify_domain(std::move(kernel));
    program_.steps.push_back(step.finish());
  }

  const View& operand_view(const Node& anchor, size_t index) const {
    return views_[anchor.inputs[index]].value();
  }

  Product describe_matmul(const Node& node, StepBuilder& step) const {
    const Dims& a = graph_.operand(node, 0).type.shape;
    Product product{
        graph_.operand(node, 0).type.dtype, false, a[0], a[1], node.type.shape[2], a[2]};
    product.a = step.operand(operand_view(node, 0));
    product.b = step.operand(operand_view(node, 1), true);
    if (const auto* op = node.as<ir::PackedMatMul>()) {
      product.b.strides = Dims(4, 0);
      product.packed = {op->bits, op->group,
                        op->group > 0 ? step.operand(operand_view(node, 2), true).slot : -1};
      return product;
    }
    product.tf32 = node.as<ir::MatMul>()->tf32;
    product.shifted = node.as<ir::MatMul>()->shifted;
    Dims& strides = product.b.strides;
    if (strides.size() == 2) strides.insert(strides.begin(), 0);
    strides = {strides[0], strides[2], strides[1], 0};
    return product;
  }

  /// All but its `b`.
  Product describe_image(const Node& node, StepBuilder& step) const {
    const ir::Conv& op = *node.as<ir::Conv>();
    const auto& [dtype, x] = graph_.operand(node, 0).type;
    Product product{dtype,           op.tf32, op.groups, x[0], node.type.shape[1] / op.groups,
                    x[1] / op.groups};
    product.shifted = op.shifted;
    product.window = window_axes(op.sliding, x, node.type.shape);
    product.a = step.operand(operand_view(node, 0));
    product.a.strides.insert(product.a.strides.begin(), product.depth);
    return product;
  }

  Product describe_conv(const Node& node, StepBuilder& step) const {
    Product product = describe_image(node, step);
    product.b = step.operand(operand_view(node, 1), true);
    const Dims w = product.b.strides;
    product.b.strides = {w[0] * product.columns, w[0], w[1], w.back()};
    return product;
  }

  void add_stem(NodeId id, const Group& group) {
    const Node& conv = graph_[group.anchor.value()];
    StepBuilder step = start_step();
    step.add_sources(group.anchor.value());
    StemProblem stem{describe_image(conv, step), {}};
    const ir::WeightRef filters =
        pack_stem_filters(graph_.operand(graph_.operand(conv, 1), 0).as<ir::Constant>()->weight);
    program_.buffers.push_back(
        {filters->dtype, element_count(filters->shape), Role::weight, -1, filters});
    stem.product.b = step.operand({static_cast<int>(program_.buffers.size()) - 1, 0, {}}, true);

    const Node& reader = graph_[uses_.consumers(group.anchor.value()).front()];
    const auto* pool = reader.as<ir::Pool>();
    if (pool != nullptr) stem.pool = window_axes(pool->sliding, conv.type.shape, reader.type.shape);
    step.problem().anchor = stem;
    const Dims index =
        set_image_domain(step, pool != nullptr ? reader.type.shape : conv.type.shape, stem.product);
    finish_epilogue(step, id, group, index);
  }

  void add_product(NodeId id, const Group& group) {
    const Node& anchor = graph_[group.anchor.value()];
    StepBuilder step = start_step();
    Product product =
        anchor.is<ir::Conv>() ? describe_conv(anchor, step) : describe_matmul(anchor, step);
    if (group.second_anchor) {
      step.set_second_anchor(*group.second_anchor);
      product.second_b = step.operand(operand_view(graph_[*group.second_anchor], 1), true);
      product.second_b->strides = product.b.strides;
    }
    step.problem().anchor = product;
    const Dims index = anchor.is<ir::Conv>() ? set_image_domain(step, anchor.type.shape, product)
                                             : set_domain(step, product.rows(), product);
    finish_epilogue(step, id, group, index);
  }

  /// `index` is the accumulator's place in the anchor's result.
  void finish_epilogue(StepBuilder& step, NodeId id, const Group& group, Dims index) {
    for (const NodeId move : group.moves) {
      step.set_move_source(move, index);
      const Node& node = graph_[move];
      const Dims source = index;
      if (const auto* transpose = node.as<ir::Transpose>()) {
        for (size_t i = 0; i < index.size(); ++i) index[i] = source[transpose->perm[i]];
      } else {
        index = reshape_index(source, graph_.operand(node, 0).type.shape, node.type.shape);
      }
    }
    step.store(views_[id].value(), index, step.compute(id, index));
    program_.steps.push_back(step.finish());
  }

  void add_attention(NodeId id) {
    const Node& node = graph_[id];
    const ir::Attention& op = *node.as<ir::Attention>();
    const Dims& q = graph_.operand(node, 0).type.shape;
    const Dims& v = graph_.operand(node, 2).type.shape;
    StepBuilder step = start_step();
    step.add_sources(id);
    const auto rows_of = [&](const View& view) {
      Operand operand = step.operand(view);
      operand.strides.pop_back();
      return operand;
    };
    AttentionProblem problem{node.type.dtype,
                             q[0],
                             q[1],
                             v[1],
                             q[2],
                             v[2],
                             q[3].value(),
                             v[3].value(),
                             op.scale,
                             op.zero_masked_rows,
                             rows_of(operand_view(node, 0)),
                             rows_of(operand_view(node, 1)),
                             rows_of(operand_view(node, 2)),
                             rows_of(views_[id].value())};
    for (size_t i = 3; i < node.inputs.size(); ++i) {
      Operand operand = step.operand(operand_view(node, i));
      for (size_t axis = 0; axis < operand.strides.size(); ++axis) {
        if (graph_.operand(node, i).type.shape[axis] == 1) operand.strides[axis] = 0;
      }
      (op.key_counts && i + 1 == node.inputs.size() ? problem.key_counts : problem.bias) = operand;
    }
    step.problem().anchor = problem;
    program_.steps.push_back(step.finish());
  }

  void add_direct(NodeId id) {
    StepBuilder step = start_step();
    step.add_sources(id);
    DirectProblem problem{graph_[id].op};
    std::vector<NodeId> values = graph_[id].inputs;
    values.push_back(id);
    for (const NodeId value : values) {
      problem.shapes.push_back(graph_[value].type.shape);
      problem.views.push_back(step.operand(views_[value].value(), true));
    }
    step.problem().anchor = std::move(problem);
    program_.steps.push_back(step.finish());
  }

  const ir::Graph& graph_;
  const Target& target_;
  ir::Uses uses_;
  std::map<NodeId, Group> groups_;
  std::vector<Shape> orders_;
  std::vector<bool> anchored_;
  std::vector<std::optional<View>> views_;
  std::set<NodeId> lent_outputs_;
  std::vector<Overwrite> overwrites_;
  Program program_;
};

}  // namespace

Program lower(const ir::Graph& graph, const Target& target) {
  ir::Graph prepared = lower_quantization(graph, target);
  if (target.vector_operands) {
    prepared = reduce_pooled_products(stack_shared_norms(arrange_group_norms(std::move(prepared))));
    prepared = spread_maps_over_concats(std::move(prepared));
  } else {
    prepared = localize_excitations(std::move(prepared));
  }
  if (target.has_stems) prepared = hoist_stem_pools(std::move(prepared));
  prepared = decompose(prepared, target);
  if (target.vector_operands) prepared = split_gates(pad_channels(prepared, target));
  while (true) {
    const ir::Graph staged = add_stages(prepared, target);
    Assembler assembler(staged, target);
    Program program = assembler.run();
    const std::vector<int> unsafe = order_overwrites(program, assembler.overwrites());
    if (unsafe.empty() && target.vector_operands)
      return bundle_steps(merge_steps(std::move(program)));
    if (unsafe.empty()) return program;
    for (const int output : unsafe) prepared.outputs[output].overwrites = -1;
  }
}

}  // namespace burnish::kernel
