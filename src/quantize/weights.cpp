#include "quantize/weights.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <numeric>
#include <span>

#include "core/bands.h"
#include "core/narrow.h"
#include "core/saturate.h"
#include "core/tensor.h"
#include "ir/origin.h"
#include "passes/constants.h"

namespace burnish::quantize {
namespace {

using ir::WeightRef;
using Line = std::span<float>;

constexpr int64_t kGroup = 64;
/// Sums and extremes are kept apart for this many elements, which lets their loops vectorize.
constexpr size_t kLanes = 8;

/// Calls `work(channel, its weights)`. Weights that lie somewhere, as on a GPU, are fetched in
/// bands.
template <class Work>
void for_each_channel(WeightRef lines, const Work& work) {
  constexpr int64_t kFetchesTogether = 16;
  if (!ir::locate(lines)) lines = ir::resident_weight(lines->load());
  const Shape& shape = lines->shape;
  const int64_t length = element_count(shape) / shape[0];
  for_each_band(shape[0], length / kFetchesTogether, [&](int64_t first, int64_t count) {
    ir::Slice band{Dims(shape.size(), 0), Shape(shape.size(), 1), ir::to_dims(shape)};
    band.start[0] = first;
    band.shape[0] = count;
    const Tensor given = ir::folded_weight(band, {lines})->load();
    std::vector<float> line(length);
    for (int64_t i = 0; i < count; ++i) {
      convert_elements(given.dtype(), given.data<char>() + i * length * size_of(given.dtype()),
                       DType::float32, line.data(), length);
      work(first + i, Line(line));
    }
  });
}

/// Infinite or NaN if any element is.
float peak_of(Line line) {
  // Without their signs, floats are ordered as their bits are.
  std::int32_t largest = 0;
  for (const float value : line)
    largest = std::max(largest, std::bit_cast<std::int32_t>(std::abs(value)));
  return std::bit_cast<float>(largest);
}

struct Grid {
  float scale = 1;
  float zero = 0;

