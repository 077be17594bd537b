// The accuracy guard: the fastest engine that stays within a limit on samples.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "burnish/calibration.h"
#include "burnish/engine.h"
#include "burnish/export.h"

namespace burnish {

/// How much worse one sample's outputs are than those of the model in FP32. 0 is no worse.
using Metric = std::function<double(const std::map<std::string, Tensor>& outputs,
                                    const std::map<std::string, Tensor>& reference)>;

/// "relative_error": the largest relative L2 error of an output. "top1": the largest share of an
/// output's rows whose largest element is another.
BURNISH_API Metric named_metric(const std::string& name);

struct OptimizeOptions {
  /// Its `quantize` and `precision`, where set, are taken if they can meet the limit.
  BuildOptions build{};
  CalibrationOptions calibration{};
  Metric metric = named_metric("relative_error");
  /// The most that the metric's mean over the held-out samples may be.
  double max_drop = 0.01;
  /// The share of the samples that is held out of calibration and of the ranking of layers.
  double held_out = 0.5;
};

/// One precision and quantization that was tried.
struct Trial {
  Precision precision = Precision::model;
  Quantization quantize = Quantization::none;
  std::vector<LiftedLayer> lifted_layers{};
  double drop = 0;                       ///< With those layers lifted.
  std::optional<double> milliseconds{};  ///< Absent if it was given up.
  std::string obstacle{};                ///< Why it was given up.
};

struct Optimized {
  Engine engine;
  std::vector<Trial> trials{};  ///< The first is the model in FP32.
  std::size_t chosen = 0;
  std::string verdict{};  ///< The choice and its reason, as a sentence.
};

BURNISH_API Optimized optimize(const Network& network, const Samples& samples,
                               const OptimizeOptions& options = {});

/// The search inside `optimize`, for a caller who builds and scores the engines.
struct LiftSearch {
  using Names = std::vector<std::string>;

  Names layers{};
  /// A smooth measure of the error, such as relative L2, with all but these layers quantized.
  std::function<double(const Names& lifted)> error{};
  /// The drop in the metric on the held-out samples, likewise.
  std::function<double(const Names& lifted)> drop{};
  double max_drop = 0;
  Precision precision = Precision::model;  ///< What layers are lifted to.
  /// If set, the drop of the finished engine, whose kernels may round otherwise. It is asked of the
  /// layers that were found. While it is finite and over the limit, the search goes on, up to three
  /// times. So the last call was for the layers that are returned.
  std::function<double(const std::vector<LiftedLayer>& lifted)> tuned_drop{};
};

/// Layers that meet the limit, the most sensitive first. Not even the mildest can be spared. Gives
/// nothing if the limit holds only with every layer lifted, or not even then.
BURNISH_API std::optional<std::vector<LiftedLayer>> fewest_lifts(const LiftSearch& search);

}  // namespace burnish
