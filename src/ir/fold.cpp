#include "ir/fold.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/evaluate.h"
#include "ir/origin.h"
#include "ir/sizes.h"

namespace burnish::ir {
namespace {

/// Results up to this size are computed at once.
constexpr int64_t kSmall = int64_t{1} << 16U;
/// A broadcast larger than a shape vector is cheaper to keep as a view.
constexpr int64_t kLargestBroadcast = 16;
/// A recipe that reuses its own parts would take exponential time, so a long one is run and kept.
constexpr int kLongestRecipe = 24;
/// One that is too large to keep is left to the run, whose memory is checked before it is taken.
constexpr int64_t kLargestKept = int64_t{1} << 24U;

template <class... T>
bool holds(const Op& op) {
  return (std::holds_alternative<T>(op) || ...);
}

bool worth_folding(const Op& op, const Shape& shape, int64_t operand_size) {
  const int64_t result_size = element_count(shape);
  if (holds<Stage, PackedMatMul>(op)) return false;
  // Anything more than a vector may be a layer's weights.
  if (holds<Dequantize>(op)) return result_size <= 1 || std::ranges::max(shape) == result_size;
  if (holds<Broadcast>(op)) return result_size <= kLargestBroadcast;
  if (holds<MatMul, Conv, Attention>(op)) return result_size <= kSmall && operand_size <= kSmall;
  return result_size <= std::max(kSmall, operand_size * (holds<Pad>(op) ? 16 : 1));
}

std::optional<Value> fold_numbers(Builder& builder, const Op& op, const Type& type,
                                  const Values& operands) {
  std::vector<WeightRef> weights;
  int64_t operand_size = 0;
  for (const Value operand : operands) {
    const auto* constant = operand.node().as<Constant>();
    if (constant == nullptr) return std::nullopt;
    weights.push_back(constant->weight);
    operand_size += element_count(constant->weight->shape);
  }
  bool symbolic = false;
  map_dims(op, [&](Dim dim) {
    symbolic |= !dim.is_constant();
    return dim;
  });
  if (symbolic) return std::nullopt;
  const Shape shape = evaluate(type.shape, {});
  const int64_t size = element_count(shape);
  if (!worth_folding(op, shape, operand_size)) return std::nullopt;

  if (size > kLargestMadeConstant && !weights.empty() && size > element_count(weights[0]->shape)) {
    fail("it folds to a constant of {} elements, and the limit is {}; export the model again", size,
         kLargestMadeConstant);
  }
  const WeightRef result = folded_weight(op, weights);
  if (result->steps > kLongestRecipe && size > kLargestKept) return std::nullopt;
  const bool free = holds<Reshape>(op) && weights[0]->resident;
  // A view of a weight that is not at hand stays one, so that it can be read where it lies.
  const bool stays_view = origin_as<Origin::View>(*result) != nullptr && !weights[0]->resident &&
                          size > kLargestSmallWeight;
  const bool cheap = size <= kSmall && operand_size <= 4 * kSmall && !stays_view;
  return builder.constant(free || cheap || result->steps > kLongestRecipe ? kept(result) : result);
}

/// 1 if a < b, and else 0.
Dim is_less(Dim a, Dim b) { return min(max(b - a, 0), 1); }

Dim is_different(Dim a, Dim b) { return is_less(a, b) + is_less(b, a); }

/// Exporters write "no limit" as a number near the end of int64, which formulas cannot add to.
bool is_huge(Dim dim) {
  constexpr int64_t kHuge = int64_t{1} << 62U;
  return dim.is_constant() && (dim.value() >= kHuge || dim.value() <= -kHuge);
}

/// No size comes near a huge number, so it compares with one as 0 does.
std::optional<Dim> apply_to_huge(Fn fn, Dim a, Dim b) {
  const auto number = [](Dim dim) { return dim.is_constant() ? dim.value() : 0; };
  if (fn == Fn::min || fn == Fn::max) return (number(a) < number(b)) == (fn == Fn::min) ? a : b;
  if (!info(fn).gives_boolean) return std::nullopt;
  return info(fn).integer(number(a), number(b));
}

std::optional<Dim> apply_to_dims(Builder& builder, const Map& map, const Dims& x) {
  // Long formulas would slow every later proof, and the runtime can compute the tensor instead.
  constexpr size_t kLongestKey = 4096;
  if (std::ranges::any_of(x, [](Dim dim) { return dim.key().size() > kLongestKey; }))
    return std::nullopt;
  if (x.size() == 2 && std::ranges::any_of(x, is_huge)) return apply_to_huge(map.fn, x[0], x[1]);
  const auto natural = [&](Dim dim) { return assume_not_negative(builder, dim); };
  const auto divides = [&](Dim dim) { return dim.range().high > 0 && natural(dim); };
  switch (map.fn) {
    case Fn::cast:
      if (map.dtype == DType::boolean) return is_huge(x[0]) ? 1 : is_different(x[0], 0);
      return map.dtype == DType::int64 || map.dtype == DType::int32 ? std::optional(x[0])
                                                                    : std::nullopt;
    case Fn::sign:
      return max(min(x[0], 1), -1);
    case Fn::logical_not:
      return 1 - x[0];
    case Fn::logical_and:
      return min(x[0], x[1]);
    case Fn::logical_or:
      return max(x[0], x[1]);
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
      return divides(x[1]) && natural(x[0]) ? std::optional(x[0] / x[1]) : std::nullopt;
    case Fn::rem:
      return divides(x[1]) && natural(x[0]) ? std::optional(x[0] % x[1]) : std::nullopt;
    case Fn::mod:
      return divides(x[1]) ? std::optional(x[0] % x[1]) : std::nullopt;
    case Fn::equal:
      // Exporters compare sizes with -1, which stands for "as it is".
      if (x[1] == -1 && natural(x[0])) return 0;
      return 1 - is_different(x[0], x[1]);
    case Fn::less:
      return x[1] == 0 && natural(x[0]) ? 0 : is_less(x[0], x[1]);
    case Fn::less_equal:
      return 1 - is_less(x[1], x[0]);
    case Fn::select:
      if (x[1] == x[2]) return x[1];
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

  std::optional<Dims> map(Builder& builder, const Map& op, const Dims& shape) const {
    std::vector<Dims> operands;
    for (const Tensor& operand : positions_)
      operands.push_back(move(Broadcast{}, shape, {operand}));
    Dims values;
    for (size_t i = 0; i < operands[0].size(); ++i) {
      Dims arguments;
      for (const Dims& operand : operands) arguments.push_back(operand[i]);
      const std::optional<Dim> value = apply_to_dims(builder, op, arguments);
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

std::optional<Dims> fold_dims(Builder& builder, const Op& op, const Type& type,
                              const Values& operands) {
  constexpr int64_t kMostElements = 64;
  const auto symbolic = [](Value value) { return value.node().is<DimValue>(); };
  DimFolder folder;
  if (!std::ranges::any_of(operands, symbolic) || product(type.shape).value() > kMostElements ||
      !folder.read(operands)) {
    return std::nullopt;
  }
  if (const auto* map = std::get_if<Map>(&op)) return folder.map(builder, *map, type.shape);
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
  if (reduce != nullptr && reduce->kind != Reduction::mean && product(type.shape) == 1 &&
      type.dtype != DType::boolean && !folder.table().empty()) {
    const Map join{combiner(reduce->kind), type.dtype};
    std::optional<Dim> total = folder.table().front();
    for (size_t i = 1; total && i < folder.table().size(); ++i)
      total = apply_to_dims(builder, join, {*total, folder.table()[i]});
    if (total) return Dims{*total};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Value> fold(Builder& builder, const Op& op, const Type& type,
                          const Values& operands) {
  if (!is_static(type.shape)) return std::nullopt;
  if (std::optional<Dims> values = fold_dims(builder, op, type, operands)) {
    return builder.dim_values(type, std::move(*values));
  }
  return fold_numbers(builder, op, type, operands);
}

}  // namespace burnish::ir
