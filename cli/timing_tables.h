// Profiles and diffs for a terminal.
#pragma once

#include <cstddef>

#include "burnish/diff.h"

namespace burnish::cli {

/// With a `top` of 0 it lists every layer in order, and else that many of the slowest.
void print_profile(const RunProfile& profile, std::size_t top);

/// It lists the `top` losses and as many gains. 0 stands for a default.
void print_diff(const ProfileDiff& diff, std::size_t top);

}  // namespace burnish::cli
