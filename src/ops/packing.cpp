// Codes that share words: Pack and Unpack, and the block formats of GGUF files.
#include <algorithm>
#include <array>
#include <numeric>

#include "core/narrow.h"
#include "core/tensor.h"
#include "ops/conversion.h"

namespace burnish::ops {
namespace {

using Kind = ir::Constraint::Kind;

Value vector_of(ir::Builder& builder, const Shape& values, DType dtype) {
  return builder.constant(integer_tensor({std::ssize(values)}, values).converted(dtype));
}

Value with_last_axes(Value x, int64_t replaced, const Dims& sizes) {
  Dims shape(x.shape().begin(), x.shape().end() - replaced);
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  return reshape(x, shape);
}

Value sum_of_last_axis(Value x) {
  return with_last_axes(reduce(Reduction::sum, x, {x.rank() - 1}), 1, {});
}

/// Swaps the node's axis with the last, which a second call undoes.
Value axis_last(const OnnxNode& node, Value x) {
  Shape perm = ir::axis_range(0, x.rank());
  const int64_t axis = node.axis(-1, x.rank());
  std::swap(perm[axis], perm.back());
  return transpose(x, perm);
}

/// Reads the last axis as one stream of `from`-bit fields, and cuts it into `count` fields of `to`
/// bits. Each is the sum of the pieces of the old fields that it overlaps.
Value recut(Value fields, int64_t from, int64_t to, Dim count) {
  ir::Builder& builder = *fields.builder;
  const int64_t overlaps = ceil_div(from - std::gcd(from, to) + to, from);
  const Value start = along_axis(iota(builder, count), 0, 2) * static_cast<double>(to);
  const Value source = start / bits_like(start, from) + iota(builder, overlaps);
  const Value picked =
      cast(builder.emit(ir::Gather{fields.rank() - 1}, {fields, source}), DType::uint64);
  // A negative count shifts every bit out, so only one of the two shifts gives anything new.
  const Value offset = cast(source * static_cast<double>(from) - start, DType::uint64);
  const Value placed = map(Fn::bit_or, {map(Fn::shift_left, {picked, offset}),
                                        map(Fn::shift_right, {picked, map(Fn::neg, {offset})})});
  const Value exists = less(source, size_value(source, fields.shape().back()));
  return masked(sum_of_last_axis(select(exists, placed, literal(placed, 0))),
                (std::uint64_t{1} << to) - 1);
}

/// Each run of codes is one number, with the codes as its digits.
struct Grouping {
  explicit Grouping(const OnnxNode& node) {
    if (node.has("bits") == node.has("radix") || node.has("radix") != node.has("group_size")) {
      fail("give it either bits, or both radix and group_size");
    }
    const int64_t bits = node.integer("bits", 1);
    radix = node.integer("radix", bits >= 1 && bits <= 8 ? int64_t{1} << bits : 0);
    const int64_t size = node.integer("group_size", 1);
    if (radix < 2 || radix > 256 || size < 1) {
      fail("bits must be 1 to 8, radix 2 to 256, and group_size at least 1");
    }
    int64_t power = 1;
    while (std::ssize(powers) < size) {
      powers.push_back(power);
      if (__builtin_mul_overflow(power, radix, &power)) {
        fail("a group of {} codes in radix {} needs more than 63 bits; use a smaller group_size",
             size, radix);
      }
    }
    width = static_cast<int64_t>(std::bit_width(static_cast<std::uint64_t>(power - 1)));
  }

  Dim size() const { return std::ssize(powers); }
  Dim groups(Dim codes) const { return ceil_div(codes, size()); }
  Dim words(Dim codes, DType word) const {
    if (word != DType::uint8 && word != DType::uint32) {
      fail("its words are {}; use uint8 or uint32", to_string(word));
    }
    return ceil_div(groups(codes) * width, Dim(bit_width(word)));
  }

