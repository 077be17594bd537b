// CUDA forbids waiting for a whole context while any of its streams is being captured, on whichever
// thread and in whichever mode. So this library's captures and waits take turns.
#pragma once

#include <functional>

#include "cuda/driver.h"

namespace burnish::cuda {

/// Records what `work` gives to a stream, and runs none of it. It gives null if a wait from outside
/// this library broke the capture.
Shared<CUgraph> capture_graph(const Gpu& gpu, const std::function<void(CUstream)>& work);

/// Waits for all the work in the GPU's context.
void wait_for_context(const Gpu& gpu);

/// Whether BURNISH_CUDA_GRAPHS lets runs be captured.
bool may_capture_runs();

}  // namespace burnish::cuda
