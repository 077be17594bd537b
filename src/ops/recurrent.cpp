// LSTM, GRU and RNN. One product projects the inputs of all steps, and a loop does the rest.
#include <algorithm>
#include <array>
#include <cctype>

#include "ir/bodies.h"
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using Need = ir::Constraint::Kind;

/// Up to this many steps are written out, so that they fuse and replay with their neighbours.
constexpr int64_t kLongestUnrolled = 4;

enum Input : std::uint8_t { kX, kW, kR, kBias, kLengths, kFirstState, kPeepholes = 7 };

struct Activation {
  std::string name;
  double alpha = 0;
  double beta = 0;

  friend bool operator==(const Activation&, const Activation&) = default;
};

struct ActivationRule {
  std::vector<double> defaults;  ///< Of alpha and beta, as far as it takes them.
  Value (*apply)(Value x, const Activation& f);
};

Value where_above(Value x, double threshold, Value otherwise) {
  return select(less(literal(x, threshold), x), x, otherwise);
}

const std::map<std::string, ActivationRule>& activation_rules() {
  using F = const Activation&;
  static const std::map<std::string, ActivationRule> rules{
      {"affine", {{1, 0}, [](Value x, F f) { return x * f.alpha + f.beta; }}},
      {"elu", {{1}, [](Value x, F f) { return where_above(x, 0, map(Fn::expm1, {x}) * f.alpha); }}},
      {"hardsigmoid", {{0.2, 0.5}, [](Value x, F f) { return clamp(x * f.alpha + f.beta, 0, 1); }}},
      {"leakyrelu", {{0.01}, [](Value x, F f) { return where_above(x, 0, x * f.alpha); }}},
      {"relu", {{}, [](Value x, F) { return map(Fn::relu, {x}); }}},
      {"scaledtanh", {{1, 1}, [](Value x, F f) { return map(Fn::tanh, {x * f.beta}) * f.alpha; }}},
      {"sigmoid", {{}, [](Value x, F) { return map(Fn::sigmoid, {x}); }}},
      {"softplus", {{}, [](Value x, F) { return map(Fn::softplus, {x}); }}},
      {"softsign", {{}, [](Value x, F) { return x / (map(Fn::abs, {x}) + 1); }}},
      {"tanh", {{}, [](Value x, F) { return map(Fn::tanh, {x}); }}},
      {"thresholdedrelu",
       {{1}, [](Value x, F f) { return where_above(x, f.alpha, literal(x, 0)); }}},
  };
  return rules;
}

/// One step of the directions that share a loop. Tensors are [directions, batch or 1, width].
struct Step {
  const OnnxNode& node;
  std::span<const Activation> activations;
  Dim hidden;
  Value projected;  ///< The input's share of every gate, with the biases that can be added early.
  Values state;
  /// Brings in these directions' part of an input.
  std::function<Value(size_t input)> parameter;

  Value gates(Value all, int64_t first, int64_t count = 1) const {
    return slice(all, 2, hidden * first, hidden * count);
  }
  /// `h` times the recurrent weights of some gates.
  Value recur(Value h, int64_t first, int64_t count) const {
    return matmul(h, swap_last_axes(slice(parameter(kR), 1, hidden * first, hidden * count)));
  }
  /// One hidden-sized piece of the biases or the peepholes.
  Value piece(size_t input, int64_t index) const {
    const Value all = parameter(input);
    return gates(reshape(all, {all.shape()[0], 1, all.shape()[1]}), index);
  }
  Value unclipped(size_t which, Value x) const {
    return activation_rules().at(activations[which].name).apply(x, activations[which]);
  }
  Value activate(size_t which, Value x) const {
    const double limit = node.real("clip", 0);
    return unclipped(which, node.has("clip") ? clamp(x, -limit, limit) : x);
  }
};

Values rnn_step(const Step& step) {
  return {step.activate(0, step.recur(step.state[0], 0, 1) + step.projected)};
}

Values gru_step(const Step& step) {
  const Value h = step.state[0];
  const bool reset_last = step.node.flag("linear_before_reset");
  const Value recurred = step.recur(h, 0, reset_last ? 3 : 2);
  const auto gate = [&](int64_t index) {
    return step.activate(0, step.gates(recurred, index) + step.gates(step.projected, index));
  };
  Value history = reset_last ? step.gates(recurred, 2) : step.recur(h * gate(1), 2, 1);
  if (reset_last && step.node.has_input(kBias)) history = history + step.piece(kBias, 5);
  if (reset_last) history = history * gate(1);
  const Value candidate = step.activate(1, history + step.gates(step.projected, 2));
  return {candidate + (h - candidate) * gate(0)};
}

Values lstm_step(const Step& step) {
  enum : std::uint8_t { kInput, kOutput, kForget, kCell };
  const Value sums = step.recur(step.state[0], 0, 4) + step.projected;
  const auto gate = [&](int64_t index, Value cell) {
    const Value sum = step.gates(sums, index);
    return step.activate(
        0, step.node.has_input(kPeepholes) ? sum + cell * step.piece(kPeepholes, index) : sum);
  };
  const Value before = step.state[1];
  const Value admit = gate(kInput, before);
  const Value keep = step.node.flag("input_forget") ? admit * -1 + 1 : gate(kForget, before);
  const Value cell = before * keep + admit * step.activate(1, step.gates(sums, kCell));
  return {gate(kOutput, cell) * step.unclipped(2, cell), cell};
}

