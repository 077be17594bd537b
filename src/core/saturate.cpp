#include "core/saturate.h"

#include "core/narrow.h"

namespace burnish {

void saturate_elements(const float* source, DType to, void* target, int64_t count) {
  auto* codes = static_cast<std::uint8_t*>(target);
  if (to == DType::float8_e4m3fn) {
    for (int64_t i = 0; i < count; ++i) codes[i] = saturate_to_e4m3(source[i]);
    return;
  }
  const auto low = static_cast<float>(finite_range(to).low);
  const auto high = static_cast<float>(finite_range(to).high);
  const unsigned mask = (1U << bit_width(to)) - 1;
  for (int64_t i = 0; i < count; ++i) {
    const float x = std::isnan(source[i]) ? 0 : source[i];
    const float raised = x < low ? low : x;
    const auto code = static_cast<int>(round_small(raised > high ? high : raised));
    codes[i] = static_cast<unsigned>(code) & mask;
  }
}

}  // namespace burnish
