#include "cpu/window.h"

#include <algorithm>
#include <array>

#include "core/tensor.h"
#include "cpu/machine.h"

namespace burnish::cpu {
namespace {

using kernel::Instr;
using Kind = Instr::Kind;

Dims inner_variables(const Bytecode& code) {
  const auto first = code.variables.begin() + code.outer_count;
  return {first, first + code.inner_count};
}

/// Whether a step in the inner domain changes the formula alike at every outer point.
bool shifts_evenly(const Bytecode& code, Dim formula) {
  return std::ranges::all_of(inner_variables(code), [&](Dim variable) {
    const std::optional<Dim> step = slope(formula, variable);
    return step && std::none_of(code.variables.begin(), code.variables.begin() + code.outer_count,
                                [&](Dim outer) { return depends_on(*step, outer); });
  });
}

bool reads_channels(const Bytecode& code, const Operation& load) {
  const Instr& instr = load.instr;
  return instr.kind == Kind::load && load.stored == DType::float32 && instr.positions.empty() &&
         load.index.is_affine() && slope(instr.expr, code.axes.column) == Dim(1) &&
         shifts_evenly(code, instr.expr) && instr.guards.size() <= kMostWindowGuards &&
         std::ranges::all_of(load.guards, &Index::is_affine) &&
         std::ranges::all_of(instr.guards, [&](Dim guard) {
           return !depends_on(guard, code.axes.column) && shifts_evenly(code, guard);
         });
}

std::optional<WindowPattern> match(const Bytecode& code, const Phase& phase) {
  const auto is_reduce = [&](Action action) {
    return code.operations[action.operation].instr.kind == Kind::reduce;
  };
  if (std::ranges::count_if(phase.actions, is_reduce) != 1) return std::nullopt;
  const auto operand = [&](const Operation& operation, size_t i) {
    return &code.operations[operation.instr.operands[i]];
  };

  WindowPattern pattern{&phase, *std::ranges::find_if(phase.actions, is_reduce)};
  const Instr& reduce = code.operations[pattern.reduce.operation].instr;
  const Operation* value = &code.operations[reduce.operands[0]];
  if (reduce.reduction == ir::Reduction::sum && value->instr.kind == Kind::map &&
      value->instr.fn == ir::Fn::mul) {
    pattern.weights = operand(*value, 1);
    value = operand(*value, 0);
    if (!reads_channels(code, *pattern.weights) || !pattern.weights->guards.empty())
      return std::nullopt;
  }
  pattern.source = value;
  Scalar padding;
  if (value->instr.kind == Kind::choose) {
    pattern.source = operand(*value, 0);
    const Instr& outside = operand(*value, 1)->instr;
    if (outside.kind != Kind::constant || pattern.source->instr.guards != value->instr.guards)
      return std::nullopt;
    padding = outside.value;
  }
  const bool skippable = pattern.source->guards.empty() ||
                         padding.real == ir::identity(reduce.reduction, DType::float32).real;
  return skippable && reads_channels(code, *pattern.source) ? std::optional(pattern) : std::nullopt;
}

}  // namespace

std::optional<WindowPattern> find_window(const Bytecode& code) {
  const Dim taps = product(kernel::extents(inner_variables(code)));
  if (code.is_inner(code.row_cell) || code.is_inner(code.column_cell) || !taps.is_constant() ||
      taps.value() < 1 || taps.value() > kMostWindowTaps) {
    return std::nullopt;
  }
  const auto first = std::ranges::find_if(code.phases, &Phase::loops);
  return first == code.phases.end() ? std::nullopt : match(code, *first);
}

Window::Window(const Bytecode& code, const WindowPattern& pattern, const Sizes& sizes)
    : pattern(pattern), guard_shifts(pattern.source->guards.size()) {
  const std::vector<int64_t> origin = code.first_cells(sizes);
  std::vector<int64_t> cells = origin;
  const auto shift = [&](const Index& index) {
    return index.start(cells.data()) - index.start(origin.data());
  };
  const Shape extents = evaluate(kernel::extents(inner_variables(code)), sizes);
  Shape at(extents.size(), 0);
  do {
    std::ranges::copy(at, cells.begin() + code.outer_count);
    taps.push_back({shift(pattern.source->index),
                    pattern.weights == nullptr ? 0 : shift(pattern.weights->index)});
    for (size_t i = 0; i < guard_shifts.size(); ++i)
      guard_shifts[i].push_back(shift(pattern.source->guards[i]));
  } while (advance(at, extents));
  for (const std::vector<int64_t>& shifts : guard_shifts)
    least_shifts.push_back(std::ranges::min(shifts));
}

void Machine::run(const Window& window) {
  const auto& [phase, reduce, source, weights] = window.pattern;
  const Operation& operation = code_.operations[reduce.operation];
  const Grid x = locate(source->index);
  const Grid w = weights == nullptr ? Grid{} : locate(weights->index);
  const size_t guard_count = source->guards.size();
  std::array<Grid, kMostWindowGuards> guards;
  for (size_t i = 0; i < guard_count; ++i) guards[i] = locate(source->guards[i]);

  std::array<Tap, kMostWindowTaps> kept;
  const auto [rows, columns] = shape_of(operation);
  for (int64_t r = 0; r < rows; ++r) {
    const auto holds = [&](const auto& shift_of) {
      for (size_t i = 0; i < guard_count; ++i) {
        if (guards[i].first + r * guards[i].down + shift_of(i) < 0) return false;
      }
      return true;
    };
    std::span<const Tap> taps = window.taps;
    if (!holds([&](size_t i) { return window.least_shifts[i]; })) {
      size_t count = 0;
      for (size_t t = 0; t < taps.size(); ++t) {
        if (holds([&](size_t i) { return window.guard_shifts[i][t]; })) kept[count++] = taps[t];
      }
      taps = {kept.data(), count};
    }
    simd_.fold_taps(operation.instr.reduction,
                    static_cast<const float*>(slots_[source->instr.slot]) + x.first + r * x.down,
                    weights == nullptr ? nullptr
                                       : static_cast<const float*>(slots_[weights->instr.slot]) +
                                             w.first + r * w.down,
                    taps, columns, register_at<float>(reduce.target) + r * columns);
  }
  publish(reduce.operation, register_at(reduce.target));
}

}  // namespace burnish::cpu
