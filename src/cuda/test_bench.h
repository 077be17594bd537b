#pragma once

#include "cuda/support_kernels.h"

namespace burnish::cuda {

/// Of the current context's device.
size_t free_device_memory();

/// Times routines as they will run: back to back in a CUDA graph, on random data, with warm
/// activations and with weights that have to come from device memory.
class TestBench {
 public:
  /// It takes at most `limit` bytes, or with 0 whatever is free.
  TestBench(Gpu gpu, SupportKernels& support, size_t limit);

  /// Throws OutOfMemoryError if even the first routine cannot run within the limit.
  std::vector<backend::Measurement> measure(const kernel::Problem& problem, const Sizes& sizes,
                                            std::span<const backend::Routine* const> routines,
                                            int streams);

 private:
  /// One routine's launches, for each stream that runs it.
  using Lists = std::vector<std::unique_ptr<LaunchList>>;

  /// A stream beside the first, and the event that ends its work.
  struct Lane {
    Shared<CUstream> stream;
    Shared<CUevent> end;
  };

  /// The most that `reserve` can give.
  size_t room() const;
  /// Scratch memory, of which earlier contents are lost.
  char* reserve(size_t bytes);
  double time(const Lists& lists);

  Gpu gpu_;
  SupportKernels& support_;
  Shared<CUstream> stream_;
  Shared<CUevent> start_;
  Shared<CUevent> end_;
  std::vector<Lane> lanes_;
  size_t limit_;
  size_t zero_bytes_;
  std::shared_ptr<void> zeros_;
  std::shared_ptr<void> memory_;
  size_t capacity_ = 0;
};

}  // namespace burnish::cuda
