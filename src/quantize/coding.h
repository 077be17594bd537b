// From a tensor's range to its scale and zero point.
#pragma once

#include <vector>

#include "burnish/options.h"
#include "quantize/plan.h"

namespace burnish::quantize {

struct Coding {
  DType dtype = DType::int8;
  float scale = 1;
  int zero = 0;
  /// If not empty, each channel is divided by its entry, and the layers' weights are multiplied.
  std::vector<float> smoothing{};
  /// Of each channel, if they are known.
  std::vector<float> means{};
  int64_t channel_axis = 0;
};

Coding choose_coding(const ir::Graph& graph, ir::NodeId id, const CodedTensor& tensor,
                     const TensorRange& range, Quantization quantization);

}  // namespace burnish::quantize
