#include <cmath>

#include "burnish/tensor_file.h"
#include "core/fail.h"
#include "core/narrow.h"
#include "core/tensor.h"

namespace burnish {
namespace {

bool holds_reals(DType dtype) { return is_float(dtype) || is_narrow_float(dtype); }

/// A long double holds every value of every type exactly.
std::vector<long double> exact_values(const Tensor& tensor, int64_t first, int64_t count) {
  const DType dtype = tensor.dtype();
  const Tensor part(dtype, {count}, tensor.data<char>() + first * size_of(dtype), nullptr);
  const auto as = [&]<class T>(DType wide, T /*element*/) {
    const Tensor values = part.converted(wide);
    return std::vector<long double>(values.data<T>(), values.data<T>() + count);
  };
  if (holds_reals(dtype)) return as(DType::float64, double{});
  return dtype == DType::uint64 ? as(dtype, std::uint64_t{}) : as(DType::int64, int64_t{});
}

}  // namespace

Tensor convert_harmlessly(const Tensor& tensor, DType dtype) {
  constexpr int64_t kAtOnce = 4096;
  Tensor result = tensor.converted(dtype);
  if (dtype == tensor.dtype()) return result;
  const bool may_round = holds_reals(tensor.dtype()) && holds_reals(dtype);
  for (int64_t first = 0; first < tensor.size(); first += kAtOnce) {
    const int64_t count = std::min(kAtOnce, tensor.size() - first);
    const std::vector<long double> before = exact_values(tensor, first, count);
    const std::vector<long double> after = exact_values(result, first, count);
    for (int64_t i = 0; i < count; ++i) {
      const bool same = before[i] == after[i] || (std::isnan(before[i]) && std::isnan(after[i]));
      // The narrowest types saturate where others overflow.
      const bool near = std::abs(after[i] - before[i]) <= std::max(std::abs(after[i]) / 2, 1.0L);
      if (same || (may_round && std::isfinite(after[i]) && near)) continue;
      fail("it is {}, and its element {}, which is {}, does not fit {}; convert it yourself",
           to_string(tensor.dtype()), first + i, static_cast<double>(before[i]), to_string(dtype));
    }
  }
  return result;
}

}  // namespace burnish
