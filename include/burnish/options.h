#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "burnish/export.h"
#include "burnish/tensor.h"

namespace burnish {

enum class Precision : std::uint8_t {
  model,  ///< The model's own types, without TF32.
  fp32,
  tf32,
  fp16,
  bf16,
};

BURNISH_API std::string to_string(Precision precision);
BURNISH_API Precision parse_precision(std::string_view name);

/// What happens to the convolutions and matrix products that have constant weights.
enum class Quantization : std::uint8_t {
  none,
  int8,          ///< Weights and activations. It needs a Calibration.
  fp8,           ///< The same in float8_e4m3fn.
  int8_weights,  ///< Only the weights of matrix products, with a scale for each column.
  int4_weights,  ///< The same, with a scale and a zero point for each group of a column.
};

BURNISH_API std::string to_string(Quantization quantization);
BURNISH_API Quantization parse_quantization(std::string_view name);

/// What samples showed of one tensor. TensorRT's calibration cache holds only the scale.
struct TensorRange {
  float scale = 0;  ///< INT8 clips magnitudes above 127 times this.
  std::optional<float> low{};
  std::optional<float> high{};
  /// The largest magnitude in each channel, if the channels are to be smoothed.
  std::vector<float> channels{};
  /// Each channel's mean, by which biases make up for the rounding of the weights.
  std::vector<float> means{};
};

/// By tensor name.
using Calibration = std::map<std::string, TensorRange>;

/// A node that is not quantized, and is computed in `precision`.
struct LiftedLayer {
  std::string name{};
  Precision precision = Precision::model;
  std::string reason{};
};

/// An engine is right for every shape from `min` to `max`, and tuned at `opt`.
struct ShapeRange {
  Shape min{};
  Shape opt{};
  Shape max{};
};

/// Ranges by input name. An input that is left out accepts whatever the model accepts.
using Profile = std::map<std::string, ShapeRange>;

enum class LogLevel : std::uint8_t { debug, info, warning };
using LogCallback = std::function<void(LogLevel, const std::string&)>;

struct Progress {
  std::string phase{};
  std::size_t done = 0;
  std::size_t total = 0;
};

/// Called on the building thread, never while something is being timed. It may throw to stop.
using ProgressCallback = std::function<void(const Progress&)>;

/// Reports to standard error, once the work has lasted long enough to be worth reporting.
BURNISH_API ProgressCallback console_progress();

/// What to do when an engine holds no tuning for this device.
enum class TunePolicy : std::uint8_t {
  missing,  ///< Time the candidates for the layers that lack a choice.
  never,    ///< Take the cost model's guess.
  error,    ///< Throw InputError.
};

BURNISH_API TunePolicy parse_tune_policy(std::string_view name);

/// What an engine does with the constants that a Network borrowed from the caller.
enum class WeightPolicy : std::uint8_t {
  automatic,  ///< Copies them if they fit, and logs which it did.
  copy,       ///< Once it is built, the engine neither reads nor holds the caller's memory.
  borrow,     ///< Reads them where they lie, if it can. They must then not change.
};

BURNISH_API std::string to_string(WeightPolicy policy);
BURNISH_API WeightPolicy parse_weight_policy(std::string_view name);

/// Named values for people to read, such as {"Driver", "580.95"}.
using Facts = std::vector<std::pair<std::string, std::string>>;

/// The most that a device can do in a second.
struct Ceilings {
  double bytes = 0;
  /// Operations on each kind of operand. A multiply-add counts as two.
  double fp32 = 0;
  double tf32 = 0;
  double fp16 = 0;
  double int8 = 0;
};

struct BuildOptions {
  std::string device = "auto";  ///< "auto", "cpu", "cuda" or "cuda:N".
  Precision precision = Precision::model;
  /// Node-name patterns, in which `*` matches any text. Later entries win.
  std::vector<std::pair<std::string, Precision>> layer_precisions{};
  /// By input or output name: a type, a layout ("chw" or "hwc"), or "type:layout".
  std::map<std::string, std::string> io_formats{};
  /// Outputs whose size depends on data, to be given padded to their bound, with a count.
  std::vector<std::string> padded_outputs{};
  std::vector<Profile> profiles{};
  int threads = 0;  ///< CPU threads. 0 means every core that the process may use.
  /// 0 takes the cost model's guess and times nothing. Each level up to 5 times more candidates.
  int optimization_level = 3;
  /// The most scratch memory, in bytes, that a layer's tactic may ask for.
  std::size_t workspace_limit = std::size_t{1} << 30U;
  /// A file of tuning results and compiled kernels, read if it exists and then updated.
  std::filesystem::path timing_cache{};
  /// Which of "cublaslt" and "cudnn" may not compete with Burnish's own kernels.
  std::vector<std::string> disabled_libraries{};
  LogCallback log{};
  ProgressCallback progress{};
  WeightPolicy weights = WeightPolicy::automatic;
  /// The most device memory, in bytes, that building and one context may add. 0 is what is free.
  std::size_t memory_budget = 0;
  /// By output name: the input whose memory it overwrites, as a key-value cache's new state does.
  std::map<std::string, std::string> in_place_outputs{};
  /// Nodes that `layer_precisions` matches are left out of it.
  Quantization quantize = Quantization::none;
  Calibration calibration{};
  /// As the accuracy guard chose them. Each wins over `layer_precisions`.
  std::vector<LiftedLayer> lifted_layers{};
  /// An earlier engine. Its tactics compete again, and lose only to a clear win.
  std::filesystem::path reuse{};
  /// If false, the tactics of `reuse` are taken as they are, and only new layers are timed.
  bool retune = true;
  /// Patterns of layer or node names, each with the tactic that those layers must take.
  std::vector<std::pair<std::string, std::string>> layer_tactics{};
  /// Makes up the ranges that `calibration` lacks. Such an engine has the speed of a calibrated
  /// one and wrong results, and loads only with `LoadOptions::allow_timing_only`.
  bool timing_only = false;
  /// How often each race between tactics is run. The times are averaged.
  int timing_repeats = 1;
  /// Whether a GPU may run independent layers side by side.
  bool overlap_layers = true;
  /// How many contexts will share the GPU at once. Above 1, tactics are chosen for their throughput
  /// together, and a run alone is slower.
  int tune_streams = 1;
};

struct LoadOptions {
  std::string device = "auto";
  TunePolicy tune = TunePolicy::missing;
  int threads = 0;
  std::filesystem::path timing_cache{};
  LogCallback log{};
  ProgressCallback progress{};
  std::size_t memory_budget = 0;
  bool allow_timing_only = false;
};

struct RefitOptions {
  WeightPolicy weights = WeightPolicy::automatic;
  std::size_t memory_budget = 0;
  LogCallback log{};
  ProgressCallback progress{};
};

}  // namespace burnish
