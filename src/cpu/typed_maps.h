// Plain loops for the common functions that have no vector form: integer arithmetic and casts.
#pragma once

#include <span>

#include "cpu/simd.h"
#include "ir/scalar_function.h"

namespace burnish::cpu {

/// One function applied to a block of registers, which hold their types as bytecode.h describes.
struct BlockMap {
  ir::Fn fn = ir::Fn::cast;
  DType from = DType::float32;  ///< The type of the last operand.
  DType to = DType::float32;
  std::span<const Plane> operands;
  int64_t rows = 0;
  int64_t columns = 0;
  void* target = nullptr;  ///< Dense.
};

/// Gives what ir::apply does. Returns false, and does nothing, if there is no loop for the
/// function.
bool run_typed(const BlockMap& map);

}  // namespace burnish::cpu
