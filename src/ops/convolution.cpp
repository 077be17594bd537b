// Convolutions: plain, fused, transposed, deformable and causal.
#include <algorithm>

#include "core/tensor.h"
#include "ops/sampling.h"
#include "ops/sliding.h"

namespace burnish::ops {
namespace {

using ir::map;
using Kind = ir::Constraint::Kind;

Dims joined(Dims front, const Dims& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Dims spatial(const Dims& shape) { return {shape.begin() + 2, shape.end()}; }

/// The weight's spatial sizes, which the attribute gives if the weight's own are symbols.
Shape kernel_size(const OnnxNode& node, Value w) {
  if (w.rank() < 3) fail("its weight has the shape {}, with no spatial axis", to_string(w.shape()));
  const Dims sizes = spatial(w.shape());
  if (!ir::is_static(sizes) && node.has("kernel_shape")) return node.integers("kernel_shape", {});
  Shape size;
  for (const Dim extent : sizes) size.push_back(extent.value());
  return size;
}

int64_t positive(const OnnxNode& node, std::string_view name) {
  const int64_t value = node.integer(name, 1);
  if (value < 1) fail("its {} is {}, but must be at least 1", name, value);
  return value;
}

Value with_bias(const OnnxNode& node, size_t index, Value y) {
  if (!node.has_input(index)) return y;
  return y + along_axis(with_sizes(node.input(index), {y.shape()[1]}, "bias"), 1, y.rank());
}

Value convolution(const OnnxNode& node) {
  return with_bias(node, 2, convolve(node, node.input(0), node.input(1)));
}

Value fused_convolution(const OnnxNode& node) {
  Value y = convolution(node);
  if (node.has_input(3)) y = y + node.input(3);
  const std::string name = node.text("activation", "");
  const std::vector<double> parameters = node.reals("activation_params", {});
  const auto parameter = [&](size_t index) {
    if (index >= parameters.size()) fail("activation_params has too few values for {}", name);
    return parameters[index];
  };
  if (name.empty()) return y;
  if (name == "Relu") return map(Fn::relu, {y});
  if (name == "Tanh") return map(Fn::tanh, {y});
  if (name == "Sigmoid") return map(Fn::sigmoid, {y});
  if (name == "LeakyRelu") return select(less(y, literal(y, 0)), y * parameter(0), y);
  if (name == "Clip") return clamp(y, parameter(0), parameter(1));
  if (name == "HardSigmoid") return clamp(y * parameter(0) + parameter(1), 0, 1);
  if (name == "HardSwish") return y * clamp(y * (1.0 / 6) + 0.5, 0, 1);
  fail<UnsupportedError>("the activation \"{}\" is not supported", name);
}

/// Moves the elements of one axis `spacing` apart, with zeros between them.
Value spread(Value x, int64_t axis, int64_t spacing) {
  Dims shape = x.shape();
  shape.insert(shape.begin() + axis + 1, 1);
  Dims after(shape.size(), 0);
  after[axis + 1] = spacing - 1;
  const Value padded = pad_with_zeros(reshape(x, shape), Dims(shape.size(), 0), after);
  shape = x.shape();
  shape[axis] = shape[axis] * spacing;
  return slice(reshape(padded, shape), axis, 0, shape[axis] - spacing + 1);
}

/// [c, m / groups, size] as the filters [groups * phases * m / groups, c / groups, taps]. Phase p
/// holds the elements p, p + step, ... of each axis, last first.
Value phase_filters(Value w, int64_t groups, const Shape& step, const Shape& taps) {
  const int64_t rank = std::ssize(step);
  const Dim inputs = w.shape()[0] / groups;
  const Dim outputs = w.shape()[1];
  Dims after(2, 0);
  Dims cut{groups, inputs, outputs};
  Shape perm{0};
  for (int64_t i = 0; i < rank; ++i) {
    after.push_back(taps[i] * step[i] - w.shape()[i + 2]);
    cut.insert(cut.end(), {taps[i], step[i]});
    perm.push_back(4 + 2 * i);
  }
  perm.insert(perm.end(), {2, 1});
  ir::Slice flip{Dims(cut.size(), 0), Shape(cut.size(), 1), cut};
  for (int64_t i = 0; i < rank; ++i) {
    perm.push_back(3 + 2 * i);
    flip.start[3 + 2 * i] = taps[i] - 1;
    flip.step[3 + 2 * i] = taps[i] > 1 ? -1 : 1;
  }
  w = w.builder->emit(flip, {reshape(pad_with_zeros(w, Dims(rank + 2, 0), after), cut)});
  return reshape(transpose(w, perm),
                 joined({outputs * groups * element_count(step), inputs}, ir::to_dims(taps)));
}

/// Moves the phases from the channels to their places between the positions.
Value interleave_phases(Value y, int64_t groups, Dim outputs, const Shape& step) {
  const int64_t rank = std::ssize(step);
  Dims cut = joined({y.shape()[0], groups}, ir::to_dims(step));
  cut.push_back(outputs);
  Shape perm{0, 1, rank + 2};
  Dims result{y.shape()[0], outputs * groups};
  for (int64_t i = 0; i < rank; ++i) {
    perm.insert(perm.end(), {rank + 3 + i, 2 + i});
    result.push_back(y.shape()[i + 2] * step[i]);
  }
  return reshape(transpose(reshape(y, joined(cut, spatial(y.shape()))), perm), result);
}

/// The part of a transposed convolution's full result that the node asks for.
struct Crop {
  Dims start;
  Dims size;
};

Crop read_crop(const OnnxNode& node, const Dims& input, const ir::Sliding& sliding) {
  const size_t rank = sliding.rank();
  const Shape extra = node.integers("output_padding", Shape(rank, 0));
  if (extra.size() != rank || std::ranges::min(extra) < 0)
    fail("output_padding must have {} values, none of them negative", rank);
  Shape given = node.integers("output_shape", {});
  if (given.size() == rank + 2) given.erase(given.begin(), given.begin() + 2);
  if (!given.empty() && given.size() != rank)
    fail("output_shape has {} values for {} spatial axes", given.size(), rank);
  const std::string mode = node.text("auto_pad", "NOTSET");
  Crop crop;
  for (size_t i = 0; i < rank; ++i) {
    const Dim full = (input[i + 2] - 1) * sliding.step[i] + extra[i] +
                     Dim(sliding.size[i] - 1) * sliding.dilation[i] + 1;
    if (given.empty() && !mode.starts_with("SAME")) {
      crop.start.push_back(sliding.before[i]);
      crop.size.push_back(full - sliding.before[i] - sliding.after[i]);
    } else {
      crop.size.push_back(given.empty() ? input[i + 2] * sliding.step[i] : Dim(given[i]));
      const Dim surplus = max(full - crop.size[i], 0);
      crop.start.push_back(mode == "SAME_UPPER" ? surplus / 2 : surplus - surplus / 2);
    }
    node.builder().require(Kind::at_most, 1, crop.size[i]);
  }
  return crop;
}

/// The outputs whose positions are equal modulo the stride, a phase, come from an ordinary
/// convolution with every stride-th weight. One convolution computes all phases side by side.
Value transposed_convolution(const OnnxNode& node) {
  Value x = node.input(0);
  Value w = node.input(1);
  const int64_t groups = positive(node, "group");
  const ir::Sliding sliding = read_sliding(node, x.shape(), kernel_size(node, w));
  const Crop crop = read_crop(node, x.shape(), sliding);
  const Dim channels = w.shape()[0] / groups * groups;
  w = with_sizes(w, joined({channels, w.shape()[1]}, ir::to_dims(sliding.size)), "weight");
  x = with_sizes(x, joined({x.shape()[0], channels}, spatial(x.shape())), "input");

  ir::Sliding phases;
  ir::Slice wanted{Dims(2, 0), Shape(x.rank(), 1),
                   joined({x.shape()[0], w.shape()[1] * groups}, crop.size)};
  for (int64_t i = 0; i < x.rank() - 2; ++i) {
    const int64_t step = sliding.step[i];
    const int64_t dilation = step == 1 ? sliding.dilation[i] : 1;
    if (dilation != sliding.dilation[i]) w = spread(w, i + 2, sliding.dilation[i]);
    const int64_t taps = ceil_div(w.shape()[i + 2].value(), step);
    const Dim reach = Dim(taps - 1) * dilation;
    const Dim first = min(crop.start[i] / step, reach);
    const Dim end = ceil_div(crop.start[i] + crop.size[i], Dim(step));
    phases.size.push_back(taps);
    phases.step.push_back(1);
    phases.dilation.push_back(dilation);
    phases.before.push_back(reach - first);
    phases.after.push_back(max(end - x.shape()[i + 2], 0));
    wanted.start.push_back(crop.start[i] - first * step);
  }
  const Value y = node.builder().emit(ir::Conv{phases, groups},
                                      {x, phase_filters(w, groups, sliding.step, phases.size)});
  const Value full = interleave_phases(y, groups, w.shape()[1], sliding.step);
  return with_bias(node, 2, node.builder().emit(wanted, {full}));
}

/// Samples the input at each moved element of each window, then mixes the samples by a 1×1
/// convolution.
Value deformable_convolution(const OnnxNode& node) {
  Value x = node.input(0);
  Value w = node.input(1);
  const int64_t groups = positive(node, "group");
  const int64_t offset_groups = positive(node, "offset_group");
  const ir::Sliding sliding = read_sliding(node, x.shape(), kernel_size(node, w));
  const int64_t rank = x.rank() - 2;
  const int64_t elements = element_count(sliding.size);
  const Dim images = x.shape()[0];
  const Dim depth = w.shape()[1];
  const Dim shared = depth * groups / offset_groups;
  const Dims input = spatial(x.shape());
  Dims output;
  for (int64_t i = 0; i < rank; ++i) output.push_back(sliding.positions(i, input[i]));
  node.builder().require(Kind::equal, shared * offset_groups, depth * groups);
  x = with_sizes(x, joined({images, shared * offset_groups}, input), "input");
  w = with_sizes(w, joined({w.shape()[0], depth}, ir::to_dims(sliding.size)), "weight");

  // Samples are laid out as [image, positions, element, offset group, channel].
  const Dims picks = joined(joined({images}, output), {elements, offset_groups});
  const auto per_sample = [&](size_t index, int64_t count, int64_t which, std::string_view name) {
    const Value given = with_sizes(
        node.input(index), joined({images, Dim(offset_groups) * elements * count}, output), name);
    const Value all = reshape(given, joined({images, offset_groups, elements, count}, output));
    const Value one =
        reshape(slice(all, 3, which, 1), {images, offset_groups, elements, product(output)});
    return reshape(transpose(one, {0, 3, 2, 1}), picks);
  };
  const auto counting = [&](int64_t axis) {
    return along_axis(iota(node.builder(), picks[axis]), axis, rank + 3);
  };
  std::vector<Taps> taps{single_tap(counting(0)), single_tap(counting(rank + 2))};
  for (int64_t i = 0, later = elements; i < rank; ++i) {
    later /= sliding.size[i];
    const Value element = counting(rank + 1);
    const auto number = [&](Dim value) { return size_value(element, value); };
    const Value within = map(Fn::mod, {element / number(later), number(sliding.size[i])});
    const Value regular = counting(i + 1) * number(sliding.step[i]) +
                          within * number(sliding.dilation[i]) - number(sliding.before[i]);
    const Value offset = as_coordinate(per_sample(2, rank, i, "offset"));
    taps.push_back(taps_around(cast(regular, offset.dtype()) + offset, input[i], linear_filter(),
                               Outside::zeros));
  }
  Shape perm = ir::axis_range(0, rank + 3);
  std::rotate(perm.begin() + 2, perm.begin() + 3, perm.end());
  const Value grouped = transpose(reshape(x, joined({images, offset_groups, shared}, input)), perm);
  Value samples = sample(grouped, 0, picks, taps);
  if (node.has_input(4))
    samples = samples * reshape(per_sample(4, 1, 0, "mask"), joined(picks, {1}));

  const Value columns = transpose(
      reshape(samples, {images, product(output), elements, groups, depth}), {0, 3, 2, 4, 1});
  const Value filters = swap_last_axes(reshape(w, {w.shape()[0], depth, elements}));
  const ir::Conv mix{{{1}, {1}, {1}, {0}, {0}}, groups};
  const Value y = node.builder().emit(
      mix, {reshape(columns, {images, depth * groups * elements, product(output)}),
            reshape(filters, {w.shape()[0], depth * elements, 1})});
  return with_bias(node, 3, require_positions(reshape(y, joined({images, w.shape()[0]}, output))));
}

Outputs causal_convolution(const OnnxNode& node) {
  Value x = node.input(0);
  Value w = node.input(1);
  if (x.rank() != 3 || w.rank() != 3) {
    fail("it needs [batch, channels, length] and [channels, 1, size], but was given {} and {}",
         to_string(x.shape()), to_string(w.shape()));
  }
  const Dim batch = x.shape()[0];
  const Dim length = x.shape()[2];
  const int64_t channels = (w.shape()[0].is_constant() ? w.shape()[0] : x.shape()[1]).value();
  const int64_t size = w.shape()[2].value();
  const int64_t dilation = positive(node, "dilation");
  const Dim history = Dim(size - 1) * dilation;
  x = with_sizes(x, {batch, channels, length}, "input");
  w = with_sizes(w, {channels, 1, size}, "weight");
  const Value all =
      node.has_input(3)
          ? ir::concat({with_sizes(node.input(3), {batch, channels, history}, "past state"), x}, 2)
          : pad_with_zeros(x, {0, 0, history}, Dims(3, 0));
  const ir::Conv op{{{size}, {1}, {dilation}, {0}, {0}}, channels};
  Value y = with_bias(node, 2, node.builder().emit(op, {all, w}));
  const std::string activation = node.text("activation", "none");
  if (activation == "silu" || activation == "swish") {
    y = y * map(Fn::sigmoid, {y});
  } else if (activation != "none") {
    fail("its activation is \"{}\"; use none, silu or swish", activation);
  }
  return Values{y, slice(all, 2, length, history)};
}

}  // namespace

ir::Sliding read_sliding(const OnnxNode& node, const Dims& input, const Shape& size) {
  const size_t rank = size.size();
  ir::Sliding sliding{size, node.integers("strides", Shape(rank, 1)),
                      node.integers("dilations", Shape(rank, 1)), Dims(rank, 0), Dims(rank, 0)};
  const Shape pads = node.integers("pads", Shape(2 * rank, 0));
  if (rank == 0 || input.size() != rank + 2 || sliding.step.size() != rank ||
      sliding.dilation.size() != rank || pads.size() != 2 * rank) {
    fail("its kernel, strides, dilations and pads do not all fit an input of shape {}",
         to_string(input));
  }
  const std::string mode = node.text("auto_pad", "NOTSET");
  for (size_t i = 0; i < rank; ++i) {
    if (size[i] < 1 || sliding.step[i] < 1 || sliding.dilation[i] < 1)
      fail("its kernel sizes, strides and dilations must be at least 1");
    const Dim step = sliding.step[i];
    if (mode == "SAME_UPPER" || mode == "SAME_LOWER") {
      const Dim reach = Dim(sliding.dilation[i]) * (size[i] - 1) + 1;
      const Dim total = max((ceil_div(input[i + 2], step) - 1) * step + reach - input[i + 2], 0);
      sliding.before[i] = mode == "SAME_UPPER" ? total / 2 : total - total / 2;
      sliding.after[i] = total - sliding.before[i];
    } else if (mode == "NOTSET" || mode.empty()) {
      sliding.before[i] = pads[i];
      sliding.after[i] = pads[i + rank];
      if (pads[i] < 0 || pads[i + rank] < 0) fail("a pad is negative");
    } else if (mode != "VALID") {
      fail("its auto_pad is \"{}\"; use NOTSET, SAME_UPPER, SAME_LOWER or VALID", mode);
    }
  }
  return sliding;
}

Value require_positions(Value y) {
  for (int64_t i = 2; i < y.rank(); ++i) y.builder->require(Kind::at_most, 1, y.shape()[i]);
  return y;
}

Value convolve(const OnnxNode& node, Value x, Value w) {
  const ir::Conv op{read_sliding(node, x.shape(), kernel_size(node, w)), positive(node, "group")};
  const Dim filters = w.shape()[0] / op.groups * op.groups;
  w = with_sizes(w, joined({filters, w.shape()[1]}, ir::to_dims(op.sliding.size)), "weight");
  x = with_sizes(x, joined({x.shape()[0], w.shape()[1] * op.groups}, spatial(x.shape())), "input");
  return require_positions(node.builder().emit(op, {x, w}));
}

OperatorTable convolution_operators() {
  return {
      {"CausalConvWithState", causal_convolution},    {"Conv", convolution},
      {"ConvTranspose", transposed_convolution},      {"DeformConv", deformable_convolution},
      {"com.microsoft.FusedConv", fused_convolution},
  };
}

}  // namespace burnish::ops
