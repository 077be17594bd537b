#pragma once

#include "onnx/model.h"

namespace burnish::onnx {

/// ONNX's number for the type, or 0 if it has none.
inline std::int64_t code_of(DType dtype) {
  constexpr std::int64_t kCodes = 64;
  for (std::int64_t code = 1; code < kCodes; ++code) {
    if (dtype_from_code(code) == dtype) return code;
  }
  return 0;
}

}  // namespace burnish::onnx