  float code(float value) const {
    const float shifted = round_small(value * (1 / scale)) + zero;
    const float raised = shifted < 0 ? 0 : shifted;
    return raised > 15 ? 15 : raised;
  }
};

/// Of a few grids of 16 steps that clip more and more, the one with the least squared error. The
/// group's length is a multiple of kLanes.
Grid best_grid(Line group) {
  std::array<float, kLanes> lows{};
  std::array<float, kLanes> highs{};
  for (size_t at = 0; at < group.size(); at += kLanes) {
    for (size_t i = 0; i < kLanes; ++i) {
      lows[i] = group[at + i] < lows[i] ? group[at + i] : lows[i];
      highs[i] = group[at + i] > highs[i] ? group[at + i] : highs[i];
    }
  }
  const float low = std::ranges::min(lows);
  const float span = std::ranges::max(highs) - low;
  Grid best;
  float least = INFINITY;
  for (const float share : {1.0F, 0.96F, 0.92F, 0.88F}) {
    // Both 16-bit floats hold such a scale exactly.
    const auto scale = static_cast<float>(BFloat16(span * share / 15));
    if (!std::isnormal(scale)) continue;
    const Grid grid{scale, round_small(-low / span * 15)};
    std::array<float, kLanes> errors{};
    for (size_t at = 0; at < group.size(); at += kLanes) {
      for (size_t i = 0; i < kLanes; ++i) {
        const float miss = (grid.code(group[at + i]) - grid.zero) * scale - group[at + i];
        errors[i] += miss * miss;
      }
    }
    if (const float error = std::accumulate(errors.begin(), errors.end(), 0.0F); error < least) {
      least = error;
      best = grid;
    }
  }
  return least == INFINITY ? Grid{0x1p-14F, 0} : best;
}

void encode_groups(Line line, std::uint8_t* codes, float* scales, std::uint8_t* zeros) {
  for (size_t at = 0; at < line.size(); at += kGroup) {
    const Line group = line.subspan(at, std::min<size_t>(kGroup, line.size() - at));
    const Grid grid = best_grid(group);
    *scales++ = grid.scale;
    *zeros++ = static_cast<std::uint8_t>(grid.zero);
    std::ranges::transform(group, codes + at,
                           [grid](float value) { return static_cast<int>(grid.code(value)); });
  }
}

/// With the output channels first, and back again.
WeightRef turned(const LayerWeights& layer, const WeightRef& each) {
  return layer.axis == 0 ? each : ir::transposed(each, {1, 0});
}

/// Calls `visit(position in the line, its input channel)` for the line of one output channel.
template <class Visit>
void for_each_input(const LayerWeights& layer, const Shape& lines, int64_t output,
                    const Visit& visit) {
  const int64_t first = output / (lines[0] / layer.groups) * lines[1];
  const int64_t taps = element_count(lines) / lines[0] / lines[1];
  for (int64_t channel = 0; channel < lines[1]; ++channel) {
    for (int64_t tap = 0; tap < taps; ++tap) visit(channel * taps + tap, first + channel);
  }
}

}  // namespace

std::optional<Encoded> encode_weights(const LayerWeights& layer, DType codes,
                                      const std::vector<float>& factors,
                                      const std::vector<float>& means) {
  const WeightRef lines = turned(layer, layer.weights);
  const int64_t length = element_count(lines->shape) / lines->shape[0];
  const bool grouped = codes == DType::uint4;
  Shape layout(lines->shape.size(), 1);
  layout[0] = lines->shape[0];
  if (grouped) layout[1] = ceil_div(length, kGroup);
  const Tensor result(codes, lines->shape);
  const Tensor scales(DType::float32, layout);
  const Tensor zeros(codes, layout);
  const auto largest = static_cast<float>(finite_range(codes).high);
  std::vector<float> shortfall(means.empty() ? 0 : lines->shape[0]);
  std::atomic<bool> finite = true;
  for_each_channel(lines, [&](int64_t channel, Line line) {
    if (!factors.empty())
      for_each_input(layer, lines->shape, channel,
                     [&](int64_t at, int64_t input) { line[at] *= factors[input]; });
    const float peak = peak_of(line);
    std::uint8_t* target = result.data<std::uint8_t>() + channel * length;
    if (!std::isfinite(peak)) {
      finite = false;
    } else if (grouped) {
      encode_groups(line, target, scales.data<float>() + channel * layout[1],
                    zeros.data<std::uint8_t>() + channel * layout[1]);
    } else {
      const float scale = std::max(peak / largest, std::numeric_limits<float>::min());
      scales.data<float>()[channel] = scale;
      for (float& value : line) value /= scale;
      saturate_elements(line.data(), codes, target, length);
      if (means.empty()) return;
      const Tensor rounded = Tensor(codes, {length}, target, nullptr).converted(DType::float32);
      double lost = 0;
      for_each_input(layer, lines->shape, channel, [&](int64_t at, int64_t input) {
        lost += (line[at] - rounded.data<float>()[at]) * means[input] /
                (factors.empty() ? 1 : factors[input]);
      });
      shortfall[channel] = static_cast<float>(lost * scale);
    }
  });
  if (!finite) return std::nullopt;
  const auto kept = [&](const Tensor& each) { return turned(layer, ir::resident_weight(each)); };
  return Encoded{{{lines->dtype, 0, grouped ? kGroup : 1},
                  kept(result),
                  kept(scales),
                  grouped ? kept(zeros) : nullptr},
                 std::move(shortfall)};
}

void raise_to_peaks(const LayerWeights& layer, std::vector<float>& peaks) {
  const WeightRef lines = turned(layer, layer.weights);
  std::mutex mutex;
  for_each_channel(lines, [&](int64_t channel, Line line) {
    const std::scoped_lock lock(mutex);
    for_each_input(layer, lines->shape, channel, [&](int64_t at, int64_t input) {
      peaks[input] = std::max(peaks[input], std::abs(line[at]));
    });
  });
}

LayerWeights weights_of(const ir::Graph& graph, const ir::Node& layer) {
  return {passes::layer_weights(graph, layer), passes::channel_axes(layer).weight,
          layer.is<ir::Conv>() ? layer.as<ir::Conv>()->groups : 1};
}

}  // namespace burnish::quantize
