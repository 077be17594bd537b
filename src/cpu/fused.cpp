// Runs a kernel that has no anchor: cuts its domain into blocks, and shares them among threads.
#include <algorithm>
#include <vector>

#include "core/tensor.h"
#include "cpu/machine.h"
#include "cpu/routine.h"

namespace burnish::cpu {
namespace {

/// Below this many instructions on single points, a task costs more to hand over than to do.
constexpr int64_t kLeastTaskWork = 32768;

struct Loop {
  int cell = 0;
  int64_t extent = 0;
  int64_t step = 1;

  int64_t count() const { return ceil_div(extent, step); }
};

int64_t block_count(std::span<const Loop> loops) {
  int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.count();
  return count;
}

class FusedJob {
 public:
  FusedJob(const Bytecode& code, const std::optional<WindowPattern>& window, const Sizes& sizes,
           int threads)
      : code_(code), cells_(code.first_cells(sizes)) {
    if (window) window_.emplace(code, *window, sizes);
    int64_t work = std::ssize(code.operations);
    for (int cell = 0; cell < code.outer_count + code.inner_count; ++cell) {
      loops_.push_back(
          {cell, std::max<int64_t>(evaluate(code.variables[cell].extent(), sizes), 0)});
      work *= loops_.back().extent;
    }
    Loop& row = loops_[code.row_cell];
    Loop& column = loops_[code.column_cell];
    const BlockShape shape = block_shape(code.axes, row.extent, column.extent);
    row.step = shape.rows;
    column.step = shape.columns;

    const int64_t wanted = std::clamp<int64_t>(work / kLeastTaskWork, 1, tasks_for(threads));
    const auto split = [&](Loop& loop, int64_t unit) {
      while (!code.is_inner(loop.cell) && loop.step > 2 * unit &&
             block_count(outer()) < std::min<int64_t>(wanted, threads)) {
        loop.step = round_up(loop.step / 2, unit);
      }
    };
    split(row, 1);
    split(column, code.simd->lanes);
    tasks_ = std::min(wanted, block_count(outer()));
  }

  void operator()(const Launch& launch) const {
    const int64_t blocks = block_count(outer());
    const int64_t rounds = block_count(inner());
    launch.pool->run(tasks_, [&](int64_t task, int thread) {
      Machine machine(code_, cells_, launch.slots, launch.scratch(thread));
      sweep(machine, outer(), part_start(blocks, tasks_, task),
            part_start(blocks, tasks_, task + 1), [&] {
              for (const Phase& phase : code_.phases) {
                if (window_ && &phase == window_->pattern.phase) {
                  machine.run(*window_);
                } else if (phase.loops) {
                  machine.reset(phase);
                  sweep(machine, inner(), 0, rounds, [&] { machine.run(phase); });
                } else {
                  machine.run(phase);
                }
              }
            });
    });
  }

 private:
  std::span<const Loop> outer() const { return std::span(loops_).first(code_.outer_count); }
  std::span<const Loop> inner() const { return std::span(loops_).subspan(code_.outer_count); }

  void move(Machine& machine, const Loop& loop, int64_t position) const {
    machine.cell(loop.cell) = position;
    const int64_t size = std::min(loop.step, loop.extent - position);
    if (loop.cell == code_.row_cell) machine.shape().rows = size;
    if (loop.cell == code_.column_cell) machine.shape().columns = size;
  }

  /// Puts the machine on each of the blocks from `first` up to `last` in turn.
  template <class Body>
  void sweep(Machine& machine, std::span<const Loop> loops, int64_t first, int64_t last,
             const Body& body) const {
    if (first == last) return;
    int64_t rest = first;
    for (size_t i = loops.size(); i-- > 0; rest /= loops[i].count()) {
      move(machine, loops[i], rest % loops[i].count() * loops[i].step);
    }
    for (int64_t block = first; block < last; ++block) {
      body();
      for (size_t i = loops.size(); i-- > 0;) {
        const int64_t next = machine.cell(loops[i].cell) + loops[i].step;
        move(machine, loops[i], next < loops[i].extent ? next : 0);
        if (next < loops[i].extent) break;
      }
    }
  }

  const Bytecode& code_;
  std::vector<int64_t> cells_;
  std::optional<Window> window_;
  std::vector<Loop> loops_;
  int64_t tasks_ = 0;
};

/// Adds the sizes by which the formula divides the variable, if they also divide its extent.
void find_divisors(Dim formula, Dim variable, Dims& found) {
  for (const Term& term : formula.terms()) {
    for (const Atom* atom : term.factors) {
      if (atom->kind != Atom::Kind::divide && atom->kind != Atom::Kind::modulo) continue;
      const Dim divisor = atom->right;
      if (is_size(divisor) && slope(atom->left, variable) == Dim(1) &&
          variable.extent() != divisor &&
          variable.extent() / divisor * divisor == variable.extent()) {
        found.push_back(divisor);
      }
      find_divisors(atom->left, variable, found);
    }
  }
}

/// Splits the variables from `first` on by their divisors.
void split_variables(kernel::Kernel& kernel, Dims& variables, size_t first) {
  for (size_t i = first; i < variables.size();) {
    const Dim variable = variables[i];
    Dims divisors;
    for (const kernel::Instr& instr : kernel.body) find_divisors(instr.expr, variable, divisors);
    if (divisors.empty()) {
      ++i;
      continue;
    }
    // After the largest, the divisions by its factors often cancel.
    Dim divisor = divisors.front();
    for (const Dim other : divisors) {
      if (other / divisor * divisor == other) divisor = other;
    }
    const Dim high = Dim::index(variable.name() + "_high", variable.extent() / divisor);
    const Dim low = Dim::index(variable.name() + "_low", divisor);
    kernel::map_formulas(kernel, [&](Dim formula) {
      return recombine(substitute(formula, variable, high * divisor + low));
    });
    variables[i] = low;
    variables.insert(variables.begin() + static_cast<int64_t>(i), high);
  }
}

/// Where a reshape has merged axes into the fastest one or a reduced one, each point would have to
/// divide its index. Splitting that axis again gives loads with plain strides.
kernel::Kernel split_merged_axes(kernel::Kernel kernel) {
  if (!kernel.outer.empty()) split_variables(kernel, kernel.outer, kernel.outer.size() - 1);
  split_variables(kernel, kernel.inner, 0);
  return kernel;
}

class FusedRoutine final : public Routine {
 public:
  explicit FusedRoutine(Bytecode code) : code_(std::move(code)) {}

  Job bind(const Sizes& sizes, int threads) const override {
    return {Machine::scratch_bytes(code_), FusedJob(code_, window_, sizes, threads)};
  }

 private:
  Bytecode code_;
  std::optional<WindowPattern> window_ = find_window(code_);
};

}  // namespace

std::shared_ptr<const Routine> fused_routine(const kernel::Problem& problem, const Sizes& sizes,
                                             const Simd& simd) {
  const Dims& outer = problem.kernel.outer;
  if (outer.size() >= 2 && !problem.kernel.inner.empty() &&
      evaluate(outer.back().extent(), sizes) >= simd.lanes / 2) {
    Bytecode code = compile(problem, {outer[outer.size() - 2], outer.back()}, simd);
    if (find_window(code)) return std::make_shared<FusedRoutine>(std::move(code));
  }
  kernel::Problem split = problem;
  split.kernel = split_merged_axes(problem.kernel);
  return std::make_shared<FusedRoutine>(
      compile(split, choose_block_axes(split.kernel, sizes), simd));
}

}  // namespace burnish::cpu
