#include "core/bands.h"

#include <algorithm>

#include "core/tensor.h"
#include "core/thread_pool.h"

namespace burnish {

void for_each_band(int64_t rows, int64_t width, const std::function<void(int64_t, int64_t)>& work) {
  constexpr int64_t kBandElements = int64_t{1} << 15U;
  constexpr int64_t kBandsPerThread = 2;
  const int64_t height = ceil_div(kBandElements, std::max<int64_t>(width, 1));
  const int64_t bands = ceil_div(rows, height);
  ThreadPool pool(
      static_cast<int>(std::clamp<int64_t>(ceil_div(bands, kBandsPerThread), 1, usable_cores())));
  pool.run(bands, [&](int64_t band, int /*thread*/) {
    work(band * height, std::min(height, rows - band * height));
  });
}

}  // namespace burnish