struct Cell {
  int64_t gates = 1;
  size_t states = 1;
  std::vector<std::string> activations;
  Values (*step)(const Step&) = nullptr;
};

class Layer {
 public:
  Layer(const OnnxNode& node, const Cell& cell)
      : node_(node), cell_(cell), batch_first_(node.flag("layout")) {
    const std::string direction = node.text("direction", "forward");
    if (direction != "reverse") backward_.push_back(0);
    if (direction == "reverse" || direction == "bidirectional") backward_.push_back(1);
    if (direction != "forward" && backward_.back() == 0) {
      fail("the direction \"{}\" is not forward, reverse or bidirectional", direction);
    }
    for (const size_t index : {kX, kW, kR}) require_rank(index, 3);
    const Value x = node.input(kX);
    if (!is_float(x.dtype())) fail("its input is {}, not a float", to_string(x.dtype()));
    steps_ = x.shape()[batch_first_ ? 1 : 0];
    batch_ = x.shape()[batch_first_ ? 0 : 1];
    hidden_ = node.has("hidden_size") ? node.integer("hidden_size", 0) : node.input(kR).shape()[2];
    read_activations();
  }

  Values run() const {
    const Value projected = project();
    const auto middle = activations_.begin() + std::ssize(cell_.activations);
    const bool apart = directions() == 2 && !std::equal(activations_.begin(), middle, middle);
    Values results = recur(projected, 0, apart ? 1 : directions());
    if (apart) {
      const Values second = recur(projected, 1, 1);
      for (size_t i = 0; i < results.size(); ++i) {
        results[i] = ir::concat({results[i], second[i]}, i == 0 ? 1 : 0);
      }
    }
    if (node_.has_input(kLengths)) {
      // Padding gives zeros, and so does every state of a row that has no steps.
      const Value zero = node_.builder().scalar(0, projected.dtype());
      const Value times = along_axis(iota(node_.builder(), steps_), 0, 4);
      for (size_t i = 0; i < results.size(); ++i) {
        const Value first = node_.builder().scalar(0, DType::int64);
        results[i] = select(less(i == 0 ? times : first, lengths()), results[i], zero);
      }
    }
    for (size_t i = 0; batch_first_ && i < results.size(); ++i) {
      results[i] = transpose(results[i], i == 0 ? Shape{2, 0, 1, 3} : Shape{1, 0, 2});
    }
    return results;
  }

 private:
  int64_t directions() const { return std::ssize(backward_); }
  Dim width() const { return hidden_ * cell_.gates; }

  void require_rank(size_t index, size_t rank) const {
    const Dims& shape = node_.input(index).shape();
    if (shape.size() == rank) return;
    fail("input \"{}\" is {}, but must have {} axes", node_.proto().inputs[index], to_string(shape),
         rank);
  }

  Value shaped(size_t index, const Dims& shape) const {
    require_rank(index, shape.size());
    const Value input = node_.input(index);
    with_location(fmt::format("input \"{}\" is {}, not {}", node_.proto().inputs[index],
                              to_string(input.shape()), to_string(shape)),
                  [&] {
                    for (size_t i = 0; i < shape.size(); ++i) {
                      node_.builder().require(Need::equal, input.shape()[i], shape[i]);
                    }
                  });
    return reshape(input, shape);
  }

  Value parameter(size_t index) const {
    if (index == kR) return shaped(kR, {directions(), width(), hidden_});
    return shaped(index, {directions(), index == kBias ? width() * 2 : hidden_ * 3});
  }

  /// [batch, 1].
  Value lengths() const {
    return reshape(cast(shaped(kLengths, {batch_}), DType::int64), {batch_, 1});
  }

  /// Each function takes the next alpha and the next beta, if it has a use for them.
  void read_activations() {
    const size_t each = cell_.activations.size();
    const std::vector<std::string>& names =
        node_.has("activations") ? node_.attribute<std::vector<std::string>>("activations")
                                 : cell_.activations;
    if (names.size() != each && names.size() != 2 * each) {
      fail("it lists {} activations, but takes {} for each direction", names.size(), each);
    }
    const std::array given{node_.reals("activation_alpha", {}), node_.reals("activation_beta", {})};
    std::array<size_t, 2> used{};
    for (const std::string& name : names) {
      Activation f{name};
      std::ranges::transform(name, f.name.begin(), [](unsigned char c) { return std::tolower(c); });
      const auto rule = activation_rules().find(f.name);
      if (rule == activation_rules().end()) fail("ONNX has no activation \"{}\"", name);
      const std::vector<double>& defaults = rule->second.defaults;
      for (size_t i = 0; i < defaults.size(); ++i) {
        (i == 0 ? f.alpha : f.beta) = used[i] < given[i].size() ? given[i][used[i]++] : defaults[i];
      }
      activations_.push_back(std::move(f));
    }
    for (size_t i = 0; activations_.size() < 2 * each; ++i) activations_.push_back(activations_[i]);
  }

