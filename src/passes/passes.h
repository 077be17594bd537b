// Graph rewrites. Each returns a new graph, simplified and free of dead nodes, or the one that it
// was given if it has nothing to do.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "burnish/options.h"
#include "core/reporter.h"
#include "ir/graph.h"

namespace burnish::passes {

/// Removes no-ops and dead nodes, folds constants and shares common subexpressions.
ir::Graph simplify(const ir::Graph& graph);

/// Replaces the named symbols by numbers.
ir::Graph specialize(const ir::Graph& graph, const Sizes& sizes);

/// Raises spelled-out layer norms, RMS norms and softmaxes to their composites.
ir::Graph recognize_norms(ir::Graph graph);

/// Raises matmul, scale, mask, softmax, matmul to Attention.
ir::Graph recognize_attention(ir::Graph graph);

/// Folds a per-channel scale and shift, such as a batch norm, into the weights and bias before it.
/// With `spare_large`, a large matrix stays as it is.
ir::Graph fold_batch_norms(ir::Graph graph, bool spare_large);

struct PrecisionPolicy {
  Precision precision = Precision::model;
  std::vector<std::pair<std::string, Precision>> layers;
  std::vector<LiftedLayer> lifted{};
};

inline PrecisionPolicy policy_of(const BuildOptions& options) {
  return {options.precision, options.layer_precisions, options.lifted_layers};
}

/// Gives each value its storage type. Inputs and outputs keep theirs.
ir::Graph assign_precision(ir::Graph graph, const PrecisionPolicy& policy,
                           const Reporter& reporter);

/// For each source name, whether the policy gives it a precision of its own.
std::vector<bool> named_sources(const ir::Graph& graph, const PrecisionPolicy& policy);

/// The further layers to lift, so that no node that is given FP16 holds more than that can.
/// `magnitudes` has the largest that each node took.
std::vector<LiftedLayer> find_overflows(const ir::Graph& graph, const PrecisionPolicy& policy,
                                        const std::vector<double>& magnitudes);

/// Merges convolutions or matrix products that share an input into one wider one, and slices it.
/// With `spare_large`, layers with large weights stay apart.
ir::Graph merge_siblings(ir::Graph graph, bool spare_large);

// The rest pay only on a GPU. With `spare_large`, each leaves layers with large weights alone.

/// Turns the sum of two matrix products or 1x1 convolutions into one over both inputs.
ir::Graph merge_sums(ir::Graph graph, bool spare_large);

/// Folds a layer or RMS norm into the 16-bit matrix products that read it. They then read the
/// norm's input, and scale each row of their float32 sums by its statistic. A norm that may have
/// fewer than `least_elements` stays.
ir::Graph fold_norms(ir::Graph graph, bool spare_large, int64_t least_elements);

/// Turns a convolution of a nearest-neighbour enlargement into one of the small image.
ir::Graph fold_upsampling(ir::Graph graph, bool spare_large);

}  // namespace burnish::passes
