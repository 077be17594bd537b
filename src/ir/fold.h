#pragma once

#include "ir/builder.h"

namespace burnish::ir {

/// The result of a node whose operands are known at build time, as numbers or as size formulas.
/// A large result is a recipe. One that would outgrow its operands is not folded.
std::optional<Value> fold(Builder& builder, const Op& op, const Type& type, const Values& operands);

}  // namespace burnish::ir
