#include "cpu/row_table.h"

#include <algorithm>

#include "core/tensor.h"

namespace burnish::cpu {

RowTable::RowTable(const kernel::Product& product, const Sizes& sizes)
    : offset_(evaluate(product.a.offset, sizes)),
      batch_stride_(evaluate(product.a.strides[0], sizes)) {
  std::vector<kernel::WindowAxis> axes{{.input = product.images, .output = product.images}};
  axes.insert(axes.end(), product.window.begin(), product.window.end());
  Shape window;
  for (const kernel::WindowAxis& axis : axes) {
    const Dim stride = product.a.strides[axes_.empty() ? 1 : 2 + axes_.size()];
    axes_.push_back({evaluate(axis.input, sizes), axis.step, evaluate(stride, sizes)});
    outputs_.push_back(evaluate(axis.output, sizes));
    window.push_back(axis.size);
  }
  Shape tap(window.size(), 0);
  do {
    Reach& reach = taps_.emplace_back();
    Shape& position = positions_.emplace_back();
    for (size_t i = 0; i < tap.size(); ++i) {
      position.push_back(tap[i] * axes[i].dilation - evaluate(axes[i].before, sizes));
      reach.offset += position[i] * axes_[i].stride;
    }
    const Axis& last = axes_.back();
    reach.begin = ceil_div(std::max<int64_t>(-position.back(), 0), last.step);
    reach.end = ceil_div(std::max<int64_t>(last.input - position.back(), 0), last.step);
  } while (advance(tap, window));
}

void RowTable::for_each_run(int64_t batch, int64_t first, int64_t count, const Visit& visit) const {
  const size_t last = axes_.size() - 1;
  Shape at(axes_.size());
  for (int64_t i = std::ssize(at), rest = first; i-- > 0; rest /= outputs_[i])
    at[i] = rest % outputs_[i];
  std::vector<Reach> reaches(taps_.size());
  for (int64_t row = first; row < first + count;) {
    const int64_t length = std::min(outputs_[last] - at[last], first + count - row);
    int64_t offset = offset_ + batch * batch_stride_;
    for (size_t i = 0; i <= last; ++i) offset += at[i] * axes_[i].step * axes_[i].stride;
    for (size_t t = 0; t < taps_.size(); ++t) {
      bool inside = true;
      for (size_t i = 1; i < last; ++i) {
        const int64_t position = at[i] * axes_[i].step + positions_[t][i];
        inside &= position >= 0 && position < axes_[i].input;
      }
      const int64_t end = inside ? std::clamp<int64_t>(taps_[t].end - at[last], 0, length) : 0;
      reaches[t] = {offset + taps_[t].offset,
                    std::clamp<int64_t>(taps_[t].begin - at[last], 0, end), end};
    }
    visit(row, length, reaches);
    row += length;
    at[last] = outputs_[last] - 1;
    advance(at, outputs_);
  }
}

void RowTable::fill(const float* a, const float* zeros, int64_t batch, int64_t first, int64_t count,
                    const float** table) const {
  const int64_t apart = step();
  for_each_run(batch, first, count, [&](int64_t row, int64_t length, std::span<const Reach> taps) {
    const float** entries = table + (row - first);
    for (const auto [offset, begin, end] : taps) {
      std::fill(entries, entries + begin, zeros);
      for (int64_t r = begin; r < end; ++r) entries[r] = a + (offset + r * apart);
      std::fill(entries + end, entries + length, zeros);
      entries += count;
    }
  });
}

}  // namespace burnish::cpu
