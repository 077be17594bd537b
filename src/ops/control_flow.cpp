// If, Loop and Scan.
#include <algorithm>
#include <tuple>

#include "ir/sizes.h"
#include "ops/item.h"

namespace burnish::ops {
namespace {

using Kind = Item::Kind;
using Need = ir::Constraint::Kind;

/// The trips of a loop that only its condition ends. Sizes can be multiplied by it safely.
constexpr int64_t kEndless = int64_t{1} << 40U;
/// A loop over sequences is written out if it is this short, so that their elements may differ.
constexpr int64_t kShortLoop = 64;
/// Any loop is written out up to this length if nothing else can import it.
constexpr int64_t kLongestUnrolled = 4096;

Values flatten(const Items& items) {
  Values values;
  for (const Item& item : items)
    values.insert(values.end(), item.values.begin(), item.values.end());
  return values;
}

/// The same items with the first of `values` in place of their own.
Items refill(Items items, const Values& values) {
  size_t next = 0;
  for (Item& item : items) {
    for (Value& value : item.values) value = values.at(next++);
  }
  return items;
}

Items as_items(const Values& tensors) {
  Items items;
  std::ranges::transform(tensors, std::back_inserter(items), Item::of);
  return items;
}

Values as_tensors(std::span<const Item> items) {
  Values tensors;
  std::ranges::transform(items, std::back_inserter(tensors), &Item::tensor);
  return tensors;
}

bool same_form_and_rank(const Item& a, const Item& b) {
  return a.same_form(b) && std::ranges::equal(a.values, b.values, {}, &Value::rank, &Value::rank);
}

/// Whether each symbol that data sets in the condition is a size of one of the values.
bool follows_from_shapes(Dim condition, const Values& values) {
  Dims sizes;
  for (const Value value : values) {
    for (const Dim size : value.shape()) collect_variables(size, sizes);
  }
  Dims symbols;
  collect_variables(condition, symbols);
  return std::ranges::all_of(symbols, [&](Dim symbol) {
    return !ir::depends_on_data(symbol) || std::ranges::count(sizes, symbol) > 0;
  });
}

/// Records that a condition has this outcome. Where that pins one size, the constraint says so.
void assume(ir::Builder& builder, Dim condition, bool outcome) {
  Dims symbols;
  collect_variables(condition, symbols);
  if (symbols.size() == 1) {
    const Dim size = symbols[0];
    const Value is_one = map(Fn::equal, {scalar_of(builder, size), scalar_of(builder, 1)});
    if (condition == ir::formula_of(is_one)) {
      return outcome ? builder.require(Need::equal, size, 1)
                     : builder.require(Need::at_most, 1, max(size - 1, 1 - size));
    }
  }
  builder.require(Need::equal, condition, outcome ? 1 : 0);
}

/// A list or a stack as a stack. If it is empty, the elements of `other` give their type to it,
/// unless data sets their sizes, which may mean nothing in this graph.
std::optional<Item> as_stack(const Item& item, const Item& other, ir::Builder& builder) {
  const auto fits = [](const Item& each) {
    return each.kind == Kind::list || each.kind == Kind::stack;
  };
  if (!fits(item) || !fits(other)) return std::nullopt;
  if (!item.values.empty()) return Item{Kind::stack, {item.stacked()}};
  if (other.values.empty()) return std::nullopt;
  Dims shape = other.values[0].shape();
  if (other.kind == Kind::list) shape.insert(shape.begin(), 0);
  shape[0] = 0;
  if (std::ranges::any_of(shape, ir::depends_on_data)) return std::nullopt;
  return Item{Kind::stack, {broadcast(builder.scalar(0, other.values[0].dtype()), shape)}};
}

Items choose(const ItemNode& node) {
  const Dim condition = ir::condition_of(node.tensor(0));
  const auto branch = [&](bool taken, const Place& place) {
    const onnx::Graph& graph = node.graph(taken ? "then_branch" : "else_branch");
    if (graph.outputs.size() != node.output_count()) {
      fail("it has {} outputs, but a branch has {}", node.output_count(), graph.outputs.size());
    }
    return node.import(graph, place, {}, node.needed);
  };
  if (condition.is_constant()) return branch(condition != 0, node.here());

  ir::BodyBuilder yes(node.builder());
  ir::BodyBuilder no(node.builder());
  Items first = branch(true, {yes.builder(), yes.capturer()});
  Items second = branch(false, {no.builder(), no.capturer()});
  for (size_t i = 0; i < first.size() && ir::depends_on_data(condition); ++i) {
    if (first[i].same_form(second[i])) continue;
    const std::optional<Item> one = as_stack(first[i], second[i], yes.builder());
    const std::optional<Item> other = as_stack(second[i], first[i], no.builder());
    if (one && other) std::tie(first[i], second[i]) = std::tie(*one, *other);
  }
  const auto [a, b] = std::ranges::mismatch(first, second, same_form_and_rank);
  if (a == first.end()) {
    return refill(first, ir::build_if(node.builder(), condition, yes.finish(flatten(first)),
                                      no.finish(flatten(second))));
  }

  // A value has one rank in an engine, so only one branch can be part of it. PyTorch writes such
  // an If for each squeeze of an axis whose size it does not know.
  if (!follows_from_shapes(condition, flatten({*a, *b}))) {
    fail<UnsupportedError>(
        "data decides between {} and {}; make the branches agree in rank and length",
        a->description(), b->description());
  }
  const bool taken = node.guess(condition);
  assume(node.builder(), condition, taken);
  return branch(taken, node.here());
}

class LoopImporter {
 public:
  explicit LoopImporter(const ItemNode& node) : node_(node), body_(node.graph("body")) {
    for (size_t i = 2; i < node.items.size(); ++i) initial_.push_back(node.item(i));
    if (body_.inputs.size() != initial_.size() + 2 || body_.outputs.size() <= initial_.size()) {
      fail("it carries {} values, but its body has {} inputs and {} outputs", initial_.size(),
           body_.inputs.size(), body_.outputs.size());
    }
    trips_ = count_trips();
    for (size_t i = initial_.size(); i < std::min(node.needed.size(), body_.outputs.size() - 1);
         ++i) {
      if (node.needed[i]) scanned_.push_back(i);
    }
  }

