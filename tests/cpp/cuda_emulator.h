#pragma once

#include <memory>

#include "backend/backend.h"

namespace burnish::testing {

/// A backend that compiles the generated CUDA source of an sm_86 card for the host, and runs each
/// block's threads as fibers. It checks the source and its indexing; only a GPU shows races.
std::shared_ptr<backend::Backend> create_emulated_cuda();

}  // namespace burnish::testing
