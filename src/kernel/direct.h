// The forms in which backends meet the direct primitives.
//
//   Scatter   data [outer, places, inner], int64 indices [m], updates [outer, m, inner]
//   Cumulate  [outer, length, inner]
//   TopK      [rows, length]
//   Suppress  as in the graph
//
// Operand i is in slot i, and may be an input. The result is dense, is in the last slot, and may be
// an output. Whatever is compared or combined is float32, float64, int32, int64 or uint64.
#pragma once

#include <array>
#include <vector>

#include "ir/builder.h"
#include "kernel/program.h"

namespace burnish::kernel {

/// A direct primitive in the form above, with a Stage before each operand.
ir::Value stage_direct(const ir::Op& op, const ir::Type& type, const ir::Values& operands);

/// Whether the index only counts along an axis, and stays below `size`.
bool counts_within(ir::Value index, Dim size);

/// An operand at one shape, with axes of size 1 in front to make three.
struct Box {
  int64_t offset = 0;
  std::array<int64_t, 3> shape{1, 1, 1};
  std::array<int64_t, 3> strides{};

  int64_t at(int64_t i, int64_t j, int64_t k) const {
    return offset + i * strides[0] + j * strides[1] + k * strides[2];
  }
  int64_t size() const { return shape[0] * shape[1] * shape[2]; }
};

/// Each operand, and then the result. Throws if a sort's positions would not fit in 31 bits.
std::vector<Box> boxes_of(const DirectProblem& problem, const Sizes& sizes);

}  // namespace burnish::kernel
