#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "burnish/tensor.h"

namespace burnish::ir {

struct Origin;

/// A constant tensor: either memory that exists, or a recipe that is run each time the values are
/// needed. Recipes let a model be folded, cast and merged without a second copy of it.
struct Weight {
  DType dtype = DType::float32;
  Shape shape;
  std::optional<Tensor> resident;
  std::function<Tensor()> recipe;
  /// How many recipes one `load` runs.
  int steps = 0;
  /// Where its elements lie already, if that is known.
  std::shared_ptr<const Origin> origin;

  Tensor load() const { return resident ? *resident : recipe(); }
};

using WeightRef = std::shared_ptr<const Weight>;

inline WeightRef resident_weight(const Tensor& tensor) {
  return std::make_shared<Weight>(Weight{tensor.dtype(), tensor.shape(), tensor, {}, 0});
}

inline WeightRef lazy_weight(DType dtype, Shape shape, std::function<Tensor()> recipe,
                             int steps = 1) {
  return std::make_shared<Weight>(Weight{dtype, std::move(shape), {}, std::move(recipe), steps});
}

}  // namespace burnish::ir
