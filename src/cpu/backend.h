#pragma once

#include <memory>

#include "backend/backend.h"

namespace burnish::cpu {

/// 0 threads means one for each usable core.
std::shared_ptr<backend::Backend> create_backend(int threads);

}  // namespace burnish::cpu
