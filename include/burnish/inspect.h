// What a model or an engine holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "burnish/engine.h"
#include "burnish/export.h"

namespace burnish {

struct NodeInfo {
  std::string name{};
  std::string op{};
  std::string obstacle{};  ///< Why it is not supported, if it is not.
};

struct ModelInfo {
  std::string producer{};
  std::int64_t opset = 0;
  /// Those whose type Burnish lacks are left out. An input of unknown rank has the one axis "...".
  std::vector<TensorInfo> inputs{};
  std::vector<TensorInfo> outputs{};
  std::vector<NodeInfo> nodes{};  ///< Those that the outputs need, in order, without their bodies.
  std::size_t weight_bytes = 0;
  std::size_t half_weight_bytes = 0;  ///< The part of that in 16-bit floats.
  std::vector<NodeInfo> unsupported{};
  std::string obstacle{};  ///< Anything else that would stop a build.
};

/// Builds nothing. Of the options, only the profiles and the formats matter.
BURNISH_API ModelInfo inspect(const Network& network, const BuildOptions& options = {});

struct TunedProblem {
  std::string problem{};  ///< Its kind, type and sizes.
  std::string tactic{};
  double microseconds = 0;
};

/// What an engine knows of one kind of device.
struct DeviceTuning {
  std::string device{};
  Facts software{};  ///< The versions that it was tuned with.
  std::vector<TunedProblem> problems{};
};

struct EngineInfo {
  std::string producer{};  ///< The release of Burnish that built it.
  BuildOptions options{};
  std::string device{};  ///< The kind that it is loaded on, as `tuning` names it.
  std::vector<DeviceTuning> tuning{};
  std::size_t code_bytes = 0;
  std::vector<std::size_t> activation_bytes{};  ///< Of a context, at each profile's `opt`.
};

BURNISH_API EngineInfo inspect(const Engine& engine);

/// The options that shaped the engine in a file. It needs no device.
BURNISH_API BuildOptions stored_options(const std::filesystem::path& path);

/// Those that shape an engine and are not at their defaults, as `burnish build` spells them.
BURNISH_API std::vector<std::string> to_flags(const BuildOptions& options);

}  // namespace burnish