  /// The input's share of the gates: [steps, batch, directions, width], or with the batch first.
  Value project() const {
    const Value x = node_.input(kX);
    const Dim given = node_.input(kW).shape()[2];
    const Dim depth = x.shape()[2].is_constant() ? x.shape()[2] : given;
    const Dim columns = width() * directions();
    const Value w = reshape(shaped(kW, {directions(), width(), depth}), {columns, depth});
    Value projected = matmul(x, swap_last_axes(w));
    if (node_.has_input(kBias)) {
      // A GRU that resets after its product must add its last bias there.
      const Dim late = node_.flag("linear_before_reset") ? hidden_ : 0;
      const Value both = parameter(kBias);
      const Value recurrent = slice(both, 1, width(), width() - late);
      const Value bias = slice(both, 1, 0, width()) + pad_with_zeros(recurrent, {0, 0}, {0, late});
      projected = projected + reshape(bias, {columns});
    }
    return reshape(projected, {x.shape()[0], x.shape()[1], directions(), width()});
  }

  Value initial_state(size_t index) const {
    if (!node_.has_input(index)) {
      const Value zero = node_.builder().scalar(0, node_.input(kX).dtype());
      return broadcast(zero, {directions(), batch_, hidden_});
    }
    if (!batch_first_) return shaped(index, {directions(), batch_, hidden_});
    return transpose(shaped(index, {batch_, directions(), hidden_}), {1, 0, 2});
  }

  /// The step that each of these directions takes on a trip.
  Value times_of(const ir::Trip& trip, int64_t first, int64_t count) const {
    Dims starts;
    Dims strides;
    for (int64_t i = first; i < first + count; ++i) {
      starts.push_back((steps_ - 1) * backward_[i]);
      strides.emplace_back(1 - 2 * backward_[i]);
    }
    const ir::Type type{DType::int64, {count}};
    return trip.number * trip.builder.dim_values(type, strides) +
           trip.builder.dim_values(type, starts);
  }

  /// Runs some directions in one loop. It gives the outputs as [steps, count, batch, hidden], and
  /// then the last states.
  Values recur(Value projected, int64_t first, int64_t count) const {
    const auto own = [&](Value all) { return slice(all, 0, first, count); };
    Values initial;
    for (size_t i = 0; i < cell_.states; ++i)
      initial.push_back(own(initial_state(kFirstState + i)));
    const auto step = [&](const ir::Trip& trip) {
      const Value times = times_of(trip, first, count);
      const Value by_time =
          transpose(trip.capture(projected), batch_first_ ? Shape{1, 2, 0, 3} : Shape{0, 2, 1, 3});
      const Value lanes = own(iota(trip.builder, directions()));
      const Value now = steps_ == 0 ? own(ir::element_at(by_time, trip.number))
                                    : trip.builder.emit(ir::Gather{0}, {by_time, times, lanes});
      Values next = cell_.step(
          {node_, std::span(activations_).subspan(first * cell_.activations.size()), hidden_, now,
           trip.carried, [&](size_t index) { return trip.capture(own(parameter(index))); }});
      // A row keeps its state outside its length, so a reverse pass starts at the row's own end.
      for (size_t i = 0; node_.has_input(kLengths) && i < next.size(); ++i) {
        const Value inside = less(along_axis(times, 0, 3), trip.capture(lengths()));
        next[i] = map(Fn::select, next[i].dtype(), {inside, next[i], trip.carried[i]});
      }
      return ir::TripResult{next, {next[0]}};
    };
    Values results = ir::build_loop(node_.builder(), steps_, initial, step, kLongestUnrolled);

    Values in_time_order;
    for (int64_t i = 0; i < count; ++i) {
      const Value part = slice(results.back(), 1, i, 1);
      in_time_order.push_back(backward_[first + i] == 0 ? part
                                                        : slice(part, 0, steps_ - 1, steps_, -1));
    }
    results.pop_back();
    results.insert(results.begin(), concat(in_time_order, 1));
    return results;
  }

  const OnnxNode& node_;
  const Cell& cell_;
  bool batch_first_;
  Shape backward_;  ///< 1 for each direction that starts at the end.
  Dim steps_;
  Dim batch_;
  Dim hidden_;
  std::vector<Activation> activations_;
};

Importer layer(Cell cell) {
  return [cell = std::move(cell)](const OnnxNode& node) { return Layer(node, cell).run(); };
}

}  // namespace

OperatorTable recurrent_operators() {
  return {
      {"GRU", layer({3, 1, {"Sigmoid", "Tanh"}, gru_step})},
      {"LSTM", layer({4, 2, {"Sigmoid", "Tanh", "Tanh"}, lstm_step})},
      {"RNN", layer({1, 1, {"Tanh"}, rnn_step})},
  };
}

}  // namespace burnish::ops
