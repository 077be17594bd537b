// A launch list that notes when each call ends.
//
// An event between two kernels would stop the second from starting beside the first, and add
// several microseconds to each. A kernel of one thread that reads the GPU's clock keeps that
// overlap.
#pragma once

#include "cuda/support_kernels.h"

namespace burnish::cuda {

std::unique_ptr<backend::Executable> create_timed_list(const Gpu& gpu, SupportKernels& support,
                                                       std::span<const backend::Call> calls,
                                                       const Sizes& sizes,
                                                       const backend::LinkOptions& options);

}  // namespace burnish::cuda
