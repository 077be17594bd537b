#include "ir/sizes.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/evaluate.h"
#include "ir/functions.h"

namespace burnish::ir {
namespace {

/// Shape arithmetic is short and small. These keep the searches out of the model's real work.
constexpr int kDeepestTrace = 48;
constexpr int kDeepestProof = 10;
constexpr int64_t kLongestList = 64;

Values operands_of(Value value) {
  Values operands;
  for (size_t i = 0; i < value.node().inputs.size(); ++i) operands.push_back(value.operand(i));
  return operands;
}

bool is_short(Value value) {
  return is_static(value.shape()) && product(value.shape()).value() <= kLongestList;
}

/// A scalar that has been read already is its symbol. The search covers the nodes just after the
/// scalar and the newest ones, which keeps the import linear. A miss costs at most one more wait.
Value symbol_if_read(Value scalar) {
  constexpr NodeId kNearby = 256;
  Builder& builder = *scalar.builder;
  if (scalar.dtype() != DType::int64 || scalar.node().is<Constant, DimValue>()) return scalar;
  for (NodeId id = scalar.id + 1; id < builder.size(); ++id) {
    if (id - scalar.id > kNearby && builder.size() - id > kNearby) id = builder.size() - kNearby;
    const auto* read = builder.node(id).as<ReadSize>();
    if (read != nullptr && builder.node(id).inputs[0] == scalar.id)
      return scalar_of(builder, read->symbol);
  }
  return scalar;
}

/// Takes small tensors apart into scalars.
class Tracer {
 public:
  const Values& elements(Value value, int depth = 0) {
    if (const auto found = known_.find(value.id); found != known_.end()) return found->second;
    Values scalars = depth < kDeepestTrace ? traced(value, depth + 1) : Values{};
    if (scalars.empty()) scalars = sliced(value);
    std::ranges::transform(scalars, scalars.begin(), symbol_if_read);
    return known_[value.id] = std::move(scalars);
  }

 private:
  static Values sliced(Value value) {
    const int64_t count = product(value.shape()).value();
    const Value flat = reshape(value, {count});
    Values scalars;
    for (int64_t i = 0; i < count; ++i) scalars.push_back(reshape(slice(flat, 0, i, 1), {}));
    return scalars;
  }

  Values traced(Value value, int depth) {
    const Node& node = value.node();
    const Values operands = operands_of(value);
    if (!is_short(value) || !std::ranges::all_of(operands, is_short)) return {};
    if (node.is<Map>()) {
      std::vector<Values> arguments(product(value.shape()).value());
      for (const Value operand : operands) {
        const Values spread = moved(Broadcast{}, value.shape(), {operand}, depth);
        for (size_t i = 0; i < spread.size(); ++i) arguments[i].push_back(spread[i]);
      }
      Values scalars;
      for (const Values& each : arguments) scalars.push_back(value.builder->emit(node.op, each));
      return scalars;
    }
    if (node.is<Reshape, Transpose, Broadcast, Concat>() ||
        (node.is<Slice>() && is_static(node.as<Slice>()->start))) {
      return moved(node.op, value.shape(), operands, depth);
    }
    if (node.is<Gather>() && operands.size() == 2) {
      if (const std::optional<Tensor> indices = constant_of(operands[1]))
        return moved(node.op, value.shape(), {operands[0]}, depth, indices);
    }
    return {};
  }

  /// Runs a movement on the positions of its operands' elements.
  Values moved(const Op& op, const Dims& shape, const Values& operands, int depth,
               const std::optional<Tensor>& indices = std::nullopt) {
    Values table;
    std::vector<Tensor> positions;
    for (const Value operand : operands) {
      const Values& scalars = elements(operand, depth);
      Shape numbers(scalars.size());
      std::iota(numbers.begin(), numbers.end(), std::ssize(table));
      positions.push_back(integer_tensor(evaluate(operand.shape(), {}), numbers));
      table.insert(table.end(), scalars.begin(), scalars.end());
    }
    if (indices) positions.push_back(*indices);
    Values scalars;
    for (const int64_t position : to_integers(evaluate(op, {DType::int64, shape}, positions)))
      scalars.push_back(table[position]);
    return scalars;
  }