  Items run() const {
    const Items results = carried_and_scanned();
    Items outputs(body_.outputs.size() - 1);
    for (size_t i = 0; i < results.size(); ++i)
      outputs[i < initial_.size() ? i : scanned_[i - initial_.size()]] = results[i];
    return outputs;
  }

 private:
  /// How a list whose length changes is carried. Stacks allow more, but each change copies them.
  enum class Lists : std::uint8_t { as_tails, as_stacks };

  Items carried_and_scanned() const {
    const bool known = trips_.is_constant();
    if (trips_ == 0 && scanned_.empty()) return initial_;
    if (known && trips_.value() <= kShortLoop &&
        std::ranges::any_of(initial_, &Item::is_sequence)) {
      if (std::optional<Items> results = unrolled()) return *std::move(results);
    }
    try {
      return rolled(initial_, Lists::as_tails);
    } catch (const UnsupportedError&) {
      if (std::optional<Items> results = known ? unrolled() : std::nullopt) {
        return *std::move(results);
      }
      if (std::ranges::count(initial_, Kind::list, &Item::kind) == 0) throw;
    } catch (const InputError&) {
      // A branch that the first trip skips may read a list that starts empty.
      const auto is_empty = [](const Item& item) {
        return item.kind == Kind::list && item.values.empty();
      };
      if (std::ranges::none_of(initial_, is_empty)) throw;
      if (std::optional<Items> results = known ? unrolled() : std::nullopt) {
        return *std::move(results);
      }
      return rolled(with_empty_stacks(), Lists::as_stacks);
    }
    return rolled(initial_, Lists::as_stacks);
  }

