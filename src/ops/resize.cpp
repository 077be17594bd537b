// Operators that change an image's size.
#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "core/tensor.h"
#include "ops/sampling.h"

namespace burnish::ops {
namespace {

using ir::map;

/// Coordinates are float32, as in ONNX Runtime, whose rounding decides ties between two elements.
Value real(ir::Builder& builder, Dim size) {
  return cast(builder.dim_values({DType::int64, {}}, {size}), DType::float32);
}

std::optional<double> number_in(Value scalar) {
  const std::optional<Scalar> value = uniform_value(scalar.node());
  return value ? std::optional(value->real) : std::nullopt;
}

struct Axis {
  int64_t number = 0;
  Dim from;
  Dim to;
  /// A float32 scalar. It need not be exactly to / from.
  Value scale;
  /// The scale, if it is known to be a whole number and exactly to / from, and else 0.
  int64_t factor = 0;
};

/// The node's "axes" attribute, or all axes.
Shape listed_axes(const OnnxNode& node) {
  const int64_t rank = node.input(0).rank();
  Shape axes = node.integers("axes", ir::axis_range(0, rank));
  for (int64_t& axis : axes) axis = normalize_axis(axis, rank);
  for (const int64_t axis : axes) {
    if (std::ranges::count(axes, axis) > 1) fail("axis {} is listed twice", axis);
  }
  return axes;
}

/// Upsample and the first Resize take no region, and have one rule for coordinates.
bool is_old(const OnnxNode& node) {
  return node.opset() < 11 || node.proto().op_type == "Upsample";
}

/// Exporters write an empty tensor for an input that is absent.
bool is_given(const OnnxNode& node, size_t index) {
  return node.has_input(index) && product(node.input(index).shape()) != 0;
}

Value list_input(const OnnxNode& node, size_t index, size_t count, std::string_view name) {
  return with_sizes(node.input(index), {static_cast<int64_t>(count)}, name);
}

Value real_at(Value list, int64_t index) {
  return cast(reshape(slice(list, 0, index, 1), {}), DType::float32);
}

/// floor(from * scale), with the product rounded to float32.
Dim scaled_size(Dim from, Value scale) {
  constexpr int64_t kDenominator = 256;
  constexpr double kLargestScale = 0x1p31;
  const std::optional<double> known = number_in(scale);
  if (known && !(*known > 0 && *known < kLargestScale))
    fail("a scale is {}, but must be positive and below 2^31", *known);
  if (known && std::floor(*known * kDenominator) == *known * kDenominator)
    return from * static_cast<int64_t>(*known * kDenominator) / kDenominator;
  const Dim typical =
      known ? ceil_div(from * std::llround(*known * kDenominator), Dim(kDenominator)) : from;
  return scale.builder->read_size(map(Fn::floor, {real(*scale.builder, from) * scale}), typical);
}

std::vector<Axis> axes_from_scales(const OnnxNode& node, const Values& scales) {
  const Shape numbers = listed_axes(node);
  if (scales.size() != numbers.size())
    fail("it has {} scales for {} axes", scales.size(), numbers.size());
  std::vector<Axis> axes;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const Dim from = node.input(0).shape()[numbers[i]];
    const Dim to = scaled_size(from, scales[i]);
    const double known = number_in(scales[i]).value_or(0);
    axes.push_back({numbers[i], from, to, scales[i],
                    known == std::floor(known) ? static_cast<int64_t>(known) : 0});
  }
  return axes;
}

std::vector<Axis> axes_from_sizes(const OnnxNode& node) {
  ir::Builder& builder = node.builder();
  const Shape numbers = listed_axes(node);
  const Dims sizes = node.sizes(3);
  if (sizes.size() != numbers.size())
    fail("it has {} sizes for {} axes", sizes.size(), numbers.size());
  std::vector<Axis> axes;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const Dim from = node.input(0).shape()[numbers[i]];
    builder.require(ir::Constraint::Kind::at_most, 0, sizes[i]);
    const Dim times = sizes[i] == from ? 1 : sizes[i] / max(from, 1);
    axes.push_back({numbers[i], from, sizes[i], real(builder, sizes[i]) / real(builder, from),
                    times.is_constant() && times * from == sizes[i] ? times.value() : 0});
  }
  const std::string policy = node.text("keep_aspect_ratio_policy", "stretch");
  if (policy == "stretch" || axes.empty()) return axes;
  if (policy != "not_larger" && policy != "not_smaller")
    fail("its aspect ratio policy is \"{}\"; use stretch, not_larger or not_smaller", policy);
  Value scale = axes.front().scale;
  for (const Axis& axis : axes)
    scale = map(policy == "not_larger" ? Fn::min : Fn::max, {scale, axis.scale});
  for (Axis& axis : axes) {
    const Value size = map(Fn::floor, {real(builder, axis.from) * scale + 0.5});
    axis = {axis.number, axis.from, builder.read_size(size, axis.from), scale};
  }
  return axes;
}

