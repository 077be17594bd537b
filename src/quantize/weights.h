// Rounding a layer's weights to codes.
#pragma once

#include <optional>
#include <vector>

#include "ir/quantized.h"

namespace burnish::quantize {

/// A layer's weights, whose output channels lie along `axis`.
struct LayerWeights {
  ir::WeightRef weights;
  int64_t axis = 0;
  int64_t groups = 1;
};

LayerWeights weights_of(const ir::Graph& graph, const ir::Node& layer);

struct Encoded {
  ir::CodedWeight weight;
  /// For each output channel, what rounding takes from its mean. It is empty without `means`.
  std::vector<float> shortfall;
};

/// Gives int8 or float8_e4m3fn with a scale for each output channel. For a matrix it also gives
/// uint4, with a scale and a zero point for each group of a column. It gives nothing if a weight is
/// not finite. `factors` multiply the weights of each input channel, and `means` are those of the
/// input before it is divided by them. Either may be empty.
std::optional<Encoded> encode_weights(const LayerWeights& layer, DType codes,
                                      const std::vector<float>& factors,
                                      const std::vector<float>& means);

/// Raises each input channel's entry of `peaks` to the largest magnitude among its weights.
void raise_to_peaks(const LayerWeights& layer, std::vector<float>& peaks);

}  // namespace burnish::quantize
