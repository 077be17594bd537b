// Along an axis that is repeated f times, a window of 3 covers only two pixels of the small image.
// The f results between a pair of pixels differ in which taps fall on which of the two. So one
// convolution with windows of 2 makes them all as channels, which its epilogue deals out to their
// places. The pairs at the edges make results that lie outside, and those are cut off.
#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "core/bands.h"
#include "core/tensor.h"
#include "ir/functions.h"
#include "ir/origin.h"
#include "ir/rewrite.h"
#include "passes/constants.h"
#include "passes/passes.h"

namespace burnish::passes {
namespace {

using namespace ir;

constexpr int64_t kChannelMultiple = 8;

struct Enlargement {
  /// It has the small image's elements, but perhaps more axes of size 1.
  NodeId source = 0;
  Dims small;
  Shape factors;  ///< For each axis.
};

/// Goes back over a Reshape that merges each repeated axis of a Broadcast into the one before.
std::optional<Enlargement> peeled(const Graph& graph, Enlargement found) {
  const Node& merged = graph[found.source];
  if (!merged.is<Reshape>() || !graph.operand(merged, 0).is<Broadcast>()) return std::nullopt;
  const Node& repeated = graph.operand(merged, 0);
  const Dims& to = repeated.type.shape;
  const Dims& from = graph.operand(repeated, 0).type.shape;
  size_t at = 0;
  for (size_t axis = 0; axis < found.small.size(); ++axis, ++at) {
    if (at >= to.size() || from[at] != to[at]) return std::nullopt;
    if (to[at] == found.small[axis]) continue;
    ++at;
    if (at == to.size() || from[at] != 1 || !to[at].is_constant() ||
        to[at - 1] * to[at] != found.small[axis]) {
      return std::nullopt;
    }
    found.small[axis] = to[at - 1];
    found.factors[axis] *= to[at].value();
  }
  found.source = repeated.inputs[0];
  return at == to.size() ? std::optional(found) : std::nullopt;
}

/// The window on the small image, if the convolution has one.
std::optional<Sliding> small_window(Sliding sliding, const Shape& factors) {
  if (factors[0] != 1 || factors[1] != 1 || std::ranges::max(factors) < 2) return std::nullopt;
  for (size_t i = 0; i < sliding.rank(); ++i) {
    if (factors[i + 2] == 1) continue;
    if (factors[i + 2] == 0 || sliding.size[i] != 3 || sliding.step[i] != 1 ||
        sliding.dilation[i] != 1 || sliding.before[i] != 1 || sliding.after[i] != 1) {
      return std::nullopt;
    }
    sliding.size[i] = 2;
  }
  return sliding;
}

double most_elements(const Dims& shape) {
  double count = 1;
  for (const Dim size : shape) count *= static_cast<double>(size.range().high);
  return count;
}

/// The time of a convolution, as the number of elements that a GPU could move meanwhile.
double cost_of(const Dims& x, const Dims& y, int64_t taps) {
  constexpr double kMultipliesPerElement = 200;
  constexpr double kTileRows = 128;
  const double rows = std::ceil(most_elements(y) / most_elements({y[1]}) / kTileRows) * kTileRows;
  const double weights = most_elements({y[1], x[1], taps});
  return std::max(rows * weights / kMultipliesPerElement,
                  most_elements(x) + most_elements(y) + weights);
}

/// For each phase and each tap of the small window: the taps of the large one that fall on it.
std::vector<Shape> tap_lists(const Shape& large, const Shape& small, const Shape& factors) {
  std::vector<Shape> lists(element_count(factors) * element_count(small));
  Shape phase(factors.size(), 0);
  int64_t phases = 0;
  do {
    Shape tap(large.size(), 0);
    int64_t taps = 0;
    do {
      int64_t list = phases;
      for (size_t i = 0; i < large.size(); ++i)
        list = list * small[i] + (factors[i] == 1 ? tap[i] : phase[i] + tap[i] >= 2 ? 1 : 0);
      lists[list].push_back(taps++);
    } while (advance(tap, large));
    ++phases;
  } while (advance(phase, factors));
  return lists;
}

/// `filters` and the result have their channels last. The result's filters go phase by phase.
Tensor sum_taps(const Tensor& filters, const Shape& shape, const std::vector<Shape>& lists) {
  const DType dtype = filters.dtype();
  const int64_t count = filters.shape().front();
  const int64_t channels = shape.back();
  const int64_t size = filters.size() / count;
  const int64_t taps = element_count({shape.begin() + 1, shape.end() - 1});
  Tensor result(dtype, shape);
  for_each_band(count, size, [&](int64_t first, int64_t height) {
    std::vector<float> given(size);
    std::vector<float> sums(channels);
    for (int64_t filter = first; filter < first + height; ++filter) {
      convert_elements(dtype, filters.data<char>() + filter * size * size_of(dtype), DType::float32,
                       given.data(), size);
      for (int64_t list = 0; list < std::ssize(lists); ++list) {
        std::ranges::fill(sums, 0);
        for (const int64_t tap : lists[list])
          std::transform(sums.begin(), sums.end(), &given[tap * channels], sums.begin(),
                         std::plus{});
        const int64_t place = (list / taps * count + filter) * taps + list % taps;
        convert_elements(DType::float32, sums.data(), dtype,
                         result.data<char>() + place * channels * size_of(dtype), channels);
      }
    }
  });
  return result;
}

WeightRef phase_filters(const WeightRef& weights, const Shape& window, const Shape& factors) {
  const int64_t rank = std::ssize(weights->shape);
  Shape to_last = axis_range(0, rank);
  std::rotate(to_last.begin() + 1, to_last.begin() + 2, to_last.end());
  Shape back = axis_range(0, rank);
  std::rotate(back.begin() + 1, back.end() - 1, back.end());
  Shape shape = window;
  shape.insert(shape.begin(), weights->shape[0] * element_count(factors));
  shape.push_back(weights->shape[1]);
  const std::vector<Shape> lists =
      tap_lists({weights->shape.begin() + 2, weights->shape.end()}, window, factors);
  const auto recipe = [=] { return sum_taps(transposed(weights, to_last)->load(), shape, lists); };
  return transposed(
      derived_weight("phases " + to_string(factors), {weights}, weights->dtype, shape, recipe),
      back);
}

/// [n, phases * filters, positions] to [n, filters, positions * phases].
Value dealt_out(Value y, const Shape& factors) {
  const auto rank = std::ssize(factors);
  Dims merged{y.shape()[0], y.shape()[1] / element_count(factors)};
  Dims split = to_dims(factors);
  split.insert(split.begin(), merged[0]);
  split.push_back(merged[1]);
  Shape perm{0, rank + 1};
  for (int64_t i = 0; i < rank; ++i) {
    split.push_back(y.shape()[i + 2]);
    merged.push_back(y.shape()[i + 2] * factors[i]);
    perm.insert(perm.end(), {rank + 2 + i, 1 + i});
  }
  return reshape(transpose(reshape(y, split), perm), merged);
}

/// Whether the convolution is much quicker with this window on the small image.
bool pays(const Node& anchor, const Dims& large, const Enlargement& input, const Sliding& window) {
  constexpr double kLargestShare = 0.8;
  const Dims& y = anchor.type.shape;
  Dims phases{y[0], y[1] * element_count(input.factors)};
  for (size_t i = 0; i < window.rank(); ++i)
    phases.push_back(window.positions(i, input.small[i + 2]));
  // The old form writes the large image, and the new one's readers may have to copy its result.
  const double before = cost_of(large, y, element_count(anchor.as<Conv>()->sliding.size)) +
                        most_elements(input.small) + most_elements(large);
  const double after =
      cost_of(input.small, phases, element_count(window.size)) + 2 * most_elements(y);
  return after <= kLargestShare * before;
}

struct Fold {
  NodeId anchor = 0;
  Enlargement input;
  Sliding window;
  Biased result;
  std::optional<Fn> activation{};
};

std::optional<Fold> find_fold(const Graph& graph, const Uses& uses, NodeId id, bool spare_large) {
  const Node& anchor = graph[id];
  const WeightRef weights = anchor.is<Conv>() ? layer_weights(graph, anchor) : nullptr;
  if (!weights || anchor.as<Conv>()->groups != 1 || (spare_large && is_large(*weights)) ||
      compute_type(weights->dtype) != DType::float32 || element_count(weights->shape) == 0 ||
      weights->shape[0] % kChannelMultiple != 0 || weights->shape[1] % kChannelMultiple != 0) {
    return std::nullopt;
  }
  const Sliding& sliding = anchor.as<Conv>()->sliding;
  const Dims& large = graph.operand(anchor, 0).type.shape;
  Enlargement input{anchor.inputs[0], large, Shape(large.size(), 1)};
  while (const std::optional<Enlargement> next = peeled(graph, input)) input = *next;
  const std::optional<Sliding> window = small_window(sliding, input.factors);
  if (!window || !pays(anchor, large, input, *window)) return std::nullopt;
  const auto taps = static_cast<double>(element_count(sliding.size));
  if (weights->dtype == DType::float16 &&
      !fits(taps * largest_magnitude(load_unordered(*weights)), weights->dtype)) {
    return std::nullopt;
  }
  Fold fold{id, input, *window, through_bias(graph, uses, anchor, id)};
  if (!uses.single(fold.result.last)) return fold;
  const NodeId reader = uses.consumers(fold.result.last)[0];
  const Node& next = graph[reader];
  if (next.is<Map>() && next.inputs.size() == 1 && next.type == anchor.type) {
    fold.activation = next.as<Map>()->fn;
    fold.result.last = reader;
  }
  return fold;
}

Value folded_convolution(Rewriter& rewriter, const Fold& fold) {
  Builder& builder = rewriter.builder();
  const Node& anchor = rewriter.old()[fold.anchor];
  builder.set_sources(anchor.sources);
  const Shape factors(fold.input.factors.begin() + 2, fold.input.factors.end());
  const WeightRef filters =
      phase_filters(layer_weights(rewriter.old(), anchor), fold.window.size, factors);
  const Value x = reshape(rewriter[fold.input.source], fold.input.small);
  Value y = dealt_out(
      builder.emit(Conv{fold.window, 1, anchor.as<Conv>()->tf32}, {x, builder.constant(filters)}),
      factors);
  // An epilogue takes in only the moves that come before a Map, so there is always a bias.
  const Shape width{anchor.type.shape[1].value()};
  const Value bias = fold.result.bias ? builder.constant(fold.result.bias)
                                      : builder.constant(filled(y.dtype(), width, {}));
  y = y + along_axis(bias, 1, y.rank());
  if (fold.activation) y = map(*fold.activation, {y});
  for (int64_t axis = 2; axis < y.rank(); ++axis) {
    if (factors[axis - 2] > 1) y = slice(y, axis, 1, anchor.type.shape[axis]);
  }
  return y;
}

}  // namespace

Graph fold_upsampling(Graph graph, bool spare_large) {
  const Uses uses(graph);
  std::map<NodeId, Fold> folds;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (const std::optional<Fold> fold = find_fold(graph, uses, id, spare_large))
      folds[fold->result.last] = *fold;
  }
  if (folds.empty()) return graph;
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeId id) -> std::optional<Value> {
    const auto found = folds.find(id);
    if (found == folds.end()) return std::nullopt;
    return folded_convolution(rewriter, found->second);
  });
}

}  // namespace burnish::passes
