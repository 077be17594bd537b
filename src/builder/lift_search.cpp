#include <algorithm>
#include <cmath>
#include <queue>
#include <set>

#include "burnish/optimize.h"
#include "core/fail.h"

namespace burnish {
namespace {

using Names = LiftSearch::Names;

/// Yields the layers from the most sensitive down. The squares of independent errors add up, so a
/// run of layers is halved only once it is the worst that is left. Finding k of n layers then takes
/// about 2 k log n measurements.
class Ranking {
 public:
  explicit Ranking(const LiftSearch& search) : search_(search) {
    add(0, std::ssize(search.layers));
  }

  /// The first `count`.
  Names top(size_t count) {
    while (names_.size() < count) {
      const Run worst = runs_.top();
      runs_.pop();
      const std::int64_t middle = (worst.first + worst.end) / 2;
      if (middle == worst.first) {
        errors_[names_.emplace_back(search_.layers[middle])] = worst.error;
      } else {
        add(worst.first, middle);
        add(middle, worst.end);
      }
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

  void add(std::int64_t first, std::int64_t end) {
    Names others = search_.layers;
    others.erase(others.begin() + first, others.begin() + end);
    const double error = search_.error(others);
    runs_.push({std::isnan(error) ? INFINITY : error, first, end});
  }

  const LiftSearch& search_;
  std::priority_queue<Run> runs_;
  Names names_;
  std::map<std::string, double> errors_;
};

}  // namespace

std::optional<std::vector<LiftedLayer>> fewest_lifts(const LiftSearch& search) {
  std::map<std::set<std::string>, bool> known;
  const auto passes = [&](const Names& lifted) {
    const auto [entry, fresh] = known.try_emplace({lifted.begin(), lifted.end()});
    if (fresh) entry->second = search.drop(lifted) <= search.max_drop;
    return entry->second;
  };
  if (passes({})) return std::vector<LiftedLayer>{};
  if (search.layers.size() <= 1 || !passes(search.layers)) return std::nullopt;

  Ranking ranking(search);
  const size_t most = search.layers.size() - 1;
  size_t too_few = 0;
  size_t enough = 1;
  for (; !passes(ranking.top(enough)); enough = std::min(2 * enough, most)) {
    if (enough == most) return std::nullopt;
    too_few = enough;
  }
  while (enough - too_few > 1) {
    const size_t middle = (too_few + enough) / 2;
    (passes(ranking.top(middle)) ? enough : too_few) = middle;
  }
  // The ranking's measure is not the metric, so a layer may rank high and not matter.
  Names lifted = ranking.top(enough);
  for (std::int64_t i = std::ssize(lifted); i-- > 0;) {
    Names fewer = lifted;
    fewer.erase(fewer.begin() + i);
    if (passes(fewer)) lifted = std::move(fewer);
  }
  std::vector<LiftedLayer> layers;
  for (const std::string& name : lifted) {
    layers.push_back({name, search.precision,
                      fmt::format("quantizing it alone gives a relative error of {:.2g}",
                                  ranking.error_of(name))});
  }
  return layers;
}

}  // namespace burnish
