#include "analysis/tensor_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/fail.h"
#include "core/tensor.h"

namespace burnish {

ErrorStatistic parse_error_statistic(std::string_view name) {
  constexpr std::array kNames{"elemwise", "max", "mean", "median"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end())
    fail("\"{}\" is not a statistic; use one of {}", name, fmt::join(kNames, ", "));
  return static_cast<ErrorStatistic>(found - kNames.begin());
}

namespace analysis {
namespace {

/// The elements as doubles, a part at a time.
class Reals {
 public:
  explicit Reals(const Tensor& tensor) : tensor_(tensor) {}

  /// Positions must be asked for in order.
  double operator[](int64_t position) {
    if (position % kPart == 0) {
      convert_elements(tensor_.dtype(), tensor_.data<char>() + position * size_of(tensor_.dtype()),
                       DType::float64, part_.data(), std::min(kPart, tensor_.size() - position));
    }
    return part_[position % kPart];
  }

 private:
  static constexpr int64_t kPart = 1024;
  const Tensor& tensor_;
  std::array<double, kPart> part_{};
};

double statistic_of(std::vector<double>& errors, ErrorStatistic statistic) {
  if (errors.empty()) return 0;
  if (statistic == ErrorStatistic::mean)
    return std::reduce(errors.begin(), errors.end()) / static_cast<double>(errors.size());
  std::ranges::sort(errors);
  return (errors[(errors.size() - 1) / 2] + errors[errors.size() / 2]) / 2;
}

bool is_wide_integer(DType dtype) { return dtype == DType::int64 || dtype == DType::uint64; }

}  // namespace

Tolerance tolerance_for(const std::string& tensor, const CompareOptions& options) {
  const auto pick = [&](const std::map<std::string, double>& given) {
    constexpr double kDefault = 1e-5;
    const auto found = given.find(given.contains(tensor) ? tensor : "");
    return found == given.end() ? kDefault : found->second;
  };
  return {pick(options.atol), pick(options.rtol), options.statistic};
}

TensorComparison check_tensor(const Tensor& actual, const Tensor& expected,
                              const Tolerance& tolerance) {
  using enum ErrorStatistic;
  TensorComparison result{.elements = static_cast<size_t>(actual.size())};
  if (actual.size() != expected.size()) {
    result.failure = fmt::format("it is {}, and the reference is {}", to_string(actual.shape()),
                                 to_string(expected.shape()));
    result.relative_l2 = INFINITY;
    return result;
  }
  const bool keeps_errors = tolerance.statistic == mean || tolerance.statistic == median;
  const bool are_integers = is_wide_integer(actual.dtype()) && actual.dtype() == expected.dtype();
  std::array<std::vector<double>, 2> errors;
  double squared_error = 0;
  double squared_norm = 0;
  size_t lost_infinities = 0;
  Reals ours(actual);
  Reals theirs(expected);
  for (int64_t i = 0; i < actual.size(); ++i) {
    const double a = ours[i];
    const double b = theirs[i];
    if (!std::isfinite(a) || !std::isfinite(b)) {
      if (a != b && !(std::isnan(a) && std::isnan(b)))
        ++(std::isfinite(a) ? lost_infinities : result.not_finite);
      continue;
    }
    double absolute = std::abs(a - b);
    // A double cannot tell large integers apart.
    if (are_integers && a == b)
      absolute = std::abs(static_cast<double>(static_cast<int64_t>(
          actual.data<std::uint64_t>()[i] - expected.data<std::uint64_t>()[i])));
    const double relative = absolute / std::max(std::abs(b), 0x1p-52);
    result.mismatches += absolute > tolerance.absolute && relative > tolerance.relative ? 1 : 0;
    result.max_absolute = std::max(result.max_absolute, absolute);
    result.max_relative = std::max(result.max_relative, relative);
    squared_error += absolute * absolute;
    squared_norm += b * b;
    if (keeps_errors) {
      errors[0].push_back(absolute);
      errors[1].push_back(relative);
    }
  }
  result.relative_l2 = squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
  result.mismatches += result.not_finite + lost_infinities;
  const double absolute =
      keeps_errors ? statistic_of(errors[0], tolerance.statistic) : result.max_absolute;
  const double relative =
      keeps_errors ? statistic_of(errors[1], tolerance.statistic) : result.max_relative;
  if (result.not_finite > 0) {
    result.failure =
        fmt::format("{} of {} elements are NaN or infinite", result.not_finite, result.elements);
  } else if (lost_infinities > 0) {
    result.failure = fmt::format("{} of {} elements are finite, and the reference's are not",
                                 lost_infinities, result.elements);
  } else if (tolerance.statistic == elemwise && result.mismatches > 0) {
    result.failure = fmt::format("{} of {} elements are off, by up to {:.3g}", result.mismatches,
                                 result.elements, absolute);
  } else if (tolerance.statistic != elemwise && absolute > tolerance.absolute &&
             relative > tolerance.relative) {
    result.failure = fmt::format("its {} error is {:.3g}, or {:.3g} of the reference",
                                 tolerance.statistic == max    ? "largest"
                                 : tolerance.statistic == mean ? "mean"
                                                               : "median",
                                 absolute, relative);
  }
  return result;
}

Magnitudes magnitudes_of(const Tensor& tensor) {
  Magnitudes found;
  Reals values(tensor);
  double squares = 0;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const double value = values[i];
    if (std::isfinite(value)) {
      found.largest = std::max(found.largest, std::abs(value));
      squares += value * value;
    } else {
      ++(std::isnan(value) ? found.nans : found.infinities);
    }
  }
  found.root_mean_square =
      std::sqrt(squares / static_cast<double>(std::max<int64_t>(tensor.size(), 1)));
  return found;
}

}  // namespace analysis
}  // namespace burnish
