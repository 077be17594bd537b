// Fourier transforms, windows and the mel matrix. Signals are [rows, length, 1 or 2], and a
// transform is a few matrix products.
#include <numbers>

#include "ir/bodies.h"
#include "ir/sizes.h"
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using ir::concat;
using ir::map;
using Kind = ir::Constraint::Kind;
using Transform = std::function<Value(Value)>;

/// Up to this length a transform is one product, with a matrix that constant folding computes.
constexpr int64_t kLongestDirect = 256;
constexpr double kTurn = 2 * std::numbers::pi;

Value real_of(Value integers) { return cast(integers, DType::float64); }
Value real_of(ir::Builder& builder, Dim size) { return real_of(ir::scalar_of(builder, size)); }

/// `yes(x)` if the condition, which is 0 or 1, holds at run time, and else `no(x)`.
Value choose(Dim condition, Value x, const Transform& yes, const Transform& no) {
  if (condition.is_constant()) return condition == 0 ? no(x) : yes(x);
  const auto body = [&](const Transform& transform) {
    ir::BodyBuilder inner(*x.builder);
    return inner.finish({transform(inner.capture(x))});
  };
  return build_if(*x.builder, condition, body(yes), body(no))[0];
}

Dim exceeds(Dim a, Dim b) { return min(max(a - b, 0), 1); }

Value with_last_axis(Value x) {
  Dims shape = x.shape();
  shape.emplace_back(1);
  return reshape(x, shape);
}

/// Cuts axis 1 to that length, or extends it with zeros.
Value with_length(Value x, Dim length) {
  const Dim given = x.shape()[1];
  if (provably_le(length, given)) return slice(x, 1, 0, length);
  return pad_with_zeros(x, {0, 0, 0}, {0, length - given, 0});
}

/// Complex numbers, as their two parts.
struct Phases {
  Value real;
  Value imaginary;
};

/// exp(-2 pi i * steps / period), which is exact at each quarter turn.
Phases roots_of_unity(Value steps, Dim period, DType dtype) {
  const Value whole = size_value(steps, period);
  const Value reduced = map(Fn::mod, {steps, whole});
  const Value angle = real_of(reduced) / real_of(whole) * -kTurn;
  const Value is_quarter = map(Fn::equal, {map(Fn::mod, {reduced * 4, whole}), literal(steps, 0)});
  const auto part = [&](Fn fn) {
    const Value near = map(fn, {angle});
    return cast(select(is_quarter, map(Fn::round, {near}), near), dtype);
  };
  return {part(Fn::cos), part(Fn::sin)};
}

Value outer_steps(ir::Builder& builder, Dim rows, Dim columns) {
  return along_axis(iota(builder, rows), 0, 2) * iota(builder, columns);
}

Value as_pairs(const Phases& z) {
  return concat({with_last_axis(z.real), with_last_axis(z.imaginary)}, z.real.rank());
}

Value conjugate(Value x) {
  if (x.shape().back() == 1) return x;
  return x * (cast(iota(*x.builder, 2), x.dtype()) * -2 + 1);
}

/// The complex product. `z` broadcasts against all the axes of `x` but the last.
Value times(Value x, const Phases& z) {
  if (x.shape().back() == 1) return x * as_pairs(z);
  const Value swapped = slice(x, x.rank() - 1, 1, 2, -1);
  return x * with_last_axis(z.real) - conjugate(swapped) * with_last_axis(z.imaginary);
}

/// A spectrum spans more range and digits than a 16-bit float has. assign_precision keeps a product
/// in float32 if it reads a value that was made from bits, and then removes this round trip.
Value with_all_bits(Value x) {
  if (x.dtype() != DType::float32) return x;
  return map(Fn::bit_cast, DType::float32, {map(Fn::bit_cast, DType::int32, {x})});
}

/// The first `bins` frequencies, by their definition.
Value direct_transform(Value x, Dim bins) {
  const Dims& shape = x.shape();
  const Dim length = shape[1];
  const Phases roots = roots_of_unity(iota(*x.builder, length), length, x.dtype());
  const Value steps = outer_steps(*x.builder, length, bins);
  const auto spread = [&](Value table) {
    return x.builder->emit(ir::Gather{0},
                           {table, map(Fn::mod, {steps, size_value(steps, length)})});
  };
  const Phases z{spread(roots.real), spread(roots.imaginary)};
  Value matrix = as_pairs(z);
  if (shape[2] == 2) matrix = ir::stack({matrix, as_pairs({z.imaginary * -1, z.real})}, 1);
  const Value y = matmul(reshape(with_all_bits(x), {shape[0], length * shape[2]}),
                         reshape(matrix, {length * shape[2], bins * 2}));
  return reshape(y, {shape[0], bins, 2});
}