std::vector<Axis> read_axes(const OnnxNode& node) {
  Values scales;
  const size_t index = is_old(node) ? 1 : 2;
  if (node.has("scales") || node.has("height_scale")) {
    const std::vector<double> oldest{1, 1, node.real("height_scale", 1),
                                     node.real("width_scale", 1)};
    for (const double scale : node.reals("scales", oldest))
      scales.push_back(node.builder().scalar(scale, DType::float32));
  } else if (is_given(node, 3)) {
    if (is_given(node, 2) && ir::is_static(node.input(2).shape()))
      fail("it has both scales and sizes; give only one of them");
    return axes_from_sizes(node);
  } else if (is_given(node, index)) {
    const size_t count = listed_axes(node).size();
    const Value list = list_input(node, index, count, "list of scales");
    for (int64_t i = 0; std::cmp_less(i, count); ++i) scales.push_back(real_at(list, i));
  } else {
    fail("it has neither scales nor sizes");
  }
  return axes_from_scales(node, scales);
}

/// A cubic overshoots, so the result may not fit the type.
Value nearest_integer(Value y, DType dtype) {
  const auto limit = [&](Scalar end) { return cast_scalar(end, dtype, DType::float64).real; };
  const double highest = std::min(limit(highest_value(dtype)), std::nextafter(0x1p64, 0));
  return clamp(map(Fn::round, {y}), limit(lowest_value(dtype)), highest);
}

class Resizer {
 public:
  explicit Resizer(const OnnxNode& node)
      : node_(node),
        builder_(node.builder()),
        mode_(node.text("mode", "nearest")),
        transform_(node.text("coordinate_transformation_mode",
                             is_old(node) ? "asymmetric" : "half_pixel")),
        rounding_(node.text("nearest_mode", "round_prefer_floor")),
        crops_(transform_ == "tf_crop_and_resize"),
        filter_(mode_ == "cubic" ? cubic_filter(node.real("cubic_coeff_a", -0.75))
                                 : linear_filter()) {
    if (mode_ != "nearest" && mode_ != "linear" && mode_ != "bilinear" && mode_ != "cubic")
      fail("its mode is \"{}\"; use nearest, linear or cubic", mode_);
  }

  Value run() const {
    const Value x = node_.input(0);
    const bool rounds = mode_ != "nearest" && !is_float(x.dtype());
    Value y = rounds ? as_coordinate(x) : x;
    std::vector<Move> moves;
    const std::vector<Axis> axes = read_axes(node_);
    for (size_t i = 0; i < axes.size(); ++i) {
      const Axis& axis = axes[i];
      const Crop crop = read_crop(i, axes.size());
      if (axis.factor == 1 && number_in(crop.start) == 0 && number_in(crop.end) == 1) continue;
      // There must be an element to read, unless there is none to write.
      builder_.require(ir::Constraint::Kind::at_most, min(axis.to, 1), axis.from);
      moves.push_back({axis, coordinates(axis, crop)});
    }
    std::ranges::sort(moves, {}, [](const Move& move) { return move.axis.number; });
    for (std::span<const Move> rest = moves; !rest.empty();) {
      const size_t count = joint_count(rest);
      y = resize_axes(y, rest.first(count));
      rest = rest.subspan(count);
    }
    for (const Move& move : moves) {
      if (crops_) y = extrapolated(y, move);
    }
    return cast(rounds ? nearest_integer(y, x.dtype()) : y, x.dtype());
  }

 private:
  struct Crop {
    Value start;
    Value end;
  };

  struct Move {
    Axis axis;
    /// Where in the input each output lies.
    Value at;
  };

  Value number(double value) const { return builder_.scalar(value, DType::float32); }

  Crop read_crop(size_t position, size_t count) const {
    if (!crops_ || !is_given(node_, 1)) return {number(0), number(1)};
    const Value roi = list_input(node_, 1, 2 * count, "roi");
    return {real_at(roi, static_cast<int64_t>(position)),
            real_at(roi, static_cast<int64_t>(position + count))};
  }

