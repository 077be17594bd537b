// The form in which the multiplying loop reads its right-hand operand.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/tensor.h"
#include "cpu/simd.h"

namespace burnish::cpu {

/// A view of floats or of integer codes, indexed by tap, depth and column.
struct Matrix {
  DType dtype = DType::float32;
  const void* data = nullptr;
  int64_t offset = 0;
  int64_t tap_stride = 0;
  int64_t depth_stride = 0;
  int64_t column_stride = 0;
  int64_t depth = 0;
};

/// A matrix as panels of columns, one after another. Each is dense in the order tap, depth, column.
/// The last may be narrower, and is filled with zeros to a whole vector. Of codes, an element is a
/// word as Codes describes, and the depth counts any word of correction.
struct Panels {
  const Simd* simd = nullptr;
  int64_t taps = 1;
  int64_t depth = 0;
  int64_t columns = 0;
  /// Of an element: float32, which also stands for a word, or the 16-bit type of the source.
  DType dtype = DType::float32;

  int64_t count() const { return ceil_div(columns, simd->panel_columns); }
  int64_t padded_columns() const { return round_up(columns, simd->lanes); }
  int64_t elements() const { return padded_columns() * taps * depth; }
  int64_t first_column(int64_t panel) const { return panel * simd->panel_columns; }
  int64_t start(int64_t panel) const { return first_column(panel) * taps * depth; }
  /// Without the filling.
  int64_t used_width(int64_t panel) const {
    return std::min(simd->panel_columns, columns - first_column(panel));
  }
  int64_t width(int64_t panel) const { return round_up(used_width(panel), simd->lanes); }

  /// Writes one panel to its place among the elements at `packed`.
  void pack(const Matrix& source, int64_t panel, void* packed) const;
};

}  // namespace burnish::cpu
