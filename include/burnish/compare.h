// Finding where a wrong result comes from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "burnish/engine.h"
#include "burnish/export.h"

namespace burnish {

/// For each run, tensors by name.
using TensorSets = std::vector<std::map<std::string, Tensor>>;

/// Reads a .npz file, or the JSON of Polygraphy's --save-inputs or --save-outputs.
BURNISH_API TensorSets load_tensor_sets(const std::filesystem::path& path);
/// Writes a .npz file. With several runs, each name starts with "run N/".
BURNISH_API void save_tensor_sets(const std::filesystem::path& path, const TensorSets& sets);

struct RandomInputOptions {
  std::map<std::string, Shape> shapes{};  ///< The default is the first profile's `opt`.
  /// By input name, or "" for the others. The default is [0, 1]. Only integers reach the top.
  std::map<std::string, std::pair<double, double>> ranges{};
  std::uint32_t seed = 1;
  std::size_t iterations = 1;
};

/// The values that Polygraphy draws for the same seed, ranges and shapes.
BURNISH_API TensorSets random_inputs(const Engine& engine, const RandomInputOptions& options = {});

/// What the tolerances are held against: each element's error, or a statistic of them all.
enum class ErrorStatistic : std::uint8_t { elemwise, max, mean, median };

BURNISH_API ErrorStatistic parse_error_statistic(std::string_view name);

/// ONNX Runtime on the CPU, with its optimizations off, in a Python that has it.
struct OnnxRuntime {
  std::string python{};  ///< The default is the one beside Burnish, or else python3.
};

/// Nothing, the model under other options, another engine, ONNX Runtime, or saved results.
using Reference = std::variant<std::monostate, BuildOptions, Engine, OnnxRuntime, TensorSets>;

struct CompareOptions {
  /// What the engine was built from. Without it, only the tensors that engines store are seen, and
  /// no subgraph is made.
  std::optional<Network> model{};
  /// By tensor name, or "" for the others. The default is 1e-5. An error must exceed both to fail.
  std::map<std::string, double> atol{};
  std::map<std::string, double> rtol{};
  ErrorStatistic statistic = ErrorStatistic::elemwise;
  bool all_tensors = false;  ///< Compare every tensor of the model, and not only its outputs.
  bool validate = false;     ///< Fail on any NaN or infinity in an output.
  bool fail_fast = false;    ///< Stop at the first tensor that fails.
  bool keep_results = false;
  ProgressCallback progress{};
};

struct TensorComparison {
  enum class Source : std::uint8_t {
    output,
    stored,  ///< It was read from the engine's memory, after the layer that wrote it.
    inside,  ///< It never leaves a fused layer, and is from a second build that stores everything.
  };

  std::string name{};
  std::size_t iteration = 0;
  Source source = Source::output;
  std::string failure{};  ///< Empty if it passed.
  std::size_t elements = 0;
  std::size_t mismatches = 0;
  std::size_t not_finite = 0;
  /// These are over the elements that are finite on both sides.
  double max_absolute = 0;
  double max_relative = 0;
  double relative_l2 = 0;
};

BURNISH_API std::string to_string(TensorComparison::Source source);

/// A part of the model that shows the fault alone, and that bisecting has made as small as it can.
struct Subgraph {
  Network network;
  std::vector<std::string> nodes{};
  std::map<std::string, Tensor> inputs{};
  std::map<std::string, Tensor> expected{};
  BuildOptions options{};  ///< Those of the engine that apply to it.
};

/// Where the results first go wrong.
struct Fault {
  std::size_t iteration = 0;
  std::string failed_tensor{};  ///< The one that the search started from.
  std::string layer{};
  std::string tactic{};
  std::string tensor{};
  std::string symptom{};
  bool is_not_finite = false;
  std::string node{};  ///< What bisecting points to, if anything.
  std::string op{};
  std::optional<Subgraph> subgraph{};
};

struct Comparison {
  bool passed = true;
  std::vector<TensorComparison> tensors{};  ///< Of each run, in the model's order.
  std::optional<Fault> fault{};
  std::vector<std::string> notes{};
  TensorSets results{};  ///< With `keep_results`: the engine's value of each tensor compared.
};

/// The engine runs as it is: no tensor is made an output of it, so its fusions do not change.
BURNISH_API Comparison compare(const Engine& engine, const Reference& reference,
                               const TensorSets& inputs, const CompareOptions& options = {});

}  // namespace burnish
