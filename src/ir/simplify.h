#pragma once

#include "ir/builder.h"

namespace burnish::ir {

/// A simpler value equal to the node, if one of the local identities applies.
std::optional<Value> simplify(const Op& op, const Type& type, const Values& operands);

}  // namespace burnish::ir
