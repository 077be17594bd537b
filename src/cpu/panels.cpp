#include "cpu/panels.h"

#include <array>
#include <cstring>

namespace burnish::cpu {
namespace {

template <class T>
void pack_as(const Panels& panels, const Matrix& source, int64_t panel, float* packed) {
  // Columns are often a power of two apart, and then few of them fit in the cache at once.
  constexpr int64_t kTile = 16;
  const int64_t used = panels.used_width(panel);
  const int64_t width = panels.width(panel);
  const int64_t depth_stride = source.depth_stride;
  for (int64_t tap = 0; tap < panels.taps; ++tap) {
    const T* from = static_cast<const T*>(source.data) + source.offset + tap * source.tap_stride +
                    panels.first_column(panel) * source.column_stride;
    float* to = packed + panels.start(panel) + tap * panels.depth * width;
    for (int64_t top = 0; top < panels.depth; top += kTile) {
      const int64_t bottom = std::min(top + kTile, panels.depth);
      if (used < width) std::fill(to + top * width, to + bottom * width, 0.0F);
      if (source.column_stride == 1) {
        for (int64_t k = top; k < bottom; ++k) {
          panels.simd->widen(source.dtype, from + k * depth_stride, to + k * width, used);
        }
        continue;
      }
      for (int64_t c = 0; c < used; ++c) {
        const T* column = from + c * source.column_stride;
        for (int64_t k = top; k < bottom; ++k)
          to[k * width + c] = convert<float>(column[k * depth_stride]);
      }
    }
  }
}

void pack_pairs(const Panels& panels, const Matrix& source, int64_t panel, float* packed) {
  const int64_t width = panels.width(panel);
  std::memset(packed + panels.start(panel), 0, panels.taps * panels.depth * width * sizeof(float));
  for (int64_t c = 0; c < panels.used_width(panel); ++c) {
    const std::int8_t* column = static_cast<const std::int8_t*>(source.data) + source.offset +
                                (panels.first_column(panel) + c) * source.column_stride;
    float* to = packed + panels.start(panel) + c;
    for (int64_t tap = 0; tap < panels.taps; ++tap, column += source.tap_stride) {
      for (int64_t k = 0; k < source.depth; k += 2, to += width) {
        const std::array<std::int16_t, 2> pair{
            column[k * source.depth_stride],
            k + 1 < source.depth ? column[(k + 1) * source.depth_stride] : std::int8_t{0}};
        std::memcpy(to, pair.data(), sizeof(pair));
      }
    }
  }
}

}  // namespace

void Panels::pack(const Matrix& source, int64_t panel, float* packed) const {
  if (source.dtype == DType::int8) {
    pack_pairs(*this, source, panel, packed);
  } else if (source.dtype == DType::float16) {
    pack_as<Float16>(*this, source, panel, packed);
  } else if (source.dtype == DType::bfloat16) {
    pack_as<BFloat16>(*this, source, panel, packed);
  } else {
    pack_as<float>(*this, source, panel, packed);
  }
}

}  // namespace burnish::cpu