Value whole_direct_transform(Value x) { return direct_transform(x, x.shape()[1]); }

/// Cooley and Tukey's step, for a length of first * second.
Value split_transform(Value x, Dim first, Dim second, const Transform& of_first,
                      const Transform& of_second) {
  const Dim rows = x.shape()[0];
  const auto along_columns = [&](Value grid, const Transform& transform) {
    const Dims& from = grid.shape();
    const Value flat = reshape(transpose(grid, {0, 2, 1, 3}), {rows * from[2], from[1], from[3]});
    return reshape(transform(flat), {rows, from[2], from[1], 2});
  };
  const Value partial = along_columns(reshape(x, {rows, first, second, x.shape()[2]}), of_first);
  const Phases twiddles =
      roots_of_unity(outer_steps(*x.builder, second, first), first * second, x.dtype());
  const Value grid = along_columns(times(partial, twiddles), of_second);
  return reshape(transpose(grid, {0, 2, 1, 3}), {rows, first * second, 2});
}

/// Bluestein's identity makes any transform a convolution, which may be padded to a convenient
/// length, `padded`. That must be at least twice the signal's, less one.
Value chirp_transform(Value x, Dim padded, const Transform& of_padded) {
  ir::Builder& builder = *x.builder;
  const Dim length = x.shape()[1];
  const auto chirp = [&](Value steps) {
    return roots_of_unity(steps * steps, length * 2, x.dtype());
  };
  const Phases own = chirp(iota(builder, length));
  const Value position = iota(builder, padded);
  const Value distance = map(Fn::min, {position, size_value(position, padded) - position});
  const Value filter = of_padded(with_rank(conjugate(as_pairs(chirp(distance))), 3));
  const Phases response{reshape(slice(filter, 2, 0, 1), {padded}),
                        reshape(slice(filter, 2, 1, 1), {padded})};
  const Value spectrum = times(of_padded(with_length(times(x, own), padded)), response);
  const Value convolved = conjugate(slice(of_padded(conjugate(spectrum)), 1, 0, length));
  return times(convolved, own) / size_value(x, padded);
}

/// The largest factor that is at most the root and can be done directly, or 1.
int64_t first_factor(int64_t length) {
  int64_t best = 1;
  for (int64_t factor = 2; factor <= kLongestDirect && factor * factor <= length; ++factor) {
    if (length % factor == 0) best = factor;
  }
  return best;
}

Value fixed_transform(Value x) {
  const int64_t length = x.shape()[1].value();
  if (length <= kLongestDirect) return whole_direct_transform(x);
  if (const int64_t first = first_factor(length); first > 1)
    return split_transform(x, first, length / first, whole_direct_transform, fixed_transform);
  int64_t padded = 1;
  while (padded < 2 * length - 1) padded *= 2;
  return chirp_transform(x, padded, fixed_transform);
}

/// The padded length is a fixed block times a count, and only the count's matrix is made at run
/// time.
Value varying_transform(Value x) {
  constexpr int64_t kBlock = 1024;
  const Dim blocks = ceil_div(x.shape()[1] * 2 - 1, kBlock);
  return chirp_transform(x, blocks * kBlock, [&](Value padded) {
    return split_transform(padded, kBlock, blocks, fixed_transform, whole_direct_transform);
  });
}

/// A length that is not known cannot be factored, so a larger matrix pays if many rows share it.
Dim longest_direct(Value x) {
  constexpr int64_t kLargestMatrix = 2048;
  if (x.shape()[1].is_constant()) return kLongestDirect;
  return min(max(x.shape()[0] * 8, kLongestDirect), kLargestMatrix);
}

Value forward(Value x, bool onesided) {
  const Dim length = x.shape()[1];
  const Dim bins = onesided ? length / 2 + 1 : length;
  return choose(
      exceeds(length, longest_direct(x)), x,
      [&](Value signal) {
        const Value all =
            length.is_constant() ? fixed_transform(signal) : varying_transform(signal);
        return slice(all, 1, 0, bins);
      },
      [&](Value signal) { return direct_transform(signal, bins); });
}

Value inverse(Value x) {
  return conjugate(forward(conjugate(x), false)) / size_value(x, x.shape()[1]);
}

