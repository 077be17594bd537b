// Working with host tensors.
#pragma once

#include <memory>
#include <vector>

#include "burnish/tensor.h"
#include "core/dtype.h"

namespace burnish {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/// As in NumPy.
constexpr size_t kMostAxes = 64;
/// The most elements in a constant that a file describes without holding them all.
constexpr int64_t kLargestMadeConstant = int64_t{1} << 32U;

/// Throws if a size is negative, or the product or the number of axes is absurd.
int64_t element_count(const Shape& shape);
Shape dense_strides(const Shape& shape);
bool is_dense(const TensorView& view);

/// Aligned to 256 bytes, as a GPU's memory is.
std::shared_ptr<void> allocate_host(size_t bytes);

/// Copies every element between two host views of one type and shape.
void copy_elements(const TensorView& source, const TensorView& target);
/// The elements of a host view, as a dense tensor of their own.
Tensor dense_copy(const TensorView& source);
/// A view of `tensor` that starts `offset` elements in.
TensorView strided_view(const Tensor& tensor, Shape shape, Shape strides, int64_t offset = 0);

Tensor filled(DType dtype, Shape shape, Scalar value);
Tensor integer_tensor(Shape shape, const std::vector<int64_t>& values);
std::vector<int64_t> to_integers(const Tensor& tensor);

inline Scalar element(const Tensor& tensor, int64_t index) {
  return read_scalar(tensor.dtype(), tensor.data(), index);
}

/// Steps a row-major position, and returns false once it has wrapped round to the start.
bool advance(Shape& position, const Shape& shape);

/// ‖actual − expected‖ / ‖expected‖. Equal infinities and paired NaNs count as no error.
double relative_error(const Tensor& actual, const Tensor& expected);

}  // namespace burnish
