#include "coded_text.h"

#include <fmt/format.h>

#include <cmath>
#include <random>

#include "core/narrow.h"
#include "core/tensor.h"

namespace burnish::testing {
namespace {

/// Graph text repeats a list of values. This many fit no tile's size.
constexpr int kValues = 1009;

std::string constant(const std::string& name, const std::string& type, const Shape& shape, int low,
                     int high, bool as_powers = false) {
  std::mt19937 random(name.size() + element_count(shape));
  std::vector<double> values(std::min<int64_t>(kValues, element_count(shape)));
  for (double& value : values) {
    const int number = low + static_cast<int>(random() % (high - low + 1));
    value = as_powers ? std::ldexp(1.0, number) : number;
  }
  return fmt::format("{} = constant {}[{}] values=[{}]\n", name, type, fmt::join(shape, ","),
                     fmt::join(values, ","));
}

bool is_fp8(const std::string& codes) { return codes == "f8e4m3"; }

/// From `x`, which has this rank, to the return.
std::string coded_layer(const std::string& codes, int zero, const std::string& weights,
                        const std::string& product, const Shape& channels,
                        const std::string& more) {
  const std::string real = is_fp8(codes) ? "f16" : "f32";
  const std::string text = through_codes("a", "x", channels.size(), codes, 0x1p-7, zero, real) +
                           weights +
                           fmt::format("p = {}\nb = constant {}[{}]\ns = add p b\n{}", product,
                                       real, fmt::join(channels, ","), more);
  if (is_fp8(codes)) return text + "return y";
  return text + through_codes("z", "y", channels.size(), codes, 0x1p-3, zero) + "return z_codes";
}

}  // namespace

std::string coded_weights(const std::string& name, const std::string& codes, const Shape& shape,
                          const Shape& layout, const std::string& real, bool has_zero,
                          int64_t block) {
  const FiniteRange range = finite_range(parse_dtype(codes));
  const auto low = static_cast<int>(std::max(range.low, -128.0));
  const auto high = static_cast<int>(std::min(range.high, is_fp8(codes) ? 128.0 : 255.0));
  return constant(name + "_codes", codes, shape, low, high) +
         constant(name + "_scale", "f32", layout, -9, -7, true) +
         constant(name + "_zero", codes, layout, low, high) +
         fmt::format("{0} = dequantize {0}_codes {0}_scale{1} dtype={2} block={3}\n", name,
                     has_zero ? " " + name + "_zero" : "", real, block);
}

std::string through_codes(const std::string& name, const std::string& source, size_t rank,
                          const std::string& codes, double scale, int zero,
                          const std::string& real) {
  return fmt::format(
      "{0}_scale = constant f32[{1}] values=[{2}]\n{0}_zero = constant {3}[{1}] values=[{4}]\n"
      "{0}_codes = quantize {5} {0}_scale{6} dtype={3}\n{0} = dequantize {0}_codes {0}_scale{6} "
      "dtype={7}\n",
      name, fmt::join(Shape(rank, 1), ","), scale, codes, zero, source,
      zero != 0 ? " " + name + "_zero" : "", real);
}

std::string coded_dense(const std::string& codes, const std::string& rows, int64_t depth,
                        int64_t columns, int zero) {
  const std::string real = is_fp8(codes) ? "f16" : "f32";
  return fmt::format("x = input f32[{0},{1}]\nr = input f32[{0},{2}]\n", rows, depth, columns) +
         through_codes("residual", "r", 2, codes, 0x1p-6, zero, real) +
         coded_layer(
             codes, zero,
             coded_weights("w", is_fp8(codes) ? codes : "i8", {depth, columns}, {1, columns}, real),
             "matmul a w", {1, columns}, "y = add s residual\n");
}

std::string coded_conv(const std::string& codes, const std::string& x, const Shape& filters,
                       const std::string& window, int zero) {
  Shape layout(filters.size(), 1);
  Shape channels = layout;
  layout[0] = channels[1] = filters[0];
  const std::string weights = coded_weights("w", is_fp8(codes) ? codes : "i8", filters, layout,
                                            is_fp8(codes) ? "f16" : "f32");
  return fmt::format("x = input f32[{}]\n", x) +
         coded_layer(codes, zero, weights, "conv a w " + window, channels, "y = relu s\n");
}

std::string packed_dense(const std::string& real, const std::string& codes, const std::string& rows,
                         int64_t depth, int64_t columns, int64_t block, bool has_zero) {
  const Shape layout{block == 0 ? 1 : ceil_div(depth, block), columns};
  return fmt::format("x = input {0}[{1},{2}]\nb = constant {0}[1,{3}]\n", real, rows, depth,
                     columns) +
         coded_weights("w", codes, {depth, columns}, layout, real, has_zero,
                       std::max<int64_t>(block, 1)) +
         "p = matmul x w\ny = add p b\nreturn y";
}

}  // namespace burnish::testing
