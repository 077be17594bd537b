#pragma once

#include <cstdint>
#include <functional>

namespace burnish {

/// Calls `work(first, count)` for bands of a matrix's rows, on several threads if it is large.
void for_each_band(std::int64_t rows, std::int64_t width,
                   const std::function<void(std::int64_t, std::int64_t)>& work);

}  // namespace burnish
