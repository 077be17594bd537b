#include <random>

#include "burnish/benchmark.h"
#include "core/tensor.h"

namespace burnish {

Tensor random_tensor(DType dtype, const Shape& shape, std::uint32_t seed) {
  if (!is_float(dtype) && !is_narrow_float(dtype)) return filled(dtype, shape, {.integer = 1});
  // Values are multiples of a step that the type holds exactly, so none rounds up to 1.
  const unsigned bits = is_narrow(dtype)           ? 2
                        : dtype == DType::bfloat16 ? 8
                        : dtype == DType::float16  ? 11
                                                   : 24;
  const float step = 2.0F / static_cast<float>(1U << bits);
  std::mt19937 random(seed);
  const Tensor values(DType::float32, shape);
  for (int64_t i = 0; i < values.size(); ++i) {
    values.data<float>()[i] = static_cast<float>(random() >> (32 - bits)) * step - 1;
  }
  return values.converted(dtype);
}

}  // namespace burnish
