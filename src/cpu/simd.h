// The inner loops, compiled once for each instruction set.
#pragma once

#include <cstdint>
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

/// The most rows that one Strip has.
constexpr int64_t kStripRows = 6;

/// A few rows times one panel of columns, which is what the registers hold:
///
///   result[r, c] = Σ over t and k of a[t * kStripRows + r][offset + k] · b[t, k, c]
struct Strip {
  const float* const* a = nullptr;
  int64_t offset = 0;
  int64_t taps = 1;
  int64_t depth = 0;
  /// Dense, and aligned to a vector.
  const float* b = nullptr;
  /// Its columns are whole vectors, and at most a panel.
  Rows result;
  bool accumulate = false;
  /// Memory to bring into the cache meanwhile, and how many bytes of it for each t and k.
  const char* prefetch = nullptr;
  int64_t prefetch_step = 0;
  /// For `multiply_pairs`: whether these are the last terms, after which the sums become floats.
  bool finishes = false;
};

/// Where one point of a window lies among the values, and among the weights.
struct Tap {
  int64_t value;
  int64_t weight;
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
  void (*multiply)(const Strip& strip);
  /// The same where each element of `a` and `b` is two int16, and the sums are int32.
  void (*multiply_pairs)(const Strip& strip);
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

/// The best instruction set that this processor has.
const Simd& best_simd();

}  // namespace burnish::cpu
