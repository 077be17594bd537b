// From the caller's tensors to the values of the symbols, with every check on the way.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/module.h"

namespace burnish::runtime {

/// Throws unless the view has the port's type, rank and fixed sizes, and can be reached from
/// `device`. It allocates nothing unless it throws.
void check_view(const Port& port, bool is_input, const TensorView& view, Device device);

struct BoundSizes {
  Sizes sizes;              ///< Those of the inputs, and those that follow from them alone.
  std::size_t variant = 0;  ///< The one that was wanted, or else the first whose profile fits.
};

/// Takes one shape for each input, each of which has passed `check_view`.
BoundSizes bind_sizes(const Module& module, const std::vector<Shape>& shapes,
                      std::optional<std::size_t> wanted_variant = {});

}  // namespace burnish::runtime
