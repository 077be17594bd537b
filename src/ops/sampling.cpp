// Interpolation, and the operators that sample at coordinates given by data.
#include "ops/sampling.h"

#include <algorithm>
#include <functional>

#include "core/tensor.h"

namespace burnish::ops {
namespace {

using ir::map;

Value floor(Value x) { return map(Fn::floor, {x}); }
Value ceil(Value x) { return map(Fn::ceil, {x}); }
Value within(Value x, Value low, Value high) {
  return map(Fn::logical_and, {at_most(low, x), at_most(x, high)});
}
Value limited(Value x, Value low, Value high) {
  return map(Fn::min, {map(Fn::max, {x, low}), high});
}

/// 0, 1, ... in the type of `like`, along one axis of a tensor of that rank.
Value counting(Value like, Dim count, int64_t axis, int64_t rank) {
  return along_axis(cast(iota(*like.builder, count), like.dtype()), axis, rank);
}

Value channels_last(Value x) {
  Shape perm = ir::axis_range(0, x.rank());
  std::rotate(perm.begin() + 1, perm.begin() + 2, perm.end());
  return transpose(x, perm);
}

Value channels_first(Value x) {
  Shape perm = ir::axis_range(0, x.rank());
  std::rotate(perm.begin() + 1, perm.end() - 1, perm.end());
  return transpose(x, perm);
}

class Sampler {
 public:
  Sampler(Value x, int64_t axis, const Dims& samples, const std::vector<Taps>& taps, Fn join)
      : operands_{x},
        axis_(axis),
        trailing_(x.rank() - axis - std::ssize(taps)),
        samples_(samples),
        taps_(taps),
        join_(join) {}

  /// Combines the taps of the next axis, and for each those of all later axes.
  Value run() {
    if (operands_.size() > taps_.size())
      return operands_[0].builder->emit(ir::Gather{axis_}, operands_);
    const Taps& taps = taps_[operands_.size() - 1];
    Values terms;
    for (int64_t i = 0; i < taps.index.shape()[0].value(); ++i) {
      operands_.push_back(broadcast(one_of(taps.index, i, 0), samples_));
      Value term = run();
      operands_.pop_back();
      if (taps.weight) term = term * one_of(*taps.weight, i, trailing_);
      if (taps.inside) term = select(one_of(*taps.inside, i, trailing_), term, literal(term, 0));
      terms.push_back(terms.empty() ? term : map(join_, {terms.back(), term}));
    }
    return terms.back();
  }

 private:
  static Value one_of(Value all, int64_t tap, int64_t added_axes) {
    Dims shape(all.shape().begin() + 1, all.shape().end());
    shape.resize(shape.size() + added_axes, 1);
    return reshape(all.shape()[0] == 1 ? all : slice(all, 0, tap, 1), shape);
  }

