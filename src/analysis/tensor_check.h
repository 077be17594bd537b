// Holding one tensor against another.
#pragma once

#include "burnish/compare.h"

namespace burnish::analysis {

using Tensors = std::map<std::string, Tensor>;

struct Tolerance {
  double absolute = 0;
  double relative = 0;
  ErrorStatistic statistic = ErrorStatistic::elemwise;
};

Tolerance tolerance_for(const std::string& tensor, const CompareOptions& options);

/// Only the numbers of elements must be equal. Equal infinities, and two NaNs, match. `not_finite`
/// counts the elements that are NaN or infinite and do not match.
TensorComparison check_tensor(const Tensor& actual, const Tensor& expected,
                              const Tolerance& tolerance);

struct Magnitudes {
  std::size_t nans = 0;
  std::size_t infinities = 0;
  /// Of the finite elements.
  double largest = 0;
  double root_mean_square = 0;
};

Magnitudes magnitudes_of(const Tensor& tensor);

}  // namespace burnish::analysis
