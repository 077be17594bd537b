#include "ir/builder.h"

#include <cstring>

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/fold.h"
#include "ir/simplify.h"
#include "ir/sizes.h"
#include "ir/text.h"

namespace burnish::ir {
namespace {

std::string node_key(const Op& op, const Values& operands) {
  std::string key(name_of(op));
  for (const Value operand : operands) key += fmt::format(" {}", operand.id);
  for (const auto& attribute : attributes_of(op)) key += " " + attribute.second;
  for (const Body& body : bodies_of(op)) key += fmt::format(" {}", fmt::ptr(body.get()));
  return key;
}

/// Small constants are shared by content, and large ones by identity.
std::string constant_key(const Weight& weight) {
  constexpr size_t kSmallBytes = 64;
  if (!weight.resident || weight.resident->bytes() > kSmallBytes) {
    return fmt::format("weight {}", static_cast<const void*>(&weight));
  }
  return fmt::format("{} {} {}", short_name(weight.dtype), to_string(weight.shape),
                     std::string_view(weight.resident->data<char>(), weight.resident->bytes()));
}

/// If `capped` is min(size, limit) for a number above 1: the limit.
std::optional<Dim> cap_on(Dim size, Dim capped) {
  const Atom* atom = capped.as_atom();
  if (atom == nullptr || atom->kind != Atom::Kind::min) return std::nullopt;
  const Dim limit = atom->left + atom->right - size;
  const bool found = limit.is_constant() && limit.value() > 1 && min(size, limit) == capped;
  return found ? std::optional(limit) : std::nullopt;
}

}  // namespace

Builder Builder::nested() const {
  Builder inner(graph_.source_names);
  inner.sources_ = sources_;
  inner.symbol_count_ = symbol_count_;
  return inner;
}

Value Builder::append(Op op, const Values& operands, Type type) {
  std::vector<NodeId> inputs;
  for (const Value operand : operands) inputs.push_back(operand.id);
  nodes_.push_back({std::move(op), std::move(inputs), std::move(type), {}});
  const Value value{this, size() - 1};
  add_sources(value, sources_);
  return value;
}

Value Builder::input(const std::string& name, Type type) {
  const Input op{std::move(type)};
  const Value value = append(op, {}, op.type);
  graph_.inputs.push_back({name, value.id});
  return value;
}

Value Builder::constant(const WeightRef& weight) {
  const std::string key = constant_key(*weight);
  if (const std::optional<NodeId> twin = known_.find(key)) return {this, *twin};
  known_.insert(key, size());
  return append(Constant{weight}, {}, {weight->dtype, to_dims(weight->shape)});
}

Value Builder::scalar(double value, DType dtype) {
  return constant(filled(dtype, {}, make_scalar(value, dtype)));
}

Value Builder::dim_values(Type type, Dims values) {
  return emit(DimValue{std::move(type), std::move(values)}, {});
}

Value Builder::emit(const Op& op, const Values& operands) {
  if (const auto* held = std::get_if<Constant>(&op)) return constant(held->weight);
  const std::string key = node_key(op, operands);
  if (const std::optional<NodeId> found = known_.find(key)) {
    const Value twin{this, *found};
    if (twin.node().op.index() == op.index()) add_sources(twin, sources_);
    return twin;
  }
  std::vector<Type> types;
  for (const Value operand : operands) types.push_back(operand.node().type);
  Type type = infer_type(op, types);

  std::optional<Value> result = simplify(op, type, operands);
  if (!result && !is_control(op)) result = fold(*this, op, type, operands);
  if (!result) result = append(op, operands, std::move(type));
  known_.insert(key, result->id);
  return *result;
}

Dim Builder::fresh_symbol(int64_t high) {
  const std::string name = fmt::format("{}{}", kDataSymbolPrefix, (*symbol_count_)++);
  return Dim::symbol(name, 0, std::max<int64_t>(high, 1));
}

Dim Builder::read_size(Value value, Dim typical, Dim bound) {
  const Value number = elements_of(emit(Reshape{}, {value})).front();
  if (const std::optional<Dim> known = formula_of(number)) {
    require(Constraint::Kind::at_most, 0, *known);
    return *known;
  }
  if (value.dtype() == DType::boolean) bound = 1;
  if (bound == 0) return 0;
  const auto [entry, fresh] = read_sizes_.try_emplace(number.id);
  if (fresh) {
    entry->second = fresh_symbol(bound == -1 ? kUnbounded : bound.range().high);
    emit(ReadSize{entry->second, typical, bound}, {number});
  }
  return entry->second;
}

void Builder::add_sources(Value value, const Sources& sources) {
  Node& node = nodes_[value.id];
  if (!node.is<Input, Constant>()) merge_sources(node.sources, sources);
}

void Builder::add_tensors(Value value, const Sources& tensors) {
  if (tensors.empty()) return;
  // Neighbouring reshapes are merged, which would lose the name of what lay between.
  while (value.node().is<Reshape>()) value = value.operand(0);
  Node& node = nodes_[value.id];
  if (!node.is<Input, Constant, DimValue>()) merge_sources(node.tensors, tensors);
}

void Builder::require(Constraint::Kind kind, Dim left, Dim right) {
  add_constraint({kind, left, right, graph_.source_names.first_of(sources_)});
}

void Builder::add_constraint(Constraint constraint) {
  using Kind = Constraint::Kind;
  const auto& [kind, left, right, origin] = constraint;
  const bool may_broadcast = kind == Kind::broadcasts_to && left.range().low <= 1;
  if (left == right || (may_broadcast && left == 1)) return;
  // A table that is sliced to an input's length gives min(n, 512) == n, which reads better so.
  if (const std::optional<Dim> limit = cap_on(right, left); limit && kind != Kind::at_most) {
    return add_constraint({Kind::at_most, right, *limit, origin});
  }
  if (kind == Kind::at_most && provably_le(left, right)) return;
  const Interval surplus = (left - right).range();
  if (!may_broadcast && (surplus.low > 0 || (surplus.high < 0 && kind != Kind::at_most))) {
    fail("the sizes do not fit: it needs {}", constraint.text());
  }
  if (known_constraints_.emplace(constraint.text(), graph_.constraints.size()).second) {
    graph_.constraints.push_back(std::move(constraint));
  }
}

Graph Builder::finish() {
  graph_.nodes.assign(std::make_move_iterator(nodes_.begin()),
                      std::make_move_iterator(nodes_.end()));
  return remove_dead_nodes(std::move(graph_));
}

std::optional<Tensor> constant_of(Value value) {
  const auto* constant = value.node().as<Constant>();
  return constant == nullptr ? std::nullopt : std::optional(constant->weight->load());
}

std::optional<Dims> dims_of(Value value) {
  constexpr int64_t kMostElements = 1024;
  if (const auto* symbolic = value.node().as<DimValue>()) return symbolic->values;
  const auto* constant = value.node().as<Constant>();
  if (constant == nullptr || is_float(value.dtype()) || is_narrow(value.dtype()) ||
      element_count(constant->weight->shape) > kMostElements) {
    return std::nullopt;
  }
  return to_dims(to_integers(constant->weight->load()));
}

std::optional<Scalar> uniform_value(const Node& node) {
  const auto* constant = node.as<Constant>();
  if (constant == nullptr) return std::nullopt;
  const std::optional<Tensor>& tensor = constant->weight->resident;
  if (!tensor || tensor->size() == 0) return std::nullopt;
  const size_t step = size_of(tensor->dtype());
  if (std::memcmp(tensor->data(), tensor->data<char>() + step, tensor->bytes() - step) != 0) {
    return std::nullopt;
  }
  return element(*tensor, 0);
}

}  // namespace burnish::ir
