#include <algorithm>
#include <array>
#include <cmath>
#include <queue>
#include <set>

#include "burnish/optimize.h"
#include "core/fail.h"

namespace burnish {
namespace {

using Names = LiftSearch::Names;
using Measure = std::function<double(const Names&)>;
/// By the layers that are lifted.
using Scores = std::map<std::set<std::string>, double>;

constexpr int kMostTunedBuilds = 4;

/// Yields the most sensitive layers first. The squares of independent errors add up, so the next is
/// sought in the worst run of layers that is left, by halving it. That takes at most 2 log n
/// measurements. Many mild layers together may outrank one that is worse than each.
class Ranking {
 public:
  explicit Ranking(const LiftSearch& search) : search_(search) {
    runs_.push({0, 0, std::ssize(search.layers)});
  }

  /// The first `count`.
  Names top(size_t count) {
    while (names_.size() < count) {
      Run worst = runs_.top();
      runs_.pop();
      while (worst.end - worst.first > 1) {
        const std::int64_t middle = (worst.first + worst.end) / 2;
        const std::array halves{measured(worst.first, middle), measured(middle, worst.end)};
        runs_.push(std::ranges::min(halves));
        worst = std::ranges::max(halves);
      }
      errors_[names_.emplace_back(search_.layers[worst.first])] = worst.error;
    }
    return {names_.begin(), names_.begin() + static_cast<std::int64_t>(count)};
  }

  double error_of(const std::string& name) const { return errors_.at(name); }

 private:
  struct Run {
    double error = 0;
    std::int64_t first = 0;
    std::int64_t end = 0;
    friend auto operator<=>(const Run&, const Run&) = default;
  };

  Run measured(std::int64_t first, std::int64_t end) const {
    Names others = search_.layers;
    others.erase(others.begin() + first, others.begin() + end);
    const double error = search_.error(others);
    return {std::isnan(error) ? INFINITY : error, first, end};
  }

  const LiftSearch& search_;
  std::priority_queue<Run> runs_;
  Names names_;
  std::map<std::string, double> errors_;
};

/// Leaves out of `lifted`, which is sorted by falling error, the layers that can be spared. The
/// ranking's measure is not the metric, so a layer may rank high and not matter.
///
/// With many layers quantized, any change flips codes and moves the drop by chance. A layer's drop
/// alone is far steadier, so none is spared that is worse alone than one that had to stay.
Names without_spares(Names lifted, const LiftSearch& search,
                     const std::function<bool(const Names&)>& passes) {
  if (lifted.size() == 1) return lifted;
  std::map<std::string, double> alone;
  for (const std::string& name : lifted) {
    Names others = search.layers;
    std::erase(others, name);
    const double drop = search.drop(others);
    alone[name] = std::isnan(drop) ? INFINITY : drop;
  }
  Names mildest(lifted.rbegin(), lifted.rend());
  std::ranges::stable_sort(mildest, {}, [&](const std::string& name) { return alone.at(name); });
  double bound = INFINITY;
  for (const std::string& name : mildest) {
    if (alone.at(name) > bound) break;
    Names fewer = lifted;
    std::erase(fewer, name);
    if (passes(fewer)) {
      lifted = std::move(fewer);
    } else {
      bound = alone.at(name);
    }
  }
  return lifted;
}

std::optional<std::vector<LiftedLayer>> search_once(const LiftSearch& search) {
  const auto passes = [&](const Names& lifted) { return search.drop(lifted) <= search.max_drop; };
  if (passes({})) return std::vector<LiftedLayer>{};
  if (search.layers.size() <= 1 || !passes(search.layers)) return std::nullopt;

  Ranking ranking(search);
  const size_t most = search.layers.size() - 1;
  size_t too_few = 0;
  size_t enough = 1;
  for (; !passes(ranking.top(enough)); enough = std::min(enough + 1 + enough / 3, most)) {
    if (enough == most) return std::nullopt;
    too_few = enough;
  }
  while (enough - too_few > 1) {
    const size_t middle = (too_few + enough) / 2;
    (passes(ranking.top(middle)) ? enough : too_few) = middle;
  }
  Names lifted = ranking.top(enough);
  std::ranges::stable_sort(lifted, std::greater{},
                           [&](const std::string& name) { return ranking.error_of(name); });
  std::vector<LiftedLayer> layers;
  for (const std::string& name : without_spares(lifted, search, passes)) {
    layers.push_back({name, search.precision,
                      fmt::format("quantizing it alone gives a relative error of {:.2g}",
                                  ranking.error_of(name))});
  }
  return layers;
}

Measure remembered(const Measure& measure, Scores& scores) {
  return [&](const Names& lifted) {
    const auto [entry, fresh] = scores.try_emplace({lifted.begin(), lifted.end()});
    if (fresh) entry->second = measure(lifted);
    return entry->second;
  };
}

}  // namespace

std::optional<std::vector<LiftedLayer>> fewest_lifts(const LiftSearch& search) {
  Scores errors;
  Scores drops;
  LiftSearch next = search;
  next.error = remembered(search.error, errors);
  next.drop = remembered(search.drop, drops);
  for (int round = 0; round < kMostTunedBuilds; ++round) {
    std::optional<std::vector<LiftedLayer>> found = search_once(next);
    if (!found || !search.tuned_drop) return found;
    const double tuned = search.tuned_drop(*found);
    if (tuned <= search.max_drop) return found;
    if (!std::isfinite(tuned)) break;

    // That choice is ruled out, and the next one leaves room for the same gap.
    std::set<std::string> names;
    for (const LiftedLayer& layer : *found) names.insert(layer.name);
    double& drop = drops.at(names);
    if (drop > 0) next.max_drop = drop * search.max_drop / tuned;
    drop = tuned;
  }
  return std::nullopt;
}

}  // namespace burnish
