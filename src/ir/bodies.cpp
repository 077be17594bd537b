#include "ir/bodies.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/fail.h"
#include "ir/functions.h"
#include "ir/scopes.h"
#include "ir/sizes.h"

namespace burnish::ir {
namespace {

bool mentions_any(Dim size, const Dims& symbols) {
  return std::ranges::any_of(symbols, [&](Dim symbol) { return depends_on(size, symbol); });
}

/// Emits the Results of one node. Sizes that are equal inside it share a symbol outside.
class Results {
 public:
  explicit Results(Value source) : source_(source) {}

  /// A size for the next result, which is `a` or `b` inside the node.
  Dim unknown(Dim a, Dim b) {
    const std::array key{a, b};
    for (const auto& [known, symbol] : symbols_) {
      if (known == key) return symbol;
    }
    binds_.push_back(source_.builder->fresh_symbol(std::max(a.range().high, b.range().high)));
    return symbols_.emplace_back(key, binds_.back()).second;
  }

  Value emit(int64_t index, Type type) {
    return source_.builder->emit(Result{index, std::move(type), std::exchange(binds_, {})},
                                 {source_});
  }

 private:
  Value source_;
  std::vector<std::pair<std::array<Dim, 2>, Dim>> symbols_;
  Dims binds_;
};

/// Makes the body take `operands`, which include all that it captured.
Body taking(BodyBuilder::Finished body, const Values& operands) {
  std::vector<Port> inputs;
  for (const Value operand : operands) {
    const auto found = std::ranges::find(body.captured, operand);
    inputs.push_back({fmt::format("outer{}", inputs.size()),
                      found == body.captured.end()
                          ? body.graph.add(Input{operand.node().type}, {})
                          : body.graph.inputs[found - body.captured.begin()].node});
  }
  body.graph.inputs = std::move(inputs);
  return std::make_shared<const Graph>(std::move(body.graph));
}

/// What an If gives, in terms of its condition, where no body has to run to know it.
class Choice {
 public:
  explicit Choice(const If& op) : condition_(op.condition), inner_(data_symbols(*op.bodies[0])) {
    for (const Dim symbol : data_symbols(*op.bodies[1])) inner_.push_back(symbol);
  }

  std::optional<Dim> value(Dim a, Dim b) const {
    // In a chain of Ifs each formula would hold the one before it several times.
    constexpr size_t kLongestFormula = 400;
    constexpr int64_t kLargest = int64_t{1} << 31U;
    for (const Dim each : {a, b}) {
      const int64_t number = each.constant_term();
      if (mentions_any(each, inner_) || number > kLargest || number < -kLargest) return {};
    }
    if (a == b) return a;
    const Dim chosen = condition_ * (a - b) + b;
    return chosen.key().size() > kLongestFormula ? std::nullopt : std::optional(chosen);
  }

  std::optional<Dim> size(Dim a, Dim b) const {
    const std::optional<Dim> chosen = value(a, b);
    if (!chosen || a == b) return chosen;
    if (depends_on_data(condition_)) return std::nullopt;
    return max(*chosen, std::max<int64_t>(std::min(a.range().low, b.range().low), 0));
  }

  /// The elements, if both nodes are short lists of sizes.
  std::optional<Dims> elements(const Node& a, const Node& b) const {
    const std::optional<Dims> first = listed(a);
    const std::optional<Dims> second = listed(b);
    if (!first || !second || a.type != b.type) return std::nullopt;
    Dims chosen;
    for (size_t i = 0; i < first->size(); ++i) {
      // Readers take a formula for a size, but in a shape 0 and -1 have meanings of their own.
      const Dim least = min((*first)[i], (*second)[i]);
      if (a.type.dtype != DType::boolean && (*first)[i] != (*second)[i] && !provably_le(1, least)) {
        return std::nullopt;
      }
      const std::optional<Dim> each = value((*first)[i], (*second)[i]);
      if (!each) return std::nullopt;
      chosen.push_back(*each);
    }
    return chosen;
  }

 private:
  static std::optional<Dims> listed(const Node& node) {
    constexpr int64_t kLongestList = 8;
    if (!node.is<Constant, DimValue>() || product(node.type.shape).value() > kLongestList) {
      return std::nullopt;
    }
    Builder scratch;
    return dims_of(scratch.emit(node.op, {}));
  }

