// What is kept of the values that a tensor has taken.
#pragma once

#include <cstdint>
#include <vector>

#include "burnish/calibration.h"

namespace burnish::quantize {

class Histogram {
 public:
  /// With `by_channel` it also keeps the largest magnitude at each position of the last axis.
  Histogram(const Tensor& values, bool by_channel);

  void merge(const Histogram& other);
  bool is_finite() const;
  TensorRange range(const CalibrationOptions& options) const;

 private:
  float peak() const;
  float least_error_clip() const;
  float percentile_clip(double percentile) const;
  float entropy_clip() const;

  /// By the leading bits of the magnitude, so that the bins need not change as the range grows.
  std::vector<std::uint64_t> counts_;
  float low_ = 0;
  float high_ = 0;
  std::vector<float> channels_;
};

}  // namespace burnish::quantize