  /// The initial values, with an empty stack for each empty list that the first trip extends.
  Items with_empty_stacks() const {
    ir::BodyBuilder scratch(node_.builder());
    Values captured = flatten(initial_);
    std::ranges::transform(captured, captured.begin(), scratch.capturer());
    const Outcome first = trip({scratch.builder(), scratch.capturer()},
                               scalar_of(scratch.builder(), 0), refill(initial_, captured));
    Items forms = initial_;
    for (size_t i = 0; i < forms.size(); ++i) {
      if (!forms[i].values.empty()) continue;
      forms[i] = as_stack(forms[i], first.carried[i], node_.builder()).value_or(forms[i]);
    }
    return forms;
  }

  struct Outcome {
    Value go_on;
    Items carried;
    Values stacked;
  };

  /// Thrown by an attempt that finds that a list changes, with the form to carry it in instead.
  struct Grows : std::exception {
    Grows(size_t carried, Item better) : index(carried), form(std::move(better)) {}
    size_t index;
    Item form;
  };

  Dim count_trips() const {
    const Dim starts = node_.has_item(1) ? ir::condition_of(node_.tensor(1)) : 1;
    if (starts == 0 || !node_.has_item(0)) return starts * kEndless;
    const Value limit = cast(reshape(node_.tensor(0), {}), DType::int64);
    const std::optional<Dims> known = ir::dims_of(limit);
    if (!known) return starts * node_.builder().read_size(map(Fn::relu, {limit}));
    const Dim trips = known->front();
    return starts *
           (trips.is_constant() ? std::clamp<int64_t>(trips.value(), 0, kEndless) : max(trips, 0));
  }

  /// The body's condition ends the loop even if the node has no condition input, as it does in
  /// ONNX's reference implementation and in ONNX Runtime.
  Outcome trip(const Place& place, Value number, const Items& carried) const {
    Items arguments = as_items({number, place.builder.scalar(1, DType::boolean)});
    for (size_t i = 0; i < arguments.size(); ++i) {
      const std::optional<std::vector<onnx::Axis>>& declared = body_.inputs[i].shape;
      if (declared && declared->size() == 1)
        arguments[i] = Item::of(with_rank(arguments[i].tensor(), 1));
    }
    arguments.insert(arguments.end(), carried.begin(), carried.end());
    const Items results = node_.import(body_, place, arguments, {});
    Outcome outcome{
        results[0].tensor(), {results.begin() + 1, results.begin() + 1 + std::ssize(carried)}, {}};
    for (const size_t output : scanned_) outcome.stacked.push_back(results[output + 1].tensor());
    return outcome;
  }

  /// Nothing, unless each trip's condition is known and there are few enough of them.
  std::optional<Items> unrolled() const {
    if (trips_ == 0) return std::nullopt;
    Items carried = initial_;
    std::vector<Values> stacks(scanned_.size());
    for (int64_t i = 0; i < trips_.value(); ++i) {
      if (i == kLongestUnrolled) return std::nullopt;
      Outcome outcome = trip(node_.here(), scalar_of(node_.builder(), i), carried);
      carried = std::move(outcome.carried);
      for (size_t k = 0; k < stacks.size(); ++k) stacks[k].push_back(outcome.stacked[k]);
      const Dim go_on = i + 1 == trips_ ? 0 : ir::condition_of(outcome.go_on);
      if (!go_on.is_constant()) return std::nullopt;
      if (go_on == 0) break;
    }
    for (const Values& parts : stacks) carried.push_back(Item::of(ir::stack(parts)));
    return carried;
  }

  Items rolled(Items forms, Lists lists) const {
    while (true) {
      try {
        return rolled_as(forms, lists);
      } catch (const Grows& grows) {
        forms[grows.index] = grows.form;
      }
    }
  }

