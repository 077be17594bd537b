#pragma once

#include <memory>

#include "backend/backend.h"
#include "cpu/simd.h"

namespace burnish::cpu {

/// 0 threads means one for each usable core.
std::shared_ptr<backend::Backend> create_backend(int threads);
std::shared_ptr<backend::Backend> create_backend(int threads, const Simd& simd);

}  // namespace burnish::cpu
