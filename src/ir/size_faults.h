// What a graph gives a ReadSize in place of a size, to stop the run and say why.
#pragma once

#include <cstdint>

namespace burnish::ir {

/// Negative, as no size is, and far from the numbers that faulty inputs give.
inline constexpr int64_t kInvalidAxes = -1'987'654'321;
inline constexpr int64_t kZeroStep = kInvalidAxes - 1;

}  // namespace burnish::ir