  int64_t radix = 2;
  Shape powers;       ///< The value of each digit's place.
  int64_t width = 1;  ///< The bits of a group.
};

Value pack(const OnnxNode& node) {
  const Grouping grouping(node);
  const DType word =
      node.has("output_type") ? require_dtype(node.integer("output_type", 0)) : DType::uint8;
  const Value codes = axis_last(node, node.input(0));
  if (codes.dtype() != DType::uint8) fail("its codes are {}, not uint8", to_string(codes.dtype()));
  const Dim count = codes.shape().back();
  Dims after(codes.rank(), 0);
  after.back() = grouping.groups(count) * grouping.size() - count;
  const Value digits = with_last_axes(pad_with_zeros(codes, Dims(codes.rank(), 0), after), 1,
                                      {grouping.groups(count), grouping.size()});
  const Value groups = sum_of_last_axis(cast(digits, DType::uint64) *
                                        vector_of(node.builder(), grouping.powers, DType::uint64));
  const Dim words = grouping.words(count, word);
  return axis_last(node, cast(recut(groups, grouping.width, bit_width(word), words), word));
}

Value unpack(const OnnxNode& node) {
  const Grouping grouping(node);
  const Value words = axis_last(node, node.input(0));
  const Dim count = node.builder().read_size(node.input(1));
  node.builder().require(Kind::equal, words.shape().back(), grouping.words(count, words.dtype()));
  const Dim groups = grouping.groups(count);
  const Value numbers = recut(words, bit_width(words.dtype()), grouping.width, groups);
  const Value places =
      with_last_axes(numbers, 0, {1}) / vector_of(node.builder(), grouping.powers, DType::uint64);
  const Value digits =
      cast(map(Fn::rem, {places, bits_like(places, grouping.radix)}), DType::uint8);
  const Value codes = with_last_axes(digits, 2, {groups * grouping.size()});
  return axis_last(node, slice(codes, codes.rank() - 1, 0, count));
}

/// The fields of a tensor's blocks. Each result has one row for each block.
class Blocks {
 public:
  explicit Blocks(Value bytes) : bytes_(bytes) {}

  Value bytes(int64_t offset, int64_t count) const { return slice(bytes_, 1, offset, count); }
  Value signed_bytes(int64_t offset, int64_t count) const {
    return bit_cast(bytes(offset, count), DType::int8);
  }

  /// Each run of `run` bytes gives the lowest `bits` bits of each byte, then the next, and so on.
  Value fields(int64_t offset, int64_t count, int64_t bits, int64_t run) const {
    Shape shifts;
    for (int64_t shift = 0; shift < 8; shift += bits) shifts.push_back(shift);
    const Value runs = with_last_axes(bytes(offset, count), 1, {count / run, 1, run});
    const Value planes = map(Fn::shift_right, {runs, column_of(shifts)});
    return with_last_axes(masked(planes, (1U << bits) - 1), 3, {count * 8 / bits});
  }

  /// The same for the base-3 digits of bytes that are fractions of 256.
  Value trits(int64_t offset, int64_t count, int64_t digits) const {
    Shape powers{1};
    while (std::ssize(powers) < digits) powers.push_back(3 * powers.back());
    const Value rest = with_last_axes(bytes(offset, count), 1, {1, count}) * column_of(powers);
    return with_last_axes(shifted_right(cast(rest, DType::uint16) * 3, 8), 2, {count * digits});
  }

  Value real(int64_t offset, DType dtype = DType::float16) const {
    const DType word = dtype == DType::float16 ? DType::uint16 : DType::uint32;
    Value bits = cast(bytes(offset, 1), word);
    for (int i = 1; i < bit_width(dtype) / 8; ++i) {
      bits = bits + shifted_left(cast(bytes(offset + i, 1), word), 8 * i);
    }
    return cast(bit_cast(bits, dtype), DType::float32);
  }

 private:
  Value column_of(const Shape& values) const {
    return along_axis(vector_of(*bytes_.builder, values, DType::uint8), 0, 2);
  }