  std::unordered_map<NodeId, Values> known_;
};

std::optional<double> number_of(Value value) {
  const std::optional<Scalar> scalar = uniform_value(value.node());
  if (!scalar) return std::nullopt;
  return cast_scalar(*scalar, value.dtype(), DType::float64).real;
}

bool never_negative(Value value, int depth) {
  const Node& node = value.node();
  if (value.dtype() == DType::boolean || node.is<Iota, TopK>()) return true;
  if (const std::optional<Dims> known = dims_of(value))
    return std::ranges::all_of(*known, [](Dim each) { return provably_le(0, each); });
  if (const std::optional<double> number = number_of(value)) return *number >= 0;
  if (depth == kDeepestProof) return false;
  const auto holds = [&](Value operand) { return never_negative(operand, depth + 1); };
  const Values operands = operands_of(value);
  if (const auto* op = node.as<Reduce>()) {
    // The maximum of nothing is the lowest number.
    const bool empty = !provably_le(1, product(operands[0].shape()));
    return !(empty && op->kind == Reduction::max) && holds(operands[0]);
  }
  if (node.is<Reshape, Transpose, Broadcast, Slice, Gather>()) return holds(operands[0]);
  if (node.is<Concat>()) return std::ranges::all_of(operands, holds);
  if (!node.is<Map>()) return false;
  switch (node.as<Map>()->fn) {
    case Fn::abs:
    case Fn::relu:
    case Fn::exp:
    case Fn::sqrt:
      return true;
    case Fn::max:
      return std::ranges::any_of(operands, holds);
    case Fn::cast:
      return size_of(value.dtype()) >= 4 && holds(operands[0]);
    case Fn::floor:
    case Fn::ceil:
    case Fn::round:
    case Fn::add:
    case Fn::mul:
    case Fn::div:
    case Fn::min:
    case Fn::select:
      return std::ranges::all_of(operands, holds);
    default:
      return false;
  }
}

/// A window's count of positions, for one, is negative for inputs that the model refuses anyway.
bool is_size(const Builder& builder, Dim formula) {
  constexpr NodeId kRecentNodes = 4096;
  if (formula.is_constant() || formula.range().high <= 0) return false;
  for (NodeId id = builder.size(); id-- > std::max(builder.size(), kRecentNodes) - kRecentNodes;) {
    if (std::ranges::count(builder.node(id).type.shape, formula) > 0) return true;
  }
  return false;
}

bool lacks_profile(Dim variable) {
  const Atom& atom = *variable.as_atom();
  return atom.kind == Atom::Kind::symbol && atom.range.low == 0 && atom.range.high == kUnbounded &&
         !atom.name.starts_with(kDataSymbolPrefix);
}

}  // namespace

Values elements_of(Value list) {
  if (!is_static(list.shape())) {
    fail<UnsupportedError>("a list of sizes or axes must have a fixed length, not the shape {}",
                           to_string(list.shape()));
  }
  constexpr int64_t kLongest = 1 << 14;
  if (const int64_t length = element_count(evaluate(list.shape(), {})); length > kLongest) {
    fail("a list of sizes or axes has {} elements, and the limit is {}; export the model again",
         length, kLongest);
  }
  return Tracer().elements(cast(list, DType::int64));
}

std::optional<Dim> formula_of(Value scalar) {
  const std::optional<Dims> known = dims_of(scalar);
  return known && known->size() == 1 ? std::optional(known->front()) : std::nullopt;
}

Value scalar_of(Builder& builder, Dim formula) {
  return builder.dim_values({DType::int64, {}}, {formula});
}

bool never_negative(Value value) { return never_negative(value, 0); }

Dim read_integer(Value scalar, Dim typical) {
  Builder& builder = *scalar.builder;
  if (const std::optional<Dim> known = formula_of(scalar)) return *known;
  if (never_negative(scalar)) return builder.read_size(scalar, typical);
  // The least int64 has no positive twin, and no size tells it from the next.
  const Value raised = map(Fn::max, {scalar, scalar_of(builder, -kUnbounded)});
  const Value above = map(Fn::relu, {scalar});
  const Value below = map(Fn::relu, {map(Fn::neg, {raised})});
  const Dim positive = builder.read_size(above, typical);
  return positive - builder.read_size(below, 0);
}

Dim at_least_zero(Builder& builder, Dim formula) {
  if (provably_le(0, formula) || !is_size(builder, formula)) return max(formula, 0);
  builder.require(Constraint::Kind::at_most, 0, formula);
  return formula;
}

Dim unless_empty(Dim formula) {
  Dims open;
  collect_variables(formula, open);
  std::erase_if(open, [](Dim variable) { return !lacks_profile(variable); });
  for (const Dim symbol : open) formula = substitute(formula, symbol, Dim::symbol(symbol.name()));
  for (const Dim symbol : open) formula = substitute(formula, Dim::symbol(symbol.name()), symbol);
  return formula;
}

bool assume_not_negative(Builder& builder, Dim formula) {
  if (unless_empty(min(formula, 0)) != 0 && !is_size(builder, formula)) return false;
  builder.require(Constraint::Kind::at_most, 0, formula);
  return true;
}

}  // namespace burnish::ir
