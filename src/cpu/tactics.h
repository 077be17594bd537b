// The CPU's tactics by name, such as "cpu.blocks" or "cpu.winograd4:rows=24,threads=1".
#pragma once

#include <string>
#include <vector>

#include "cpu/routine.h"

namespace burnish::cpu {

/// As Backend::candidates.
std::vector<std::string> list_tactics(const kernel::Problem& problem, const Sizes& sizes, int level,
                                      int threads, const Simd& simd);

/// Throws Error if the tactic does not serve the problem.
std::shared_ptr<const Routine> make_routine(const kernel::Problem& problem, const Sizes& sizes,
                                            const std::string& tactic, const Simd& simd);

}  // namespace burnish::cpu
