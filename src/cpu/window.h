// A shortcut for the phase of a pool or a depthwise convolution, whose columns are the channels.
// It keeps each sum in a vector register across the whole window, and skips the padding.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cpu/bytecode.h"

namespace burnish::cpu {

/// A phase that reduces one load, or the product of two, over a small inner domain.
struct WindowPattern {
  const Phase* phase = nullptr;
  Action reduce;
  const Operation* source = nullptr;
  const Operation* weights = nullptr;
};

/// The result refers to `code`.
std::optional<WindowPattern> find_window(const Bytecode& code);

/// The pattern at one shape.
struct Window {
  Window(const Bytecode& code, const WindowPattern& pattern, const Sizes& sizes);

  WindowPattern pattern;
  /// For each point of the inner domain, relative to the first.
  std::vector<Tap> taps;
  /// By guard and then by tap: what that point adds to the guard's value.
  std::vector<std::vector<int64_t>> guard_shifts;
  /// By guard: the least of those.
  std::vector<int64_t> least_shifts;
};

constexpr int64_t kMostWindowTaps = 256;
constexpr size_t kMostWindowGuards = 8;

}  // namespace burnish::cpu
