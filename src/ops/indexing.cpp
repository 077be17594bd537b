// Operators that choose elements.
#include <algorithm>

#include "core/tensor.h"
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using Kind = ir::Constraint::Kind;

/// Counts a negative position from the end, and clamps it to low..high.
Dim resolve(ir::Builder& builder, Dim position, Dim size, Dim low, Dim high) {
  // Exporters write "to the end" as the limit of a 32-bit or 64-bit integer, or as 10^9.
  constexpr int64_t kFar = 1'000'000'000;
  if (position.is_constant() && (position.value() >= kFar || position.value() <= -kFar)) {
    const int64_t reach = position.value() < 0 ? -(position.value() + 1) : position.value();
    if (provably_le(size, reach) || !size.is_constant()) {
      builder.require(Kind::at_most, size, reach);
      return position.value() < 0 ? low : high;
    }
  }
  if (provably_le(position, -1)) return min(max(position + size, low), high);
  const Dim from_end = min(max(-position, 0), 1);
  return min(max(position + from_end * size, low), high);
}

Value strided_slice(const OnnxNode& node) {
  Value x = node.input(0);
  const Dims starts = node.list(1, "starts").value_or(Dims{});
  const Dims ends = node.list(2, "ends").value_or(Dims{});
  const Shape axes = node.axes(3, x.rank()).value_or(ir::axis_range(0, std::ssize(starts)));
  const Dims steps = node.has_input(4) ? node.dims(4) : Dims(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    fail("starts, ends, axes and steps differ in length");
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    constexpr int64_t kLongestStep = int64_t{1} << 40U;
    const Dim size = x.shape()[normalize_axis(axes[i], x.rank())];
    const int64_t step = std::clamp(steps[i].value(), -kLongestStep, kLongestStep);
    if (step == 0) fail("a step is 0");
    const Dim high = step > 0 ? size : size - 1;
    const Dim start = resolve(node.builder(), starts[i], size, 0, high);
    const Dim end = resolve(node.builder(), ends[i], size, step > 0 ? 0 : -1, high);
    const Dim span = step > 0 ? end - start : start - end;
    x = slice(x, axes[i], start, max(ceil_div(span, Dim(std::abs(step))), 0), step);
  }
  return x;
}

Outputs split(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = node.axis(0, x.rank());
  const Dim total = x.shape()[axis];
  Dims sizes = node.list(1, "split").value_or(Dims{});
  if (sizes.empty()) {
    const auto count = static_cast<int64_t>(node.output_count());
    sizes.assign(count, ceil_div(total, Dim(count)));
    sizes.back() = total - sizes[0] * (count - 1);
  }
  Values parts;
  Dim start = 0;
  for (const Dim size : sizes) {
    node.builder().require(Kind::at_most, 0, size);
    parts.push_back(slice(x, axis, start, size));
    start = start + size;
  }
  node.builder().require(Kind::equal, start, total);
  return parts;
}

/// Pads by picking, for each position outside the tensor, the element that the mode names.
Value pad_by_picking(Value x, int64_t axis, Dim before, Dim after, const std::string& mode) {
  const Dim size = x.shape()[axis];
  Value at = iota(*x.builder, before + size + after);
  const auto number = [&](Dim value) { return size_value(at, value); };
  at = at - number(before);
  if (mode == "edge") {
    at = map(Fn::min, {map(Fn::relu, {at}), number(size - 1)});
  } else if (mode == "wrap") {
    at = map(Fn::mod, {at, number(size)});
  } else if (mode == "reflect") {
    const Value period = number(max((size - 1) * 2, 1));
    at = map(Fn::mod, {at, period});
    at = map(Fn::min, {at, period - at});
  } else {
    fail<UnsupportedError>("the mode \"{}\" is not supported", mode);
  }
  return x.builder->emit(ir::Gather{axis}, {x, at});
}

