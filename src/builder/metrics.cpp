#include <algorithm>

#include "burnish/optimize.h"
#include "core/fail.h"
#include "core/tensor.h"

namespace burnish {
namespace {

using Outputs = std::map<std::string, Tensor>;

double largest_error(const Outputs& outputs, const Outputs& reference) {
  double largest = 0;
  for (const auto& [name, expected] : reference) {
    const Tensor& actual = outputs.at(name);
    const double error =
        actual.shape() == expected.shape() ? relative_error(actual, expected) : INFINITY;
    largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  }
  return largest;
}

double changed_share(const Tensor& actual, const Tensor& expected) {
  if (actual.shape() != expected.shape()) return 1;
  const Tensor given = actual.converted(DType::float32);
  const Tensor wanted = expected.converted(DType::float32);
  const int64_t length = expected.shape().back();
  double changed = 0;
  for (int64_t at = 0; at < expected.size(); at += length) {
    const float* a = given.data<float>() + at;
    const float* b = wanted.data<float>() + at;
    if (std::any_of(a, a + length, [](float x) { return std::isnan(x); }) ||
        std::max_element(a, a + length) - a != std::max_element(b, b + length) - b) {
      ++changed;
    }
  }
  return changed * static_cast<double>(length) / static_cast<double>(expected.size());
}

double largest_changed_share(const Outputs& outputs, const Outputs& reference) {
  double largest = -1;
  for (const auto& [name, expected] : reference) {
    if (is_float(expected.dtype()) && expected.size() > 0 && !expected.shape().empty() &&
        expected.shape().back() > 1)
      largest = std::max(largest, changed_share(outputs.at(name), expected));
  }
  if (largest < 0) fail("the metric top1 needs an output with a row of scores; use relative_error");
  return largest;
}

}  // namespace

Metric named_metric(const std::string& name) {
  if (name == "relative_error") return largest_error;
  if (name == "top1") return largest_changed_share;
  fail("\"{}\" is not a metric; use relative_error or top1", name);
}

}  // namespace burnish