/// The whole spectrum of a real signal of that length, from its lower half.
Value mirrored(Value half, Dim length) {
  const Value position = iota(*half.builder, length);
  const Value opposite = size_value(position, length) - position;
  const Value all = half.builder->emit(
      ir::Gather{1}, {with_length(half, length / 2 + 1), map(Fn::min, {position, opposite})});
  return select(with_last_axis(less(opposite, position)), conjugate(all), all);
}

/// A length that must be positive. The `max` changes no value, but lets formulas divide by it.
Dim positive(ir::Builder& builder, Dim size, std::string_view what) {
  if (size.range().high < 1) fail("its {} is {}, but must be positive", what, to_string(size));
  builder.require(Kind::at_most, 1, size);
  return max(size, 1);
}

Dim positive_input(const OnnxNode& node, size_t index, std::string_view what) {
  const Dims given = node.sizes(index);
  if (given.size() != 1) fail("its {} has {} values, not 1", what, given.size());
  return positive(node.builder(), given[0], what);
}

/// The signal in the type to compute in, with a last axis whose size is a number.
Value signal_of(Value x) {
  const Dims& shape = x.shape();
  if (x.rank() < 2 || shape.back().range().low > 2 || shape.back() == 0)
    fail("its signal is {}, but must end in an axis of size 1 or 2", to_string(shape));
  if (shape.back().is_constant()) return widen(x);
  x.builder->require(Kind::at_most, shape.back(), 2);
  Dims after(shape.size(), 0);
  after.back() = 2 - shape.back();
  return pad_with_zeros(widen(x), Dims(shape.size(), 0), after);
}

Value transform_axis(const OnnxNode& node, Value x, int64_t axis, Dim length) {
  const bool onesided = node.flag("onesided");
  const Dim size = x.shape()[axis];
  Shape perm = ir::axis_range(0, x.rank());
  std::swap(perm[axis], perm[x.rank() - 2]);
  Dims shape = transpose(x, perm).shape();
  const Dim rows = product({shape.begin(), shape.end() - 2});
  const Value flat = reshape(transpose(x, perm), {rows, size, shape.back()});
  Value y;
  if (onesided && node.flag("inverse")) {
    y = slice(inverse(mirrored(flat, length)), 2, 0, 1);
  } else {
    const Value signal = with_length(flat, length);
    y = node.flag("inverse") ? inverse(signal) : forward(signal, onesided);
  }
  std::copy(y.shape().begin() + 1, y.shape().end(), shape.end() - 2);
  return transpose(reshape(y, shape), perm);
}

Value dft(const OnnxNode& node) {
  const Value x = signal_of(node.input(0));
  const int64_t rank = x.rank();
  Dim axis = node.opset() < 20 ? node.integer("axis", 1) : -2;
  if (node.has_input(2)) axis = ir::read_integer(cast(reshape(node.input(2), {}), DType::int64));
  if (axis.is_constant() && normalize_axis(axis.value(), rank) == rank - 1)
    fail("axis {} holds the real and imaginary parts", axis.value());
  node.builder().require(Kind::at_most, -rank, axis);
  node.builder().require(Kind::at_most, axis, rank - 2);
  axis = (axis + rank) % rank;
  node.builder().require(Kind::at_most, axis, rank - 2);
  const auto length_on = [&](int64_t each) {
    if (node.has_input(1)) return positive_input(node, 1, "dft_length");
    const Dim size = x.shape()[each];
    return node.flag("onesided") && node.flag("inverse") ? (size - 1) * 2 : size;
  };
  Dims lengths;
  Dim chosen = 0;
  for (int64_t each = 0; each < rank - 1; ++each) {
    lengths.push_back(length_on(each));
    chosen = chosen + (exceeds(axis + 1, each) - exceeds(axis, each)) * lengths.back();
  }
  positive(node.builder(), chosen, "length");

  // An axis that comes at run time picks one of the transforms that are built for each.
  const std::function<Value(Value, int64_t)> from = [&](Value signal, int64_t first) {
    const Transform here = [&](Value y) {
      return transform_axis(node, y, first, max(lengths[first], 1));
    };
    if (first == rank - 2) return here(signal);
    return choose(exceeds(axis, first), signal, [&](Value y) { return from(y, first + 1); }, here);
  };
  return cast(from(x, 0), node.input(0).dtype());
}

