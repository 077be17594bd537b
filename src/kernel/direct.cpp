#include "kernel/direct.h"

#include <limits>

#include "core/fail.h"
#include "ir/functions.h"

namespace burnish::kernel {
namespace {

using ir::Fn;
using ir::Value;
using ir::Values;

/// One of the five types that the kernels compute in. It holds every value of `dtype`.
DType working_type(DType dtype) {
  if (is_half(dtype) || is_narrow_float(dtype)) return DType::float32;
  if (dtype == DType::uint32) return DType::int64;
  return size_of(dtype) < 4 ? DType::int32 : dtype;
}

Value widened(Value x) { return cast(x, working_type(x.dtype())); }

Value emit_staged(const ir::Op& op, Values operands) {
  ir::Builder& builder = *operands[0].builder;
  for (Value& operand : operands) operand = builder.emit(ir::Stage{}, {operand});
  return builder.emit(op, operands);
}

/// Joins the axes before `first`, those from there up to `last`, and the rest.
Value in_three(Value x, int64_t first, int64_t last) {
  const auto axes = x.shape().begin();
  return reshape(x, {product({axes, axes + first}), product({axes + first, axes + last}),
                     product({axes + last, x.shape().end()})});
}

/// One index for several axes, which is out of range if any of its parts is.
Value joint_index(const Values& indices, const Dims& sizes) {
  if (indices.size() == 1) return cast(indices[0], DType::int64);
  ir::Builder& builder = *indices[0].builder;
  const Value zero = builder.scalar(0, DType::int64);
  Value joint = zero;
  Value inside = builder.scalar(1, DType::boolean);
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    Value index = cast(indices[i], DType::int64);
    if (!counts_within(index, sizes[i])) {
      const Value size = size_value(zero, sizes[i]);
      index = select(less(index, zero), index + size, index);
      for (const Value test : {map(Fn::less_equal, {zero, index}), less(index, size)})
        inside = map(Fn::logical_and, {inside, test});
    }
    joint = joint + index * size_value(zero, product({sizes.begin() + i + 1, sizes.end()}));
  }
  // Stored in its own shape, it is flattened without a division for each element.
  const Value checked = select(inside, joint, size_value(zero, product(sizes)));
  return builder.emit(ir::Stage{}, {broadcast(checked, indices[0].shape())});
}

Value scatter(const ir::Scatter& op, const Values& in) {
  if (product(in.back().shape()) == 0) return in[0];
  const Values indices(in.begin() + 1, in.end() - 1);
  const auto picked = in[0].shape().begin() + op.axis;
  const Value index = joint_index(indices, {picked, picked + std::ssize(indices)});
  const auto form = [&](Value x, int64_t axes) {
    return in_three(op.combine ? widened(x) : x, op.axis, op.axis + axes);
  };
  return emit_staged(ir::Scatter{1, op.combine, op.kind},
                     {form(in[0], std::ssize(indices)), reshape(index, {product(index.shape())}),
                      form(in.back(), index.rank())});
}

Value in_form(const ir::Op& op, const Values& in) {
  if (const auto* held = std::get_if<ir::Scatter>(&op)) return scatter(*held, in);
  if (const auto* held = std::get_if<ir::Cumulate>(&op)) {
    return emit_staged(ir::Cumulate{held->kind, 1},
                       {in_three(widened(in[0]), held->axis, held->axis + 1)});
  }
  if (std::holds_alternative<ir::TopK>(op)) {
    const Dims& shape = in[0].shape();
    return emit_staged(
        op, {reshape(widened(in[0]), {product({shape.begin(), shape.end() - 1}), shape.back()})});
  }
  return emit_staged(op, in);
}

}  // namespace

bool counts_within(Value index, Dim size) {
  while (index.node().is<ir::Reshape, ir::Broadcast>()) index = index.operand(0);
  return index.node().is<ir::Iota>() && provably_le(index.shape()[0], size);
}

Value stage_direct(const ir::Op& op, const ir::Type& type, const Values& operands) {
  if (product(type.shape) == 0)
    return broadcast(operands[0].builder->scalar(0, type.dtype), type.shape);
  return cast(reshape(in_form(op, operands), type.shape), type.dtype);
}

std::vector<Box> boxes_of(const DirectProblem& problem, const Sizes& sizes) {
  std::vector<Box> boxes(problem.views.size());
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Dims& shape = problem.shapes[i];
    boxes[i].offset = evaluate(problem.views[i].offset, sizes);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      boxes[i].shape.at(3 - shape.size() + axis) = evaluate(shape[axis], sizes);
      boxes[i].strides.at(3 - shape.size() + axis) =
          evaluate(problem.views[i].strides[axis], sizes);
    }
  }
  if (std::holds_alternative<ir::Cumulate>(problem.op)) return boxes;
  const bool ranks = std::holds_alternative<ir::TopK>(problem.op);
  const int64_t length = boxes[ranks ? 0 : 1].shape[2];
  if (length > std::numeric_limits<int>::max()) {
    fail("{} takes at most {} items at once, but has {}; use smaller inputs",
         ir::name_of(problem.op), std::numeric_limits<int>::max(), length);
  }
  if (ranks && boxes[1].shape[2] > length)
    fail("top_k is asked for {} of {} elements; use a smaller K", boxes[1].shape[2], length);
  return boxes;
}

}  // namespace burnish::kernel
