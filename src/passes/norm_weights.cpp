#include "passes/norm_weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "core/bands.h"
#include "core/tensor.h"
#include "ir/origin.h"
#include "passes/constants.h"

namespace burnish::passes {
namespace {

/// A mean of this many standard deviations may cost as much as one rounding of the result.
constexpr double kLargestMean = 256;

/// The greatest relative error of one rounding.
double rounding_of(DType dtype) { return dtype == DType::float16 ? 0x1p-11 : 0x1p-8; }

/// What folding made of one column.
struct Column {
  double bias = 0;
  double squares = 0;
  double squared_error = 0;
  double sum = 0;
};

/// The sum of `term` over whole groups of lanes, which lets it vectorize.
template <class Total, class Term>
double sum_of(int64_t count, const Term& term) {
  std::array<Total, kNormDepthMultiple> totals{};
  for (int64_t k = 0; k < count; k += kNormDepthMultiple) {
    for (int64_t lane = 0; lane < kNormDepthMultiple; ++lane) totals[lane] += term(k + lane);
  }
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

/// Rounds a few elements the other way, until the sum is as near zero as it gets. Each stays a
/// neighbour of its exact value. Large elements go first, which keeps the small ones' fine steps
/// for the end.
template <class Half>
void balance(std::span<const float> exact, Half* rounded, double rounding, Column& column) {
  const double typical = std::sqrt(column.squares / static_cast<double>(exact.size()));
  double& sum = column.sum;
  for (const double least : {typical / 2, typical / 16, typical / 128, 0.0}) {
    // Elements that are larger than this have steps that overshoot.
    double most = 2 * std::abs(sum) / rounding;
    for (size_t k = 0; k < exact.size() && most > 2 * least; ++k) {
      const double size = std::abs(exact[k]);
      if (size >= most || size < least) continue;
      const double now = static_cast<float>(rounded[k]);
      if (now == exact[k]) continue;
      Half other = rounded[k];
      other.bits += std::abs(now) < size ? 1 : -1;
      const double next = sum - now + static_cast<float>(other);
      if (std::abs(next) >= std::abs(sum)) continue;
      rounded[k] = other;
      sum = next;
      most = 2 * std::abs(sum) / rounding;
    }
  }
}

struct Folding {
  ir::WeightRef weights;
  Tensor scale;
  Tensor shift;
  bool center = false;

  /// Writes the result to `target`, if that is given, with each column contiguous.
  std::vector<Column> run(void* target) const {
    const Tensor given = ir::transposed(weights, {1, 0})->load();
    const int64_t depth = given.shape()[1];
    std::vector<Column> columns(given.shape()[0]);
    for_each_band(std::ssize(columns), depth, [&](int64_t first, int64_t count) {
      std::vector<float> scratch(3 * depth);
      for (int64_t i = first; i < first + count; ++i) {
        void* rounded = target != nullptr ? static_cast<Float16*>(target) + i * depth
                                          : static_cast<void*>(&scratch[2 * depth]);
        columns[i] = fold(given.data<Float16>() + i * depth, rounded, scratch.data());
      }
    });
    return columns;
  }

  Column fold(const void* given, void* rounded, float* scratch) const {
    const DType dtype = weights->dtype;
    const int64_t depth = scale.size();
    const float* scales = scale.data<float>();
    const float* shifts = shift.data<float>();
    float* exact = scratch;
    float* stored = scratch + depth;
    convert_elements(dtype, given, DType::float32, exact, depth);
    Column column{sum_of<float>(depth, [&](int64_t k) { return shifts[k] * exact[k]; })};
    const double total = sum_of<float>(depth, [&](int64_t k) { return scales[k] * exact[k]; });
    const auto mean = static_cast<float>(center ? total / static_cast<double>(depth) : 0);
    for (int64_t k = 0; k < depth; ++k) exact[k] = scales[k] * exact[k] - mean;
    convert_elements(DType::float32, exact, dtype, rounded, depth);
    convert_elements(dtype, rounded, DType::float32, stored, depth);
    column.squares = sum_of<float>(depth, [&](int64_t k) { return stored[k] * stored[k]; });
    column.squared_error = sum_of<float>(
        depth, [&](int64_t k) { return (stored[k] - exact[k]) * (stored[k] - exact[k]); });
    if (!center) return column;
    column.sum = sum_of<double>(depth, [&](int64_t k) { return stored[k]; });
    const std::span values(exact, depth);
    if (dtype == DType::float16) {
      balance(values, static_cast<Float16*>(rounded), rounding_of(dtype), column);
    } else {
      balance(values, static_cast<BFloat16*>(rounded), rounding_of(dtype), column);
    }
    return column;
  }
};

bool is_faithful(const std::vector<Column>& columns, double rounding) {
  double squares = 0;
  double leaks = 0;
  for (const Column& column : columns) {
    // Only values below the normal range lose more than a rounding.
    if (!std::isfinite(column.squares) || !fits(std::abs(column.bias), DType::float32) ||
        column.squared_error > rounding * rounding * column.squares) {
      return false;
    }
    squares += column.squares;
    leaks += column.sum * column.sum;
  }
  return kLargestMean * std::sqrt(leaks) <= rounding * std::sqrt(squares);
}

}  // namespace

std::optional<NormWeights> absorb_norm(const ir::WeightRef& weights, const Tensor& scale,
                                       const Tensor& shift, bool center) {
  const Folding folding{weights, scale, shift, center};
  // The matrix is made again when it is uploaded, so that the host holds only one at a time.
  const std::vector<Column> columns = folding.run(nullptr);
  if (!is_faithful(columns, rounding_of(weights->dtype))) return std::nullopt;
  const Tensor bias(DType::float32, {std::ssize(columns)});
  std::ranges::transform(columns, bias.data<float>(),
                         [](const Column& column) { return static_cast<float>(column.bias); });
  const Shape shape{weights->shape[1], weights->shape[0]};
  const auto recipe = [folding, shape] {
    Tensor result(folding.weights->dtype, shape);
    folding.run(result.data());
    return result;
  };
  const ir::WeightRef matrix =
      ir::derived_weight(center ? "scaled and centered" : "scaled",
                         {weights, ir::resident_weight(scale)}, weights->dtype, shape, recipe);
  return NormWeights{ir::transposed(matrix, {1, 0}), bias};
}

}  // namespace burnish::passes