  Values operands_;
  int64_t axis_;
  int64_t trailing_;
  const Dims& samples_;
  const std::vector<Taps>& taps_;
  Fn join_;
};

Outside read_padding(const OnnxNode& node) {
  const std::string mode = node.text("padding_mode", "zeros");
  if (mode == "zeros") return Outside::zeros;
  if (mode == "border") return Outside::edge;
  if (mode != "reflection")
    fail("its padding_mode is \"{}\"; use zeros, border or reflection", mode);
  return node.flag("align_corners") ? Outside::mirror_at_center : Outside::mirror_at_edge;
}

Value grid_sample(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t rank = x.rank() - 2;
  if (rank < 1 || node.input(1).rank() != x.rank()) {
    fail("it needs [n, c, spatial] and a grid of the same rank, but was given {} and {}",
         to_string(x.shape()), to_string(node.input(1).shape()));
  }
  Dims shape = node.input(1).shape();
  shape.front() = x.shape()[0];
  shape.back() = rank;
  const Value grid = as_coordinate(with_sizes(node.input(1), shape, "grid"));
  shape.pop_back();
  const std::string mode = node.text("mode", "linear");
  const bool cubic = mode == "cubic" || mode == "bicubic";
  if (!cubic && mode != "linear" && mode != "bilinear" && mode != "nearest")
    fail("its mode is \"{}\"; use linear, nearest or cubic", mode);
  const Outside outside = read_padding(node);

  std::vector<Taps> taps{single_tap(along_axis(iota(node.builder(), shape[0]), 0, rank + 1))};
  for (int64_t i = 0; i < rank; ++i) {
    const Dim size = x.shape()[i + 2];
    const Value shifted = reshape(slice(grid, rank + 1, rank - 1 - i, 1), shape) + 1;
    Value at = node.flag("align_corners") ? shifted * 0.5 * size_value(grid, size - 1)
                                          : (shifted * size_value(grid, size) - 1) * 0.5;
    // Further out than any filter reaches nothing changes, and an infinity would give NaN.
    if (outside == Outside::edge) at = limited(at, literal(at, -2), size_value(at, size + 1));
    taps.push_back(
        mode == "nearest"
            ? taps_at(with_rank(map(Fn::round, {at}), rank + 2), size, outside)
            : taps_around(at, size, cubic ? cubic_filter(-0.75) : linear_filter(), outside));
  }
  const bool exact = mode == "nearest" || is_float(x.dtype());
  const Value data = exact ? x : as_coordinate(x);
  for (Taps& axis : taps) {
    if (axis.weight) axis.weight = cast(*axis.weight, compute_type(data.dtype()));
  }
  return channels_first(cast(sample(channels_last(data), 0, shape, taps), x.dtype()));
}

Value affine_grid(const OnnxNode& node) {
  const Dims size = node.sizes(1);
  const int64_t rank = std::ssize(size) - 2;
  if (rank != 2 && rank != 3) fail("its size has {} values, but must have 4 or 5", size.size());
  Value theta = node.input(0);
  if (theta.rank() != 3) fail("theta has the shape {}, not rank 3", to_string(theta.shape()));
  theta = as_coordinate(with_sizes(theta, {theta.shape()[0], rank, rank + 1}, "theta"));
  const auto column = [&](int64_t index) {
    Dims shape(rank + 2, 1);
    shape.front() = theta.shape()[0];
    shape.back() = rank;
    return reshape(slice(theta, 2, index, 1), shape);
  };
  Value grid = column(rank);
  for (int64_t i = 0; i < rank; ++i) {
    const Dim count = size[i + 2];
    const Value twice = counting(theta, count, i + 1, rank + 2) * 2;
    const Value base = node.flag("align_corners") ? twice / size_value(theta, max(count - 1, 1)) - 1
                                                  : (twice + 1) / size_value(theta, count) - 1;
    grid = grid + column(rank - 1 - i) * base;
  }
  return cast(grid, node.input(0).dtype());
}

/// The largest of these whole numbers, which lie between 0 and `bound`, as a size of at least 1.
Dim largest_count(Value counts, Dim bound) {
  constexpr int64_t kTypical = 2;
  const Value most =
      reduce(Reduction::max, cast(counts, DType::int64), ir::axis_range(0, counts.rank()));
  const Value size = limited(most, literal(most, 0), size_value(most, bound));
  return max(counts.builder->read_size(size, kTypical, bound), 1);
}

/// The regions [count, columns] of an image batch, with axes added up to [count, ...] of rank 5:
/// the region, the bin's row and column, and the sample's row and column in its bin.
class Regions {
 public:
  Regions(const OnnxNode& node, int64_t columns) : scale_(node.real("spatial_scale", 1)) {
    const Value given = node.input(1);
    if (node.input(0).rank() != 4 || given.rank() != 2) {
      fail("it needs [n, c, height, width] and [regions, {}], but was given {} and {}", columns,
           to_string(node.input(0).shape()), to_string(given.shape()));
    }
    boxes_ = as_coordinate(with_sizes(given, {given.shape()[0], columns}, "rois"));
  }

  Dim count() const { return boxes_.shape()[0]; }
  Value column(int64_t index) const { return along_axis(slice(boxes_, 1, index, 1), 0, 5); }
  Value scaled(int64_t index) const { return column(index) * scale_; }

