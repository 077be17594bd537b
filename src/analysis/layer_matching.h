// Which layers of two profiles do the same work.
#pragma once

#include <string>
#include <vector>

#include "burnish/diff.h"

namespace burnish::analysis {

/// A layer with the sources that its name shows, as TensorRT or Burnish makes names.
LayerTime layer_named(const std::string& name);

/// Each layer of each side is in exactly one change. They are in no particular order.
std::vector<LayerChange> match_layers(const std::vector<LayerTime>& before,
                                      const std::vector<LayerTime>& after);

}  // namespace burnish::analysis
