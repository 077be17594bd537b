// Operators that choose elements.
#include <algorithm>

#include "core/tensor.h"
#include "ir/size_faults.h"
#include "ops/run_time_axes.h"

namespace burnish::ops {
namespace {

using ir::map;
using Kind = ir::Constraint::Kind;

/// Further than any axis reaches, yet safe to compute with.
constexpr int64_t kFarthest = int64_t{1} << 48U;

/// Counts a negative position from the end, and clamps it to low..high.
Dim resolve(ir::Builder& builder, Dim position, Dim size, Dim low, Dim high) {
  // Exporters write "to the end" as the limit of a 32-bit or 64-bit integer, or as 10^9.
  constexpr int64_t kFar = 1'000'000'000;
  if (position.is_constant() && (position.value() >= kFar || position.value() <= -kFar)) {
    const int64_t reach = position.value() < 0 ? -(position.value() + 1) : position.value();
    if (!size.is_constant() || size.value() <= reach) {
      if (reach < kFarthest) builder.require(Kind::at_most, size, reach);
      return position.value() < 0 ? min(low, high) : high;
    }
  }
  const auto from_low = [&](Dim at) {
    return low == 0 ? at_least_zero(builder, at) : max(at, low);
  };
  if (assume_not_negative(builder, position)) return min(position, high);
  if (assume_not_negative(builder, -1 - position)) return min(from_low(position + size), high);
  const Dim from_end = min(max(-position, 0), 1);
  return min(from_low(position + from_end * size), high);
}

Value limited(Value x) {
  ir::Builder& builder = *x.builder;
  return map(Fn::min,
             {map(Fn::max, {x, scalar_of(builder, -kFarthest)}), scalar_of(builder, kFarthest)});
}

/// The axes that an optional input lists, or else the first `count`.
Values listed_axes(const OnnxNode& node, size_t index, int64_t count,
                   std::optional<int64_t> length = std::nullopt) {
  if (std::optional<Values> given = scalars(node, index, "axes", length)) return *std::move(given);
  Values axes;
  for (int64_t i = 0; i < count; ++i) axes.push_back(scalar_of(node.builder(), i));
  return axes;
}

Value slice_by_formulas(Value x, int64_t axis, Dim from, Dim to, int64_t step) {
  ir::Builder& builder = *x.builder;
  const Dim size = x.shape()[axis];
  const Dim high = step > 0 ? size : size - 1;
  const Dim start = resolve(builder, from, size, 0, high);
  const Dim end = resolve(builder, to, size, step > 0 ? 0 : -1, high);
  const Dim count =
      at_least_zero(builder, ceil_div(step > 0 ? end - start : start - end, Dim(std::abs(step))));
  // The first or last element of an axis broadcasts and squeezes only if its size is plainly 1.
  if (count != 1 && ir::unless_empty(count) == 1) {
    builder.require(Kind::at_most, 1, size);
    builder.require(Kind::equal, count, 1);
    builder.require(Kind::equal, start, ir::unless_empty(start));
    return slice(x, axis, ir::unless_empty(start), 1);
  }
  return slice(x, axis, start, count, step);
}

/// Splits an integer scalar into a value and the number that was added to it.
std::pair<Value, int64_t> without_offset(Value x) {
  const auto* op = x.node().as<ir::Map>();
  if (op == nullptr || (op->fn != Fn::add && op->fn != Fn::sub)) return {x, 0};
  for (size_t i = op->fn == Fn::add ? 0 : 1; i < 2; ++i) {
    const std::optional<Shape> number = numbers_of({x.operand(i)});
    if (!number || number->front() > kFarthest || number->front() < -kFarthest) continue;
    return {x.operand(1 - i), op->fn == Fn::add ? number->front() : -number->front()};
  }
  return {x, 0};
}

/// The most elements that a slice takes. `x[i : i + k]` has at most k, wherever it starts.
Dim most_taken(Dim size, Value from, Value to, int64_t step) {
  const auto [first, before] = without_offset(from);
  const auto [last, after] = without_offset(to);
  if (step < 0) return size;
  if (last == from && after > 0) return min(size, ceil_div(Dim(after), Dim(step)));
  if (last == first && after > before) return min(size, ceil_div(Dim(after - before), Dim(step)));
  return size;
}

Value slice_axis(Value x, int64_t axis, const AxisList& axes, Value from, Value to, Value step) {
  ir::Builder& builder = *x.builder;
  step = limited(step);
  const std::optional<Shape> stride = numbers_of({step});
  if (stride == Shape{0}) fail("a step is 0");
  const std::optional<Dim> first = formula_of(from);
  const std::optional<Dim> last = formula_of(to);
  if (stride && first && last) return slice_by_formulas(x, axis, *first, *last, stride->front());

  const Dim size = x.shape()[axis];
  const Value zero = scalar_of(builder, 0);
  const Value length = scalar_of(builder, size);
  const Value backward = cast(less(step, zero), DType::int64);
  const auto position = [&](Value given, Value low) {
    given = limited(given);
    const Value counted = select(less(given, zero), given + length, given);
    return map(Fn::min, {map(Fn::max, {counted, low}), length - backward});
  };
  const Value start = position(from, zero);
  const Value span = position(to, zero - backward) - start;
  const Value steps = map(Fn::relu, {(span + step - map(Fn::sign, {step})) / step});
  const Value count =
      select(map(Fn::equal, {step, zero}), scalar_of(builder, ir::kZeroStep), steps);
  if (!stride) {
    const Value at = iota(builder, axes.read_size(count, size, size)) * step + start;
    return builder.emit(ir::Gather{axis}, {x, at});
  }
  const Value offset = map(Fn::relu, {start});
  const int64_t pace = stride->front();
  const Dim most = most_taken(size, from, to, pace);
  const Dim taken = axes.read_size(count, min(ceil_div(size, std::abs(pace)), most), most);
  return slice(x, axis, axes.read_size(offset, pace > 0 ? 0 : max(size - 1, 0), size), taken, pace);
}

/// A Slice's lists are equally long, so one fixed length settles all. Where each has at most one
/// element, as `offsets[i : i + 1]` does, each is required to have it.
std::optional<int64_t> sliced_axis_count(const OnnxNode& node) {
  bool single = true;
  for (size_t i = 1; i <= 4; ++i) {
    if (!node.has_input(i)) continue;
    const Dim length = product(node.input(i).shape());
    if (length.is_constant()) return length.value();
    single = single && provably_le(length, 1);
  }
  return single ? std::optional<int64_t>(1) : std::nullopt;
}

Value strided_slice(const OnnxNode& node) {
  Value x = node.input(0);
  ir::Builder& builder = node.builder();
  const Value one = scalar_of(builder, 1);
  const std::optional<int64_t> count = sliced_axis_count(node);
  const Values starts = scalars(node, 1, "starts", count).value_or(Values{});
  const Values ends = scalars(node, 2, "ends", count).value_or(Values{});
  const Values listed = listed_axes(node, 3, std::ssize(starts), count);
  const Values steps = scalars(node, 4, "steps", count).value_or(Values(starts.size(), one));
  if (ends.size() != starts.size() || listed.size() != starts.size() ||
      steps.size() != starts.size()) {
    fail("starts, ends, axes and steps differ in length");
  }
  const AxisList axes(builder, listed, x.rank());
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (formula_of(axes.contains(i)) == Dim(0)) continue;
    x = slice_axis(x, i, axes, axes.entry_for(i, starts, scalar_of(builder, 0)),
                   axes.entry_for(i, ends, scalar_of(builder, x.shape()[i])),
                   axes.entry_for(i, steps, one));
  }
  return x;
}

Outputs split(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = node.axis(0, x.rank());
  const Dim total = x.shape()[axis];
  const auto count = static_cast<int64_t>(node.output_count());
  if (node.integer("num_outputs", count) != count)
    fail("num_outputs is {}, but it has {} outputs", node.integer("num_outputs", 0), count);
  const Values given = scalars(node, 1, "split", count).value_or(Values{});
  if (!given.empty() && std::ssize(given) != count)
    fail("it has {} sizes for {} outputs", given.size(), count);
  Dims sizes(count, given.empty() ? ceil_div(total, Dim(count)) : total / count);
  sizes.back() = total - sizes[0] * (count - 1);
  for (size_t i = 0; i < given.size(); ++i) sizes[i] = node.builder().read_size(given[i], sizes[i]);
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
  x.builder->require(Kind::at_most, min(before + after, 1), size);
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
  ir::Builder& builder = node.builder();
  const Values listed = listed_axes(node, 3, x.rank());
  const Values amounts =
      scalars(node, 1, node.has("paddings") ? "paddings" : "pads", 2 * std::ssize(listed))
          .value_or(Values{});
  if (amounts.size() != 2 * listed.size())
    fail("it has {} pads for {} axes", amounts.size(), listed.size());
  const AxisList axes(builder, listed, x.rank());
  const Value none = scalar_of(builder, 0);
  const auto middle = amounts.begin() + std::ssize(listed);
  ir::Pad op;
  for (int64_t i = 0; i < x.rank(); ++i) {
    const Dim size = x.shape()[i];
    const Value before = axes.entry_for(i, {amounts.begin(), middle}, none);
    const Value after = axes.entry_for(i, {middle, amounts.end()}, none);
    const Value padded = scalar_of(builder, size) + before + after;
    const Dim total = axes.read_size(padded, size);
    builder.require(Kind::at_most, 0, total);
    op.before.push_back(read_integer(before));
    op.after.push_back(total - size - op.before.back());
  }
  const std::string mode = node.text("mode", "constant");
  if (mode == "constant") {
    const bool given = node.has_input(2) && product(node.input(2).shape()) != 0;
    const Value fill = given ? reshape(node.input(2), {})
                             : node.builder().scalar(node.real("value", 0), x.dtype());
    return node.builder().emit(op, {x, fill});
  }
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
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

Value gather(const OnnxNode& node) {
  const Value data = node.input(0);
  const int64_t axis = node.axis(0, data.rank());
  const Value indices = checked_indices(node.input(1), data.shape()[axis]);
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
  if (depth == 0 || batch + depth > data.rank())
    fail("it indexes {} axes of rank {}, after {} batch axes", depth, data.rank(), batch);
  Values operands{data};
  for (int64_t i = 0; i < batch; ++i) operands.push_back(positions(data, shape, i));
  for (int64_t i = 0; i < depth; ++i) {
    operands.push_back(reshape(slice(indices, indices.rank() - 1, i, 1), shape));
  }
  return node.builder().emit(ir::Gather{0}, operands);
}

Value one_hot(const OnnxNode& node) {
  constexpr int64_t kTypicalDepth = 16;
  ir::Builder& builder = node.builder();
  const Value values = reshape(node.input(2), {2});
  const Dim depth = builder.read_size(node.input(1), kTypicalDepth);
  Dims shape = node.input(0).shape();
  const int64_t rank = std::ssize(shape) + 1;
  const int64_t axis = node.axis(-1, rank);
  shape.insert(shape.begin() + axis, 1);
  Value index = cast(reshape(node.input(0), shape), DType::int64);
  // Before opset 11, a negative index is out of range.
  if (node.opset() >= 11)
    index = select(less(index, literal(index, 0)), index + scalar_of(builder, depth), index);
  const Value hot = map(Fn::equal, {index, along_axis(iota(builder, depth), axis, rank)});
  return select(hot, slice(values, 0, 1, 1), slice(values, 0, 0, 1));
}

Value reverse_sequence(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t time = node.integer("time_axis", 0);
  const int64_t batch = node.integer("batch_axis", 1);
  if (x.rank() < 2 || std::min(time, batch) != 0 || std::max(time, batch) != 1)
    fail("time_axis and batch_axis must be 0 and 1, of a tensor that has both");
  const Dims shape{x.shape()[0], x.shape()[1]};
  const Value lengths =
      along_axis(reshape(cast(node.input(1), DType::int64), {shape[batch]}), batch, 2);
  const Value step = positions(x, shape, time);
  Values operands{x, positions(x, shape, 0), positions(x, shape, 1)};
  operands[1 + time] = select(less(step, lengths), lengths - step - 1, step);
  return node.builder().emit(ir::Gather{0}, operands);
}

Value triangle(const OnnxNode& node) {
  const Value x = node.input(0);
  const Dim rows = x.shape()[normalize_axis(-2, x.rank())];
  Value diagonal = along_axis(iota(node.builder(), rows), 0, 2);
  // A diagonal outside the matrix is as good as any further one, which could overflow.
  if (node.has_input(1)) diagonal = diagonal + limited(elements_of(reshape(node.input(1), {}))[0]);
  const Value column = iota(node.builder(), x.shape().back());
  const Value kept = map(Fn::less_equal, node.flag("upper", true) ? Values{diagonal, column}
                                                                  : Values{column, diagonal});
  return select(kept, x, node.builder().scalar(0, x.dtype()));
}

}  // namespace

OperatorTable indexing_operators() {
  return {
      {"Gather", gather},
      {"GatherElements", gather_elements},
      {"GatherND", gather_nd},
      {"OneHot", one_hot},
      {"Pad", pad},
      {"ReverseSequence", reverse_sequence},
      {"Slice", strided_slice},
      {"Split", split},
      {"Trilu", triangle},
  };
}

}  // namespace burnish::ops
