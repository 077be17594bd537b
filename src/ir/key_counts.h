// An Attention's key counts, for the forms of attention that are spelled out as products.
#pragma once

#include "ir/builder.h"

namespace burnish::ir {

/// Sets [batch, heads, queries, keys] to `fill` wherever the query does not count the key.
Value mask_scores(Value scores, Value counts, double fill);

/// Clears the rows of [batch, heads, keys, width] that no query counts, which may hold NaN.
Value mask_values(Value values, Value counts);

}  // namespace burnish::ir
