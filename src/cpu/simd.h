// The inner loops, compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "core/dtype.h"
#include "ir/scalar_function.h"

namespace burnish::cpu {

/// A block of values. A stride of 0 repeats them, and the column stride is 0 or 1.
struct Plane {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

/// Rows of floats to write.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

enum class Activation : std::uint8_t { none, silu, gelu };

/// The part of an epilogue that is applied to sums while they are in registers:
///
///   activation(clamp(sum · scale[column] + bias[column] + addend[row, column]))
///
/// What is null is left out. It serves whole vectors of columns.
struct Tail {
  const float* scale = nullptr;
  const float* bias = nullptr;
  /// Floats, or codes that are multiplied by `addend_scale[column]`.
  const void* addend = nullptr;
  DType addend_type = DType::float32;
  int64_t addend_stride = 0;
  const float* addend_scale = nullptr;
  bool clamps = false;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  Activation activation = Activation::none;
  /// If set, the results saturate into these codes, in place of being stored as floats.
  void* codes = nullptr;
  DType codes_type = DType::uint8;
  int64_t codes_stride = 0;
};

/// A Tail for some sums, and the place of the first of them.
struct Ending {
  const Tail* tail = nullptr;
  int64_t row = 0;
  int64_t column = 0;
};

/// The most rows that one Strip has.
constexpr int64_t kStripRows = 6;

/// A few rows times one panel of columns, which is what the registers hold:
///
///   result[r, c] = earlier[r, c] + Σ over t and k of a[t * tap_stride + r][offset + k] · b[t, k,
///   c]
struct Strip {
  const float* const* a = nullptr;
  int64_t tap_stride = 0;
  int64_t offset = 0;
  int64_t taps = 1;
  int64_t depth = 0;
  /// What `a` holds for the padding. A tap that has nothing else is passed over.
  const float* zeros = nullptr;
  /// Of codes: whether a word of correction follows each tap's depth, in `a` and in `b`.
  bool corrects = false;
  /// Of codes that are set aside: how far it is from a row's end to the end of its list.
  int64_t aside = 0;
  /// Dense, and aligned to a vector.
  const void* b = nullptr;
  /// Its columns are whole vectors, and at most a panel.
  Rows result;
  /// It stands for this many strips, one below another.
  int64_t count = 1;
  /// Null data stand for zeros.
  Plane earlier;
  /// Sums of codes are stored as int32 unless there is a tail.
  Ending ending;
  /// It prefetches the result and the addend this many rows further down.
  int64_t rows_ahead = 0;
  /// Memory to bring into the cache meanwhile, and how many bytes of it for each t and k.
  const char* prefetch = nullptr;
  int64_t prefetch_step = 0;
};

/// A multiplying loop, and the most rows that it takes.
struct Multiplier {
  void (*run)(const Strip& strip) = nullptr;
  int64_t rows = 0;
  /// If set, this takes one row times kStreams whole panels, which are `panel_stride` apart.
  void (*run_row)(const Strip& strip, int64_t panel_stride) = nullptr;
};

/// Memory delivers more to a core that reads from several places at once.
constexpr int64_t kStreams = 4;

/// How 8-bit codes are multiplied. The depth is counted in words of 32 bits.
///
/// With four codes to a word, those of `a` are unsigned: signed ones have 128 added, and the
/// correction takes that out as the product of the two operands' words.
///
/// With two, they are int16, since x86's older products of bytes saturate. Two words take one
/// multiplication, as (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. The last two terms depend on one operand
/// each, and their sums are the two words of correction.
///
/// Those products of bytes are exact, though, for two unsigned codes that sum to at most 256, as
/// nearly all do after a ReLU. Of any other pair the second is set aside in a list, and multiplied
/// apart. A row's word of correction is then the length of its list.
struct Codes {
  int64_t per_word = 2;
  Multiplier multiply;
  /// Writes the words of one row of `a`, without the correction.
  void (*spread)(const void* codes, bool is_signed, int64_t count, float* words) = nullptr;
  /// For two to a word: writes the correction after an even number of words.
  void (*correct)(float* words, int64_t count) = nullptr;
  /// If set, this stands in for both. The list takes at most as many words as the row.
  void (*set_aside)(const void* codes, int64_t count, float* words, int64_t aside) = nullptr;
};

/// The vectors of columns in a block of quantized weights.
constexpr int64_t kCodedVectors = 8;

/// A part of the depth of such a block, for float activations. Each weight is
/// (code - zero) · scale.
struct CodedSlab {
  /// A byte for each column and each position. With 4 bits, a byte has two positions, the first in
  /// its low half.
  const std::uint8_t* codes = nullptr;
  int64_t bits = 8;
  int64_t depth = 0;
  /// For each `group` positions: the columns' scales, and then their zeros.
  const float* table = nullptr;
  int64_t table_stride = 0;
  int64_t group = 0;
};

/// The two transforms of Winograd's F(m × m, 3 × 3), whose tiles have (m + 2)² points. Both serve
/// whole vectors.
struct Transforms {
  /// From the pixel at `pixels[i * pixel_stride]` for each point, to a row for each.
  void (*input)(const float* const* pixels, int64_t pixel_stride, const Rows& points) = nullptr;
  /// From a row for each point, to m lines of m pixels, which are dense within a line.
  void (*output)(const Plane& points, const Rows& lines) = nullptr;
};

/// Where one point of a window lies among the values, and among the weights.
struct Tap {
  int64_t value;
  int64_t weight;
};

/// A convolution whose groups are narrower than a vector, at pixels that have the same taps:
///
///   result[p, c] = Σ over taps and j < group of
///                  x[p * step + value + c - c % group + j] · weights[weight + j * columns + c]
struct Slide {
  const float* x = nullptr;
  int64_t step = 0;
  const float* weights = nullptr;
  std::span<const Tap> taps;
  /// 1 or 4, and at most a vector.
  int64_t group = 1;
  /// If above 1, the taps come in lines of so many, in which each reads the next pixel's value of
  /// the one before.
  int64_t line = 1;
  /// Memory to bring into the cache meanwhile, and how many floats of it for each result.
  const float* prefetch = nullptr;
  int64_t prefetch_step = 0;
  /// Its columns are at least a vector.
  Rows result;
  Ending ending;
};

constexpr int64_t kRollTaps = 3;

/// A depthwise convolution that is kRollTaps wide, at neighbouring pixels:
///
///   result[p, c] = Σ over l < lines and t of
///       x[l * line_stride + (p * step + t - 1) * pixel_stride + c] · weights[l, t, c]
struct Roll {
  const float* x = nullptr;
  int64_t line_stride = 0;
  int64_t pixel_stride = 0;
  /// 1 or 2.
  int64_t step = 1;
  /// At most kRollTaps.
  int64_t lines = 0;
  const float* weights = nullptr;
  /// Whether the first pixel has its first taps, and the last its last. Else they are padding.
  bool starts_inside = true;
  bool ends_inside = true;
  /// Its columns are whole vectors.
  Rows result;
  /// It only adds a bias and clamps.
  const Tail* tail = nullptr;
};

struct Simd {
  /// Applies a function to float planes. Booleans are 0 and 1. The result may be an operand.
  using Map = void (*)(const Plane* operands, const Rows& result);
  /// Reduces a plane whose columns are contiguous to one value for each row, or for each column.
  using Fold = void (*)(ir::Reduction, const Plane& x, int64_t rows, int64_t columns,
                        float* result);

