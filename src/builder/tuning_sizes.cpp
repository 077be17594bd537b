#include "builder/tuning_sizes.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <set>
#include <string>

#include "builder/planner.h"
#include "core/fail.h"
#include "ir/scopes.h"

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

/// Adds `to`, and the sizes on a geometric path to it from `from` in steps of bounded growth.
void add_path(const Sizes& from, const Sizes& to, std::vector<Sizes>& points) {
  constexpr double kMostGrowth =
      4.01;  // So that rounding never adds a step to an exact power of 4.
  constexpr double kMostSteps = 5;
  const auto log_size = [](int64_t size) { return std::log(std::max<double>(size, 1)); };
  double distance = 0;
  for (const auto& [name, size] : from)
    distance += std::abs(log_size(to.at(name)) - log_size(size));
  // Within a factor of two, what was tuned at `from` serves.
  if (distance <= std::log(2)) return;
  const int steps = std::min(std::ceil(distance / std::log(kMostGrowth)), kMostSteps);
  for (int step = 1; step <= steps; ++step) {
    Sizes& point = points.emplace_back();
    for (const auto& [name, size] : from) {
      const double share = static_cast<double>(step) / steps;
      point[name] = std::llround(std::exp(std::lerp(log_size(size), log_size(to.at(name)), share)));
    }
  }
}

void set_typical(Dim symbol, int64_t value, Sizes& sizes) {
  sizes[symbol.name()] = std::clamp(value, symbol.range().low, symbol.range().high);
}

/// Gives each of the `open` symbols in `shape` the size that `like` has on that axis.
void copy_typical(const Dims& open, const Dims& shape, const Dims& like, Sizes& sizes) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (std::ranges::count(open, shape[axis]) == 0) continue;
    set_typical(shape[axis], std::max<int64_t>(evaluate(like[axis], sizes), 1), sizes);
  }
}

Dims likely_shape(const ir::Node& control, int64_t index) {
  constexpr int64_t kTypicalTrips = 16;
  if (const auto* custom = control.as<ir::Custom>()) return custom->results[index].shape;
  const ir::Graph& body = *ir::bodies_of(control.op).front();
  const auto* loop = control.as<ir::Loop>();
  Dims shape = body[body.outputs[loop == nullptr ? index : index + 1].node].type.shape;
  if (loop != nullptr && index >= loop->carried) shape.insert(shape.begin(), kTypicalTrips);
  return shape;
}

int64_t likely_value(const ir::Graph& graph, const ir::Node& read, const Sizes& sizes) {
  const std::optional<runtime::Compute> compute = host_computation(graph, read);
  // A division by an empty axis gives the largest integer.
  constexpr int64_t kLargestLikely = int64_t{1} << 32U;
  try {
    const int64_t value = compute ? runtime::compute_size(*compute, sizes)
                                  : evaluate(read.as<ir::ReadSize>()->typical, sizes);
    return value <= kLargestLikely ? value : 1;
  } catch (const InputError&) {
    // The guesses before it do not fit together. That only keeps their segments from being timed.
    return 1;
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

Constraints input_requirements(const ir::Graph& graph) {
  const Dims later = ir::data_symbols(graph);
  Constraints constraints = size_requirements(graph);
  std::erase_if(constraints, [&](const ir::Constraint& constraint) {
    return std::ranges::any_of(ir::symbols_used(constraint),
                               [&](Dim symbol) { return std::ranges::count(later, symbol) > 0; });
  });
  return constraints;
}

std::vector<Sizes> spread_over(const ops::SizeProfile& profile) {
  Sizes low = profile.min;
  Sizes high = profile.max;
  for (const auto& [name, size] : profile.opt) {
    if (high[name] == kUnbounded) low[name] = high[name] = size;
  }
  std::vector<Sizes> points{profile.opt};
  add_path(profile.opt, low, points);
  add_path(profile.opt, high, points);
  return points;
}

Sizes with_typical_sizes(const ir::Graph& graph, Sizes sizes) {
  for (const ir::Node& node : graph.nodes) {
    if (const auto* read = node.as<ir::ReadSize>()) {
      set_typical(read->symbol, likely_value(graph, node, sizes), sizes);
    } else if (const auto* result = node.as<ir::Result>()) {
      copy_typical(result->binds, node.type.shape,
                   likely_shape(graph.operand(node, 0), result->index), sizes);
    } else if (const auto* loop = node.as<ir::Loop>()) {
      const ir::Graph& body = *loop->bodies[0];
      for (int64_t i = 0; i < loop->carried; ++i) {
        copy_typical(loop->open, body[body.inputs[i + 1].node].type.shape,
                     graph.operand(node, i).type.shape, sizes);
      }
    }
    for (const ir::Body& body : ir::bodies_of(node.op)) {
      sizes = with_typical_sizes(*body, std::move(sizes));
    }
  }
  return sizes;
}

std::vector<ops::SizeProfile> settle_profiles(const ir::Graph& graph,
                                              const ops::Signature& signature,
                                              const Reporter& reporter) {
  const Constraints constraints = input_requirements(graph);
  std::vector<ops::SizeProfile> profiles = signature.profiles;
  for (ops::SizeProfile& profile : profiles) {
    Names free = signature.defaulted;
    std::erase_if(free, [&](const std::string& name) {
      return profile.min.at(name) != 0 || profile.max.at(name) != kUnbounded;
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
