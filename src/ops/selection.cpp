// Operators that rank or filter elements. Where data decides how many are left, their positions are
// packed into a tensor of the greatest size, and the count is read during the run.
#include <algorithm>
#include <limits>

#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using Kind = ir::Constraint::Kind;

Value flattened(Value x) { return reshape(x, {product(x.shape())}); }
Value take(Value x, Value indices, int64_t axis = 0) {
  return x.builder->emit(ir::Gather{axis}, {x, indices});
}

/// A vector of `length` elements, which are `fill` where no index points.
Value placed(Value values, Value indices, Dim length, Value fill) {
  return values.builder->emit(ir::Scatter{}, {broadcast(fill, {length}), indices, values});
}

/// For each element of a boolean vector, how many are true up to and including it.
Value running_count(Value mask) {
  return mask.builder->emit(ir::Cumulate{}, {cast(mask, DType::int64)});
}

/// The positions of a vector's true elements, then its length until there are `room` in all.
Value packed_positions(Value mask, Dim room) {
  const Value counts = running_count(mask);
  const Dim length = mask.shape()[0];
  return placed(iota(*mask.builder, length), select(mask, counts - 1, size_value(counts, room)),
                room, size_value(counts, length));
}

Dim read_count(Value count, Dim bound) {
  constexpr int64_t kTypicalMost = 1000;
  return count.builder->read_size(count, min(bound, kTypicalMost), bound);
}

Dim count_of(Value mask) {
  const Dim length = mask.shape()[0];
  return read_count(slice(pad_with_zeros(running_count(mask), {1}, {0}), 0, length, 1), length);
}

Value true_positions(Value mask) {
  const Dim length = mask.shape()[0];
  if (length == 0) return iota(*mask.builder, 0);
  const Value packed = packed_positions(mask, length);
  return slice(packed, 0, 0, count_of(mask));
}

/// Row-major positions as an index for each axis.
Values coordinates(Value flat, const Dims& shape) {
  Values indices(shape.size(), flat);
  for (size_t i = shape.size(); i-- > 1;) {
    const Value size = size_value(flat, shape[i]);
    indices[i - 1] = indices[i] / size;
    indices[i] = map(Fn::mod, {indices[i], size});
  }
  return indices;
}

Value non_zero(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value found = true_positions(flattened(cast(x, DType::boolean)));
  if (x.rank() == 0) return broadcast(literal(found, 0), {0, found.shape()[0]});
  return concat(coordinates(with_rank(found, 2), x.shape()), 0);
}

Value compress(const OnnxNode& node) {
  const Value x = node.has("axis") ? node.input(0) : flattened(node.input(0));
  const int64_t axis = node.axis(0, x.rank());
  const Value condition = node.input(1);
  if (condition.rank() != 1 || condition.dtype() != DType::boolean)
    fail("the condition must be a vector of booleans, not {}", to_string(condition.node().type));
  const Dim length = min(condition.shape()[0], x.shape()[axis]);
  return take(x, true_positions(slice(condition, 0, 0, length)), axis);
}

/// The elements at these indices on the last axis, row by row.
Value take_in_rows(Value x, Value indices) {
  const Dims& shape = indices.shape();
  Values operands{x};
  for (int64_t i = 0; i + 1 < x.rank(); ++i)
    operands.push_back(broadcast(along_axis(iota(*x.builder, shape[i]), i, x.rank()), shape));
  operands.push_back(indices);
  return x.builder->emit(ir::Gather{0}, operands);
}

Value only_element(Value x, std::string_view name) {
  const Dim count = product(x.shape());
  if (count.is_constant() && count != 1)
    fail("{} must be one number, but has the shape {}", name, to_string(x.shape()));
  return reshape(x, {});
}

Outputs top_k(const OnnxNode& node) {
  const int64_t axis = node.axis(-1, node.input(0).rank());
  Shape swap = ir::axis_range(0, node.input(0).rank());
  std::swap(swap[axis], swap.back());
  const Value x = transpose(node.input(0), swap);
  const Dim length = x.shape().back();
  constexpr int64_t kTypicalMost = 100;
  const Dim count = node.opset() < 10 ? node.attribute<int64_t>("k")
                                      : node.builder().read_size(only_element(node.input(1), "K"),
                                                                 min(length, kTypicalMost), length);
  if (provably_le(length + 1, count) || provably_le(count, -1))
    fail("K is {}, but the axis has {} elements", to_string(count), to_string(length));
  node.builder().require(Kind::at_most, count, length);
  const Value indices = node.builder().emit(ir::TopK{count, node.flag("largest", true)}, {x});
  return Values{transpose(take_in_rows(x, indices), swap), transpose(indices, swap)};
}

