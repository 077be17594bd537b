#include "burnish/diff.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "analysis/benchmark.h"
#include "analysis/layer_matching.h"
#include "analysis/profiler.h"
#include "analysis/verdict.h"
#include "api/access.h"
#include "core/fail.h"

namespace burnish {
namespace {

double sum_of_layers(const RunProfile& profile) {
  return std::transform_reduce(profile.layers.begin(), profile.layers.end(), 0.0, std::plus(),
                               [](const LayerTime& layer) { return layer.ms; });
}

/// Versions of trtexec print different options, so most facts count only if both sides have them.
void compare_facts(ProfileDiff& diff) {
  const auto always_counts = [](const std::string& what) {
    return what == "Device" || what == "Runtime" || what == "Precision" || what == "Limited to";
  };
  if (diff.before.facts.empty() || diff.after.facts.empty()) return;
  std::map<std::string, std::string> later(diff.after.facts.begin(), diff.after.facts.end());
  for (const auto& [what, value] : diff.before.facts) {
    const auto other = later.extract(what);
    if (other ? other.mapped() != value : always_counts(what))
      diff.differences.push_back({what, value, other ? other.mapped() : ""});
  }
  for (const auto& [what, value] : later) {
    if (always_counts(what)) diff.differences.push_back({what, "", value});
  }
}

void compare_flags(ProfileDiff& diff) {
  if (diff.before.facts.empty() || diff.after.facts.empty()) return;
  std::map<std::string, std::array<std::string, 2>> values;
  for (const size_t side : {0, 1}) {
    for (const std::string& flag : (side == 0 ? diff.before : diff.after).flags) {
      const size_t equals = flag.find('=');
      std::string& value = values[flag.substr(0, equals)].at(side);
      value += (value.empty() ? "" : " ") +
               (equals == std::string::npos ? "given" : flag.substr(equals + 1));
    }
  }
  for (const auto& [flag, sides] : values) {
    if (sides[0] != sides[1]) diff.differences.push_back({flag, sides[0], sides[1]});
  }
}

void compare_totals(ProfileDiff& diff) {
  const RunProfile& before = diff.before;
  const RunProfile& after = diff.after;
  if (before.compute && after.compute) {
    diff.before_ms = before.compute->median_ms;
    diff.after_ms = after.compute->median_ms;
    diff.noise_percent =
        100 * std::hypot(before.compute->spread_ms, after.compute->spread_ms) / diff.before_ms;
  } else {
    for (const auto& [side, total] :
         {std::pair{&before, &diff.before_ms}, {&after, &diff.after_ms}})
      *total =
          side->layers.empty() && side->compute ? side->compute->median_ms : sum_of_layers(*side);
    diff.notes.push_back(fmt::format(
        "{} has no compute time, so the sums of the layers stand in, and the noise is not known",
        (before.compute ? after : before).origin));
  }
  if (!(diff.before_ms > 0))
    fail("{}: its time is 0, so nothing can be measured against it", before.origin);
  diff.change_percent = 100 * (diff.after_ms / diff.before_ms - 1);
}

}  // namespace

std::string to_string(LayerChange::Status status) {
  constexpr std::array kNames{"kept", "fused differently", "added", "removed"};
  return kNames.at(static_cast<size_t>(status));
}

void analysis::judge(ProfileDiff& diff) {
  diff.exceeds_noise = std::abs(diff.change_percent) > diff.noise_percent.value_or(0);
  diff.is_slowdown = diff.exceeds_noise && diff.change_percent > diff.threshold_percent;
}

double analysis::paired_noise_percent(const std::vector<double>& ratios) {
  // The median absolute deviation of a normal distribution, and its median's standard error.
  constexpr double kDeviations = 1.4826;
  constexpr double kMedianError = 1.2533;
  constexpr double kErrors = 4;
  const double middle = summarize(ratios).median;
  std::vector<double> distances;
  for (const double ratio : ratios) distances.push_back(std::abs(ratio - middle));
  return 100 * kErrors * kMedianError * kDeviations * summarize(distances).median /
         std::sqrt(static_cast<double>(ratios.size()));
}

ProfileDiff diff_profiles(RunProfile before, RunProfile after, double threshold_percent) {
  if (!(threshold_percent >= 0))
    fail("the threshold is {}; give a percentage of 0 or more", threshold_percent);
  ProfileDiff diff{.before = std::move(before),
                   .after = std::move(after),
                   .threshold_percent = threshold_percent};
  compare_totals(diff);
  analysis::judge(diff);
  compare_facts(diff);
  compare_flags(diff);
  for (const RunProfile* side : {&diff.before, &diff.after}) {
    if (side->layers.empty()) {
      diff.notes.push_back(
          fmt::format("{} has no times for its layers; trtexec gives them with --dumpProfile "
                      "--separateProfileRun",
                      side->origin));
    }
    for (const std::string& warning : side->warnings)
      diff.notes.push_back(fmt::format("{}: {}", side->origin, warning));
  }
  if (diff.before.layers.empty() || diff.after.layers.empty()) return diff;
  diff.layers = analysis::match_layers(diff.before.layers, diff.after.layers);
  std::ranges::stable_sort(diff.layers, std::greater(),
                           [](const LayerChange& each) { return each.after_ms - each.before_ms; });
  return diff;
}

ProfileDiff diff_engines(const Engine& before, const Engine& after, const BenchmarkOptions& options,
                         double threshold_percent) {
  constexpr size_t kFewestRounds = 12;
  const std::array models{ApiAccess::model(before), ApiAccess::model(after)};
  std::array each{options, options};
  // Engines with other inputs are still worth comparing, each at its own shapes.
  for (const auto& [name, shape] : analysis::input_shapes(models[0]->module, options)) {
    const auto other = std::ranges::find(models[1]->module.inputs, name, &runtime::Port::name);
    const auto varies = [](Dim size) { return !size.is_constant(); };
    if (other != models[1]->module.inputs.end() && !options.inputs.contains(name) &&
        other->type.shape.size() == shape.size() && std::ranges::any_of(other->type.shape, varies))
      each[1].shapes[name] = shape;
  }
  std::array benchmarks{analysis::Benchmark(builder::module_of(models[0]), each[0]),
                        analysis::Benchmark(builder::module_of(models[1]), each[1])};
  const Reporter reporter{{}, options.progress};
  // A GPU at its power limit changes its clock several times a second.
  constexpr double kLongestTurn = 0.015;
  const double slice = std::min(kLongestTurn, options.seconds / kFewestRounds);
  std::vector<double> ratios;
  while (ratios.size() < kFewestRounds ||
         !std::ranges::all_of(benchmarks, &analysis::Benchmark::is_complete)) {
    // Each goes first in every other round, which cancels a steady drift.
    std::array<double, 2> times{};
    for (const size_t turn : {0, 1}) {
      const size_t side = (ratios.size() + turn) % 2;
      times.at(side) = benchmarks.at(side).measure(slice);
    }
    ratios.push_back(times[1] / times[0]);
    reporter.progress("timing in turns", ratios.size(), ratios.size() + 1);
  }
  reporter.progress("timing in turns", ratios.size(), ratios.size());
  analysis::Profiler earlier(models[0], each[0]);
  analysis::Profiler later(models[1], each[1]);
  while (!earlier.is_complete() || !later.is_complete()) {
    earlier.measure();
    later.measure();
    later.report(reporter);
  }
  std::array profiles{earlier.result(benchmarks[0].result()), later.result(benchmarks[1].result())};
  profiles[0].origin = "before";
  profiles[1].origin = "after";
  ProfileDiff diff =
      diff_profiles(std::move(profiles[0]), std::move(profiles[1]), threshold_percent);
  // If the machine changed pace halfway, the two medians can part although the rounds agree.
  const double paired = 100 * (analysis::summarize(ratios).median - 1);
  diff.noise_percent =
      analysis::paired_noise_percent(ratios) + std::abs(diff.change_percent - paired);
  analysis::judge(diff);
  return diff;
}

}  // namespace burnish
