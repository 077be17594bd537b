#pragma once

#include "cpu/routine.h"

namespace burnish::cpu {

/// A Scatter, Cumulate, TopK or Suppress. No result depends on the number of threads.
std::shared_ptr<const Routine> direct_routine(const kernel::Problem& problem);

}  // namespace burnish::cpu
