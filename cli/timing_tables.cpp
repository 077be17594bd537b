#include "timing_tables.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "words.h"

namespace burnish::cli {
namespace {

constexpr std::size_t kLongestName = 120;
constexpr std::size_t kLongestTactic = 28;

/// Enough places for the layers of a run of this length.
int places_for(double run_ms) { return run_ms >= 50 ? 2 : run_ms >= 5 ? 3 : 4; }

std::string rate_text(double amount, double ms) {
  if (amount <= 0 || ms <= 0) return "-";
  const double billions = amount / ms / 1e6;
  return fmt::format("{:.{}f}", billions, billions < 10 ? 2 : 0);
}

std::string verdict_of(const ProfileDiff& diff) {
  if (!diff.exceeds_noise) return "no change beyond the noise";
  if (diff.change_percent < 0) return "faster";
  return fmt::format("slower, {} the threshold of {:g}%",
                     diff.is_slowdown ? "beyond" : "but within", diff.threshold_percent);
}

template <class Changes>
void print_changes(const char* title, Changes&& changes, std::size_t top, int places) {
  std::size_t count = 0;
  double rest = 0;
  for (const LayerChange& layer : changes) {
    if (count == 0)
      fmt::print("\n{}\n{:>11} {:>10} {:>10}  layer\n", title, "change", "before", "after");
    if (++count > top) {
      rest += layer.after_ms - layer.before_ms;
      continue;
    }
    const auto time = [&](double ms, bool exists) {
      return exists ? fmt::format("{:.{}f}", ms, places) : "-";
    };
    fmt::print(
        "{:>+8.{}f} ms {:>10} {:>10}  {}{}\n", layer.after_ms - layer.before_ms, places,
        time(layer.before_ms, !layer.before.empty()), time(layer.after_ms, !layer.after.empty()),
        printable(layer.name, kLongestName),
        layer.status == LayerChange::Status::kept ? "" : " (" + to_string(layer.status) + ")");
  }
  if (count > top) fmt::print("{:>+8.{}f} ms {:>21}  in {} more\n", rest, places, "", count - top);
}

void print_reformats(const ProfileDiff& diff, LayerChange::Status status, int places) {
  bool is_first = true;
  for (const LayerChange& layer : diff.layers) {
    if (!layer.is_reformat || layer.status != status) continue;
    if (std::exchange(is_first, false)) fmt::print("\nreformats {}\n", to_string(status));
    fmt::print("{:>+8.{}f} ms  {}\n", layer.after_ms - layer.before_ms, places,
               printable(layer.name, kLongestName));
  }
}

void print_tactics(const ProfileDiff& diff, int places) {
  bool is_first = true;
  for (const LayerChange& layer : diff.layers) {
    if (layer.before_tactic.empty() || layer.after_tactic.empty() ||
        (layer.before_tactic == layer.after_tactic &&
         layer.before_precision == layer.after_precision))
      continue;
    if (std::exchange(is_first, false)) fmt::print("\ntactics changed\n");
    fmt::print(
        "{:>+8.{}f} ms  {}\n{:13}{}\n", layer.after_ms - layer.before_ms, places,
        printable(layer.name, kLongestName), "",
        printable(fmt::format("{} in {} -> {} in {}", layer.before_tactic, layer.before_precision,
                              layer.after_tactic, layer.after_precision)));
  }
}

}  // namespace

void print_profile(const RunProfile& profile, std::size_t top) {
  for (const auto& [what, value] : profile.facts)
    fmt::print("{:<23} {}\n", printable(what), printable(value));
  std::vector<const LayerTime*> layers;
  double sum = 0;
  double floor = 0;
  std::size_t tactic_width = 6;
  for (const LayerTime& layer : profile.layers) {
    layers.push_back(&layer);
    sum += layer.ms;
    floor += layer.floor_ms;
    tactic_width = std::max(tactic_width, std::min(layer.tactic.size(), kLongestTactic));
  }
  if (top > 0) {
    std::ranges::stable_sort(layers, std::greater(), &LayerTime::ms);
    layers.resize(std::min(top, layers.size()));
  }
  constexpr const char* kRow = "{:>10} {:>6} {:>9} {:>7} {:>7}  {:<10} {:<13} {:<{}}  {}\n";
  if (!layers.empty()) {
    fmt::print("\n");
    fmt::print(kRow, "ms", "%", "GFLOP/s", "GB/s", "x floor", "kind", "precision", "tactic",
               tactic_width, "layer");
  }
  for (const LayerTime* layer : layers) {
    fmt::print(kRow, fmt::format("{:.4f}", layer->ms),
               fmt::format("{:.1f}", sum > 0 ? 100 * layer->ms / sum : 0),
               rate_text(layer->flops, layer->ms), rate_text(layer->bytes, layer->ms),
               layer->floor_ms > 0 ? fmt::format("{:.1f}", layer->ms / layer->floor_ms) : "-",
               layer->is_reformat ? "reformat" : printable(layer->kind),
               printable(layer->precision), printable(layer->tactic, kLongestTactic), tactic_width,
               printable(layer->name, kLongestName) +
                   (layer->calls > 1 ? fmt::format(" ({:g} calls)", layer->calls) : ""));
  }
  fmt::print("\n");
  if (!layers.empty())
    fmt::print("{:>10.4f} ms in {} layers, over {} runs\n", sum, profile.layers.size(),
               profile.layer_iterations);
  if (profile.compute)
    fmt::print("{:>10.4f} ms for a whole run, the median of {}\n", profile.compute->median_ms,
               profile.compute->iterations);
  if (floor > 0) fmt::print("{:>10.4f} ms is the floor of these layers\n", floor);
}

void print_diff(const ProfileDiff& diff, std::size_t top) {
  constexpr std::size_t kDefaultTop = 12;
  top = top == 0 ? kDefaultTop : top;
  const int places = places_for(diff.before_ms);
  fmt::print("before  {:>10.{}f} ms  {}\nafter   {:>10.{}f} ms  {}\n", diff.before_ms, places,
             printable(diff.before.origin), diff.after_ms, places, printable(diff.after.origin));
  fmt::print("change  {:>+12.1f}%  {} (noise {})\n", diff.change_percent, verdict_of(diff),
             diff.noise_percent ? fmt::format("{:.1f}%", *diff.noise_percent) : "not known");
  const auto is_loss = [](const LayerChange& layer) { return layer.after_ms > layer.before_ms; };
  const auto is_gain = [](const LayerChange& layer) { return layer.after_ms < layer.before_ms; };
  print_changes("layers that lost", diff.layers | std::views::filter(is_loss), top, places);
  print_changes("layers that gained",
                diff.layers | std::views::reverse | std::views::filter(is_gain), top, places);
  print_reformats(diff, LayerChange::Status::added, places);
  print_reformats(diff, LayerChange::Status::removed, places);
  print_tactics(diff, places);
  if (!diff.before.facts.empty() && !diff.after.facts.empty())
    fmt::print("\n{}\n", diff.differences.empty()
                             ? "no difference shows in the device, versions, precision or flags"
                             : "what else differs");
  for (const auto& [what, before, after] : diff.differences)
    fmt::print("  {}\n",
               printable(fmt::format("{}: {} -> {}", what, before.empty() ? "(none)" : before,
                                     after.empty() ? "(none)" : after)));
  if (!diff.notes.empty()) fmt::print("\n");
  for (const std::string& note : diff.notes) fmt::print("note: {}\n", printable(note));
}

}  // namespace burnish::cli
