#include "core/strides.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/tensor.h"

namespace burnish {

std::vector<Run> runs_of(const Shape& shape, const Shape& strides) {
  std::vector<Run> runs;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 1) continue;
    if (!runs.empty() && strides[i] == runs.back().size * runs.back().stride) {
      runs.back().size *= shape[i];
    } else {
      runs.push_back({shape[i], strides[i]});
    }
  }
  return runs;
}

bool is_row_major(const Shape& shape, const Shape& strides) {
  const std::vector<Run> runs = runs_of(shape, strides);
  return runs.empty() || (runs.size() == 1 && runs[0].stride == 1);
}

std::optional<Shape> restride(const Shape& shape, const Shape& strides, const Shape& new_shape) {
  const std::vector<Run> runs = runs_of(shape, strides);
  auto next = runs.begin();
  Run rest;
  Shape result(new_shape.size());
  for (size_t i = new_shape.size(); i-- > 0;) {
    if (rest.size == 1 && next != runs.end()) rest = *next++;
    if (new_shape[i] == 0 || rest.size % new_shape[i] != 0) return std::nullopt;
    result[i] = rest.stride;
    rest = {rest.size / new_shape[i], rest.stride * new_shape[i]};
  }
  return result;
}

Shape memory_order(const Shape& strides) {
  Shape order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](int64_t axis) { return std::abs(strides[axis]); });
  return order;
}

Shape permuted(const Shape& values, const Shape& order) {
  Shape result;
  for (const int64_t axis : order) result.push_back(values[axis]);
  return result;
}

bool is_permuted_dense(const Shape& shape, const Shape& strides) {
  const Shape order = memory_order(strides);
  return is_row_major(permuted(shape, order), permuted(strides, order));
}

Shape strides_of(const TensorView& view) {
  return view.strides.empty() ? dense_strides(view.shape) : view.strides;
}

TensorView permuted(TensorView view, const Shape& order) {
  view.strides = permuted(strides_of(view), order);
  view.shape = permuted(view.shape, order);
  return view;
}

TensorView narrowed(TensorView view, size_t axis, int64_t start, int64_t size) {
  view.strides = strides_of(view);
  view.data = static_cast<char*>(view.data) +
              start * view.strides[axis] * static_cast<int64_t>(size_of(view.dtype));
  view.shape[axis] = size;
  return view;
}

}  // namespace burnish