/// [batch, box, 4] as the low corner and then the high one.
Value corners(Value boxes, int64_t format) {
  if (format != 0 && format != 1) fail("center_point_box is {}; use 0 or 1", format);
  const Value first = slice(boxes, 2, 0, 2);
  const Value second = slice(boxes, 2, 2, 2);
  if (format == 1) return ir::concat({first - second * 0.5, first + second * 0.5}, 2);
  return ir::concat({map(Fn::min, {first, second}), map(Fn::max, {first, second})}, 2);
}

/// No less than the most true elements in any row. Detectors pass few of their boxes, so reading
/// this saves far more than it costs. It moves in steps, so that the same few shapes come back.
Dim enough_for(Value passes) {
  constexpr int64_t kStep = 256;
  constexpr int64_t kLongestExactSum = int64_t{1} << 24U;
  const Dim length = passes.shape()[2];
  if (provably_le(length, 4 * kStep) || product(passes.shape()) == 0) return length;
  const Value counts = reduce(Reduction::sum, cast(passes, DType::float32), {2});
  const Value most = cast(map(Fn::relu, {reduce(Reduction::max, counts, {0, 1})}), DType::int64);
  const Value rounded = select(less(most, literal(most, kLongestExactSum)),
                               (most / literal(most, kStep) + 1) * kStep, size_value(most, length));
  return passes.builder->read_size(map(Fn::min, {rounded, size_value(most, length)}),
                                   min(length, kStep), length);
}

/// The marked elements of a matrix in row-major order, of which there are at most `bound`. Rows are
/// counted apart, which lets a padded output pad each of them.
Value marked_in_rows(Value x, Value marks, Dim bound) {
  ir::Builder& builder = *x.builder;
  if (bound == 0) return iota(builder, 0);
  const Dims& shape = marks.shape();
  const auto totals_before = [&](Value counts, int64_t axis) {
    ir::Pad front{{0, 0}, {0, 0}};
    front.before[axis] = 1;
    return builder.emit(
        front, {builder.emit(ir::Cumulate{Reduction::sum, axis}, {counts}), literal(counts, 0)});
  };
  const Value ranks = totals_before(cast(marks, DType::int64), 1);
  const Value starts = totals_before(slice(ranks, 1, shape[1], 1), 0);
  const Value places = slice(starts, 0, 0, shape[0]) + slice(ranks, 1, 0, shape[1]);
  const Value packed = placed(x, select(marks, places, size_value(x, bound)), bound, literal(x, 0));
  return slice(packed, 0, 0, read_count(slice(starts, 0, shape[0], 1), bound));
}

Value non_max_suppression(const OnnxNode& node) {
  ir::Builder& builder = node.builder();
  if (node.input(0).rank() != 3 || node.input(1).rank() != 3) {
    fail("it needs boxes [batch, n, 4] and scores [batch, classes, n], not {} and {}",
         to_string(node.input(0).shape()), to_string(node.input(1).shape()));
  }
  Value scores = cast(node.input(1), DType::float32);
  const Dims shape = scores.shape();
  const Dims box_shape{shape[0], shape[2], 4};
  for (size_t i = 0; i < 3; ++i)
    builder.require(Kind::equal, node.input(0).shape()[i], box_shape[i]);
  const Value boxes = corners(reshape(cast(node.input(0), DType::float32), box_shape),
                              node.integer("center_point_box", 0));
  const auto given = [&](size_t i) {
    return node.has_input(i) && product(node.input(i).shape()) != 0;
  };
  const auto setting = [&](size_t i, std::string_view name, DType dtype) {
    return given(i) ? cast(only_element(node.input(i), name), dtype) : builder.scalar(0, dtype);
  };
  const Value limit = setting(2, "max_output_boxes_per_class", DType::int64);
  const Value overlap = setting(3, "iou_threshold", DType::float32);
  const Value least = setting(4, "score_threshold", DType::float32);

  Dims leading = shape;
  if (given(4)) {
    const Value passes = less(least, scores);
    leading[2] = enough_for(passes);
    // A NaN would sort ahead of the scores that pass.
    scores = select(passes, scores, literal(scores, -std::numeric_limits<double>::infinity()));
  }
  const Value order = builder.emit(ir::TopK{leading[2], true}, {scores});
  const Value candidates = given(4) ? less(least, take_in_rows(scores, order))
                                    : broadcast(builder.scalar(1, DType::boolean), leading);
  const Value images = broadcast(along_axis(iota(builder, shape[0]), 0, 3), leading);
  const Value ranked = builder.emit(ir::Gather{0}, {boxes, images, order});
  const Dims rows{shape[0] * shape[1], leading[2]};
  const Value marks = builder.emit(ir::Suppress{}, {reshape(ranked, {rows[0], rows[1], 4}),
                                                    reshape(candidates, rows), overlap, limit});
  Dim most = shape[2];
  // Exporters write "no limit" as a huge number, which would overflow in formulas.
  if (const std::optional<Dims> known = dims_of(limit);
      known && known->front().range().low < std::numeric_limits<int>::max()) {
    most = min(most, max(known->front(), 0));
  }
  const Value flat =
      along_axis(iota(builder, rows[0]), 0, 2) * size_value(order, shape[2]) + reshape(order, rows);
  return concat(coordinates(along_axis(marked_in_rows(flat, marks, rows[0] * most), 0, 2), shape),
                1);
}

