#include "builder/tuning_sizes.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <set>
#include <string>

#include "core/fail.h"

namespace burnish::builder {
namespace {

using Constraints = std::vector<ir::Constraint>;
using Names = std::vector<std::string>;

int64_t count_broken(const Constraints& constraints, const Sizes& sizes) {
  return std::ranges::count_if(constraints, [&](const auto& each) { return !each.holds(sizes); });
}

/// The sizes to try in place of `present`, the nearest first.
Shape alternatives(const Sizes& sizes, int64_t present) {
  constexpr int64_t kLargest = 4096;
  Shape values(kLargest);
  std::iota(values.begin(), values.end(), 1);
  for (const auto& entry : sizes) {
    if (entry.second > kLargest) values.push_back(entry.second);
  }
  std::ranges::stable_sort(values, {}, [&](int64_t value) { return std::abs(value - present); });
  return values;
}

/// Free symbols that are equal now, as an image's sides are, and then each one alone.
std::vector<Names> movable_groups(const Constraints& constraints, const Names& free,
                                  const Sizes& sizes) {
  Dims constrained;
  for (const ir::Constraint& constraint : constraints) {
    collect_variables(constraint.left, constrained);
    collect_variables(constraint.right, constrained);
  }
  std::vector<Names> groups;
  std::map<int64_t, Names> by_size;
  for (const std::string& name : free) {
    if (std::ranges::count(constrained, name, &Dim::name) == 0) continue;
    groups.push_back({name});
    by_size[sizes.at(name)].push_back(name);
  }
  for (const auto& entry : by_size) {
    if (entry.second.size() > 1) groups.insert(groups.begin(), entry.second);
  }
  return groups;
}

/// Makes the move that mends the most constraints, for as long as one mends any.
Sizes mend(const Constraints& constraints, const Names& free, Sizes sizes) {
  for (int64_t broken = count_broken(constraints, sizes); broken > 0;) {
    Sizes best = sizes;
    for (const Names& group : movable_groups(constraints, free, sizes)) {
      Sizes trial = sizes;
      for (const int64_t value : alternatives(sizes, sizes.at(group.front()))) {
        if (broken == 0) break;
        for (const std::string& name : group) trial[name] = value;
        if (const int64_t count = count_broken(constraints, trial); count < broken) {
          broken = count;
          best = trial;
        }
      }
    }
    if (best == sizes) break;
    sizes = std::move(best);
  }
  return sizes;
}

std::string sizes_text(const Names& names, const Sizes& sizes) {
  Names parts;
  for (const std::string& name : names) parts.push_back(fmt::format("{}={}", name, sizes.at(name)));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string complaint(const ir::Constraint& constraint, const Sizes& sizes) {
  Dims symbols;
  collect_variables(constraint.left, symbols);
  collect_variables(constraint.right, symbols);
  Names names;
  for (const Dim symbol : symbols) names.push_back(symbol.name());
  return fmt::format("node \"{}\" needs {}, which fails at {}", constraint.origin,
                     constraint.text(), sizes_text(names, sizes));
}

void warn_about_max(const Constraints& constraints, const ops::SizeProfile& profile,
                    const Reporter& reporter) {
  if (std::ranges::any_of(profile.max,
                          [](const auto& each) { return each.second == kUnbounded; })) {
    return;
  }
  for (const ir::Constraint& constraint : constraints) {
    if (constraint.holds(profile.max)) continue;
    reporter.log(LogLevel::warning, "the model will refuse the largest shapes of a profile: " +
                                        complaint(constraint, profile.max));
    return;
  }
}

}  // namespace

Constraints size_requirements(const ir::Graph& graph) {
  Constraints constraints = graph.constraints;
  std::set<std::string> seen;
  for (const ir::Node& node : graph.nodes) {
    for (const Dim size : node.type.shape) {
      if (size.range().low >= 0 || !seen.insert(size.key()).second) continue;
      constraints.push_back(
          {ir::Constraint::Kind::at_most, 0, size, graph.source_names.first_of(node.sources)});
    }
  }
  return constraints;
}

std::vector<ops::SizeProfile> settle_profiles(const ir::Graph& graph,
                                              const ops::Signature& signature,
                                              const Reporter& reporter) {
  const Constraints constraints = size_requirements(graph);
  std::vector<ops::SizeProfile> profiles = signature.profiles;
  for (ops::SizeProfile& profile : profiles) {
    Names free = signature.defaulted;
    std::erase_if(free, [&](const std::string& name) {
      return profile.min.at(name) != 1 || profile.max.at(name) != kUnbounded;
    });
    profile.opt = mend(constraints, free, profile.opt);
    for (const ir::Constraint& constraint : constraints) {
      if (constraint.holds(profile.opt)) continue;
      fail("{}; give sizes that the model accepts with --shape NAME=MIN:OPT:MAX",
           complaint(constraint, profile.opt));
    }
    warn_about_max(constraints, profile, reporter);
    if (free.empty()) continue;
    reporter.log(LogLevel::info,
                 fmt::format("tuning at the default {}; other sizes work too, and --shape "
                             "NAME=MIN:OPT:MAX tunes for yours",
                             sizes_text(free, profile.opt)));
  }
  return profiles;
}

}  // namespace burnish::builder
