#pragma once

#include <memory>
#include <string>

#include "backend/backend.h"
#include "core/reporter.h"

namespace burnish::builder {

/// Takes "auto", "cpu", "cuda" or "cuda:N". "auto" is the first GPU if the machine has one, even
/// if that then fails, and else the CPU. Timing tactics stays within `memory_budget`, unless that
/// is 0.
std::shared_ptr<backend::Backend> open_device(const std::string& name, int threads,
                                              const Reporter& reporter,
                                              std::size_t memory_budget = 0);

/// Those that the target has kernels for, the likeliest to be fastest first.
std::vector<Quantization> fast_quantizations(const kernel::Target& target);

}  // namespace burnish::builder
