#pragma once

#include <cstddef>

namespace burnish::cpu {

/// The bytes of host memory that this process could still fill, or the largest size_t if unknown.
std::size_t free_host_memory();

}  // namespace burnish::cpu