  const char* name;
  int64_t lanes;
  int64_t panel_columns;
  Multiplier multiply;
  /// As `multiply`, but over any number of panels, which each strip crosses before the next starts.
  /// The strip has the whole depth, and a tail that neither scales nor has codes.
  void (*sweep)(const Strip& strip);
  /// For a few rows, with `b` in 16 bits. They are null where that has no vector form.
  Multiplier multiply_float16;
  Multiplier multiply_bfloat16;
  Codes codes;
  /// If set, the same loops with a faster way to multiply unsigned codes that are mostly small.
  const Simd* for_unsigned = nullptr;
  /// Multiplies one row, and gives a sum for each column.
  void (*multiply_coded)(const CodedSlab& b, const float* a, float* sums);
  /// Writes the weights as panels of floats.
  void (*decode)(const CodedSlab& b, float* panels);
  Transforms winograd2;
  Transforms winograd4;
  /// F(2 × 2, 3 × 3) from words of two codes, and from int32 sums that are 4 times too large. It is
  /// null where codes are not in pairs.
  Transforms winograd2_codes;
  /// The output transform of F(4, 4), in place: from seven rows of `count` sums, which are whole
  /// vectors, to four.
  void (*winograd_band)(float* sums, int64_t count);
  void (*slide)(const Slide& slide);
  void (*roll)(const Roll& roll);
  /// Copies sums through a tail.
  void (*finish)(const Plane& sums, const Ending& ending, const Rows& result);
  Map cube;
  /// Turns a row into e^(x - its greatest x) in place, where x = scale · score + bias, and gives
  /// their sum. The row is filled to a whole vector. The bias may be null.
  float (*soften)(float* scores, float scale, const float* bias, int64_t count);
  /// result[r] = Σ over c of x[r, c] · y[c], and result[c] = Σ over r of x[r, c] · y[r]. The
  /// columns are whole vectors.
  void (*dot_each_row)(const Plane& x, const float* y, int64_t rows, int64_t columns,
                       float* result);
  void (*dot_each_column)(const Plane& x, const float* y, int64_t rows, int64_t columns,
                          float* result);
  /// Null for a function that has no vector form. A cast copies.
  Map (*find_map)(ir::Fn fn);
  Fold fold_each_row;
  Fold fold_each_column;
  /// result[c] = the reduction over taps of x[value + c], times weights[weight + c] unless
  /// `weights` is null. Only a sum may have weights.
  void (*fold_taps)(ir::Reduction, const float* x, const float* weights, std::span<const Tap> taps,
                    int64_t columns, float* result);
  /// Between float32 and any of float32, float16, bfloat16, int8 and uint8, or to float8_e4m3fn.
  /// The last three saturate.
  void (*widen)(DType from, const void* source, float* target, int64_t count);
  void (*narrow)(DType to, const float* source, void* target, int64_t count);
  /// Does multiply-adds in registers alone, and returns the number of operations.
  int64_t (*multiply_idly)(int64_t rounds);
};

/// The loops for the best instruction set that this processor has. The first multiply codes in the
/// fastest way, and any others in the ways of older processors.
std::span<const Simd> best_simds();

}  // namespace burnish::cpu
