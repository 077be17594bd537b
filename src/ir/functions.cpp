#include "ir/functions.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"

namespace burnish::ir {
namespace {

using Kind = Constraint::Kind;

Value emit(const Op& op, const Values& operands) { return operands[0].builder->emit(op, operands); }

/// Adds the operands of a nest of minimums or of maximums.
void collect_operands(Atom::Kind kind, Dim nest, Dims& operands) {
  const Atom* atom = nest.as_atom();
  if (atom == nullptr || atom->kind != kind) return operands.push_back(nest);
  collect_operands(kind, atom->left, operands);
  collect_operands(kind, atom->right, operands);
}

/// The same operands give the same formula in any order.
Dim nest_operands(Atom::Kind kind, Dims operands) {
  std::ranges::sort(operands, {}, &Dim::key);
  operands.erase(std::unique(operands.begin(), operands.end()), operands.end());
  return std::accumulate(operands.begin() + 1, operands.end(), operands.front(),
                         [&](Dim nest, Dim next) { return apply(kind, nest, next); });
}

/// A factor of the size that is a minimum and either 0 or 1, or else 1.
Dim zero_or_one_factor(Dim size) {
  for (const Atom* atom : size.terms().front().factors) {
    const Dim factor = Dim::from_atom(atom);
    if (atom->kind == Atom::Kind::min && atom->range.high == 1 && size % factor == 0) return factor;
  }
  return 1;
}

/// The larger size, or 0 if either is: max(a, b) * min(a, b, 1). An operand of that form is taken
/// apart first, so that the formula does not grow as one mask meets layer after layer.
Dim broadcast_sizes(Dim a, Dim b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (a.is_constant() || b.is_constant()) return a.is_constant() ? a : b;
  Dims candidates;
  Dims zeros{1};
  for (const Dim size : {a, b}) {
    const Dim factor = zero_or_one_factor(size);
    const Dim rest = size / factor;
    collect_operands(Atom::Kind::max, rest, candidates);
    collect_operands(Atom::Kind::min, factor, zeros);
    if (!provably_le(factor, rest)) collect_operands(Atom::Kind::min, rest, zeros);
  }
  const Dim largest = nest_operands(Atom::Kind::max, candidates);
  // A size that is 0 only when the largest is changes nothing.
  std::erase_if(zeros, [&](Dim size) { return size != 1 && provably_le(min(largest, 1), size); });
  return largest * nest_operands(Atom::Kind::min, zeros);
}

/// Declares that one axis has another size, which the constraint makes true.
Value with_size(Value x, int64_t axis, Dim size) {
  x.builder->require(Kind::equal, x.shape()[axis], size);
  Dims shape = x.shape();
  shape[axis] = size;
  return emit(Reshape{shape}, {x});
}

Dims leading(const Dims& shape) { return {shape.begin(), shape.end() - 2}; }

Value with_batch(Value matrix, Dims batch) {
  batch.insert(batch.end(), matrix.shape().end() - 2, matrix.shape().end());
  return broadcast(matrix, batch);
}

}  // namespace

Dims broadcast_shapes(Builder& builder, const Dims& a, const Dims& b) {
  Dims result = a.size() >= b.size() ? a : b;
  const Dims& other = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < other.size(); ++i) {
    Dim& size = result[result.size() - other.size() + i];
    if (size.is_constant() && other[i].is_constant() && size != other[i] && size != 1 &&
        other[i] != 1) {
      fail("the shapes {} and {} do not broadcast together", to_string(a), to_string(b));
    }
    const Dim joint = broadcast_sizes(size, other[i]);
    builder.require(Kind::broadcasts_to, size, joint);
    builder.require(Kind::broadcasts_to, other[i], joint);
    size = joint;
  }
  return result;
}

Value map(Fn fn, const Values& operands) {
  return map(fn, info(fn).gives_boolean ? DType::boolean : operands[fn == Fn::select].dtype(),
             operands);
}

Value map(Fn fn, DType dtype, const Values& operands) {
  Dims shape;
  for (const Value operand : operands)
    shape = broadcast_shapes(*operand.builder, shape, operand.shape());
  Values aligned;
  for (const Value operand : operands) {
    const Value ranked = with_rank(operand, std::ssize(shape));
    Dims sizes = ranked.shape();
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = sizes[i] == 1 ? sizes[i] : shape[i];
    aligned.push_back(emit(Broadcast{sizes}, {ranked}));
  }
  return emit(Map{fn, dtype}, aligned);
}

Value cast(Value x, DType dtype) { return emit(Map{Fn::cast, dtype}, {x}); }

Value literal(Value x, double value) { return x.builder->scalar(value, compute_type(x.dtype())); }