Value pad(const OnnxNode& node) {
  Value x = node.input(0);
  const Dims amounts = node.list(1, "pads").value_or(Dims{});
  const Shape axes = node.axes(3, x.rank()).value_or(ir::axis_range(0, x.rank()));
  if (amounts.size() != 2 * axes.size())
    fail("it has {} pads for {} axes", amounts.size(), axes.size());
  ir::Pad op{Dims(x.rank(), 0), Dims(x.rank(), 0)};
  for (size_t i = 0; i < axes.size(); ++i) {
    op.before[axes[i]] = amounts[i];
    op.after[axes[i]] = amounts[i + axes.size()];
    node.builder().require(Kind::at_most, 0,
                           x.shape()[axes[i]] + amounts[i] + amounts[i + axes.size()]);
  }
  const std::string mode = node.text("mode", "constant");
  if (mode == "constant") {
    const bool given = node.has_input(2) && product(node.input(2).shape()) != 0;
    const Value fill = given ? reshape(node.input(2), {})
                             : node.builder().scalar(node.real("value", 0), x.dtype());
    return node.builder().emit(op, {x, fill});
  }
  for (const int64_t axis : axes) {
    // Cropping comes first, so the mode sees only what is left.
    const Dim front = max(-op.before[axis], 0);
    const Dim back = max(-op.after[axis], 0);
    x = slice(x, axis, front, x.shape()[axis] - front - back);
    const Dim before = op.before[axis] + front;
    const Dim after = op.after[axis] + back;
    if (before != 0 || after != 0) x = pad_by_picking(x, axis, before, after, mode);
  }
  return x;
}

/// Refuses constant indices that are out of range, or makes their range a constraint.
void require_in_range(Value indices, Dim size) {
  const std::optional<Dims> known = dims_of(indices);
  if (!known || known->empty() || !ir::is_static(*known)) return;
  const Shape values = evaluate(*known, {});
  const auto [least, most] = std::ranges::minmax(values);
  indices.builder->require(Kind::at_most, Dim(std::max(most, -(least + 1))) + 1, size);
}

Value gather(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value indices = node.input(1);
  const int64_t axis = node.axis(0, data.rank());
  require_in_range(indices, data.shape()[axis]);
  const std::optional<Dims> known = indices.rank() == 0 ? dims_of(indices) : std::nullopt;
  if (!known || !ir::is_static(*known))
    return node.builder().emit(ir::Gather{axis}, {data, indices});
  const Dim index = known->front();
  Dims shape = data.shape();
  shape.erase(shape.begin() + axis);
  return reshape(slice(data, axis, index.value() < 0 ? index + data.shape()[axis] : index, 1),
                 shape);
}

/// Each element's position along `axis`, to pick from `data` along that axis.
Value positions(Value data, const Dims& shape, int64_t axis) {
  data.builder->require(Kind::at_most, shape[axis], data.shape()[axis]);
  return broadcast(along_axis(iota(*data.builder, shape[axis]), axis, std::ssize(shape)), shape);
}

Value gather_elements(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value indices = node.input(1);
  if (indices.rank() != data.rank())
    fail("data has rank {}, but indices {}", data.rank(), indices.rank());
  const int64_t axis = node.axis(0, data.rank());
  Values operands{data};
  for (int64_t i = 0; i < data.rank(); ++i) {
    operands.push_back(i == axis ? indices : positions(data, indices.shape(), i));
  }
  return node.builder().emit(ir::Gather{0}, operands);
}

Value gather_nd(const OnnxNode& node) {
  const Value data = node.input(0);
  const Value indices = node.input(1);
  const int64_t batch =
      normalize_axis(node.integer("batch_dims", 0), std::min(data.rank(), indices.rank()));
  const Dims shape(indices.shape().begin(), indices.shape().end() - 1);
  const int64_t depth = indices.shape().back().value();
  if (batch + depth > data.rank())
    fail("it indexes {} axes of rank {}", batch + depth, data.rank());
  Values operands{data};
  for (int64_t i = 0; i < batch; ++i) operands.push_back(positions(data, shape, i));
  for (int64_t i = 0; i < depth; ++i) {
    operands.push_back(reshape(slice(indices, indices.rank() - 1, i, 1), shape));
  }
  return node.builder().emit(ir::Gather{0}, operands);
}

Value triangle(const OnnxNode& node) {
  const Value x = node.input(0);
  const Dim rows = x.shape()[normalize_axis(-2, x.rank())];
  Value diagonal = along_axis(iota(node.builder(), rows), 0, 2);
  if (node.has_input(1)) diagonal = diagonal + reshape(node.input(1), {});
  const Value column = iota(node.builder(), x.shape().back());
  const Value kept = map(Fn::less_equal, node.flag("upper", true) ? Values{diagonal, column}
                                                                  : Values{column, diagonal});
  return select(kept, x, literal(x, 0));
}

}  // namespace

OperatorTable indexing_operators() {
  return {
      {"Gather", gather},       {"GatherElements", gather_elements},
      {"GatherND", gather_nd},  {"Pad", pad},
      {"Slice", strided_slice}, {"Split", split},
      {"Trilu", triangle},
  };
}

}  // namespace burnish::ops
