// Graph text for quantized layers. Scales are powers of two, so that integer layers have one right
// answer, whatever the order of their arithmetic.
#pragma once

#include <string>

#include "burnish/tensor.h"

namespace burnish::testing {

/// Lines that define `name` as constant codes of this type, dequantized to `real`. `layout` is the
/// shape of the scales.
std::string coded_weights(const std::string& name, const std::string& codes, const Shape& shape,
                          const Shape& layout, const std::string& real = "f32",
                          bool has_zero = false, int64_t block = 1);

/// Lines that define `name` as `source` through Quantize and Dequantize, and `name`_codes.
std::string through_codes(const std::string& name, const std::string& source, size_t rank,
                          const std::string& codes, double scale, int zero = 0,
                          const std::string& real = "f32");

/// A layer from codes to codes, with a bias and a residual. Float codes give f16 instead.
std::string coded_dense(const std::string& codes, const std::string& rows, int64_t depth,
                        int64_t columns, int zero = 0);
/// `x` and `window` are as in graph text.
std::string coded_conv(const std::string& codes, const std::string& x, const Shape& filters,
                       const std::string& window, int zero = 0);

/// 16-bit activations times coded weights. A `block` of 0 gives one scale to each column.
std::string packed_dense(const std::string& real, const std::string& codes, const std::string& rows,
                         int64_t depth, int64_t columns, int64_t block, bool has_zero);

}  // namespace burnish::testing
