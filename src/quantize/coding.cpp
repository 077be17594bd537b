#include "quantize/coding.h"

#include <algorithm>
#include <cmath>

#include "passes/constants.h"
#include "quantize/weights.h"

namespace burnish::quantize {
namespace {

using namespace ir;

bool is_never_negative(const Graph& graph, NodeId id, int reach = 8) {
  const Node& node = graph[id];
  if (const std::optional<double> value = passes::uniform_real(node)) return *value >= 0;
  if (node.is(Fn::relu) || node.is(Fn::sigmoid) || node.is<Softmax>()) return true;
  const auto holds = [&](NodeId each) {
    return reach > 0 && is_never_negative(graph, each, reach - 1);
  };
  if (node.is(Fn::max)) return std::ranges::any_of(node.inputs, holds);
  const bool keeps = node.is<Pool, Concat, Reshape, Transpose, Slice>() || node.is(Fn::min);
  return keeps && std::ranges::all_of(node.inputs, holds);
}

bool is_padded(const Node& layer) {
  const auto* conv = layer.as<Conv>();
  if (conv == nullptr) return false;
  const Dims none(conv->sliding.rank(), 0);
  return conv->sliding.before != none || conv->sliding.after != none;
}

float median_of(std::vector<float> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return std::max(*middle, std::ranges::max(values) * 0x1p-12F);
}

/// Moves a share of what sets a channel above the others, on a log scale, from the activations into
/// the weights. Channels below the median are left, as few samples say little about their ranges.
std::vector<float> smoothing_for(const Graph& graph, const CodedTensor& tensor,
                                 const std::vector<float>& channels) {
  // Batch norms leave an image's large channels with small weights, which have room to grow.
  const float share = feeds_only_matrices(graph, tensor) ? 0.5F : 0.75F;
  std::vector<float> peaks(channels.size(), tensor.layers.empty() ? 1 : 0);
  for (const NodeId layer : tensor.layers) raise_to_peaks(weights_of(graph, graph[layer]), peaks);
  const float usual_channel = median_of(channels);
  const float usual_peak = median_of(peaks);
  if (!std::isnormal(usual_channel) || !std::isnormal(usual_peak)) return {};
  std::vector<float> factors;
  for (size_t i = 0; i < channels.size(); ++i) {
    const float excess = std::max(channels[i] / usual_channel, 1.0F);
    const float even = std::pow(excess, share) * std::pow(usual_peak / peaks[i], 1 - share);
    factors.push_back(std::clamp(even, 1.0F, excess));
  }
  return factors;
}

}  // namespace

Coding choose_coding(const Graph& graph, NodeId id, const CodedTensor& tensor,
                     const TensorRange& range, Quantization quantization) {
  const float clip = 127 * range.scale;
  const std::optional<int64_t> axis = channel_axis(graph, id, tensor);
  const auto has_each = [&](const std::vector<float>& values) {
    return axis && !values.empty() && graph[id].type.shape[*axis] == std::ssize(values);
  };
  Coding coding{.channel_axis = axis.value_or(0)};
  if (has_each(range.means)) coding.means = range.means;
  if (quantization == Quantization::fp8) {
    // Room above costs a float nothing, and clipping would.
    const float most = range.low && range.high ? 2 * std::max(-*range.low, *range.high) : 8 * clip;
    coding.dtype = DType::float8_e4m3fn;
    coding.scale = std::max(most, clip) / 448;
    return coding;
  }
  float below = range.low ? std::max(-*range.low, 0.0F) : is_never_negative(graph, id) ? 0 : clip;
  float above = std::max(range.high.value_or(clip), 0.0F);
  // The parts of a concat write their own codes only if they have one scale.
  if (has_each(range.channels) && joined_parts(graph, id).empty())
    coding.smoothing = smoothing_for(graph, tensor, range.channels);
  for (float* side : {&below, &above}) {
    float most = coding.smoothing.empty() ? clip : 0;
    for (size_t i = 0; i < coding.smoothing.size(); ++i)
      most = std::max(most, std::min(range.channels[i], *side) / coding.smoothing[i]);
    *side = std::min(*side, most);
  }
  if (!std::isnormal(below + above)) below = above = clip;
  // Padding with a zero point would take a copy.
  const bool padded =
      std::ranges::any_of(tensor.layers, [&](NodeId layer) { return is_padded(graph[layer]); });
  if (below == 0) {
    coding.dtype = DType::uint8;
    coding.scale = above / 255;
  } else if (padded || std::min(below, above) > 0.9F * std::max(below, above)) {
    coding.scale = std::max(below, above) / 127;
  } else {
    coding.scale = (below + above) / 255;
    coding.zero = static_cast<int>(std::lround(below / coding.scale)) - 128;
  }
  return coding;
}

}  // namespace burnish::quantize