  Dim condition_;
  Dims inner_;
};

/// Whether the body reads a size that follows from the trip's number and no other tensor.
bool sizes_follow_trip(const Graph& body) {
  enum Origin : std::uint8_t { kFixed, kTrip, kData };
  std::vector<Origin> origins(body.nodes.size(), kFixed);
  for (NodeId id = 0; id < body.nodes.size(); ++id) {
    if (body[id].is<Input>()) origins[id] = id == body.inputs[0].node ? kTrip : kData;
    for (const NodeId operand : body[id].inputs) {
      origins[id] = std::max(origins[id], origins[operand]);
    }
    if (body[id].is<ReadSize>() && origins[id] == kTrip) return true;
  }
  return false;
}

bool is_true(const std::optional<Value>& flag) {
  if (!flag) return true;
  return dims_of(*flag) == Dims{1};
}

std::optional<Values> unroll(Builder& builder, int64_t trips, Values carried,
                             const LoopStep& step) {
  std::vector<Values> stacks;
  for (int64_t i = 0; i < trips; ++i) {
    const Value number = scalar_of(builder, i);
    TripResult result = step({builder, std::identity(), number, carried});
    if (i + 1 < trips && !is_true(result.go_on)) return std::nullopt;
    carried = std::move(result.carried);
    stacks.resize(result.stacked.size());
    for (size_t k = 0; k < stacks.size(); ++k) stacks[k].push_back(result.stacked[k]);
  }
  for (const Values& parts : stacks) carried.push_back(stack(parts));
  return carried;
}

/// Starts from the assumption that nothing changes from trip to trip, and builds the body again
/// with whatever did change left open, until the assumptions hold.
class LoopBuilder {
 public:
  LoopBuilder(Builder& outer, Dim trips, const Values& initial, const LoopStep& step)
      : outer_(outer), trips_(trips), initial_(initial), step_(step) {
    reset();
  }

  Values run() {
    for (bool settled = false; !settled;) {
      try {
        settled = trace();
      } catch (const UnsupportedError&) {
        throw;
      } catch (const InputError&) {
        // The first trip may skip a branch that cannot take the initial values, such as empty ones.
        if (std::exchange(empties_open_, true)) throw;
        for (Carried& each : carried_) {
          each.varies = true;
          for (Dim& size : each.type.shape) size = size == 0 ? open_size() : size;
        }
      }
    }
    return trips_ == 0 ? without_trips() : emit();
  }

 private:
  struct Carried {
    Type type;
    bool varies = false;
  };

  void reset() {
    carried_.clear();
    open_.clear();
    empties_open_ = false;
    for (const Value value : initial_) carried_.push_back({value.node().type});
  }

  Dim open_size() { return open_.emplace_back(outer_.fresh_symbol()); }
  bool is_open(Dim size) const { return std::ranges::count(open_, size) > 0; }

  Trip begin(BodyBuilder& body) const {
    Builder& inner = body.builder();
    Trip trip{inner, body.capturer(), inner.input("trip", {DType::int64}), initial_};
    for (size_t i = 0; i < carried_.size(); ++i) {
      if (!carried_[i].varies) continue;
      trip.carried[i] = inner.input(fmt::format("carried{}", i), carried_[i].type);
    }
    for (size_t i = 0; i < carried_.size(); ++i) {
      if (!carried_[i].varies) trip.carried[i] = body.capture(initial_[i]);
    }
    if (trip_is_size_) {
      // The `min` changes no value, but proves that a slice at this position is in range.
      const Dim last = max(trips_ - 1, 0);
      const Dim number = min(inner.read_size(trip.number, 0, last), last);
      trip.number = scalar_of(inner, number);
    }
    return trip;
  }

