#include "cpu/panels.h"

#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

namespace burnish::cpu {
namespace {

template <class T, class Packed>
void pack_as(const Panels& panels, const Matrix& source, int64_t panel, Packed* packed) {
  // Columns are often a power of two apart, and then few of them fit in the cache at once.
  constexpr int64_t kTile = 16;
  const int64_t used = panels.used_width(panel);
  const int64_t width = panels.width(panel);
  const int64_t depth_stride = source.depth_stride;
  for (int64_t tap = 0; tap < panels.taps; ++tap) {
    const T* from = static_cast<const T*>(source.data) + source.offset + tap * source.tap_stride +
                    panels.first_column(panel) * source.column_stride;
    Packed* to = packed + panels.start(panel) + tap * panels.depth * width;
    for (int64_t top = 0; top < panels.depth; top += kTile) {
      const int64_t bottom = std::min(top + kTile, panels.depth);
      if (used < width) std::fill(to + top * width, to + bottom * width, Packed{});
      if (source.column_stride == 1) {
        for (int64_t k = top; k < bottom; ++k) {
          if constexpr (std::is_same_v<T, Packed>) {
            std::copy_n(from + k * depth_stride, used, to + k * width);
          } else {
            panels.simd->widen(source.dtype, from + k * depth_stride, to + k * width, used);
          }
        }
        continue;
      }
      for (int64_t c = 0; c < used; ++c) {
        const T* column = from + c * source.column_stride;
        for (int64_t k = top; k < bottom; ++k) {
          if constexpr (std::is_same_v<T, Packed>) {
            to[k * width + c] = column[k * depth_stride];
          } else {
            to[k * width + c] = convert<float>(column[k * depth_stride]);
          }
        }
      }
    }
  }
}

/// A word holds Parts.
template <class T, class Part>
void pack_codes(const Panels& panels, const Matrix& source, int64_t panel, float* packed) {
  const int64_t width = panels.width(panel);
  const int64_t words = ceil_div(source.depth, 4) * int64_t{sizeof(Part)};
  std::memset(packed + panels.start(panel), 0, panels.taps * panels.depth * width * sizeof(float));
  for (int64_t c = 0; c < panels.used_width(panel); ++c) {
    const T* column = static_cast<const T*>(source.data) + source.offset +
                      (panels.first_column(panel) + c) * source.column_stride;
    float* to = packed + panels.start(panel) + c;
    for (int64_t tap = 0; tap < panels.taps; ++tap, column += source.tap_stride) {
      std::uint32_t correction = 0;
      for (int64_t k = 0; k < source.depth; k += 4) {
        std::array<Part, 4> four{};
        for (int64_t i = 0; i < std::min<int64_t>(4, source.depth - k); ++i)
          four[i] = column[(k + i) * source.depth_stride];
        for (size_t i = 0; i < sizeof(Part); ++i, to += width)
          std::memcpy(to, &four[2 * i], sizeof(float));
        correction -= sizeof(Part) == 2 ? four[0] * four[2] + four[1] * four[3]
                                        : 128 * (four[0] + four[1] + four[2] + four[3]);
      }
      if (panels.depth > words)
        std::memcpy(std::exchange(to, to + width), &correction, sizeof(float));
    }
  }
}

}  // namespace

void Panels::pack(const Matrix& source, int64_t panel, void* packed) const {
  auto* floats = static_cast<float*>(packed);
  if (is_half(dtype)) {
    pack_as<std::uint16_t>(*this, source, panel, static_cast<std::uint16_t*>(packed));
  } else if (source.dtype == DType::int16) {
    pack_codes<std::int16_t, std::int16_t>(*this, source, panel, floats);
  } else if (source.dtype == DType::int8 && simd->codes.per_word == 2) {
    pack_codes<std::int8_t, std::int16_t>(*this, source, panel, floats);
  } else if (source.dtype == DType::int8) {
    pack_codes<std::int8_t, std::int8_t>(*this, source, panel, floats);
  } else if (source.dtype == DType::float16) {
    pack_as<Float16>(*this, source, panel, floats);
  } else if (source.dtype == DType::bfloat16) {
    pack_as<BFloat16>(*this, source, panel, floats);
  } else {
    pack_as<float>(*this, source, panel, floats);
  }
}

}  // namespace burnish::cpu