  Value bytes_;
};

Value number(Value code, double zero = 0) { return cast(code, DType::float32) - zero; }
Value joined(Value low, Value high) { return low + shifted_left(high, 4); }

/// Each scale and offset serves an equal run of the values.
Value scaled(Value values, Value scales, const std::optional<Value>& offsets = std::nullopt) {
  const Dim count = values.shape()[1];
  const Dim runs = scales.shape()[1];
  const Value y = with_last_axes(values, 1, {runs, count / runs}) * with_last_axes(scales, 0, {1});
  return with_last_axes(offsets ? y - with_last_axes(*offsets, 0, {1}) : y, 2, {count});
}

template <class Meaning>
Value looked_up(Value codes, int count, const Meaning& meaning) {
  const Tensor table(DType::float32, {count});
  for (int code = 0; code < count; ++code) table.data<float>()[code] = meaning(code);
  return codes.builder->emit(ir::Gather{0},
                             {codes.builder->constant(table), cast(codes, DType::int32)});
}

Value nonlinear(Value codes) {
  static constexpr std::array<float, 16> kLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                 1,    13,   25,  38,  53,  69,  89,  113};
  return looked_up(codes, 16, [](int code) { return kLevels.at(code); });
}

/// The formats double the 4-bit floats and halve their scales, so that the largest scale is finite.
Value doubled_fp4(Value codes) { return number(bit_cast(codes, DType::float4_e2m1fn)) * 2; }

Value five_bits(const Blocks& b, int64_t offset) {
  return joined(b.fields(offset + 4, 16, 4, 16), b.fields(offset, 4, 1, 1));
}

Value q2_k(const Blocks& b) {
  const Value both = b.bytes(0, 16);
  return scaled(number(b.fields(16, 64, 2, 32)), b.real(80) * number(masked(both, 15)),
                b.real(82) * number(shifted_right(both, 4)));
}

Value q3_k(const Blocks& b) {
  const Value codes = b.fields(32, 64, 2, 32) + shifted_left(b.fields(0, 32, 1, 32), 2);
  const Value scales = joined(b.fields(96, 8, 4, 8), b.fields(104, 4, 2, 4));
  return scaled(number(codes, 4), b.real(108) * number(scales, 32));
}

/// Twelve bytes hold eight 6-bit scales and eight 6-bit offsets.
Value with_six_bit_scales(const Blocks& b, Value codes) {
  const auto eight = [&](int64_t offset, Value nibbles) {
    const Value own = b.bytes(offset, 4);
    return number(ir::concat({masked(own, 63), joined(nibbles, shifted_right(own, 6))}, 1));
  };
  const Value shared = b.bytes(12, 4);
  return scaled(number(codes), b.real(0) * eight(4, masked(shared, 15)),
                b.real(2) * eight(8, shifted_right(shared, 4)));
}

Value q4_k(const Blocks& b) { return with_six_bit_scales(b, b.fields(16, 128, 4, 32)); }

Value q5_k(const Blocks& b) {
  return with_six_bit_scales(b, joined(b.fields(48, 128, 4, 32), b.fields(16, 32, 1, 32)));
}

Value q6_k(const Blocks& b) {
  const Value codes = joined(b.fields(0, 128, 4, 64), b.fields(128, 64, 2, 32));
  return scaled(number(codes, 32), b.real(208) * number(b.signed_bytes(192, 16)));
}

Value iq4_xs(const Blocks& b) {
  const Value scales = joined(b.fields(4, 4, 4, 1), b.fields(2, 2, 2, 1));
  return scaled(nonlinear(b.fields(8, 128, 4, 16)), b.real(0) * number(scales, 32));
}

Value tq1_0(const Blocks& b) {
  const Value codes = ir::concat({b.trits(0, 32, 5), b.trits(32, 16, 5), b.trits(48, 4, 4)}, 1);
  return number(codes, 1) * b.real(52);
}

Value mxfp4(const Blocks& b) {
  const auto half_power = [](int code) { return std::ldexp(1.0F, code - 128); };
  return doubled_fp4(b.fields(1, 16, 4, 16)) * looked_up(b.bytes(0, 1), 256, half_power);
}

/// The scales have 4 bits of exponent, 3 of mantissa and no sign. The code 127 means 0.
Value nvfp4(const Blocks& b) {
  const auto half_scale = [](int code) {
    const int exponent = code / 8 % 16;
    const auto significand = static_cast<float>(code % 8 + (exponent > 0 ? 8 : 0));
    return code == 127 ? 0 : std::ldexp(significand, std::max(exponent, 1) - 11);
  };
  return scaled(doubled_fp4(b.fields(4, 32, 4, 8)), looked_up(b.bytes(0, 4), 256, half_scale));
}

struct BlockFormat {
  std::string_view name;
  int64_t elements;
  int64_t bytes;
  Value (*decode)(const Blocks&);
};

// clang-format off
constexpr std::array<BlockFormat, 20> kBlockFormats{{
    {"gguf:q1_0", 128, 18, [](const Blocks& b) { return (number(b.fields(2, 16, 1, 1)) * 2 - 1) * b.real(0); }},
    {"gguf:q2_0", 64, 18, [](const Blocks& b) { return number(b.fields(2, 16, 2, 1), 1) * b.real(0); }},
    {"gguf:q4_0", 32, 18, [](const Blocks& b) { return number(b.fields(2, 16, 4, 16), 8) * b.real(0); }},
    {"gguf:q4_1", 32, 20, [](const Blocks& b) { return number(b.fields(4, 16, 4, 16)) * b.real(0) + b.real(2); }},
    {"gguf:q5_0", 32, 22, [](const Blocks& b) { return number(five_bits(b, 2), 16) * b.real(0); }},
    {"gguf:q5_1", 32, 24, [](const Blocks& b) { return number(five_bits(b, 4)) * b.real(0) + b.real(2); }},
    {"gguf:q8_0", 32, 34, [](const Blocks& b) { return number(b.signed_bytes(2, 32)) * b.real(0); }},
    {"gguf:q8_1", 32, 36, [](const Blocks& b) { return number(b.signed_bytes(4, 32)) * b.real(0); }},
    {"gguf:q2_k", 256, 84, q2_k},
    {"gguf:q3_k", 256, 110, q3_k},
    {"gguf:q4_k", 256, 144, q4_k},
    {"gguf:q5_k", 256, 176, q5_k},
    {"gguf:q6_k", 256, 210, q6_k},
    {"gguf:q8_k", 256, 292, [](const Blocks& b) { return number(b.signed_bytes(4, 256)) * b.real(0, DType::float32); }},
    {"gguf:iq4_nl", 32, 18, [](const Blocks& b) { return nonlinear(b.fields(2, 16, 4, 16)) * b.real(0); }},
    {"gguf:iq4_xs", 256, 136, iq4_xs},
    {"gguf:tq1_0", 256, 54, tq1_0},
    {"gguf:tq2_0", 256, 66, [](const Blocks& b) { return number(b.fields(0, 64, 2, 32), 1) * b.real(64); }},
    {"gguf:mxfp4", 32, 17, mxfp4},
    {"gguf:nvfp4", 64, 36, nvfp4},
}};
// clang-format on

const BlockFormat& block_format(const std::string& name) {
  std::vector<std::string_view> known;
  for (const BlockFormat& format : kBlockFormats) {
    if (format.name == name) return format;
    known.push_back(format.name);
  }
  fail<UnsupportedError>("the format \"{}\" is not supported; requantize to one of {}", name,
                         fmt::join(known, ", "));
}

Value dequantize_packed(const OnnxNode& node) {
  const BlockFormat& format = block_format(node.attribute<std::string>("format"));
  const auto& shape = node.attribute<Shape>("shape");
  if (shape.empty() || shape.back() % format.elements != 0) {
    fail("its shape is {}, but the last size must be a multiple of {}, the block of {}",
         to_string(shape), format.elements, format.name);
  }
  const int64_t blocks = element_count(shape) / format.elements;
  const Value x = node.input(0);
  const Dim given = product(x.shape());
  if (x.dtype() != DType::uint8 || (given.is_constant() && given != blocks * format.bytes)) {
    fail("its input is {}, but {} in {} takes {} bytes as uint8", to_string(x.node().type),
         to_string(shape), format.name, blocks * format.bytes);
  }
  const DType dtype = require_dtype(node.integer("output_dtype", 1));
  if (!is_float(dtype)) fail("its output_dtype is {}; use a float type", to_string(dtype));
  const Value y = format.decode(Blocks(reshape(x, {blocks, format.bytes})));
  return cast(reshape(y, ir::to_dims(shape)), dtype);
}

}  // namespace

OperatorTable packing_operators() {
  return {{"DequantizePacked", dequantize_packed}, {"Pack", pack}, {"Unpack", unpack}};
}

}  // namespace burnish::ops
