#include "ir/fold.h"

#include <algorithm>
#include <numeric>

#include "core/tensor.h"
#include "ir/evaluate.h"

namespace burnish::ir {
namespace {

/// Results up to this size are computed at once.
constexpr int64_t kSmall = int64_t{1} << 16U;
/// A broadcast larger than a shape vector is cheaper to keep as a view.
constexpr int64_t kLargestBroadcast = 16;
/// A recipe that reuses its own parts would take exponential time, so a long one is run and kept.
constexpr int kLongestRecipe = 24;

template <class... T>
bool holds(const Op& op) {
  return (std::holds_alternative<T>(op) || ...);
}

bool worth_folding(const Op& op, int64_t result_size, int64_t operand_size) {
  if (holds<Stage, Scatter, Cumulate, TopK, Suppress>(op)) return false;
  if (holds<Broadcast>(op)) return result_size <= kLargestBroadcast;
  if (holds<MatMul, Conv, Attention>(op)) return result_size <= kSmall && operand_size <= kSmall;
  return result_size <= std::max(kSmall, operand_size * (holds<Pad>(op) ? 16 : 1));
}

std::optional<Value> fold_numbers(Builder& builder, const Op& op, const Type& type,
                                  const Values& operands) {
  std::vector<WeightRef> weights;
  int64_t operand_size = 0;
  int steps = 1;
  for (const Value operand : operands) {
    const auto* constant = operand.node().as<Constant>();
    if (constant == nullptr) return std::nullopt;
    weights.push_back(constant->weight);
    operand_size += element_count(constant->weight->shape);
    steps = std::max(steps, constant->weight->steps + 1) +
            (holds<Concat>(op) || weights.size() == 1 ? 0 : constant->weight->steps);
  }
  bool symbolic = false;
  map_dims(op, [&](Dim dim) {
    symbolic |= !dim.is_constant();
    return dim;
  });
  if (symbolic) return std::nullopt;
  Shape shape = evaluate(type.shape, {});
  const int64_t size = element_count(shape);
  if (!worth_folding(op, size, operand_size)) return std::nullopt;

  auto recipe = [op, type, weights] {
    std::vector<Tensor> tensors;
    for (const WeightRef& weight : weights) tensors.push_back(weight->load());
    return evaluate(op, type, tensors);
  };
  const bool free = holds<Reshape>(op) && weights[0]->resident;
  const bool cheap = size <= kSmall && operand_size <= 4 * kSmall;
  if (free || cheap || steps > kLongestRecipe) return builder.constant(recipe());
  return builder.constant(lazy_weight(type.dtype, std::move(shape), std::move(recipe), steps));
}

std::optional<Dim> decide(bool yes, bool no) {
  return yes || no ? std::optional(Dim(yes ? 1 : 0)) : std::nullopt;
}

std::optional<Dim> apply_to_dims(const Map& map, const Dims& x) {
  const auto less = [&](Dim a, Dim b) { return provably_le(a + 1, b); };
  switch (map.fn) {
    case Fn::cast:
      if (map.dtype == DType::boolean) return decide(less(0, x[0]) || less(x[0], 0), x[0] == 0);
      return map.dtype == DType::int64 || map.dtype == DType::int32 ? std::optional(x[0])
                                                                    : std::nullopt;
    case Fn::neg:
      return -x[0];
    case Fn::abs:
      return max(x[0], -x[0]);
    case Fn::relu:
      return max(x[0], 0);
    case Fn::add:
      return x[0] + x[1];
    case Fn::sub:
      return x[0] - x[1];
    case Fn::mul:
      return x[0] * x[1];
    case Fn::min:
      return min(x[0], x[1]);
    case Fn::max:
      return max(x[0], x[1]);
    case Fn::div:
      return provably_le(0, x[0]) && less(0, x[1]) ? std::optional(x[0] / x[1]) : std::nullopt;
    case Fn::mod:
      return less(0, x[1]) ? std::optional(x[0] % x[1]) : std::nullopt;
    case Fn::equal:
      return decide(x[0] == x[1], less(x[0], x[1]) || less(x[1], x[0]));
    case Fn::less:
      return decide(less(x[0], x[1]), provably_le(x[1], x[0]));
    case Fn::less_equal:
      return decide(provably_le(x[0], x[1]), less(x[1], x[0]));
    case Fn::select:
      return x[0].is_constant() ? std::optional(x[x[0] == 0 ? 2 : 1]) : std::nullopt;
    default:
      return std::nullopt;
  }
}

/// Folds shape arithmetic. Elements are moved by running the evaluator on their positions in a
/// table of all the operands' formulas.
class DimFolder {
 public:
  bool read(const Values& operands) {
    return std::ranges::all_of(operands, [&](Value operand) {
      const std::optional<Dims> values = dims_of(operand);
      if (!values) return false;
      Shape positions(values->size());
      std::iota(positions.begin(), positions.end(), std::ssize(table_));
      positions_.push_back(integer_tensor(evaluate(operand.shape(), {}), positions));
      table_.insert(table_.end(), values->begin(), values->end());
      return true;
    });
  }

  Dims move(const Op& op, const Dims& shape, const std::vector<Tensor>& operands) const {
    Dims values;
    for (const int64_t position : to_integers(evaluate(op, {DType::int64, shape}, operands))) {
      values.push_back(table_[position]);
    }
    return values;
  }

  std::optional<Dims> map(const Map& op, const Dims& shape) const {
    std::vector<Dims> operands;
    for (const Tensor& operand : positions_)
      operands.push_back(move(Broadcast{}, shape, {operand}));
    Dims values;
    for (size_t i = 0; i < operands[0].size(); ++i) {
      Dims arguments;
      for (const Dims& operand : operands) arguments.push_back(operand[i]);
      const std::optional<Dim> value = apply_to_dims(op, arguments);
      if (!value) return std::nullopt;
      values.push_back(*value);
    }
    return values;
  }

  const std::vector<Tensor>& positions() const { return positions_; }
  const Dims& table() const { return table_; }

 private:
  Dims table_;
  std::vector<Tensor> positions_;
};

std::optional<Dims> fold_dims(const Op& op, const Type& type, const Values& operands) {
  constexpr int64_t kMostElements = 64;
  const auto symbolic = [](Value value) { return value.node().is<DimValue>(); };
  DimFolder folder;
  if (!std::ranges::any_of(operands, symbolic) || product(type.shape).value() > kMostElements ||
      !folder.read(operands)) {
    return std::nullopt;
  }
  if (const auto* map = std::get_if<Map>(&op)) return folder.map(*map, type.shape);
  const auto* slice = std::get_if<Slice>(&op);
  if (holds<Reshape, Transpose, Broadcast, Concat>(op) ||
      (slice != nullptr && is_static(slice->start))) {
    return folder.move(op, type.shape, folder.positions());
  }
  if (holds<Gather>(op) && operands.size() == 2) {
    const std::optional<Tensor> indices = constant_of(operands[1]);
    if (indices) return folder.move(op, type.shape, {folder.positions()[0], *indices});
  }
  const auto* reduce = std::get_if<Reduce>(&op);
  if (reduce != nullptr && reduce->kind == Reduction::product && product(type.shape) == 1) {
    return Dims{product(folder.table())};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Value> fold(Builder& builder, const Op& op, const Type& type,
                          const Values& operands) {
  if (!is_static(type.shape)) return std::nullopt;
  if (std::optional<Dims> values = fold_dims(op, type, operands)) {
    return builder.dim_values(type, std::move(*values));
  }
  return fold_numbers(builder, op, type, operands);
}

}  // namespace burnish::ir
