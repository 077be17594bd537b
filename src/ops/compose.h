// For operators that are defined through others, or whose schema changes without an opset.
#pragma once

#include <initializer_list>

#include "ops/onnx_node.h"

namespace burnish::ops {

/// The first output of a standard operator, in its form at opset 22.
Value apply_operator(std::string_view op, const Values& inputs, onnx::Attributes attributes = {});

/// Throws UnsupportedError for any attribute that is not listed, and for any input after the first
/// `inputs`. `later` names those.
void accept_only(const OnnxNode& node, std::initializer_list<std::string_view> attributes,
                 size_t inputs, std::initializer_list<std::string_view> later = {});
/// Throws UnsupportedError if the attribute is there and is not 0.
void refuse_flag(const OnnxNode& node, std::string_view name);

}  // namespace burnish::ops
