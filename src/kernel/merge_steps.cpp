#include "kernel/merge_steps.h"

#include <algorithm>
#include <optional>

#include "core/fail.h"
#include "core/narrow.h"
#include "kernel/index_map.h"
#include "kernel/unroll.h"

namespace burnish::kernel {
namespace {

using Kind = Instr::Kind;

int count_of(const Kernel& kernel, Kind kind) {
  return static_cast<int>(std::ranges::count(kernel.body, kind, &Instr::kind));
}

Dim points(const Dims& variables) { return product(extents(variables)); }

Dim row_major(const Dims& variables) {
  Dim flat = 0;
  for (const Dim variable : variables) flat = flat * variable.extent() + variable;
  return flat;
}

/// Whether it is a reduction that fills a buffer of its own, with one result for each outer point.
bool reduces_to_own_buffer(const Problem& problem) {
  const Kernel& kernel = problem.kernel;
  const Instr& store = kernel.body.back();
  const Slot& slot = problem.slots[store.slot];
  return count_of(kernel, Kind::reduce) > 0 && count_of(kernel, Kind::store) == 1 &&
         slot.role == Role::activation && slot.elements == points(kernel.outer) &&
         store.guards.empty() && store.expr == row_major(kernel.outer);
}

/// Splits variables where a step of `address` along them would carry over the stride `boundary`.
void split_at(Kernel& kernel, Dim& address, Dim boundary) {
  for (Dims* list : {&kernel.outer, &kernel.inner}) {
    for (auto at = list->begin(); at != list->end(); ++at) {
      const Dim variable = *at;
      const std::optional<Dim> stride = slope(address, variable);
      if (!stride || !stride->is_constant() || stride->value() <= 0 || !boundary.is_constant() ||
          boundary.value() % stride->value() != 0)
        continue;
      const int64_t run = boundary.value() / stride->value();
      if (run < 2 || variable.extent() == run || !provably_multiple(variable.extent(), run))
        continue;
      const Dim slow = Dim::index(variable.name() + "s", variable.extent() / run);
      const Dim fast = Dim::index(variable.name() + "f", run);
      const auto split = [&](Dim formula) {
        return substitute(formula, variable, slow * run + fast);
      };
      map_formulas(kernel, split);
      address = split(address);
      *at = fast;
      list->insert(at, slow);
      return;
    }
  }
}

/// A step that fills a buffer, and the next one, which reads it at one place for each point.
class Pair {
 public:
  Pair(const Step& first, const Step& second, Dim address)
      : first_(first), second_(second), address_(address) {}

  /// The second reduces over the same domain, as a variance after its mean does.
  std::optional<Step> share_domain() const {
    if (extents(maker().outer) != extents(reader().outer) ||
        extents(maker().inner) != extents(reader().inner) || address_ != row_major(reader().outer))
      return std::nullopt;
    return joined(maker(), reader(), reader().outer, reader().inner, true);
  }

  /// The second quantizes rows that are also needed as they are, as a norm's are for a residual.
  std::optional<Step> encode_rows() const {
    Dims domain = maker().outer;
    domain.insert(domain.end(), maker().inner.begin(), maker().inner.end());
    const Instr& store = maker().body.back();
    if (!is_code(second_.problem.dtype()) || !reader().inner.empty() || maker().inner.empty() ||
        !store.guards.empty() || store.expr != row_major(domain) ||
        address_ != row_major(reader().outer) || points(domain) != points(reader().outer))
      return std::nullopt;
    const Dims index = unflatten(store.expr, extents(reader().outer));
    Kernel rows{maker().outer, maker().inner, reader().body};
    map_formulas(rows, [&](Dim formula) {
      return recombine(substitute(formula, [&](Dim variable) {
        const auto found = std::ranges::find(reader().outer, variable);
        return found == reader().outer.end() ? variable : index[found - reader().outer.begin()];
      }));
    });
    return joined(maker(), rows, rows.outer, rows.inner, true);
  }

  /// The second sums up short columns of the results of a window, as a squeeze does.
  std::optional<Step> reduce_windows() const {
    if (maker().inner.size() < 2 || !has_small_window(maker()) || reader().inner.empty() ||
        reader().outer.empty() || std::ranges::max(stages(reader())) != 1 ||
        points(reader().inner).range().high > kLongestBand)
      return std::nullopt;
    Dims pixels = reader().outer;
    pixels.insert(pixels.end() - 1, reader().inner.begin(), reader().inner.end());
    if (address_ != row_major(pixels) || points(pixels) != points(maker().outer))
      return std::nullopt;

    Kernel split = reader();
    Dim address = address_;
    const Dims shape = extents(maker().outer);
    for (auto axis = shape.end() - 1; axis != shape.begin(); --axis)
      split_at(split, address, product({axis, shape.end()}));
    return joined(unroll_inner(maker()), split, unflatten(address, shape), {}, true);
  }

