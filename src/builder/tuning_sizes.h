// Settling the sizes at which each profile is tuned.
#pragma once

#include <vector>

#include "core/reporter.h"
#include "ir/graph.h"
#include "ops/signature.h"

namespace burnish::builder {

/// The graph's constraints, and that no tensor has a negative size.
std::vector<ir::Constraint> size_requirements(const ir::Graph& graph);

/// Those of them that mention only the sizes of the inputs.
std::vector<ir::Constraint> input_requirements(const ir::Graph& graph);

/// The signature's profiles, with default sizes moved to where the model accepts them. It throws
/// if the model refuses a profile's `opt`.
std::vector<ops::SizeProfile> settle_profiles(const ir::Graph& graph,
                                              const ops::Signature& signature,
                                              const Reporter& reporter);

/// The profile's `opt`, and then sizes spread from its `min` to its `max`, if it has one.
std::vector<Sizes> spread_over(const ops::SizeProfile& profile);

/// Adds a likely value for each symbol that data sets.
Sizes with_typical_sizes(const ir::Graph& graph, Sizes sizes);

}  // namespace burnish::builder
