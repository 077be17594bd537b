#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"
#include "onnx/model.h"

namespace burnish::ops {

/// The operator table knows the forms that operators have had since this opset.
constexpr int64_t kOldestTableOpset = 7;

/// Restates a node of an older opset, and its inputs, in the oldest form that the table knows.
/// Throws UnsupportedError for the few forms that meant something else.
void upgrade(onnx::Node& node, std::vector<std::optional<ir::Value>>& inputs, int64_t opset);

}  // namespace burnish::ops
