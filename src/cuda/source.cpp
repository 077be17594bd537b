#include "cuda/source.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <map>

#include "core/fail.h"
#include "cuda/schedules.h"

namespace burnish::cuda {
namespace {

std::vector<Schedule> schedules(const kernel::Problem& problem, const Hardware& hardware) {
  if (problem.product() != nullptr) {
    if (problem.product()->packed) return packed_schedules(problem, hardware);
    std::vector<Schedule> all = product_schedules(problem, hardware);
    std::ranges::move(tma_schedules(problem, hardware), std::back_inserter(all));
    return all;
  }
  if (problem.stem() != nullptr) return stem_schedules(problem, hardware);
  if (problem.attention() != nullptr) return attention_schedules(problem, hardware);
  if (problem.direct() != nullptr) return direct_schedules(problem);
  return fused_schedules(problem, hardware);
}

std::vector<std::string> likeliest(const std::vector<Schedule>& all, const Sizes& sizes,
                                   size_t count) {
  std::multimap<double, const Schedule*> ranked;
  for (const Schedule& schedule : all) {
    if (const double cost = schedule.cost(sizes); cost != INFINITY) ranked.emplace(cost, &schedule);
  }
  const auto leader = std::ranges::find_if(ranked, [](auto& at) { return at.second->can_lead; });
  if (leader == ranked.end()) return {};
  const double best = ranked.begin()->first;
  // A short search leaves out what the cost model puts far behind a tactic of the other kind.
  const auto is_outclassed = [&](double cost, const Schedule& schedule) {
    constexpr size_t kShortSearch = 8;
    return count <= kShortSearch && schedule.can_lead != ranked.begin()->second->can_lead &&
           cost > 1.4 * best;
  };
  // Tactics that differ only after the slash are close kin. Two of them say enough about the rest.
  std::map<std::string, int> kin;
  std::array<size_t, 2> room{count * 5 / 8, count};
  std::vector<std::string> names;
  const auto add = [&](const Schedule& schedule) {
    size_t& left = room.at(schedule.can_lead ? 1 : 0);
    if (left == 0 || ++kin[schedule.name.substr(0, schedule.name.find('/'))] > 2) return;
    --left;
    names.push_back(schedule.name);
  };
  add(*leader->second);
  for (const auto& [cost, schedule] : ranked) {
    if (schedule != leader->second && !is_outclassed(cost, *schedule)) add(*schedule);
  }
  return names;
}

}  // namespace

kernel::Target target_of(const Hardware& hardware) {
  const bool has_mma = hardware.capability >= 80;
  return {.vector_operands = true,
          .tunes_across_ranges = true,
          .has_stems = has_mma,
          .overlaps_products = hardware.capability == 90,
          .multiplies_int8 = has_mma,
          .multiplies_fp8 = hardware.capability >= 89,
          .unpacks_weights = has_mma};
}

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
  if (blocks <= 0) return {};
  std::vector<int64_t> words = evaluate(source.symbols, sizes);
  words.push_back(0);  // The plainest Manner.
  return {{{blocks, std::move(words)}}};
}

std::vector<std::string> own_tactics(const kernel::Problem& problem, const Sizes& sizes,
                                     const Hardware& hardware, size_t count, int streams) {
  const std::vector<Schedule> offered = schedules(problem, hardware);
  std::vector<std::string> names = likeliest(offered, sizes, count);
  if (streams == 1) return names;
  Hardware share = hardware;
  constexpr int kLargestCluster = 8;
  share.multiprocessors = std::max(hardware.multiprocessors / streams, kLargestCluster);
  for (std::string& name : likeliest(schedules(problem, share), sizes, count)) {
    if (std::ranges::count(names, name) == 0 &&
        std::ranges::count(offered, name, &Schedule::name) > 0)
      names.push_back(std::move(name));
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
