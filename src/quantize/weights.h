// Rounding a layer's weights to codes.
#pragma once

#include <optional>
#include <vector>

#include "ir/quantized.h"

namespace burnish::quantize {

/// Gives int8 or float8_e4m3fn with a scale for each output channel, which lie along `axis`. For a
/// matrix it also gives uint4, with a scale and a zero point for each group of a column. Each row
/// of a matrix is first multiplied by its entry of `factors`, if there are any. It gives nothing if
/// a weight is not finite.
std::optional<ir::CodedWeight> encode_weights(const ir::WeightRef& weights, int64_t axis,
                                              DType codes, const std::vector<float>& factors = {});

/// Raises each entry of `peaks` to the largest magnitude in that row of the matrix.
void raise_to_row_peaks(const ir::WeightRef& matrix, std::vector<float>& peaks);

}  // namespace burnish::quantize
