#include "ir/simplify.h"

#include <algorithm>

#include "core/tensor.h"
#include "ir/quantized.h"
#include "ir/sizes.h"

namespace burnish::ir {
namespace {

using Simpler = std::optional<Value>;

Value emit(const Op& op, const Values& operands) { return operands[0].builder->emit(op, operands); }

/// A float vector of ones or zeros is a trained parameter, and stays so that it can be replaced.
std::optional<double> literal(Value value) {
  if (is_float(value.dtype()) && product(value.shape()) != 1) return std::nullopt;
  const std::optional<Scalar> scalar = uniform_value(value.node());
  if (!scalar) return std::nullopt;
  return cast_scalar(*scalar, value.dtype(), DType::float64).real;
}

bool is_position(Value value) {
  while (value.node().is<Reshape, Transpose, Broadcast, Slice>()) value = value.operand(0);
  return value.node().is<Iota>();
}

/// Whether every value of `narrow` is one of `wide`.
bool widens(DType narrow, DType wide) {
  return narrow == DType::boolean ||
         (is_float(narrow) && is_float(wide) && size_of(narrow) < size_of(wide));
}

/// The operand that the function passes through unchanged.
Simpler passed_operand(Fn fn, const Values& x) {
  const auto other_than = [&](double neutral) -> Simpler {
    if (literal(x[1]) == neutral) return x[0];
    return literal(x[0]) == neutral ? Simpler(x[1]) : std::nullopt;
  };
  switch (fn) {
    case Fn::cast:
      return x[0];
    case Fn::add:
    case Fn::logical_or:
      return other_than(0);
    case Fn::mul:
    case Fn::logical_and:
      return other_than(1);
    case Fn::sub:
      return literal(x[1]) == 0 ? Simpler(x[0]) : std::nullopt;
    case Fn::div:
    case Fn::pow:
      return literal(x[1]) == 1 ? Simpler(x[0]) : std::nullopt;
    case Fn::relu:
      if (!is_float(x[0].dtype()) && product(x[0].shape()) == 1 && never_negative(x[0]))
        return x[0];
      return x[0].node().is(Fn::relu) ? Simpler(x[0]) : std::nullopt;
    case Fn::select: {
      if (x[1] == x[2]) return x[1];
      const std::optional<double> condition = literal(x[0]);
      return condition ? Simpler(x[*condition != 0 ? 1 : 2]) : std::nullopt;
    }
    default:
      return std::nullopt;
  }
}

/// The operand of a broadcast that only repeats axes of size 1.
Value before_broadcast(Value value) {
  if (!value.node().is<Broadcast>()) return value;
  const Value source = value.operand(0);
  for (int64_t i = 0; i < value.rank(); ++i) {
    if (source.shape()[i] != 1 && source.shape()[i] != value.shape()[i]) return value;
  }
  return source;
}

class Identities {
 public:
  Identities(const Type& type, const Values& operands) : type_(type), x_(operands) {}

  Simpler operator()(const Map& op) const {
    // Computing before broadcasting is less work, and keeps masks small.
    Values narrow;
    std::ranges::transform(x_, std::back_inserter(narrow), before_broadcast);
    if (narrow != x_) return expanded(emit(op, narrow));

    if (const Simpler passed = passed_operand(op.fn, x_); passed && passed->dtype() == op.dtype) {
      return expanded(*passed);
    }
    if (op.fn == Fn::cast && x_[0].node().is(Fn::cast) &&
        widens(x_[0].operand(0).dtype(), x_[0].dtype())) {
      return emit(op, {x_[0].operand(0)});
    }
    if (op.fn == Fn::pow && literal(x_[1]) == 2) {
      return expanded(emit(Map{Fn::mul, op.dtype}, {x_[0], x_[0]}));
    }
    if (op.fn == Fn::less_equal && literal(x_[0]) == 0 && is_position(x_[1])) {
      const Tensor yes = filled(DType::boolean, Shape(type_.shape.size(), 1), {.integer = 1});
      return expanded(x_[0].builder->constant(yes));
    }
    return std::nullopt;
  }