  Value coordinates(const Axis& axis, const Crop& crop) const {
    const Value x = cast(iota(builder_, axis.to), DType::float32);
    const Value last = real(builder_, axis.from - 1);
    const Value steps = real(builder_, max(axis.to - 1, 1));
    const Value several = less(number(1), real(builder_, axis.to));
    const Value centered = (x + 0.5) / axis.scale - 0.5;
    if (transform_ == "half_pixel") return centered;
    if (transform_ == "pytorch_half_pixel") return select(several, centered, number(0));
    if (transform_ == "asymmetric") return x / axis.scale;
    if (transform_ == "align_corners") return x * last / steps;
    if (transform_ == "tf_half_pixel_for_nn") return (x + 0.5) / axis.scale;
    if (transform_ == "half_pixel_symmetric")
      return last * 0.5 + (x - real(builder_, axis.to - 1) * 0.5) / axis.scale;
    if (!crops_) fail("\"{}\" is not a coordinate_transformation_mode", transform_);
    return select(several, crop.start * last + x * (crop.end - crop.start) * last / steps,
                  (crop.start + crop.end) * 0.5 * last);
  }

  Value nearest(const Move& move) const {
    const Value down = map(Fn::floor, {move.at});
    const Value up = map(Fn::ceil, {move.at});
    if (is_old(node_)) return select(less(move.axis.scale, number(1)), up, down);
    if (rounding_ == "floor") return down;
    if (rounding_ == "ceil") return up;
    // A tie that rounding has moved a little is still a tie.
    constexpr double kTie = 1e-6;
    const Value beyond = move.at - down - 0.5;
    if (rounding_ == "round_prefer_floor") return select(less(number(kTie), beyond), up, down);
    if (rounding_ != "round_prefer_ceil") fail("\"{}\" is not a nearest_mode", rounding_);
    return select(less(beyond, number(-kTie)), down, up);
  }

  /// Whether each element is simply repeated, which is a view.
  bool repeats(const Axis& axis) const {
    if (mode_ != "nearest" || axis.factor < 1) return false;
    if (transform_ == "asymmetric") return is_old(node_) || rounding_ == "floor";
    return transform_ == "half_pixel" && rounding_.starts_with("round_prefer_");
  }

  /// Whether the filter is stretched to cover the elements between two outputs.
  bool smooths(const Axis& axis) const {
    return mode_ != "nearest" && node_.flag("antialias") && axis.factor == 0 &&
           number_in(axis.scale).value_or(0) < 1;
  }

  /// How many of the first axes to resize at once. That saves a pass over memory for each, but
  /// multiplies their taps.
  size_t joint_count(std::span<const Move> moves) const {
    const size_t most = mode_ == "nearest" ? 3 : mode_ == "cubic" ? 1 : 2;
    const auto joins = [&](const Axis& axis) { return !smooths(axis) && !repeats(axis); };
    size_t count = 1;
    while (count < std::min(most, moves.size()) && joins(moves[0].axis) &&
           joins(moves[count].axis) &&
           moves[count].axis.number == moves[count - 1].axis.number + 1) {
      ++count;
    }
    return count;
  }

  Taps weighted_taps(Value x, const Axis& axis, Value at) const {
    // A size rounded to the nearest may be half an element more than the scale gives.
    const Dim reach =
        smooths(axis)
            ? max(ceil_div(axis.from * filter_.radius * 2, max(axis.to * 2 - 1, 1)), filter_.radius)
            : filter_.radius;
    const Value places = neighbors(at, reach);
    Value distance = at - places;
    if (smooths(axis)) distance = distance * map(Fn::min, {axis.scale, number(1)});
    Value weight = filter_.weight(distance);
    const bool excludes = node_.flag("exclude_outside");
    if (excludes)
      weight =
          weight * cast(taps_at(places, axis.from, Outside::zeros).inside.value(), weight.dtype());
    if (excludes || smooths(axis)) weight = weight / reduce(Reduction::sum, weight, {0});
    // Where an output falls on an element, a neighbour that is not finite must not spoil it.
    const Value read = select(map(Fn::equal, {weight, number(0)}), map(Fn::round, {at}), places);
    Taps taps = taps_at(read, axis.from, Outside::edge);
    taps.weight = cast(weight, compute_type(x.dtype()));
    return taps;
  }

