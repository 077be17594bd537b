// How much a step has to do, whatever its tactic.
#pragma once

#include "kernel/program.h"

namespace burnish::kernel {

struct Work {
  double flops = 0;  ///< A multiply-add counts as two.
  double bytes = 0;  ///< Each element that it reads or writes counts once.
};

Work work_of(const Problem& problem, const Sizes& sizes);

}  // namespace burnish::kernel
