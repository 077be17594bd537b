// Finding the ranges that INT8 and FP8 need, from samples of a model's inputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/export.h"
#include "burnish/network.h"
#include "burnish/options.h"
#include "burnish/tensor.h"

namespace burnish {

/// How the magnitude at which a tensor is clipped is chosen.
enum class CalibrationMethod : std::uint8_t {
  mse,         ///< For the least squared error of clipping and rounding together.
  minmax,      ///< The largest that was seen.
  entropy,     ///< For the least Kullback-Leibler divergence from the histogram.
  percentile,  ///< The one that this share of the values does not exceed.
};

BURNISH_API CalibrationMethod parse_calibration_method(std::string_view name);

struct CalibrationOptions {
  CalibrationMethod method = CalibrationMethod::mse;
  double percentile = 99.999;
};

/// One value for each of a model's inputs. It may be a batch.
struct Sample {
  std::string name{};  ///< What messages call it, such as its file's name.
  std::map<std::string, Tensor> inputs{};
};

/// Samples that are read one at a time, and as often as needed.
struct Samples {
  std::size_t count = 0;
  std::function<Sample(std::size_t)> read{};
};

/// The .npy and .npz files of a folder, in the order of their names. A .npz file holds an array for
/// each input, under the input's name. A .npy file serves a model that has one input.
BURNISH_API Samples samples_in(const std::filesystem::path& folder, const Network& network);

/// Runs a model on samples, and keeps only a histogram for each tensor of interest.
class BURNISH_API Calibrator {
 public:
  /// The inputs are those of the engine that `options` would build, though of any size that the
  /// model accepts. With `watches_overflow` it also records how large every value gets.
  Calibrator(const Network& network, const BuildOptions& options, bool watches_overflow = false);
  Calibrator(Calibrator&&) noexcept;
  Calibrator& operator=(Calibrator&&) noexcept;
  Calibrator(const Calibrator&) = delete;
  Calibrator& operator=(const Calibrator&) = delete;
  ~Calibrator();

  /// A sample that is refused changes nothing. Messages give its `name`, or else its number.
  void add(const std::map<std::string, TensorView>& inputs, const std::string& name = {});
  void add(const Sample& sample);

  Calibration ranges(const CalibrationOptions& options = {}) const;

  /// The nodes that `quantization` would change, in order. Some stand for several.
  std::vector<std::string> layers(Quantization quantization) const;
  /// The nodes that have to leave FP16 for the samples' values to fit. It needs `watches_overflow`.
  std::vector<LiftedLayer> overflows() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Reads a calibration cache, which TensorRT or `save_calibration` wrote.
BURNISH_API Calibration load_calibration(const std::filesystem::path& path);
/// Writes TensorRT's format atomically. What that has no place for goes on lines of its own.
BURNISH_API void save_calibration(const std::filesystem::path& path,
                                  const Calibration& calibration);

}  // namespace burnish
