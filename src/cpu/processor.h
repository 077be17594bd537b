// What this processor is, and what it can do at most.
#pragma once

#include <string>

#include "burnish/options.h"
#include "core/thread_pool.h"
#include "cpu/simd.h"

namespace burnish::cpu {

std::string processor_name();

/// On all of the pool's threads. It takes about 0.2 s.
Ceilings measure_ceilings(const Simd& simd, ThreadPool& pool);

}  // namespace burnish::cpu