  Simpler operator()(const Reshape& op) const {
    if (x_[0].node().is<Reshape>()) return emit(op, {x_[0].operand(0)});
    if (x_[0].node().is<Broadcast>() && product(x_[0].operand(0).shape()) == 1) {
      return expanded(emit(Reshape{Dims(op.shape.size(), 1)}, {x_[0].operand(0)}));
    }
    return if_same_shape();
  }

  Simpler operator()(const Transpose& op) const {
    if (std::ranges::is_sorted(op.perm)) return x_[0];
    const auto* inner = x_[0].node().as<Transpose>();
    if (inner == nullptr) return std::nullopt;
    Transpose both;
    for (const int64_t axis : op.perm) both.perm.push_back(inner->perm[axis]);
    return emit(both, {x_[0].operand(0)});
  }

  Simpler operator()(const Broadcast& op) const {
    if (x_[0].node().is<Broadcast>()) return emit(op, {x_[0].operand(0)});
    return if_same_shape();
  }

  Simpler operator()(const Slice& op) const {
    if (const auto* inner = x_[0].node().as<Slice>()) {
      Slice both = op;
      for (size_t i = 0; i < op.start.size(); ++i) {
        both.start[i] = inner->start[i] + op.start[i] * inner->step[i];
        both.step[i] *= inner->step[i];
      }
      return emit(both, {x_[0].operand(0)});
    }
    if (const Simpler part = slice_of_one_part(op)) return part;
    const bool forward = std::ranges::all_of(op.step, [](int64_t step) { return step == 1; });
    return forward ? if_same_shape() : std::nullopt;
  }

  Simpler operator()(const Pad& op) const {
    return op.before == Dims(op.before.size(), 0) ? if_same_shape() : std::nullopt;
  }

  Simpler operator()(const Concat& op) const {
    Values parts = x_;
    std::erase_if(parts, [&](Value part) { return part.shape()[op.axis] == 0; });
    if (parts.size() <= 1) return parts.empty() ? x_[0] : parts[0];
    return parts.size() < x_.size() ? Simpler(emit(op, parts)) : std::nullopt;
  }

  Simpler operator()(const Reduce& /*op*/) const { return if_same_shape(); }

  Simpler operator()(const Attention& op) const {
    Values x = x_;
    for (size_t i = 3; i < x.size(); ++i) x[i] = before_broadcast(x[i]);
    if (x.size() == (op.key_counts ? 5 : 4)) {
      const std::optional<Scalar> uniform = uniform_value(x[3].node());
      if (uniform && uniform->real == 0) x.erase(x.begin() + 3);
    }
    return x == x_ ? std::nullopt : Simpler(emit(op, x));
  }

  template <class Other>
  Simpler operator()(const Other& /*op*/) const {
    return std::nullopt;
  }

 private:
  /// A slice of a concatenation that reads only one of its operands.
  Simpler slice_of_one_part(Slice op) const {
    const auto* joined = x_[0].node().as<Concat>();
    if (joined == nullptr || op.step[joined->axis] != 1) return std::nullopt;
    Dim& start = op.start[joined->axis];
    for (size_t i = 0; i < x_[0].node().inputs.size() && provably_le(0, start); ++i) {
      const Dim size = x_[0].operand(i).shape()[joined->axis];
      if (provably_le(start + op.shape[joined->axis], size)) return emit(op, {x_[0].operand(i)});
      start = start - size;
    }
    return std::nullopt;
  }

  Simpler if_same_shape() const {
    return x_[0].shape() == type_.shape ? Simpler(x_[0]) : std::nullopt;
  }
  Value expanded(Value value) const { return emit(Broadcast{type_.shape}, {value}); }

  const Type& type_;
  const Values& x_;
};

}  // namespace

std::optional<Value> simplify(const Op& op, const Type& type, const Values& operands) {
  const Simpler simpler = std::visit(Identities(type, operands), op);
  return simpler ? simpler : simplify_coded(op, operands);
}

}  // namespace burnish::ir
