#pragma once

#include <cstdint>

#include "onnx/model.h"

namespace burnish::onnx {

constexpr std::int64_t kMostNodes = 2'000'000;

/// Whether the model has more than kMostNodes once each call is replaced by its function. It takes
/// time in proportion to the file, however the calls multiply.
bool has_too_many_nodes(const Model& model);

}  // namespace burnish::onnx
