#include "ir/key_counts.h"

#include "ir/functions.h"

namespace burnish::ir {

Value mask_scores(Value scores, Value counts, double fill) {
  const Value limit = reshape(counts, {counts.shape()[0], 1, counts.shape()[1], 1});
  return select(less(iota(*scores.builder, scores.shape()[3]), limit), scores,
                scores.builder->scalar(fill, scores.dtype()));
}

Value mask_values(Value values, Value counts) {
  const Value key = along_axis(iota(*values.builder, values.shape()[2]), 2, 4);
  const Value limit = reshape(reduce(Reduction::max, counts, {1}), {counts.shape()[0], 1, 1, 1});
  return select(less(key, limit), values, values.builder->scalar(0, values.dtype()));
}

}  // namespace burnish::ir
