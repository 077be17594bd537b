// Reading the model's tensors out of an engine's memory, between its layers.
#pragma once

#include <vector>

#include "analysis/tensor_check.h"
#include "builder/pipeline.h"

namespace burnish::analysis {

struct StoredTensor {
  std::string name;
  /// Its elements are in the model's order, but it may have another shape or float type.
  Tensor value;
  const void* layer = nullptr;  ///< As PlannedLayer::identity.
};

struct WatchedRun {
  std::size_t variant = 0;
  std::vector<StoredTensor> tensors;  ///< In the order of the layers that wrote them.
};

/// Runs the engine's own kernels, one layer at a time.
WatchedRun watch_run(const std::shared_ptr<const CompiledModel>& model, const Tensors& inputs);

/// A plain run. It leaves the inputs as they are, and gives in-place outputs too.
Tensors run_on_copies(const Engine& engine, const Tensors& inputs);

}  // namespace burnish::analysis
