// What is kept of the values that a tensor has taken.
#pragma once

#include <cstdint>
#include <vector>

#include "burnish/calibration.h"

namespace burnish::quantize {

class Histogram {
 public:
  /// What the last axis holds. Channels get statistics of their own.
  enum class Last : std::uint8_t { anything, image_channels, matrix_channels };

  Histogram(const Tensor& values, Last last);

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
  Last last_;
  std::vector<float> channels_;
  std::vector<double> sums_;
  double rows_ = 0;
};

}  // namespace burnish::quantize
