#include "cpu/left_operand.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/tensor.h"

namespace burnish::cpu {
namespace {

/// Below this depth, the multiplying loop spends much of its time going from tap to tap.
constexpr int64_t kShallow = 16;

bool is_shallow(const kernel::Product& product) {
  return is_float(product.dtype) && product.depth.is_constant() &&
         product.depth.value() < kShallow && !product.window.empty() &&
         product.window.back().size > 1 && product.window.back().dilation == 1 &&
         product.window.back().before.is_constant() && product.window.back().before.value() >= 0;
}

/// Whether its codes can be read as words where they lie.
bool is_in_words(const kernel::Product& product, const Simd& simd) {
  Dims counts = product.a.strides;
  counts[2] = product.depth;
  counts.push_back(product.a.offset);
  return product.dtype == DType::uint8 && !is_corrected(product, simd) &&
         std::ranges::all_of(counts, [](Dim count) { return provably_multiple(count, 4); });
}

/// The same product, whose `a` leaves out the pixels that a window of one steps over.
kernel::Product without_skipped(kernel::Product product) {
  for (size_t i = 0; i < product.window.size(); ++i) {
    kernel::WindowAxis& axis = product.window[i];
    if (axis.size != 1 || axis.before != 0) continue;
    axis.input = ceil_div(axis.input, Dim(axis.step));
    product.a.strides[3 + i] = product.a.strides[3 + i] * std::exchange(axis.step, 1);
  }
  return product;
}

}  // namespace

bool is_corrected(const kernel::Product& product, const Simd& simd) {
  return !is_float(product.dtype) && (simd.codes.per_word == 2 || simd.codes.set_aside != nullptr ||
                                      product.dtype == DType::int8);
}

LeftOperand::LeftOperand(const kernel::Product& product, bool may_join, const Simd& simd)
    : simd_(simd),
      product_(product),
      seen_(product),
      joins_(may_join && is_shallow(product)),
      copies_(joins_ || product.dtype != DType::float32),
      width_(product.depth) {
  if (!copies_) return;
  if (is_in_words(product, simd)) {
    copies_ = false;
    seen_.depth = product.depth / 4;
    seen_.a.offset = product.a.offset / 4;
    for (Dim& stride : seen_.a.strides) stride = stride / 4;
    return;
  }
  if (!is_float(product.dtype)) {
    seen_ = product_ = without_skipped(product);
    width_ = ceil_div(product.depth, Dim(4)) * (4 / simd.codes.per_word) +
             (is_corrected(product, simd) ? 1 : 0);
  }
  seen_.depth = width_;
  if (joins_) {
    kernel::WindowAxis& last = seen_.window.back();
    seen_.depth = width_ * last.size;
    last = {max(last.output * last.step + last.size, last.before + last.input), last.output, 1,
            last.step};
  }
  Dims& strides = seen_.a.strides;
  Dim stride = width_;
  for (size_t i = seen_.window.size(); i-- > 0; stride = stride * seen_.window[i].input)
    strides[3 + i] = stride;
  strides[1] = stride;
  strides[0] = stride * product.images;
  seen_.a.offset = 0;
  elements_ = strides[0] * product.batch;
}

size_t LeftOperand::workspace(const Sizes& sizes) const {
  Layout layout;
  layout.add<float>(evaluate(elements_, sizes) + aside(sizes));
  return layout.bytes();
}

int64_t LeftOperand::aside(const Sizes& sizes) const {
  return simd_.codes.set_aside != nullptr ? evaluate(elements_, sizes) : 0;
}

LeftOperand::Copy::Copy(const LeftOperand& operand, const Sizes& sizes)
    : operand_(operand),
      offset_(evaluate(operand.product_.a.offset, sizes)),
      depth_(evaluate(operand.product_.depth, sizes)),
      width_(evaluate(operand.width_, sizes)),
      aside_(operand.aside(sizes)),
      shape_(evaluate(Dims{operand.product_.batch, operand.product_.images}, sizes)),
      strides_(evaluate(operand.product_.a.strides, sizes)) {
  strides_.erase(strides_.begin() + 2);
  for (const kernel::WindowAxis& axis : operand.product_.window)
    shape_.push_back(evaluate(axis.input, sizes));
  line_ = shape_.back();
  if (!operand.joins_) return;
  before_ = operand.product_.window.back().before.value();
  line_ = evaluate(operand.seen_.window.back().input, sizes);
}

void LeftOperand::Copy::copy_pixel(const char* source, float* target) const {
  const DType dtype = operand_.product_.dtype;
  const Simd& simd = operand_.simd_;
  if (is_float(dtype)) return simd.widen(dtype, source, target, depth_);
  if (aside_ > 0) return simd.codes.set_aside(source, depth_, target, aside_);
  simd.codes.spread(source, dtype == DType::int8, depth_, target);
  if (simd.codes.correct != nullptr) return simd.codes.correct(target, width_ - 1);
  // Rows of padding have 0 here, so the 128 is taken out only where it was added.
  constexpr std::int32_t kOnce = 1;
  if (dtype == DType::int8) std::memcpy(target + width_ - 1, &kOnce, sizeof(kOnce));
}

const float* LeftOperand::Copy::run(const Launch& launch) const {
  const DType dtype = operand_.product_.dtype;
  const auto* stored = static_cast<const char*>(launch.slots[operand_.product_.a.slot]);
  if (!operand_.copies_) return reinterpret_cast<const float*>(stored);
  auto* copy = reinterpret_cast<float*>(launch.workspace);
  // A word of codes takes longer to make than a float.
  const int64_t chunk_words = is_float(dtype) ? 1 << 15 : 1 << 12;
  const auto bytes = static_cast<int64_t>(size_of(dtype));
  const int64_t pixels = element_count({shape_.begin(), shape_.end() - 1}) * line_;
  const int64_t chunk_pixels = ceil_div(chunk_words, std::max<int64_t>(width_, 1));
  const int64_t apart = strides_.back();
  launch.pool->run(ceil_div(pixels, chunk_pixels), [&](int64_t chunk, int /*thread*/) {
    const int64_t last = std::min((chunk + 1) * chunk_pixels, pixels);
    for (int64_t pixel = chunk * chunk_pixels; pixel < last;) {
      const int64_t left = pixel % line_;
      const int64_t right = std::min(line_, left + last - pixel);
      int64_t start = offset_;
      for (int64_t i = std::ssize(shape_) - 1, rest = pixel / line_; i-- > 0; rest /= shape_[i])
        start += rest % shape_[i] * strides_[i];
      float* line = copy + (pixel - left) * width_;
      const int64_t begin = std::clamp(before_, left, right);
      const int64_t end = std::clamp(before_ + shape_.back(), left, right);
      const auto source = [&](int64_t x) {
        return stored + (start + (x - before_) * apart) * bytes;
      };
      std::fill(line + left * width_, line + begin * width_, 0.0F);
      std::fill(line + end * width_, line + right * width_, 0.0F);
      if (is_float(dtype) && apart == depth_ && begin < end) {
        operand_.simd_.widen(dtype, source(begin), line + begin * width_, (end - begin) * width_);
      } else {
        for (int64_t x = begin; x < end; ++x) copy_pixel(source(x), line + x * width_);
      }
      pixel += right - left;
    }
  });
  return copy;
}

}  // namespace burnish::cpu