  /// The second spreads the results, and computing them again at each point costs less than a
  /// launch. Only it may read them.
  std::optional<Step> repeat_reduction() const {
    constexpr int64_t kMostTerms = 6'000'000;
    constexpr int64_t kLongestSum = 64;
    if (!reader().inner.empty() || maker().inner.size() != 1 || reader().outer.empty() ||
        std::ranges::max(stages(maker())) != 1 ||
        slope(address_, reader().outer.back()) != Dim(1) ||
        points(maker().inner).range().high > kLongestSum ||
        (points(reader().outer) * points(maker().inner)).range().high > kMostTerms)
      return std::nullopt;
    Kernel widened = reader();
    widened.inner = {Dim::index("term", points(maker().inner))};
    return joined(maker(), widened, unflatten(address_, extents(maker().outer)), widened.inner,
                  false);
  }

 private:
  const Kernel& maker() const { return first_.problem.kernel; }
  const Kernel& reader() const { return second_.problem.kernel; }

  /// Both bodies over the domain of `later`, in which `earlier` has the given index.
  Step joined(const Kernel& earlier, const Kernel& later, const Dims& outer, const Dims& inner,
              bool keeps_result) const {
    Step step{.sources = first_.sources};
    step.sources.insert(step.sources.end(), second_.sources.begin(), second_.sources.end());
    std::ranges::sort(step.sources);
    step.sources.erase(std::ranges::unique(step.sources).begin(), step.sources.end());
    const auto with_new_slot = [&](Instr instr, const Step& owner) {
      if (instr.slot < 0) return instr;
      const int old = instr.slot;
      instr.slot = static_cast<int>(std::ranges::find(step.buffers, owner.buffers[old]) -
                                    step.buffers.begin());
      if (instr.slot == std::ssize(step.buffers)) {
        step.buffers.push_back(owner.buffers[old]);
        step.problem.slots.push_back(owner.problem.slots[old]);
      }
      return instr;
    };
    const auto moved = [&](Dim formula) {
      return substitute(formula, [&](Dim variable) {
        for (size_t i = 0; i < outer.size(); ++i) {
          if (earlier.outer[i] == variable) return outer[i];
        }
        for (size_t i = 0; i < inner.size(); ++i) {
          if (earlier.inner[i] == variable) return inner[i];
        }
        return variable;
      });
    };

    SharedBody body;
    std::vector<int> numbers;
    for (const Instr& instr : earlier.body) {
      if (instr.kind != Kind::store || keeps_result)
        numbers.push_back(body.copy(with_new_slot(instr, first_), numbers, moved));
    }
    const Instr& store = earlier.body.back();
    int result = numbers[store.operands[0]];
    // A stored float may skip its rounding, but an integer must wrap.
    if (!is_float(store.dtype) || compute_type(body[result].dtype) != compute_type(store.dtype))
      result = body.add({.kind = Kind::map, .dtype = store.dtype, .operands = {result}});
    numbers.clear();
    for (const Instr& instr : later.body) {
      const bool is_result =
          instr.slot >= 0 && second_.buffers[instr.slot] == first_.buffers[store.slot];
      numbers.push_back(
          is_result ? result : body.copy(with_new_slot(instr, second_), numbers, std::identity()));
    }
    step.problem.kernel = {later.outer, later.inner, body.take()};
    return step;
  }

  const Step& first_;
  const Step& second_;
  Dim address_;
};

bool is_plain(const Problem& problem) {
  return std::holds_alternative<std::monostate>(problem.anchor) && !has_positions(problem.kernel);
}

/// `users` has the number of steps that touch each buffer.
std::optional<Step> merged(const Step& first, const Step& second, const std::vector<int>& users) {
  if (!is_plain(first.problem) || !is_plain(second.problem)) return std::nullopt;
  const int target = second.buffers[second.problem.written_slot()];
  if (std::ranges::count(first.buffers, target) + std::ranges::count(second.buffers, target) > 1)
    return std::nullopt;
  const int buffer = first.buffers[first.problem.written_slot()];
  std::optional<Dim> address;
  for (const Instr& instr : second.problem.kernel.body) {
    if (instr.slot < 0 || second.buffers[instr.slot] != buffer) continue;
    if (!instr.guards.empty() || (address && *address != instr.expr)) return std::nullopt;
    address = instr.expr;
  }
  if (!address) return std::nullopt;
  const Pair pair(first, second, *address);
  if (!reduces_to_own_buffer(first.problem)) return pair.encode_rows();
  if (std::optional<Step> step = pair.share_domain()) return step;
  if (std::optional<Step> step = pair.reduce_windows()) return step;
  return users[buffer] == 2 ? pair.repeat_reduction() : std::nullopt;
}

}  // namespace

Program merge_steps(Program program) {
  std::vector<int> users(program.buffers.size());
  for (const Step& step : program.steps) {
    for (const int buffer : step.buffers) ++users[buffer];
  }
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    std::optional<Step> both = steps.empty() ? std::nullopt : merged(steps.back(), step, users);
    if (both) steps.pop_back();
    steps.push_back(both ? *std::move(both) : std::move(step));
  }
  program.steps = std::move(steps);
  return program;
}

std::vector<int> written_slots(const Problem& problem) {
  std::vector<int> slots{problem.written_slot()};
  for (const Instr& instr : problem.kernel.body) {
    if (instr.kind == Kind::store && std::ranges::count(slots, instr.slot) == 0)
      slots.push_back(instr.slot);
  }
  return slots;
}

}  // namespace burnish::kernel
