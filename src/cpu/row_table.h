// Where each row of a product's left-hand operand starts, for each tap. Reading through such a
// table makes a convolution a matrix product without copying its input.
#pragma once

#include <cstdint>
#include <vector>

#include "kernel/program.h"

namespace burnish::cpu {

class RowTable {
 public:
  RowTable(const kernel::Product& product, const Sizes& sizes);

  /// Fills `table` for `count` rows from `first` on, in the order strip, tap, row of the strip.
  /// Taps that fall in the padding get `zeros`.
  void fill(const float* a, const float* zeros, int64_t batch, int64_t first, int64_t count,
            const float** table) const;

 private:
  struct Axis {
    int64_t input = 0;
    int64_t size = 1;
    int64_t step = 1;
    int64_t dilation = 1;
    int64_t before = 0;
    int64_t stride = 0;
  };

  int64_t offset_ = 0;
  int64_t batch_stride_ = 0;
  int64_t image_stride_ = 0;
  std::vector<Axis> axes_;
  /// The number of images, then that of positions along each axis.
  Shape outputs_;
  /// For each tap, how far it is from the window's corner in memory, and along each axis.
  std::vector<int64_t> tap_offsets_;
  std::vector<Shape> tap_positions_;
};

}  // namespace burnish::cpu
