// Sizes that a model computes as tensors, and sizes that are 0.
#pragma once

#include <optional>

#include "ir/builder.h"

namespace burnish::ir {

/// The elements of a short list, as int64 scalars. Each is traced back through the arithmetic that
/// made the list, so one that follows from sizes alone is a formula even beside one that does not.
Values elements_of(Value list);

/// The formula for an integer scalar, if it is known without a read.
std::optional<Dim> formula_of(Value scalar);
/// A formula as an int64 scalar.
Value scalar_of(Builder& builder, Dim formula);

/// True only on proof.
bool never_negative(Value value);

/// Builder::read_size for an int64 scalar of either sign.
Dim read_integer(Value scalar, Dim typical = 0);

/// max(formula, 0), which is the formula itself if some tensor has that size.
Dim at_least_zero(Builder& builder, Dim formula);

/// The formula as it simplifies if each axis that has no profile is at least 1. Some rules that the
/// speed of ordinary models rests on need that; they leave a constraint, which refuses the rest.
Dim unless_empty(Dim formula);
/// Whether the formula is at least 0: by proof, as the size of a tensor, or by such a constraint.
bool assume_not_negative(Builder& builder, Dim formula);

}  // namespace burnish::ir