 private:
  Value boxes_;
  double scale_;
};

/// Reduces [regions, bins, samples, channels] over the samples, and puts the channels second.
Value pool_bins(Reduction kind, Value samples) {
  const Dims& shape = samples.shape();
  return reshape(reduce(kind, samples, {3, 4}), {shape[0], shape[1], shape[2], shape[5]});
}

/// One tap for each element that a bin's samples touch, with the sum of their weights for it. The
/// samples lie along `from`, at most an element apart, and the elements go along `to`.
Taps merged_taps(Value at, Value inside, Dim size, int64_t from, int64_t to) {
  const Dim count = min(at.shape()[from] + 1, size);
  const Value places = floor(slice(at, from, 0, 1)) + counting(at, count, to, at.rank());
  const Value each = select(inside, linear_filter().weight(at - places), literal(at, 0));
  const Value weight = with_rank(reduce(Reduction::sum, each, {from}), at.rank() + 1);
  Taps taps = taps_at(with_rank(places, weight.rank()), size, Outside::edge);
  taps.weight = weight;
  taps.inside = less(literal(weight, 0), weight);
  return taps;
}

Value roi_align(const OnnxNode& node) {
  const Value x = node.input(0);
  const Regions regions(node, 4);
  const std::string mode = node.text("mode", "avg");
  if (mode != "avg" && mode != "max") fail("its mode is \"{}\"; use avg or max", mode);
  const std::string transform = node.text("coordinate_transformation_mode",
                                          node.opset() < 16 ? "output_half_pixel" : "half_pixel");
  if (transform != "half_pixel" && transform != "output_half_pixel")
    fail("its coordinate mode is \"{}\"; use half_pixel or output_half_pixel", transform);
  const double shift = transform == "half_pixel" ? 0.5 : 0;
  const int64_t ratio = node.integer("sampling_ratio", 0);
  Dims shape{regions.count(), node.integer("output_height", 1), node.integer("output_width", 1)};
  if (ratio < 0 || shape[1].value() < 1 || shape[2].value() < 1)
    fail("its output size must be positive, and its sampling_ratio must not be negative");

  const bool merges = ratio == 0 && mode == "avg";
  const Value images = with_sizes(node.input(2), {regions.count()}, "batch_indices");
  std::vector<Taps> taps{single_tap(along_axis(images, 0, 5))};
  Values counts;
  for (const int64_t i : {0, 1}) {
    const Dim size = x.shape()[i + 2];
    const Value start = regions.scaled(1 - i) - shift;
    Value extent = regions.scaled(3 - i) - shift - start;
    if (shift == 0) extent = map(Fn::max, {extent, literal(extent, 1)});
    const Value bin = extent / size_value(extent, shape[i + 1]);
    const Value edge = start + counting(bin, shape[i + 1], i + 1, 5) * bin;
    const Value count = ratio > 0 ? size_value(bin, ratio) : map(Fn::relu, {ceil(bin)});
    // Adaptive samples lie over half an element apart, so only so many of a bin's can be inside.
    shape.push_back(ratio > 0 ? ratio : largest_count(count, size * 2 + 8));
    const int64_t along = merges ? 4 - i : i + 3;
    Value number = counting(bin, shape.back(), along, 5);
    if (ratio == 0) {
      const Value spare = map(Fn::relu, {count - size_value(bin, shape.back())});
      const Value before = floor((literal(bin, -1) - edge) * count / bin) - 1;
      number = number + select(less(literal(bin, 0), spare),
                               limited(before, literal(bin, 0), spare), literal(bin, 0));
    }
    // A region with fewer samples than the others repeats its last one in a maximum.
    if (ratio == 0 && mode == "max") number = map(Fn::min, {number, map(Fn::relu, {count - 1})});
    const Value at = edge + (number + 0.5) * bin / count;
    const Value inside = map(
        Fn::logical_and, {within(at, literal(at, -1), size_value(at, size)), less(number, count)});
    const Value nearest = limited(at, literal(at, 0), size_value(at, size - 1));
    if (merges) {
      taps.push_back(merged_taps(nearest, inside, size, along, i + 3));
      shape.back() = taps.back().index.shape()[i + 4];
    } else {
      taps.push_back(taps_around(nearest, size, linear_filter(), Outside::edge));
      taps.back().inside = with_rank(inside, 6);
    }
    counts.push_back(count);
  }
  const Value data = channels_last(cast(x, compute_type(x.dtype())));
  // The maximum is over the weighted corners, as ONNX's reference and ONNX Runtime define it.
  if (mode == "max") {
    const Value largest = pool_bins(Reduction::max, sample(data, 0, shape, taps, Fn::max));
    return channels_first(cast(largest, x.dtype()));
  }
  const Value total = pool_bins(Reduction::sum, sample(data, 0, shape, taps));
  const Value count = map(Fn::max, {counts[0] * counts[1], literal(total, 1)});
  return channels_first(cast(total / along_axis(count, 0, 4), x.dtype()));
}

Value max_roi_pool(const OnnxNode& node) {
  const Value x = node.input(0);
  const Regions regions(node, 5);
  const auto& bins = node.attribute<Shape>("pooled_shape");
  if (bins.size() != 2 || std::ranges::min(bins) < 1)
    fail("its pooled_shape must be two positive numbers");
  const auto rounded = [&](int64_t column) {
    const Value corner = regions.scaled(column);
    return map(Fn::sign, {corner}) * floor(map(Fn::abs, {corner}) + 0.5);
  };
  Dims shape{regions.count(), bins[0], bins[1]};
  std::vector<Taps> taps{single_tap(cast(regions.column(0), DType::int64))};
  for (const int64_t i : {0, 1}) {
    const Dim size = x.shape()[i + 2];
    const Value start = rounded(2 - i);
    const Value bin =
        map(Fn::max, {rounded(4 - i) - start + 1, literal(start, 1)}) / size_value(start, bins[i]);
    const Value number = counting(bin, bins[i], i + 1, 5);
    const auto clipped = [&](Value at) {
      return limited(at + start, literal(at, 0), size_value(at, size));
    };
    const Value first = clipped(floor(number * bin));
    const Value end = clipped(ceil((number + 1) * bin));
    shape.push_back(largest_count(end - first, size));
    const Value at = map(Fn::min, {first + counting(bin, shape.back(), i + 3, 5), end - 1});
    Taps& axis = taps.emplace_back(taps_at(with_rank(at, 6), size, Outside::edge));
    axis.inside = with_rank(less(first, end), 6);
  }
  return channels_first(pool_bins(Reduction::max, sample(channels_last(x), 0, shape, taps)));
}

}  // namespace

Value Filter::weight(Value distance) const {
  const Value d = map(Fn::abs, {distance});
  if (radius == 1) return map(Fn::relu, {literal(d, 1) - d});
  const Value near = (d * (slope + 2) - (slope + 3)) * d * d + 1;
  const Value beyond = map(Fn::relu, {literal(d, 2) - d});
  return select(less(d, literal(d, 1)), near, (d - 1) * beyond * beyond * slope);
}

Value as_coordinate(Value x) {
  const bool wide = size_of(x.dtype()) > (is_float(x.dtype()) ? 4 : 2);
  return cast(x, wide ? DType::float64 : DType::float32);
}

Value neighbors(Value coordinate, Dim reach) {
  const Value steps = counting(coordinate, reach * 2, 0, coordinate.rank() + 1);
  return floor(coordinate) + (steps - size_value(coordinate, reach - 1));
}

Taps taps_at(Value places, Dim size, Outside outside) {
  const Value zero = literal(places, 0);
  const Value last = size_value(places, size - 1);
  if (outside == Outside::mirror_at_edge || outside == Outside::mirror_at_center) {
    const bool repeats_edge = outside == Outside::mirror_at_edge;
    const Value period = size_value(places, repeats_edge ? size * 2 : max(size * 2 - 2, 1));
    const Value rest = places - floor(places / period) * period;
    places = map(Fn::min, {rest, period - rest - (repeats_edge ? 1 : 0)});
  }
  // A Gather clamps what is too large, but would count a negative index from the end.
  Taps taps{cast(map(Fn::relu, {places}), DType::int64), {}, {}};
  if (outside == Outside::zeros) taps.inside = within(places, zero, last);
  return taps;
}

Taps taps_around(Value coordinate, Dim size, const Filter& filter, Outside outside) {
  const Value places = neighbors(coordinate, filter.radius);
  Taps taps = taps_at(places, size, outside);
  taps.weight = filter.weight(coordinate - places);
  return taps;
}

Taps single_tap(Value index) { return {with_rank(index, index.rank() + 1), {}, {}}; }

Value sample(Value x, int64_t axis, const Dims& samples, const std::vector<Taps>& taps, Fn join) {
  return Sampler(x, axis, samples, taps, join).run();
}

Value with_sizes(Value x, const Dims& shape, std::string_view name) {
  const auto differ = [](Dim a, Dim b) { return (a - b).is_constant() && a != b; };
  if (!std::ranges::equal(x.shape(), shape, std::not_fn(differ)))
    fail("its {} has the shape {}, but must have {}", name, to_string(x.shape()), to_string(shape));
  for (size_t i = 0; i < shape.size(); ++i)
    x.builder->require(ir::Constraint::Kind::equal, x.shape()[i], shape[i]);
  return x.builder->emit(ir::Reshape{shape}, {x});
}

OperatorTable sampling_operators() {
  return {
      {"AffineGrid", affine_grid},
      {"GridSample", grid_sample},
      {"MaxRoiPool", max_roi_pool},
      {"RoiAlign", roi_align},
  };
}

}  // namespace burnish::ops
