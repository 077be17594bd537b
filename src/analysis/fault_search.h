// From a tensor that is wrong to the layer, the node and the subgraph that make it so.
#pragma once

#include "analysis/stored_tensors.h"

namespace burnish::analysis {

struct Evidence {
  const CompiledModel& subject;
  const CompareOptions& options;
  /// The tensor that failed, and the engine's value of it.
  const TensorComparison& failed;
  const Tensor& failed_value;
  const WatchedRun& run;
  /// The reference's tensors, and the inputs, in the model's own types and layouts.
  const Tensors& truth;
  bool truth_is_whole = false;
};

/// It adds to `notes` what else the search has shown.
Fault find_fault(const Evidence& evidence, std::vector<std::string>& notes);

}  // namespace burnish::analysis