  /// Returns whether the assumptions about this value held.
  bool widen(Carried& assumed, Value before, Value after) {
    if (after.dtype() != before.dtype()) {
      fail("a carried value changes from {} to {}", to_string(before.node().type),
           to_string(after.node().type));
    }
    if (after.rank() != before.rank()) {
      fail<UnsupportedError>(
          "a carried value changes in rank, from {} to {}, and the trips are not known when the "
          "engine is built",
          to_string(before.shape()), to_string(after.shape()));
    }
    bool held = assumed.varies || after == before;
    assumed.varies |= !held;
    for (size_t axis = 0; axis < after.shape().size(); ++axis) {
      Dim& size = assumed.type.shape[axis];
      if (size == after.shape()[axis] || is_open(size)) continue;
      size = open_size();
      held = false;
    }
    return held;
  }

  bool trace() {
    BodyBuilder body(outer_);
    const Trip trip = begin(body);
    const TripResult result = step_(trip);
    counted_ = is_true(result.go_on);
    const Value yes = trip.builder.scalar(1, DType::boolean);
    Values outputs{counted_ ? yes : cast(reshape(result.go_on.value_or(yes), {}), DType::boolean)};
    bool settled = true;
    for (size_t i = 0; i < carried_.size(); ++i) {
      settled &= widen(carried_[i], trip.carried[i], result.carried.at(i));
      if (carried_[i].varies) outputs.push_back(result.carried[i]);
    }
    stacked_.clear();
    for (const Value value : result.stacked) {
      outputs.push_back(value);
      stacked_.push_back(value.node().type);
    }
    body_ = body.finish(outputs);
    if (trip_is_size_ || !sizes_follow_trip(body_.graph)) return settled;
    trip_is_size_ = true;
    reset();
    return false;
  }

  Dims inner_symbols() const {
    Dims symbols = data_symbols(body_.graph);
    symbols.insert(symbols.end(), open_.begin(), open_.end());
    return symbols;
  }

  Values without_trips() const {
    const Dims inner = inner_symbols();
    Values values = initial_;
    for (const Type& type : stacked_) {
      Dims shape{0};
      for (const Dim size : type.shape) shape.push_back(mentions_any(size, inner) ? 0 : size);
      values.push_back(broadcast(outer_.scalar(0, type.dtype), shape));
    }
    return values;
  }

  Values emit() {
    const Dims inner = inner_symbols();
    Values operands;
    for (size_t i = 0; i < carried_.size(); ++i) {
      if (carried_[i].varies) operands.push_back(initial_[i]);
    }
    const Loop op{
        trips_, std::ssize(operands), open_, {std::make_shared<Graph>(std::move(body_.graph))}};
    operands.insert(operands.end(), body_.captured.begin(), body_.captured.end());
    Results results(outer_.emit(op, operands));

    int64_t index = 0;
    Values values = initial_;
    for (size_t i = 0; i < carried_.size(); ++i) {
      if (!carried_[i].varies) continue;
      Type type = carried_[i].type;
      for (Dim& size : type.shape) size = is_open(size) ? results.unknown(size, -1) : size;
      values[i] = results.emit(index++, type);
    }
    for (const Type& each : stacked_) {
      Type type{each.dtype, {counted_ ? trips_ : results.unknown(trips_, 0)}};
      for (const Dim size : each.shape) {
        type.shape.push_back(mentions_any(size, inner) ? results.unknown(size, size) : size);
      }
      values.push_back(results.emit(index++, type));
    }
    return values;
  }

  Builder& outer_;
  Dim trips_;
  const Values& initial_;
  const LoopStep& step_;

  std::vector<Carried> carried_;
  Dims open_;
  bool empties_open_ = false;
  bool trip_is_size_ = false;

  BodyBuilder::Finished body_;
  std::vector<Type> stacked_;
  bool counted_ = true;
};

}  // namespace

Value BodyBuilder::capture(Value outer) {
  if (const auto found = inside_.find(outer.id); found != inside_.end()) return found->second;
  const auto is_source = [](Value value) { return value.node().is<Constant, DimValue, Iota>(); };
  Value inner;
  if (is_source(outer)) {
    inner = inner_.emit(outer.node().op, {});
  } else if (outer.node().is<Broadcast>() && is_source(outer.operand(0))) {
    inner = inner_.emit(outer.node().op, {inner_.emit(outer.operand(0).node().op, {})});
  } else {
    inner = inner_.input(fmt::format("outer{}", captured_.size()), outer.node().type);
    captured_.push_back(outer);
  }
  return inside_[outer.id] = inner;
}

BodyBuilder::Finished BodyBuilder::finish(const Values& outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) inner_.output(fmt::format("result{}", i), outputs[i]);
  Finished body{inner_.finish(), {}};
  // A value that was captured only for its shape need not be computed.
  const Uses uses(body.graph);
  std::vector<Port>& inputs = body.graph.inputs;
  const size_t own = inputs.size() - captured_.size();
  for (size_t i = 0; i < captured_.size(); ++i) {
    const Port port = inputs[own + i];
    if (uses.consumers(port.node).empty() && !uses.is_output(port.node)) continue;
    inputs[own + body.captured.size()] = port;
    body.captured.push_back(captured_[i]);
  }
  inputs.resize(own + body.captured.size());
  body.graph = remove_dead_nodes(std::move(body.graph));
  return body;
}