/// A vector in sorted order, as runs of equal elements. All NaNs are one run.
struct Runs {
  explicit Runs(Value keys)
      : length(keys.shape()[0]), order(keys.builder->emit(ir::TopK{length, false}, {keys})) {
    const Value at = iota(*keys.builder, length);
    const Value sorted = take(keys, order);
    const Value previous = take(sorted, at - 1);
    Value same = map(Fn::equal, {sorted, previous});
    if (is_float(keys.dtype())) same = map(Fn::logical_or, {same, map(Fn::is_nan, {previous})});
    starts = map(Fn::logical_or, {less(at, literal(at, 1)), map(Fn::logical_not, {same})});
  }

  /// Brings a vector from sorted order to that of the keys.
  Value unsorted(Value values) const {
    return placed(values, order, length, values.builder->scalar(0, values.dtype()));
  }
  /// For each key, the number of its run.
  Value numbers() const { return unsorted(running_count(starts) - 1); }

  Dim length;
  Value order;
  Value starts;
};

/// For each row of a matrix, one key that sorts as the row does. Each round ranks the elements, and
/// joins the ranks of neighbouring columns.
Value row_keys(Value x) {
  constexpr int64_t kWidest = int64_t{1} << 16U;
  const Dim rows = x.shape()[0];
  const Dim width = max(x.shape()[1], 1);
  const int64_t most = width.range().high == kUnbounded ? kWidest : width.range().high;
  x.builder->require(Kind::at_most, width, most);
  x = pad_with_zeros(x, {0, 0}, {0, width - x.shape()[1]});
  for (int64_t span = 1; span < most; span *= 2) {
    const Dim pairs = ceil_div(width, Dim(2 * span));
    const Value ranks = pad_with_zeros(reshape(Runs(flattened(x)).numbers(), x.shape()), {0, 0},
                                       {0, pairs * 2 - x.shape()[1]});
    x = slice(ranks, 1, 0, pairs, 2) * size_value(ranks, product(x.shape())) +
        slice(ranks, 1, 1, pairs, 2);
  }
  return reshape(slice(x, 1, 0, 1), {rows});
}

Outputs unique(const OnnxNode& node) {
  const Value x = node.has("axis") ? node.input(0) : flattened(node.input(0));
  const int64_t axis = node.axis(0, x.rank());
  const Dim length = x.shape()[axis];
  if (length == 0) {
    const Value none = iota(node.builder(), 0);
    return Values{x, none, none, none};
  }
  Shape perm = ir::axis_range(0, x.rank());
  std::rotate(perm.begin(), perm.begin() + axis, perm.begin() + axis + 1);
  const Value slices = transpose(x, perm);
  const Dim width = product({slices.shape().begin() + 1, slices.shape().end()});
  const Runs runs(row_keys(reshape(slices, {length, width})));

  const Value bounds = packed_positions(runs.starts, length + 1);
  const Value begins = slice(bounds, 0, 0, length);
  Value firsts = take(runs.order, begins);
  Value inverse = runs.numbers();
  Value counts = slice(bounds, 0, 1, length) - begins;
  if (!node.flag("sorted", true)) {
    const Value is_first = runs.unsorted(runs.starts);
    const Value in_order = packed_positions(is_first, length);
    counts = take(counts, take(inverse, in_order));
    inverse = take(running_count(is_first) - 1, take(firsts, inverse));
    firsts = in_order;
  }
  const Dim count = count_of(runs.starts);
  firsts = slice(firsts, 0, 0, count);
  return Values{take(x, firsts, axis), firsts, inverse, slice(counts, 0, 0, count)};
}

}  // namespace

OperatorTable selection_operators() {
  return {
      {"Compress", compress}, {"NonMaxSuppression", non_max_suppression},
      {"NonZero", non_zero},  {"TopK", top_k},
      {"Unique", unique},
  };
}

}  // namespace burnish::ops