  /// What a trip appends to a tail is stacked, after the body's own scan outputs.
  Items rolled_as(const Items& forms, Lists lists) const {
    std::vector<Dims> appended(forms.size());
    const Values initial = flatten(forms);
    const auto step = [&](const ir::Trip& now) {
      const Outcome outcome =
          trip({now.builder, now.capture}, now.number, refill(forms, now.carried));
      ir::TripResult result{{}, outcome.stacked, outcome.go_on};
      for (size_t i = 0; i < forms.size(); ++i) {
        Item next = outcome.carried[i];
        // A stack whose length happens to be known comes back as a list.
        if (forms[i].kind == Kind::stack)
          next = as_stack(next, forms[i], now.builder).value_or(next);
        if (next.kind == Kind::tail && next.head == &initial_[i] && !next.values.empty()) {
          appended[i] = result.stacked.emplace_back(next.stacked()).shape();
          continue;
        }
        check_form(forms[i], next, i, lists);
        result.carried.insert(result.carried.end(), next.values.begin(), next.values.end());
      }
      return result;
    };
    const Values values = ir::build_loop(node_.builder(), trips_, initial, step, 0);

    Items results = refill(forms, values);
    size_t next = initial.size();
    while (results.size() < forms.size() + scanned_.size())
      results.push_back(Item::of(values[next++]));
    for (size_t i = 0; i < forms.size(); ++i) {
      if (forms[i].head != &initial_[i]) continue;
      results[i] = appended[i].empty() ? initial_[i] : extended(i, values[next++], appended[i]);
    }
    return results;
  }

  void check_form(const Item& before, const Item& after, size_t index, Lists lists) const {
    if (before.same_form(after)) return;
    if (before.kind == Kind::list && lists == Lists::as_stacks) {
      if (std::optional<Item> stack = as_stack(before, after, node_.builder()))
        throw Grows(index, *std::move(stack));
    } else if (before.kind == Kind::list && after.kind == Kind::list &&
               after.values.size() > before.values.size()) {
      throw Grows(index, {Kind::tail, {}, &initial_[index]});
    }
    fail<UnsupportedError>(
        "a carried value changes from {} to {}, and the trips are not known when the engine is "
        "built",
        before.description(), after.description());
  }

  /// `added` is [trips, elements per trip, ...], and `inside` is the shape that one trip gave. An
  /// axis on which those two differ has a size that each trip finds anew.
  Item extended(size_t index, Value added, const Dims& inside) const {
    const Item& head = initial_[index];
    Dims shape(added.shape().begin() + 1, added.shape().end());
    Shape uneven;
    for (int64_t axis = 1; axis < std::ssize(shape); ++axis) {
      if (shape[axis] != inside[axis]) uneven.push_back(axis - 1);
    }
    if (uneven.size() == 1) {
      ir::Builder& builder = node_.builder();
      shape.erase(shape.begin());
      shape[uneven[0]] = 0;
      Item ragged{Kind::ragged,
                  {broadcast(builder.scalar(0, added.dtype()), shape), iota(builder, 0)},
                  nullptr,
                  uneven[0]};
      for (const Value element : head.values) ragged = ragged.appended(element);
      throw Grows(index, std::move(ragged));
    }

    shape[0] = shape[0] * added.shape()[0];
    return head.followed_by(reshape(added, shape));
  }

  const ItemNode& node_;
  const onnx::Graph& body_;
  Items initial_;
  std::vector<size_t> scanned_;  ///< The scan outputs that something reads.
  Dim trips_;
};

/// A Scan over its inputs, without the batch axis that opset 8 has.
class Scanner {
 public:
  explicit Scanner(const ItemNode& node)
      : node_(node),
        body_(node.graph("body")),
        scanned_(node.attribute<int64_t>("num_scan_inputs")),
        states_(std::ssize(node.items) - (node.opset() < 9 ? 1 : 0) -
                std::max<int64_t>(scanned_, 0)) {
    if (scanned_ < 1 || states_ < 0 || std::ssize(body_.outputs) < states_) {
      fail("num_scan_inputs is {}, which does not fit its inputs and its body", scanned_);
    }
  }

  int64_t states() const { return states_; }

