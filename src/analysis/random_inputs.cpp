// Inputs as Polygraphy makes them, which is with NumPy's legacy RandomState.
#include <bit>
#include <cmath>
#include <random>

#include "analysis/rig.h"
#include "api/access.h"
#include "builder/pipeline.h"
#include "burnish/compare.h"
#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"

namespace burnish {
namespace {

Tensor uniform_reals(std::mt19937& random, const Shape& shape, double low, double high) {
  const Tensor values(DType::float64, shape);
  for (int64_t i = 0; i < values.size(); ++i) {
    const auto top = static_cast<double>(random() >> 5U);
    const auto rest = static_cast<double>(random() >> 6U);
    values.data<double>()[i] = (top * 0x1p26 + rest) * 0x1p-53 * (high - low) + low;
  }
  return values;
}

/// Draws are masked, and repeated until they fit. Small types share each 32 random bits.
Tensor uniform_integers(std::mt19937& random, DType dtype, const Shape& shape, int64_t low,
                        int64_t high) {
  const std::uint64_t span = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low);
  const std::uint64_t mask = span == 0 ? 0 : ~std::uint64_t{0} >> std::countl_zero(span);
  const size_t width = dtype == DType::boolean ? 1 : 8 * std::min<size_t>(size_of(dtype), 4);
  std::uint64_t held = 0;
  size_t left = 0;
  const auto draw = [&]() -> std::uint64_t {
    if (span >> 32U != 0) {
      const std::uint64_t top = random();
      return top << 32U | random();
    }
    held = left == 0 ? random() : held >> width;
    left = (left == 0 ? 32 : left) - width;
    return held;
  };
  const Tensor values(DType::int64, shape);
  for (int64_t i = 0; i < values.size(); ++i) {
    std::uint64_t offset = span == 0 ? 0 : draw() & mask;
    while (offset > span) offset = draw() & mask;
    values.data<int64_t>()[i] = static_cast<int64_t>(static_cast<std::uint64_t>(low) + offset);
  }
  return values;
}

Tensor uniform(std::mt19937& random, DType dtype, const Shape& shape, double low, double high) {
  if (!(low <= high) || !std::isfinite(high - low))
    fail("the range is [{}, {}]; give two finite numbers, the lower first", low, high);
  if (is_float(dtype) || is_narrow_float(dtype))
    return uniform_reals(random, shape, low, high).converted(dtype);
  const auto in_type = [&](double bound) {
    const int64_t whole = dtype == DType::boolean ? int64_t{bound != 0} : convert<int64_t>(bound);
    if (cast_scalar({.integer = whole}, DType::int64, dtype).integer != whole)
      fail("it is {}, which cannot hold {}; give it a range of its own", to_string(dtype), bound);
    return whole;
  };
  const auto [least, most] = std::minmax({in_type(low), in_type(high)});
  return uniform_integers(random, dtype, shape, least, most).converted(dtype);
}

}  // namespace

TensorSets random_inputs(const Engine& engine, const RandomInputOptions& options) {
  const runtime::Module& module = ApiAccess::model(engine)->module;
  const std::map<std::string, Shape> shapes =
      analysis::input_shapes(module, {.shapes = options.shapes});
  for (const auto& entry : options.ranges) {
    if (entry.first.empty() || shapes.contains(entry.first)) continue;
    fail("a range names \"{}\", which is no input; the inputs are {}", entry.first,
         quoted_list(runtime::names_of(module.inputs)));
  }
  TensorSets sets(options.iterations);
  for (size_t run = 0; run < sets.size(); ++run) {
    std::mt19937 random(options.seed + run);
    for (const runtime::Port& port : module.inputs) {
      const auto given = options.ranges.find(options.ranges.contains(port.name) ? port.name : "");
      const std::pair range = given == options.ranges.end() ? std::pair(0.0, 1.0) : given->second;
      sets[run][port.name] = with_location(fmt::format("input \"{}\"", port.name), [&] {
        return uniform(random, port.type.dtype, shapes.at(port.name), range.first, range.second);
      });
    }
  }
  return sets;
}

}  // namespace burnish