Dim condition_of(Value flag) {
  flag = cast(reshape(flag, {}), DType::boolean);
  const std::optional<Dims> known = dims_of(flag);
  return known ? known->front() : flag.builder->read_size(flag);
}

bool depends_on_data(Dim size) {
  Dims symbols;
  collect_variables(size, symbols);
  return std::ranges::any_of(
      symbols, [](Dim symbol) { return symbol.name().starts_with(kDataSymbolPrefix); });
}

Values build_if(Builder& builder, Dim condition, BodyBuilder::Finished yes,
                BodyBuilder::Finished no) {
  Values operands = yes.captured;
  for (const Value value : no.captured) {
    if (std::ranges::count(yes.captured, value) == 0) operands.push_back(value);
  }
  const If op{condition, {taking(std::move(yes), operands), taking(std::move(no), operands)}};
  const Choice choice(op);
  Results results(builder.emit(op, operands));
  Values values;
  const auto& [first, second] = op.bodies;
  for (int64_t i = 0; i < std::ssize(first->outputs); ++i) {
    const Node& a = (*first)[first->outputs[i].node];
    const Node& b = (*second)[second->outputs.at(i).node];
    if (a.type.dtype != b.type.dtype || a.type.rank() != b.type.rank()) {
      fail("one branch gives {} where the other gives {}", to_string(a.type), to_string(b.type));
    }
    if (std::optional<Dims> elements = choice.elements(a, b)) {
      values.push_back(builder.dim_values(a.type, std::move(*elements)));
      continue;
    }
    Type type = a.type;
    for (size_t axis = 0; axis < type.shape.size(); ++axis) {
      const std::optional<Dim> known = choice.size(a.type.shape[axis], b.type.shape[axis]);
      type.shape[axis] = known ? *known : results.unknown(a.type.shape[axis], b.type.shape[axis]);
    }
    values.push_back(results.emit(i, type));
  }
  return values;
}

Values build_loop(Builder& builder, Dim trips, const Values& initial, const LoopStep& step,
                  int64_t unroll_up_to) {
  if (trips.is_constant() && trips.value() >= 1 && trips.value() <= unroll_up_to) {
    if (std::optional<Values> values = unroll(builder, trips.value(), initial, step)) {
      return *std::move(values);
    }
  }
  return LoopBuilder(builder, trips, initial, step).run();
}

Value element_at(Value x, Value position, int64_t axis) {
  Dims shape = x.shape();
  const Dim length = shape[axis];
  shape.erase(shape.begin() + axis);
  // A loop over an empty axis makes no trips, but its body is still built.
  if (length == 0) return broadcast(x.builder->scalar(0, x.dtype()), shape);
  const std::optional<Dims> known = dims_of(position);
  if (known && provably_le(0, known->front()) && provably_le(known->front() + 1, length)) {
    return reshape(slice(x, axis, known->front(), 1), shape);
  }
  return x.builder->emit(Gather{axis}, {x, reshape(position, {})});
}

Value stack(const Values& parts, int64_t axis) {
  Values widened;
  for (const Value part : parts) {
    if (part.rank() != parts[0].rank()) {
      fail("{} and {} cannot be stacked", to_string(parts[0].shape()), to_string(part.shape()));
    }
    Dims shape = part.shape();
    shape.insert(shape.begin() + axis, 1);
    widened.push_back(reshape(part, shape));
  }
  return concat(widened, axis);
}

}  // namespace burnish::ir
