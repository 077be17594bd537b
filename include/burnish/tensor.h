#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/export.h"

namespace burnish {

enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  float64,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
  // The narrow types, stored one element to a byte, as Python's ml_dtypes stores them.
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float6_e2m3fn,
  float6_e3m2fn,
  float4_e2m1fn,
  int4,
  uint4,
  int2,
  uint2,
};

/// Bytes per element.
BURNISH_API std::size_t size_of(DType dtype);
/// NumPy's name for the type: "float32", "bool".
BURNISH_API std::string to_string(DType dtype);
/// Takes NumPy's names, and short ones such as "fp16" and "i64".
BURNISH_API DType parse_dtype(std::string_view name);

using Shape = std::vector<std::int64_t>;

/// "1x3x224x224", or "scalar" for rank 0.
BURNISH_API std::string to_string(const Shape& shape);
BURNISH_API Shape parse_shape(std::string_view text);

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {Kind::cuda, index}; }
  friend bool operator==(Device a, Device b) { return a.kind == b.kind && a.index == b.index; }
  friend bool operator!=(Device a, Device b) { return !(a == b); }
};

/// "cpu" or "cuda:0".
BURNISH_API std::string to_string(Device device);

/// Memory that someone else owns.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape{};
  Shape strides{};  ///< In elements. Empty means dense and row-major.
  Device device{};
};

/// A dense row-major tensor in host memory. Copies share the elements.
class BURNISH_API Tensor {
 public:
  Tensor() = default;
  /// Allocates, and leaves the elements unset.
  Tensor(DType dtype, Shape shape);
  /// Views `data`, and keeps `owner` alive for as long as it does.
  Tensor(DType dtype, Shape shape, const void* data, std::shared_ptr<const void> owner);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  std::int64_t size() const { return size_; }
  std::size_t bytes() const { return static_cast<std::size_t>(size_) * size_of(dtype_); }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

  TensorView view() const { return {data_, dtype_, shape_, {}, Device::cpu()}; }
  /// The same elements under another shape.
  Tensor reshaped(Shape shape) const;
  /// A copy in another element type, or this tensor if it has that type already.
  Tensor converted(DType dtype) const;

 private:
  DType dtype_ = DType::float32;
  Shape shape_{0};
  std::int64_t size_ = 0;
  void* data_ = nullptr;
  std::shared_ptr<const void> owner_;
};

}  // namespace burnish
