#include "core/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "core/fail.h"
#include "core/text.h"

namespace burnish {
namespace {

struct CopyAxis {
  int64_t size = 1;
  int64_t source = 0;
  int64_t target = 0;
};

/// The axes that matter, from the slowest to the fastest in the target, with dense runs joined.
std::vector<CopyAxis> copy_axes(const TensorView& source, const TensorView& target) {
  const Shape from = source.strides.empty() ? dense_strides(source.shape) : source.strides;
  const Shape to = target.strides.empty() ? dense_strides(target.shape) : target.strides;
  std::vector<CopyAxis> axes;
  for (size_t i = 0; i < from.size(); ++i) {
    if (source.shape[i] != 1) axes.push_back({source.shape[i], from[i], to[i]});
  }
  std::ranges::stable_sort(axes, std::greater{}, &CopyAxis::target);
  std::vector<CopyAxis> joined(2);
  for (const CopyAxis& axis : axes) {
    CopyAxis& last = joined.back();
    if (last.source == axis.source * axis.size && last.target == axis.target * axis.size) {
      last = {last.size * axis.size, axis.source, axis.target};
    } else {
      joined.push_back(axis);
    }
  }
  return joined;
}

/// Tiled, so that a transposition touches each cache line once.
template <size_t kBytes>
void copy_plane(const char* source, char* target, CopyAxis rows, CopyAxis columns) {
  constexpr int64_t kTile = 32;
  constexpr auto kStep = static_cast<int64_t>(kBytes);
  if (columns.source == 1 && columns.target == 1) {
    for (int64_t r = 0; r < rows.size; ++r) {
      std::memcpy(target + r * rows.target * kStep, source + r * rows.source * kStep,
                  columns.size * kBytes);
    }
    return;
  }
  for (int64_t top = 0; top < rows.size; top += kTile) {
    for (int64_t left = 0; left < columns.size; left += kTile) {
      const int64_t right = std::min(left + kTile, columns.size);
      for (int64_t r = top; r < std::min(top + kTile, rows.size); ++r) {
        for (int64_t c = left; c < right; ++c) {
          std::memcpy(target + (r * rows.target + c * columns.target) * kStep,
                      source + (r * rows.source + c * columns.source) * kStep, kBytes);
        }
      }
    }
  }
}

}  // namespace

std::string to_string(const Shape& shape) {
  return shape.empty() ? "scalar" : fmt::format("{}", fmt::join(shape, "x"));
}

Shape parse_shape(std::string_view text) {
  Shape shape;
  if (text == "scalar") return shape;
  if (text.empty() || text.find_first_not_of("0123456789x") != std::string_view::npos ||
      text.front() == 'x' || text.back() == 'x') {
    fail("\"{}\" is not a shape; write one as 1x3x224x224, or \"scalar\"", text);
  }
  for (const std::string_view size : split(text, 'x')) shape.push_back(parse_integer(size));
  return shape;
}

std::string to_string(Device device) {
  return device.kind == Device::Kind::cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

Tensor::Tensor(DType dtype, Shape shape)
    : dtype_(dtype), shape_(std::move(shape)), size_(element_count(shape_)) {
  const std::shared_ptr<void> memory = allocate_host(bytes());
  data_ = memory.get();
  owner_ = memory;
}

Tensor::Tensor(DType dtype, Shape shape, const void* data, std::shared_ptr<const void> owner)
    : dtype_(dtype),
      shape_(std::move(shape)),
      size_(element_count(shape_)),
      data_(const_cast<void*>(data)),
      owner_(std::move(owner)) {}

Tensor Tensor::reshaped(Shape shape) const {
  if (element_count(shape) != size_) {
    fail("a {} tensor cannot be reshaped to {}", to_string(shape_), to_string(shape));
  }
  return {dtype_, std::move(shape), data_, owner_};
}

Tensor Tensor::converted(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result(dtype, shape_);
  convert_elements(dtype_, data_, dtype, result.data_, size_);
  return result;
}

int64_t element_count(const Shape& shape) {
  constexpr int64_t kLimit = int64_t{1} << 56U;
  if (shape.size() > kMostAxes) {
    fail("a tensor has {} axes, and the limit is {}; save it again with fewer", shape.size(),
         kMostAxes);
  }
  int64_t nonzero = 1;
  for (const int64_t size : shape) {
    if (size < 0) fail("the shape {} has a negative size", to_string(shape));
    if (__builtin_mul_overflow(nonzero, std::max<int64_t>(size, 1), &nonzero) || nonzero > kLimit) {
      fail("the shape {} has more elements than any memory holds", to_string(shape));
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : nonzero;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 1;) strides[i - 1] = strides[i] * shape[i];
  return strides;
}

bool is_dense(const TensorView& view) {
  int64_t expected = 1;
  for (size_t i = view.strides.size(); i-- > 0;) {
    if (view.shape[i] != 1 && view.strides[i] != expected) return false;
    expected *= view.shape[i];
  }
  return true;
}

std::shared_ptr<void> allocate_host(size_t bytes) {
  // Huge pages spare large buffers most of their page faults and TLB misses.
  constexpr size_t kHugePage = size_t{2} << 20U;
  const size_t alignment = bytes >= kHugePage ? kHugePage : 256;
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, std::max<size_t>(bytes, 1)) != 0) {
    fail<OutOfMemoryError>("cannot allocate {} MiB of host memory; use smaller inputs",
                           bytes >> 20U);
  }
  if (alignment == kHugePage) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {memory, std::free};
}

void copy_elements(const TensorView& source, const TensorView& target) {
  if (element_count(source.shape) == 0) return;
  std::vector<CopyAxis> axes = copy_axes(source, target);
  const CopyAxis columns = axes.back();
  axes.pop_back();
  const CopyAxis rows = axes.back();
  axes.pop_back();

  const auto bytes = static_cast<int64_t>(size_of(source.dtype));
  const auto copy = bytes == 1   ? copy_plane<1>
                    : bytes == 2 ? copy_plane<2>
                    : bytes == 4 ? copy_plane<4>
                                 : copy_plane<8>;
  Shape planes;
  for (const CopyAxis& axis : axes) planes.push_back(axis.size);
  Shape at(planes.size(), 0);
  do {
    const auto* from = static_cast<const char*>(source.data);
    auto* to = static_cast<char*>(target.data);
    for (size_t i = 0; i < at.size(); ++i) {
      from += at[i] * axes[i].source * bytes;
      to += at[i] * axes[i].target * bytes;
    }
    copy(from, to, rows, columns);
  } while (advance(at, planes));
}

Tensor dense_copy(const TensorView& source) {
  Tensor result(source.dtype, source.shape);
  copy_elements(source, result.view());
  return result;
}

TensorView strided_view(const Tensor& tensor, Shape shape, Shape strides, int64_t offset) {
  return {tensor.data<char>() + offset * static_cast<int64_t>(size_of(tensor.dtype())),
          tensor.dtype(), std::move(shape), std::move(strides)};
}

Tensor filled(DType dtype, Shape shape, Scalar value) {
  const Tensor one(dtype, {});
  write_scalar(dtype, one.data(), 0, value);
  Shape strides(shape.size(), 0);
  return dense_copy(strided_view(one, std::move(shape), std::move(strides)));
}

Tensor integer_tensor(Shape shape, const std::vector<int64_t>& values) {
  Tensor result(DType::int64, std::move(shape));
  std::ranges::copy(values, result.data<int64_t>());
  return result;
}

std::vector<int64_t> to_integers(const Tensor& tensor) {
  const Tensor wide = tensor.converted(DType::int64);
  return {wide.data<int64_t>(), wide.data<int64_t>() + wide.size()};
}

bool advance(Shape& position, const Shape& shape) {
  for (size_t i = position.size(); i-- > 0;) {
    if (++position[i] < shape[i]) return true;
    position[i] = 0;
  }
  return false;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.shape() != expected.shape()) return INFINITY;
  const Tensor left = actual.converted(DType::float64);
  const Tensor right = expected.converted(DType::float64);
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < left.size(); ++i) {
    const double a = left.data<double>()[i];
    const double b = right.data<double>()[i];
    if (std::isfinite(b)) norm += b * b;
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (!std::isfinite(a - b)) return INFINITY;
    error += (a - b) * (a - b);
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace burnish
