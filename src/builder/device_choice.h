#pragma once

#include <memory>
#include <string>

#include "backend/backend.h"
#include "core/reporter.h"

namespace burnish::builder {

/// Takes "auto", "cpu", "cuda" or "cuda:N". "auto" is the first GPU if the machine has one, even
/// if that then fails, and else the CPU.
std::shared_ptr<backend::Backend> open_device(const std::string& name, int threads,
                                              const Reporter& reporter);

}  // namespace burnish::builder