/// [batch, length, parts] as [batch, frames, size, parts].
Value frames_of(Value x, Dim size, Dim step) {
  ir::Builder& builder = *x.builder;
  builder.require(Kind::at_most, size, x.shape()[1]);
  if (size.is_constant() && step.is_constant()) {
    const ir::Window window{{{size.value()}, {step.value()}, {1}, {0}, {0}}};
    const Value zero = builder.scalar(0, x.dtype());
    return transpose(builder.emit(window, {transpose(x, {0, 2, 1}), zero}), {0, 2, 3, 1});
  }
  const Value frame = iota(builder, max(x.shape()[1] - size, 0) / step + 1);
  const Value start = along_axis(frame * size_value(frame, step), 0, 2);
  return builder.emit(ir::Gather{1}, {x, start + iota(builder, size)});
}

Value stft(const OnnxNode& node) {
  const Value given = node.input(0);
  const Value x = signal_of(given.rank() == 2 ? with_last_axis(given) : given);
  if (x.rank() != 3) fail("its signal is {}, not [batch, length, 1 or 2]", to_string(x.shape()));
  Dim size = node.has_input(2) ? product(node.input(2).shape()) : x.shape()[1];
  if (node.has_input(3)) {
    const Dim stated = positive_input(node, 3, "frame_length");
    if (node.has_input(2)) node.builder().require(Kind::equal, stated, size);
    if (!node.has_input(2) || stated.is_constant()) size = stated;
  }
  size = positive(node.builder(), size, "frame length");
  Value frames = frames_of(x, size, positive_input(node, 1, "frame_step"));
  if (node.has_input(2)) frames = frames * reshape(node.input(2), {size, 1});
  const Dims& shape = frames.shape();
  const Value y =
      forward(reshape(frames, {shape[0] * shape[1], size, shape[3]}), node.flag("onesided", true));
  return cast(reshape(y, {shape[0], shape[1], y.shape()[1], 2}), given.dtype());
}

Value in_output_type(const OnnxNode& node, Value x) {
  return cast(x, require_dtype(node.integer("output_datatype", 1)));
}

Value cosine_window(const OnnxNode& node, double base, double first, double second = 0) {
  const Dim size = node.builder().read_size(node.input(0));
  const Value period = real_of(node.builder(), node.flag("periodic", true) ? size : size - 1);
  const Value angle = real_of(iota(node.builder(), size)) * kTurn / period;
  return in_output_type(node,
                        map(Fn::cos, {angle}) * -first + map(Fn::cos, {angle * 2}) * second + base);
}

Value hamming_window(const OnnxNode& node) {
  if (node.opset() < 29) return cosine_window(node, 25.0 / 46, 21.0 / 46);
  return cosine_window(node, node.real("alpha", 0.54F), node.real("beta", 0.46F));
}

/// Triangles whose corners lie on whole bins, evenly spaced in log(1 + hertz / 700).
Value mel_weight_matrix(const OnnxNode& node) {
  constexpr double kKnee = 700;
  ir::Builder& builder = node.builder();
  const Dim bands = builder.read_size(node.input(0));
  const Dim length = builder.read_size(node.input(1));
  const auto number = [&](size_t index) { return real_of(reshape(node.input(index), {})); };
  const auto pitch = [&](size_t index) {
    return map(Fn::log1p, {number(index) / literal(number(index), kKnee)});
  };
  const Value step = (pitch(4) - pitch(3)) / real_of(builder, bands + 2);
  const auto corner = [&](double offset) {
    const Value band = real_of(iota(builder, bands)) + offset;
    const Value hertz = map(Fn::expm1, {band * step + pitch(3)}) * kKnee;
    return map(Fn::floor, {hertz * real_of(builder, length + 1) / number(2)});
  };
  const Value bin = along_axis(real_of(iota(builder, length / 2 + 1)), 0, 2);
  const Value peak = corner(1);
  const Value foot = select(less(bin, peak), corner(0), corner(2));
  const Value width = map(Fn::max, {map(Fn::abs, {peak - foot}), literal(bin, 1)});
  return in_output_type(node, map(Fn::relu, {width - map(Fn::abs, {bin - peak})}) / width);
}

}  // namespace

OperatorTable signal_operators() {
  return {
      {"BlackmanWindow", [](const OnnxNode& node) { return cosine_window(node, 0.42, 0.5, 0.08); }},
      {"DFT", dft},
      {"HammingWindow", hamming_window},
      {"HannWindow", [](const OnnxNode& node) { return cosine_window(node, 0.5, 0.5); }},
      {"MelWeightMatrix", mel_weight_matrix},
      {"STFT", stft},
  };
}

}  // namespace burnish::ops
