#include "cuda/source.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/fail.h"
#include "cuda/schedules.h"

namespace burnish::cuda {
namespace {

std::vector<Schedule> schedules(const kernel::Problem& problem, const Hardware& hardware) {
  if (problem.product() != nullptr) return product_schedules(problem, hardware);
  if (problem.attention() != nullptr) return attention_schedules(problem, hardware);
  if (problem.direct() != nullptr) return direct_schedules(problem);
  return fused_schedules(problem, hardware);
}

}  // namespace

bool is_aligned(const kernel::Operand& operand, DType dtype) {
  const auto whole = [&](Dim count) {
    return provably_multiple(count, static_cast<int64_t>(16 / size_of(dtype)));
  };
  return whole(operand.offset) && std::ranges::count(operand.strides, 1) <= 1 &&
         std::ranges::all_of(operand.strides,
                             [&](Dim stride) { return stride == 1 || whole(stride); });
}

Passes passes_of(const KernelSource& source, const Sizes& sizes) {
  if (source.passes) return source.passes(sizes);
  const int64_t blocks = evaluate(source.blocks, sizes);
  return blocks <= 0 ? Passes{} : Passes{{{blocks, evaluate(source.symbols, sizes)}}};
}

std::vector<std::string> own_tactics(const kernel::Problem& problem, const Sizes& sizes,
                                     const Hardware& hardware, size_t count) {
  std::multimap<double, std::string> ranked;
  for (const Schedule& schedule : schedules(problem, hardware)) {
    if (const double cost = schedule.cost(sizes); cost != INFINITY)
      ranked.emplace(cost, schedule.name);
  }
  // Tactics that differ only after the slash are close kin. Two of them say enough about the rest.
  std::map<std::string, int> kin;
  std::vector<std::string> names;
  for (const auto& [cost, name] : ranked) {
    if (names.size() < count && ++kin[name.substr(0, name.find('/'))] <= 2) names.push_back(name);
  }
  return names;
}

KernelSource generate(const kernel::Problem& problem, const std::string& tactic,
                      const Hardware& hardware) {
  for (const Schedule& schedule : schedules(problem, hardware)) {
    if (schedule.name == tactic) return schedule.generate();
  }
  fail<Error>("the tactic \"{}\" does not serve this {} on this GPU", tactic, problem.kind());
}

}  // namespace burnish::cuda
