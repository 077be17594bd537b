// A fused kernel runs on blocks of points, so that each instruction has a loop's worth of work.
#pragma once

#include <cstdint>

#include "kernel/kernel.h"

namespace burnish::cpu {

/// The most points in a block. A few registers of this size fit in the first-level cache.
constexpr int64_t kBlockPoints = 1536;

/// The two variables that a block spans. Vectors lie along the column.
struct BlockAxes {
  Dim row;
  Dim column;
  /// Whether blocks need several rows: some memory is contiguous along the row, or the rows share
  /// offsets that are dear to compute.
  bool tall = false;
};

struct BlockShape {
  int64_t rows = 1;
  int64_t columns = 1;
};

/// The largest block for variables with these extents.
BlockShape block_shape(const BlockAxes& axes, int64_t rows, int64_t columns);

/// The cheapest axes at these sizes. They may be new variables of extent 1, if that is cheapest.
BlockAxes choose_block_axes(const kernel::Kernel& kernel, const Sizes& sizes);

}  // namespace burnish::cpu
