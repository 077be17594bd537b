#pragma once

#include "cuda/support_kernels.h"

namespace burnish::cuda {

/// Times routines as they will run: back to back in a CUDA graph, on random data, with warm
/// activations and with weights that have to come from device memory.
class TestBench {
 public:
  TestBench(Gpu gpu, SupportKernels& support);

  std::vector<backend::Measurement> measure(const kernel::Problem& problem, const Sizes& sizes,
                                            std::span<const backend::Routine* const> routines);

 private:
  /// Scratch memory, of which earlier contents are lost.
  char* reserve(size_t bytes);
  double time(LaunchList& list);

  Gpu gpu_;
  SupportKernels& support_;
  Shared<CUstream> stream_;
  Shared<CUevent> start_;
  Shared<CUevent> end_;
  std::shared_ptr<void> zeros_;
  std::shared_ptr<void> memory_;
  size_t capacity_ = 0;
};

}  // namespace burnish::cuda