  Value resize_axes(Value x, std::span<const Move> moves) const {
    const Axis& first = moves.front().axis;
    Dims shape = x.shape();
    for (const Move& move : moves) shape[move.axis.number] = move.axis.to;
    if (product(shape) == 0) return broadcast(builder_.scalar(0, x.dtype()), shape);
    if (repeats(first)) {
      Dims spaced = x.shape();
      spaced.insert(spaced.begin() + first.number + 1, 1);
      x = reshape(x, spaced);
      spaced[first.number + 1] = first.factor;
      return reshape(broadcast(x, spaced), shape);
    }
    if (smooths(first)) {
      const Taps taps = weighted_taps(x, first, moves.front().at);
      Dims spread = taps.index.shape();
      spread.resize(x.rank() - first.number + 1, 1);
      const Value terms = map(Fn::mul, compute_type(x.dtype()),
                              {builder_.emit(ir::Gather{first.number}, {x, taps.index}),
                               reshape(taps.weight.value(), spread)});
      return reshape(reduce(Reduction::sum, terms, {first.number}), shape);
    }
    const auto rank = std::ssize(moves);
    Dims samples;
    std::vector<Taps> taps;
    for (const Move& move : moves) {
      const auto placed = [&](Value list) { return along_axis(list, std::ssize(samples), rank); };
      taps.push_back(mode_ == "nearest" ? taps_at(with_rank(placed(nearest(move)), rank + 1),
                                                  move.axis.from, Outside::edge)
                                        : weighted_taps(x, move.axis, placed(move.at)));
      samples.push_back(move.axis.to);
    }
    return sample(x, first.number, samples, taps);
  }

  Value extrapolated(Value y, const Move& move) const {
    const Value outside = map(Fn::logical_or, {less(move.at, number(0)),
                                               less(real(builder_, move.axis.from - 1), move.at)});
    return select(along_axis(outside, move.axis.number, y.rank()),
                  builder_.scalar(node_.real("extrapolation_value", 0), y.dtype()), y);
  }

  const OnnxNode& node_;
  ir::Builder& builder_;
  std::string mode_;
  std::string transform_;
  std::string rounding_;
  bool crops_;
  Filter filter_;
};

Value resize(const OnnxNode& node) { return Resizer(node).run(); }

Value center_crop_pad(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape axes = listed_axes(node);
  const Dims sizes = node.sizes(1);
  if (sizes.size() != axes.size()) fail("it has {} sizes for {} axes", sizes.size(), axes.size());
  Dims before(x.rank(), 0);
  Dims after(x.rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim growth = sizes[i] - x.shape()[axes[i]];
    before[axes[i]] = max(growth, 0) / 2 - max(-growth, 0) / 2;
    after[axes[i]] = growth - before[axes[i]];
  }
  return pad_with_zeros(x, before, after);
}

struct Blocks {
  Dim size;
  /// Whether a block's elements are neighbours among the channels.
  bool channel_major = false;
};

Blocks read_blocks(const OnnxNode& node) {
  const int64_t size = node.attribute<int64_t>("blocksize");
  const std::string mode = node.text("mode", "DCR");
  if (node.input(0).rank() != 4)
    fail("its input has the shape {}, not rank 4", to_string(node.input(0).shape()));
  if (size < 1) fail("its blocksize is {}, but must be at least 1", size);
  if (mode != "DCR" && mode != "CRD") fail("its mode is \"{}\"; use DCR or CRD", mode);
  return {size, mode == "CRD"};
}

Dim whole_blocks(const OnnxNode& node, int64_t axis, Dim block) {
  const Dim size = node.input(0).shape()[axis];
  const Dim rest = size % block;
  if (rest.is_constant() && rest != 0)
    fail("axis {} has the size {}, not a multiple of {}", axis, to_string(size), to_string(block));
  node.builder().require(ir::Constraint::Kind::equal, rest, 0);
  return size / block;
}

Value depth_to_space(const OnnxNode& node) {
  const Value x = node.input(0);
  const auto [block, channel_major] = read_blocks(node);
  const Dim n = x.shape()[0];
  const Dim c = whole_blocks(node, 1, block * block);
  const Dim h = x.shape()[2];
  const Dim w = x.shape()[3];
  const Value moved = channel_major
                          ? transpose(reshape(x, {n, c, block, block, h, w}), {0, 1, 4, 2, 5, 3})
                          : transpose(reshape(x, {n, block, block, c, h, w}), {0, 3, 4, 1, 5, 2});
  return reshape(moved, {n, c, h * block, w * block});
}

Value space_to_depth(const OnnxNode& node) {
  const Value x = node.input(0);
  const auto [block, channel_major] = read_blocks(node);
  const Dim n = x.shape()[0];
  const Dim c = x.shape()[1];
  const Dim h = whole_blocks(node, 2, block);
  const Dim w = whole_blocks(node, 3, block);
  const Value moved = transpose(reshape(x, {n, c, h, block, w, block}),
                                channel_major ? Shape{0, 1, 3, 5, 2, 4} : Shape{0, 3, 5, 1, 2, 4});
  return reshape(moved, {n, c * block * block, h, w});
}

}  // namespace

OperatorTable resize_operators() {
  return {
      {"CenterCropPad", center_crop_pad},
      {"DepthToSpace", depth_to_space},
      {"Resize", resize},
      {"SpaceToDepth", space_to_depth},
      {"Upsample", resize},
  };
}

}  // namespace burnish::ops
