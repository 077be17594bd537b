// Arithmetic on strided layouts. Strides count elements, and there is one for each axis.
#pragma once

#include <optional>
#include <vector>

#include "burnish/tensor.h"

namespace burnish {

/// Neighbouring axes that step through memory as one axis would.
struct Run {
  std::int64_t size = 1;
  std::int64_t stride = 1;
};

/// From the last axes to the first. Two layouts visit the same places if these are equal.
std::vector<Run> runs_of(const Shape& shape, const Shape& strides);
bool is_row_major(const Shape& shape, const Shape& strides);

/// The strides that give the same elements another shape, if any do.
std::optional<Shape> restride(const Shape& shape, const Shape& strides, const Shape& new_shape);

/// The axes, from the longest stride to the shortest.
Shape memory_order(const Shape& strides);
Shape permuted(const Shape& values, const Shape& order);
/// Whether some order of the axes is row-major.
bool is_permuted_dense(const Shape& shape, const Shape& strides);

/// The view's strides, spelled out if it is dense.
Shape strides_of(const TensorView& view);
TensorView permuted(TensorView view, const Shape& order);
/// The positions from `start` to `start + size` of one axis.
TensorView narrowed(TensorView view, std::size_t axis, std::int64_t start, std::int64_t size);

}  // namespace burnish