Value size_value(Value x, Dim size) {
  return cast(x.builder->dim_values({DType::int64, {}}, {size}), compute_type(x.dtype()));
}

Value clamp(Value x, double low, double high) {
  return map(Fn::min, {map(Fn::max, {x, literal(x, low)}), literal(x, high)});
}

Value reshape(Value x, const Dims& shape) {
  const Value result = emit(Reshape{shape}, {x});
  x.builder->require(Kind::equal, product(x.shape()), product(shape));
  return result;
}

Value with_rank(Value x, int64_t rank) {
  if (x.rank() > rank) fail("{} cannot be broadcast to rank {}", to_string(x.shape()), rank);
  Dims shape(rank - x.rank(), 1);
  shape.insert(shape.end(), x.shape().begin(), x.shape().end());
  return reshape(x, shape);
}

Value along_axis(Value vector, int64_t axis, int64_t rank) {
  if (axis >= rank) fail("a tensor of rank {} has no axis {}", rank, axis);
  Dims shape(rank, 1);
  shape[axis] = product(vector.shape());
  return reshape(vector, shape);
}

Value transpose(Value x, const Shape& perm) { return emit(Transpose{perm}, {x}); }

Value swap_last_axes(Value x) {
  if (x.rank() < 2) fail("a matrix is needed, but the shape is {}", to_string(x.shape()));
  Shape perm = axis_range(0, x.rank());
  std::swap(perm[x.rank() - 1], perm[x.rank() - 2]);
  return transpose(x, perm);
}

Value broadcast(Value x, const Dims& shape) {
  x = with_rank(x, std::ssize(shape));
  const Value result = emit(Broadcast{shape}, {x});
  for (size_t i = 0; i < shape.size(); ++i)
    x.builder->require(Kind::broadcasts_to, x.shape()[i], shape[i]);
  return result;
}

Value slice(Value x, int64_t axis, Dim start, Dim size, int64_t step) {
  Slice op{Dims(x.rank(), 0), Shape(x.rank(), 1), x.shape()};
  op.start[axis] = start;
  op.step[axis] = size == 1 ? 1 : step;
  op.shape[axis] = size;
  return emit(op, {x});
}

Value pad_with_zeros(Value x, const Dims& before, const Dims& after) {
  return emit(Pad{before, after}, {x, x.builder->scalar(0, x.dtype())});
}

Value concat(const Values& parts, int64_t axis) {
  // Where the parts name one size differently, a number is the more useful name.
  Dims shape = parts[0].shape();
  for (const Value part : parts) {
    if (part.shape().size() != shape.size()) return emit(Concat{axis}, parts);
    for (size_t i = 0; i < shape.size(); ++i) {
      if (!shape[i].is_constant() && part.shape()[i].is_constant()) shape[i] = part.shape()[i];
    }
  }
  Values aligned = parts;
  for (Value& part : aligned) {
    for (int64_t i = 0; i < part.rank(); ++i) {
      if (i != axis && !part.shape()[i].is_constant()) part = with_size(part, i, shape[i]);
    }
  }
  return emit(Concat{axis}, aligned);
}

Value reduce(Reduction kind, Value x, const Shape& axes) { return emit(Reduce{kind, axes}, {x}); }

Value iota(Builder& builder, Dim length) { return builder.emit(Iota{length}, {}); }

Value matmul(Value a, Value b) {
  if (a.rank() == 0 || b.rank() == 0) fail("a scalar cannot be an operand of a matrix product");
  if (a.rank() == 1 || b.rank() == 1) {
    const bool row = a.rank() == 1;
    const Value result = row ? matmul(with_rank(a, 2), b) : matmul(a, along_axis(b, 0, 2));
    Dims shape = result.shape();
    shape.erase(shape.end() - (row && b.rank() > 1 ? 2 : 1));
    return reshape(result, shape);
  }
  const Dim depth = b.shape()[b.rank() - 2];
  if (!a.shape().back().is_constant()) {
    a = with_size(a, a.rank() - 1, depth);
  } else if (!depth.is_constant()) {
    b = with_size(b, b.rank() - 2, a.shape().back());
  }
  const Dims batch = broadcast_shapes(*a.builder, leading(a.shape()), leading(b.shape()));
  const bool shared = product(leading(b.shape())) == 1 && (b.rank() == 2 || product(batch) != 1);
  const Value right =
      shared ? reshape(b, {b.shape().end() - 2, b.shape().end()}) : with_batch(b, batch);
  return emit(MatMul{}, {with_batch(a, batch), right});
}

Shape axis_range(int64_t first, int64_t last) {
  Shape axes(std::max<int64_t>(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace burnish::ir
