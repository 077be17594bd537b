// The layers of an engine, as people see them.
#pragma once

#include <vector>

#include "builder/pipeline.h"

namespace burnish::analysis {

struct PlannedLayer {
  LayerInfo info;
  /// Its kernel::Step, or its runtime::CallPlugin.
  const void* identity = nullptr;
};

/// In the order of the plan. A branch's layers follow those of the one before it.
std::vector<PlannedLayer> list_layers(const CompiledModel& model, std::size_t variant);

TensorInfo describe_tensor(const std::string& name, DType dtype, const Dims& shape);

}  // namespace burnish::analysis
