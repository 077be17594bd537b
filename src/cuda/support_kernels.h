#pragma once

#include <mutex>

#include "cuda/launch_list.h"

namespace burnish::cuda {

/// The host side of kernels/support.cuh, which is compiled when first needed.
class SupportKernels {
 public:
  explicit SupportKernels(Gpu gpu) : gpu_(std::move(gpu)) {}

  void fill_random(void* data, DType dtype, int64_t count, int64_t seed, CUstream stream);
  /// The relative L2 error, or infinity if only one side of some element is finite. It waits.
  double compare(const void* actual, const void* expected, DType dtype, int64_t count,
                 CUstream stream);
  /// Reads zeroed memory, to push everything else out of L2.
  void evict(void* zeros, size_t bytes, CUstream stream);
  /// Both views are on the device.
  void copy_strided(const TensorView& source, const TensorView& target, CUstream stream);
  /// A launch that adds the time to a ring of this length, which follows its count.
  KernelLaunch stamp(std::uint64_t* ring, size_t length);

 private:
  CUfunction function(const char* name);
  void run(const char* name, int64_t count, const std::vector<int64_t>& words, CUstream stream);

  Gpu gpu_;
  std::once_flag loaded_;
  Shared<CUmodule> module_;
  std::shared_ptr<void> totals_;
};

}  // namespace burnish::cuda
