#include "cpu/pairs.h"

#include <algorithm>

#include "core/tensor.h"

namespace burnish::cpu {

kernel::Product in_pairs(kernel::Product product) {
  if (is_float(product.dtype)) return product;
  product.depth = ceil_div(product.depth, Dim(2));
  Dims& strides = product.a.strides;
  Dim stride = product.depth;
  for (size_t i = product.window.size(); i-- > 0; stride = stride * product.window[i].input)
    strides[3 + i] = stride;
  strides[1] = stride;
  strides[0] = stride * product.images;
  product.a.offset = 0;
  return product;
}

PairCopy::PairCopy(const kernel::Product& product, const Sizes& sizes)
    : is_signed_(product.dtype == DType::int8),
      offset_(evaluate(product.a.offset, sizes)),
      depth_(evaluate(product.depth, sizes)),
      shape_(evaluate(Dims{product.batch, product.images}, sizes)),
      strides_(evaluate(product.a.strides, sizes)) {
  strides_.erase(strides_.begin() + 2);
  for (const kernel::WindowAxis& axis : product.window)
    shape_.push_back(evaluate(axis.input, sizes));
}

int64_t PairCopy::elements() const { return element_count(shape_) * ceil_div(depth_, 2); }

void PairCopy::run(const void* codes, void* pairs, ThreadPool& pool) const {
  constexpr int64_t kChunk = 1 << 15;
  const int64_t lines = element_count(shape_);
  const int64_t width = round_up(depth_, 2);
  const int64_t height = ceil_div(kChunk, width);
  pool.run(ceil_div(lines, height), [&](int64_t chunk, int /*thread*/) {
    for (int64_t line = chunk * height; line < std::min((chunk + 1) * height, lines); ++line) {
      int64_t start = offset_;
      int64_t rest = line;
      for (size_t i = shape_.size(); i-- > 0; rest /= shape_[i])
        start += rest % shape_[i] * strides_[i];
      std::int16_t* target = static_cast<std::int16_t*>(pairs) + line * width;
      target[width - 1] = 0;
      if (is_signed_) {
        std::copy_n(static_cast<const std::int8_t*>(codes) + start, depth_, target);
      } else {
        std::copy_n(static_cast<const std::uint8_t*>(codes) + start, depth_, target);
      }
    }
  });
}

}  // namespace burnish::cpu