  /// `count` is at most the inputs' length, and is that length if left out.
  Values run(const Place& place, const Values& inputs, std::optional<Dim> count) const {
    Shape axes = per_value("scan_input_axes", scanned_);
    const Shape backward =
        per_value(node_.opset() < 9 ? "directions" : "scan_input_directions", scanned_);
    Dim length;
    for (int64_t i = 0; i < scanned_; ++i) {
      const Value input = inputs[states_ + i];
      axes[i] = normalize_axis(axes[i], input.rank());
      if (i == 0) length = input.shape()[axes[i]];
      place.builder.require(Need::equal, input.shape()[axes[i]], length);
    }
    const Dim trips = count.value_or(length);
    const auto step = [&](const ir::Trip& trip) {
      const Value from_end = scalar_of(trip.builder, trips - 1) - trip.number;
      Values arguments = trip.carried;
      for (int64_t i = 0; i < scanned_; ++i) {
        arguments.push_back(ir::element_at(trip.capture(inputs[states_ + i]),
                                           backward[i] != 0 ? from_end : trip.number, axes[i]));
      }
      const Place inside{trip.builder,
                         [&](Value outer) { return trip.capture(place.capture(outer)); }};
      const Values results = as_tensors(node_.import(body_, inside, as_items(arguments), {}));
      const auto middle = results.begin() + states_;
      return ir::TripResult{{results.begin(), middle}, {middle, results.end()}};
    };
    return arranged(
        ir::build_loop(place.builder, trips, {inputs.begin(), inputs.begin() + states_}, step));
  }

 private:
  Shape per_value(std::string_view name, int64_t count) const {
    Shape values = node_.integers(name, Shape(count, 0));
    if (std::ssize(values) != count) fail("{} has {} values, not {}", name, values.size(), count);
    return values;
  }

  Values arranged(Values results) const {
    const int64_t count = std::ssize(results) - states_;
    const Shape axes = per_value("scan_output_axes", count);
    const Shape backward = per_value("scan_output_directions", count);
    for (int64_t i = 0; i < count; ++i) {
      Value& result = results[states_ + i];
      const Dim length = result.shape()[0];
      if (backward[i] != 0) result = slice(result, 0, length - 1, length, -1);
      Shape perm = ir::axis_range(1, result.rank());
      perm.insert(perm.begin() + normalize_axis(axes[i], result.rank()), 0);
      result = transpose(result, perm);
    }
    return results;
  }

  const ItemNode& node_;
  const onnx::Graph& body_;
  int64_t scanned_;
  int64_t states_;
};

/// In opset 8 each input has a batch axis first, and each row of the batch has its own length.
Items scan_batches(const ItemNode& node) {
  const Scanner scanner(node);
  const Values inputs = as_tensors(std::span(node.items).subspan(1));
  if (inputs.back().rank() < 2) fail("a scanned input needs a batch axis and a sequence axis");
  const Dim batch = inputs.back().shape()[0];
  const Dim longest = inputs.back().shape()[1];
  for (const Value input : inputs) {
    if (input.rank() == 0) fail("each input needs a batch axis");
    node.builder().require(Need::equal, input.shape()[0], batch);
  }
  const auto step = [&](const ir::Trip& trip) {
    const auto row = [&](Value input) { return ir::element_at(trip.capture(input), trip.number); };
    Values rows;
    std::ranges::transform(inputs, std::back_inserter(rows), row);
    Dim length = longest;
    if (node.has_item(0)) {
      length = trip.builder.read_size(row(reshape(node.tensor(0), {batch})), longest);
      trip.builder.require(Need::at_most, length, longest);
    }
    Values results = scanner.run({trip.builder, trip.capture}, rows, length);
    for (size_t i = scanner.states(); i < results.size(); ++i) {
      Dims after(results[i].rank(), 0);
      after[0] = longest - length;
      results[i] = pad_with_zeros(results[i], Dims(after.size(), 0), after);
    }
    return ir::TripResult{{}, results};
  };
  return as_items(ir::build_loop(node.builder(), batch, {}, step));
}

Items scan(const ItemNode& node) {
  if (node.opset() < 9) return scan_batches(node);
  return as_items(Scanner(node).run(node.here(), as_tensors(node.items), std::nullopt));
}

}  // namespace

ItemOperators control_flow_operators() {
  return {
      {"If", choose},
      {"Loop", [](const ItemNode& node) { return LoopImporter(node).run(); }},
      {"Scan", scan},
  };
}

}  // namespace burnish::ops
