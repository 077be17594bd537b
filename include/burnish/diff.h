// Why one run is slower than another.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "burnish/export.h"
#include "burnish/profile.h"

namespace burnish {

/// The layers on each side that do one piece of work.
struct LayerChange {
  enum class Status : std::uint8_t { kept, fused_differently, added, removed };

  std::string name{};  ///< Of the later side, unless it was removed.
  Status status = Status::kept;
  bool is_reformat = false;
  double before_ms = 0;
  double after_ms = 0;
  /// Positions in each profile's `layers`.
  std::vector<std::size_t> before{};
  std::vector<std::size_t> after{};
  /// Each is a list if the side has several layers, and empty if it is not known.
  std::string before_tactic{};
  std::string after_tactic{};
  std::string before_precision{};
  std::string after_precision{};
};

BURNISH_API std::string to_string(LayerChange::Status status);

/// A fact or a flag that is not the same on both sides. A side that lacks it is empty.
struct Difference {
  std::string what{};
  std::string before{};
  std::string after{};
};

struct ProfileDiff {
  RunProfile before{};
  RunProfile after{};
  /// The median compute times, or the sums of the layers if a side has no such time.
  double before_ms = 0;
  double after_ms = 0;
  double change_percent = 0;
  std::optional<double> noise_percent{};  ///< Absent if the files do not show it.
  bool exceeds_noise = false;
  double threshold_percent = 0;
  bool is_slowdown = false;           ///< Beyond both the noise and the threshold.
  std::vector<LayerChange> layers{};  ///< The biggest loss first.
  std::vector<Difference> differences{};
  std::vector<std::string> notes{};
};

constexpr double kDefaultThresholdPercent = 3;

BURNISH_API ProfileDiff diff_profiles(RunProfile before, RunProfile after,
                                      double threshold_percent = kDefaultThresholdPercent);

/// Times the engines in alternation, so that a drifting clock or a busy host favours neither.
/// Both run at the shapes that `options` gives the first.
BURNISH_API ProfileDiff diff_engines(const Engine& before, const Engine& after,
                                     const BenchmarkOptions& options = {},
                                     double threshold_percent = kDefaultThresholdPercent);

}  // namespace burnish
