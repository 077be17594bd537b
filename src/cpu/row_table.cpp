#include "cpu/row_table.h"

#include "core/tensor.h"
#include "cpu/simd.h"

namespace burnish::cpu {

RowTable::RowTable(const kernel::Product& product, const Sizes& sizes)
    : offset_(evaluate(product.a.offset, sizes)),
      batch_stride_(evaluate(product.a.strides[0], sizes)),
      image_stride_(evaluate(product.a.strides[1], sizes)),
      outputs_{evaluate(product.images, sizes)} {
  Shape window;
  for (const kernel::WindowAxis& axis : product.window) {
    axes_.push_back({evaluate(axis.input, sizes), axis.size, axis.step, axis.dilation,
                     evaluate(axis.before, sizes),
                     evaluate(product.a.strides[3 + axes_.size()], sizes)});
    outputs_.push_back(evaluate(axis.output, sizes));
    window.push_back(axis.size);
  }
  Shape tap(window.size(), 0);
  do {
    int64_t& offset = tap_offsets_.emplace_back();
    Shape& position = tap_positions_.emplace_back();
    for (size_t i = 0; i < tap.size(); ++i) {
      position.push_back(tap[i] * axes_[i].dilation);
      offset += position[i] * axes_[i].stride;
    }
  } while (advance(tap, window));
}

void RowTable::fill(const float* a, const float* zeros, int64_t batch, int64_t first, int64_t count,
                    const float** table) const {
  const int64_t taps = std::ssize(tap_offsets_);
  Shape at(outputs_.size());
  for (size_t i = at.size(); i-- > 0; first /= outputs_[i]) at[i] = first % outputs_[i];
  Shape corner(axes_.size());
  for (int64_t row = 0; row < count; ++row, advance(at, outputs_)) {
    int64_t offset = offset_ + batch * batch_stride_ + at[0] * image_stride_;
    bool interior = true;
    for (size_t i = 0; i < axes_.size(); ++i) {
      const Axis& axis = axes_[i];
      corner[i] = at[i + 1] * axis.step - axis.before;
      offset += corner[i] * axis.stride;
      interior &= corner[i] >= 0 && corner[i] + (axis.size - 1) * axis.dilation < axis.input;
    }
    const float** entries = table + row / kStripRows * kStripRows * taps + row % kStripRows;
    if (interior) {
      for (int64_t t = 0; t < taps; ++t) entries[t * kStripRows] = a + offset + tap_offsets_[t];
      continue;
    }
    for (int64_t t = 0; t < taps; ++t) {
      bool inside = true;
      for (size_t i = 0; i < axes_.size(); ++i) {
        const int64_t position = corner[i] + tap_positions_[t][i];
        inside &= position >= 0 && position < axes_[i].input;
      }
      entries[t * kStripRows] = inside ? a + (offset + tap_offsets_[t]) : zeros;
    }
  }
}

}  // namespace burnish::cpu
