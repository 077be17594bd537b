#pragma once

#include <cstdint>
#include <vector>

#include "cuda/source.h"

namespace burnish::cuda {

/// Encodes the map for one address and shape, and adds it to a kernel's argument.
void append_tensor_map(const TensorMap& map, void* slot, const Sizes& sizes,
                       std::vector<std::uint64_t>& words);

}  // namespace burnish::cuda
