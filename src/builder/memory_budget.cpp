#include "builder/memory_budget.h"

#include <algorithm>
#include <array>
#include <set>

#include "builder/tuning_sizes.h"
#include "core/fail.h"
#include "ir/origin.h"
#include "runtime/schedule.h"

namespace burnish::builder {
namespace {

std::string size_text(size_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.2f} {}", size, kUnits.at(unit));
}

std::string budget_text(const MemoryBudget& budget) {
  return budget.is_all_free ? size_text(budget.bytes) + " are free"
                            : "the memory budget is " + size_text(budget.bytes);
}

/// A copy that is a matter of choice should leave the caller as much again.
bool leaves_room(size_t copied, const MemoryBudget& budget) { return copied <= budget.bytes / 2; }

/// For a scope, gives each step that has no tactic yet one that needs no memory.
class StandInLayers {
 public:
  explicit StandInLayers(runtime::Module& module) {
    const runtime::Layer stand_in{std::make_shared<backend::Routine>()};
    for (runtime::Variant& variant : module.variants) {
      for (runtime::Segment& segment : variant.segments) {
        if (!segment.layers.empty()) continue;
        segment.layers.assign(segment.program.steps.size(), {stand_in});
        filled_.push_back(&segment);
      }
    }
  }
  StandInLayers(const StandInLayers&) = delete;
  StandInLayers& operator=(const StandInLayers&) = delete;
  ~StandInLayers() {
    for (runtime::Segment* segment : filled_) segment->layers.clear();
  }

 private:
  std::vector<runtime::Segment*> filled_;
};

size_t activation_bytes(const runtime::Module& module, const ir::Graph& graph) {
  size_t most = 0;
  for (const runtime::Variant& variant : module.variants) {
    const Sizes sizes = with_typical_sizes(graph, variant.sizes.opt);
    for (const runtime::Segment& segment : variant.segments) {
      // Sizes that data sets are only guessed, and a guess must not refuse a model.
      const auto is_known = [&](Dim symbol) { return variant.sizes.opt.contains(symbol.name()); };
      const auto holds = [&](const ir::Constraint& each) { return each.holds(sizes); };
      if (std::ranges::all_of(segment.symbols, is_known) &&
          std::ranges::all_of(segment.assumptions, holds)) {
        most = std::max(most, runtime::Schedule(segment, sizes).arena_bytes());
      }
    }
  }
  return most;
}

[[noreturn]] void fail_to_fit(const MemoryNeeds& needs, const WeightBytes& if_borrowed,
                              Device device, const MemoryBudget& budget) {
  std::vector<std::string> remedies{budget.is_all_free ? "free some memory" : "raise the budget"};
  if (!needs.borrow && if_borrowed.borrowed > 0) {
    remedies.push_back(
        fmt::format("borrow the weights (which spares {})", size_text(if_borrowed.borrowed)));
  }
  if (needs.weights.own < budget.bytes) remedies.emplace_back("build for smaller shapes");
  const size_t borrowed = needs.weights.borrowed;
  fail<OutOfMemoryError>(
      "the engine needs {} on {}, but {}: {} for weights{} and {} for activations\n  {}, or use a "
      "lower precision",
      size_text(needs.total()), to_string(device), budget_text(budget),
      size_text(needs.weights.own),
      borrowed == 0 ? "" : fmt::format(" (besides {} that it borrows)", size_text(borrowed)),
      size_text(needs.activations), fmt::join(remedies, ", "));
}

}  // namespace

MemoryBudget::MemoryBudget(backend::Backend& backend, size_t requested)
    : bytes(backend.free_memory()), is_all_free(requested == 0 || requested > bytes) {
  if (!is_all_free) bytes = requested;
}

bool expects_to_borrow(const onnx::Model& model, const BuildOptions& options, Device device,
                       const MemoryBudget& budget) {
  const bool halves = options.precision == Precision::fp16 || options.precision == Precision::bf16;
  std::set<std::string> seen;
  size_t total = 0;
  bool can_borrow = false;
  for (const onnx::TensorData& tensor : model.initializers) {
    const ir::WeightRef& weight = tensor.weight;
    if (!weight || !ir::is_lent(*weight) || !seen.insert(ir::identity_of(*weight)).second) continue;
    const bool converted = halves && weight->dtype == DType::float32;
    total += ir::bytes_of(*weight) / (converted ? 2 : 1);
    const std::optional<ir::Location> found = ir::locate(weight);
    can_borrow = can_borrow || (!converted && found && found->view.device == device);
  }
  return can_borrow &&
         (options.weights == WeightPolicy::borrow ||
          (options.weights == WeightPolicy::automatic && !leaves_room(total, budget)));
}

MemoryNeeds fit_to_budget(runtime::Module& module, const ir::Graph& graph, WeightPolicy policy,
                          const MemoryBudget& budget) {
  const StandInLayers stand_ins(module);
  const WeightBytes if_borrowed = weigh(module, true);
  MemoryNeeds needs{false, weigh(module, false), activation_bytes(module, graph)};
  const bool is_tight = !leaves_room(needs.weights.own, budget) || needs.total() > budget.bytes;
  if (policy == WeightPolicy::borrow ||
      (policy == WeightPolicy::automatic && is_tight && if_borrowed.borrowed > 0)) {
    needs = {true, if_borrowed, needs.activations};
  }
  if (needs.total() > budget.bytes) {
    fail_to_fit(needs, if_borrowed, module.backend->device(), budget);
  }
  return needs;
}

std::string explain_choice(const MemoryNeeds& needs, const MemoryBudget& budget) {
  if (!needs.borrow) {
    return fmt::format("copying {} of weights; {}", size_text(needs.weights.own),
                       budget_text(budget));
  }
  return fmt::format("borrowing {} of weights, which must not change, and copying {}; {}",
                     size_text(needs.weights.borrowed), size_text(needs.weights.own),
                     budget_text(budget));
}

void fail_to_pack(size_t needed, size_t room) {
  fail<OutOfMemoryError>(
      "the weights need at least {} in the form that this device reads, but {} are left beside "
      "the activations\n  free some memory, or raise the memory budget",
      size_text(needed), size_text(room));
}

}  // namespace burnish::builder
