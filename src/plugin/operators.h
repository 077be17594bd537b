// Adding plugins to the process, and their operators to a graph.
#pragma once

#include <string_view>

#include "burnish/plugin_abi.h"
#include "ir/builder.h"
#include "onnx/model.h"

namespace burnish::plugin {

/// Adds all of its operators or none. Adding the same plugin again does nothing.
void add(const BurnishPlugin& plugin);

/// Whether a plugin has `op`, which is "domain.Name" outside the default domain.
bool supplies(std::string_view op);

/// Emits a Custom for the node, and gives its outputs.
ir::Values lower(std::string_view op, const onnx::Node& node, const ir::Values& inputs,
                 ir::Builder& builder);

}  // namespace burnish::plugin
