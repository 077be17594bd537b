#include "builder/tactic_choice.h"

#include <algorithm>
#include <chrono>

#include "builder/timing_cache.h"
#include "builder/tuner.h"
#include "builder/tuning_sizes.h"
#include "core/fail.h"
#include "core/text.h"

namespace burnish::builder {
namespace {

/// A layer that waits for the tuner's choice.
struct Request {
  std::vector<runtime::Layer>* layers = nullptr;
  size_t number = 0;
  int64_t work = 0;
  const Facts::value_type* forced = nullptr;  ///< A pattern and its tactic.
};

/// The last entry whose pattern matches the layer's name or one of its sources, or null.
const Facts::value_type* forced_on(const PortableModel& model, const runtime::Segment& segment,
                                   size_t step) {
  const Facts::value_type* found = nullptr;
  for (const auto& entry : model.options.layer_tactics) {
    const auto matches = [&](std::uint32_t source) {
      return matches_glob(entry.first, model.graph.source_names[source]);
    };
    if (matches_glob(entry.first, segment.names[step]) ||
        std::ranges::any_of(segment.program.steps[step].sources, matches))
      found = &entry;
  }
  return found;
}

/// Sizes that are guessed, or spread over a range, may be ones that the model would refuse. A
/// kernel must never run at those, so the first of `points` is then not timed and the others are
/// left out.
void request_layers(runtime::Segment& segment, const std::vector<Sizes>& points,
                    const PortableModel& model, Tuner& tuner, std::vector<Request>& requests) {
  const std::vector<kernel::Step>& steps = segment.program.steps;
  segment.layers.resize(steps.size());
  for (const Sizes& sizes : points) {
    const bool first = &sizes == points.data();
    const bool valid = std::ranges::all_of(segment.assumptions,
                                           [&](const auto& each) { return each.holds(sizes); });
    for (size_t i = 0; i < steps.size(); ++i) {
      const kernel::Problem& problem = steps[i].problem;
      const bool timed = valid && std::ranges::all_of(problem.slots, [&](const kernel::Slot& slot) {
                           return evaluate(slot.elements, sizes) > 0;
                         });
      if (!first && (!timed || problem.symbols().empty())) continue;
      const Facts::value_type* forced = forced_on(model, segment, i);
      requests.push_back(
          {&segment.layers[i],
           tuner.add(problem, sizes, model.graph.source_names.first_of(steps[i].sources), timed,
                     forced != nullptr ? forced->second : ""),
           evaluate(problem.slots[problem.written_slot()].elements, sizes), forced});
    }
  }
}

/// A pattern has done its job if any of its layers took the tactic.
void check_forced(const Facts& patterns, const std::vector<Request>& requests, const Tuner& tuner,
                  bool insists, const Reporter& reporter) {
  for (const auto& entry : patterns) {
    const auto took_it = [&](const Request& request) {
      return request.forced == &entry && tuner.choice(request.number).tactic == entry.second;
    };
    if (std::ranges::any_of(requests, took_it)) continue;
    std::vector<std::string> offered;
    for (const Request& request : requests) {
      if (request.forced != &entry) continue;
      for (std::string& tactic : tuner.on_offer(request.number)) {
        if (std::ranges::count(offered, tactic) == 0) offered.push_back(std::move(tactic));
      }
    }
    const std::string message =
        offered.empty()
            ? fmt::format(
                  "the tactic pattern \"{}\" matches no layer; \"burnish inspect --layers\" "
                  "lists them",
                  entry.first)
            : fmt::format(
                  "no layer that matches \"{}\" can take the tactic \"{}\"; those on offer "
                  "are {}",
                  entry.first, entry.second, quoted_list(offered));
    if (insists) fail("{}", message);
    reporter.log(LogLevel::warning, message);
  }
}

}  // namespace

void choose_tactics(CompiledModel& model, const LoadOptions& options, const Guidance& guidance,
                    size_t room, const Reporter& reporter) {
  const bool cached = !options.timing_cache.empty();
  Tuning known = cached ? read_timing_cache(options.timing_cache, reporter) : Tuning{};
  known.merge(model.tuning);
  backend::Backend& backend = *model.module.backend;
  Tuner tuner(backend, model.portable.search, options.tune, known, guidance, reporter, room);
  const ir::Graph& graph = model.portable.graph;
  std::vector<Request> requests;
  for (runtime::Variant& variant : model.module.variants) {
    std::vector<Sizes> points = backend.target().tunes_across_ranges
                                    ? spread_over(variant.sizes)
                                    : std::vector{variant.sizes.opt};
    for (Sizes& sizes : points) sizes = with_typical_sizes(graph, std::move(sizes));
    for (runtime::Segment& segment : variant.segments) {
      request_layers(segment, points, model.portable, tuner, requests);
    }
  }
  const auto update_cache = [&](const Reporter& to) {
    if (cached && !tuner.was_short_of_memory()) {
      update_timing_cache(options.timing_cache, tuner.chosen(), to);
    }
  };
  // A build that is killed loses only the last few seconds of its tuning.
  constexpr std::chrono::seconds kBetweenSaves{5};
  auto saved = Reporter::Clock::now();
  try {
    tuner.run([&] {
      if (Reporter::Clock::now() - saved < kBetweenSaves) return;
      update_cache({});
      saved = Reporter::Clock::now();
    });
  } catch (...) {
    update_cache({});
    throw;
  }
  update_cache(reporter);
  check_forced(model.portable.options.layer_tactics, requests, tuner, guidance.insists_on_tactics,
               reporter);

  for (const Request& request : requests) {
    const Choice& choice = tuner.choice(request.number);
    request.layers->push_back({choice.routine, choice.tactic, choice.microseconds, request.work});
  }
  model.tuning.merge(tuner.chosen());
  model.stats.tactics_timed = tuner.tactics_timed();
  model.stats.kernels_compiled = tuner.kernels_compiled();
}

}  // namespace burnish::builder
