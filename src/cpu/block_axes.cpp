#include "cpu/block_axes.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "core/tensor.h"

namespace burnish::cpu {
namespace {

using kernel::Instr;

/// How an instruction changes along a variable, from the cheapest to the dearest.
enum class Pattern : std::uint8_t { fixed, contiguous, strided, irregular };

struct Axis {
  Dim variable;
  int64_t extent = 1;
  std::vector<Pattern> patterns;
};

Pattern pattern_of(const Instr& instr, Dim variable, const std::vector<bool>& varies) {
  const std::optional<Dim> step = slope(instr.expr, variable);
  const bool affine =
      step && std::ranges::none_of(instr.positions, [&](int i) { return varies[i]; }) &&
      std::ranges::all_of(instr.guards,
                          [&](Dim guard) { return slope(guard, variable).has_value(); });
  if (!affine) return Pattern::irregular;
  return *step == 0 || *step == 1 ? Pattern::contiguous : Pattern::strided;
}

Axis describe(const kernel::Kernel& kernel, Dim variable, const Sizes& sizes) {
  Axis axis{variable, evaluate(variable.extent(), sizes), {}};
  const std::vector<bool> varies = kernel::varies_with(kernel, {variable});
  for (size_t i = 0; i < varies.size(); ++i) {
    axis.patterns.push_back(varies[i] ? pattern_of(kernel.body[i], variable, varies)
                                      : Pattern::fixed);
  }
  return axis;
}

/// Whether each row of a block needs its own offsets for the columns.
bool is_coupled(const Instr& instr, const Axis& row, const Axis& column) {
  const auto both = [&](int i) {
    return row.patterns[i] != Pattern::fixed && column.patterns[i] != Pattern::fixed;
  };
  return std::ranges::any_of(instr.positions, both) ||
         std::ranges::any_of(instr.expr.terms(), [&](const Term& term) {
           const Dim part = Dim::from_terms({term}, 0);
           return depends_on(part, row.variable) && depends_on(part, column.variable);
         });
}

/// Rough processor cycles for one instruction on one block.
double block_cost(const Instr& instr, Pattern down, Pattern across, bool coupled,
                  BlockShape shape) {
  constexpr double kDispatch = 40;
  constexpr double kFormula = 6;
  constexpr double kRow = 4;
  const auto rows = static_cast<double>(down == Pattern::fixed ? 1 : shape.rows);
  const auto columns = static_cast<double>(shape.columns);
  if (instr.kind == Instr::Kind::position)
    return kDispatch + rows * (across == Pattern::fixed ? 1 : columns) * 3;
  // A load or store visits rows that are not adjacent one at a time.
  const double start = down == Pattern::irregular ? kFormula + kRow : 0;
  switch (across) {
    case Pattern::fixed:
      return kDispatch + rows * (start + (down == Pattern::strided ? kRow : 1));
    case Pattern::contiguous:
      return kDispatch + rows * (start + kRow + columns / 8);
    case Pattern::strided:
      return kDispatch + rows * (start + kRow + columns * (down == Pattern::contiguous ? 1.5 : 3));
    default:
      return kDispatch + rows * (start + kRow + columns * 1.5) +
             (coupled ? rows : 1) * (kDispatch + columns * kFormula);
  }
}

}  // namespace

BlockShape block_shape(const BlockAxes& axes, int64_t rows, int64_t columns) {
  constexpr int64_t kSquareRows = 16;
  const int64_t least_rows = axes.tall ? std::clamp<int64_t>(rows, 1, kSquareRows) : 1;
  const int64_t width = std::clamp<int64_t>(columns, 1, kBlockPoints / least_rows);
  return {std::clamp<int64_t>(rows, 1, kBlockPoints / width), width};
}

BlockAxes choose_block_axes(const kernel::Kernel& kernel, const Sizes& sizes) {
  std::vector<Axis> axes;
  for (const Dims& variables :
       {{Dim::index("spare_row", 1), Dim::index("spare_column", 1)}, kernel.outer, kernel.inner}) {
    for (const Dim variable : variables) axes.push_back(describe(kernel, variable, sizes));
  }
  const size_t first_inner = axes.size() - kernel.inner.size();
  const std::vector<bool> repeated = kernel::varies_with(kernel, kernel.inner);

  BlockAxes best;
  double least = std::numeric_limits<double>::infinity();
  for (const Axis& column : axes) {
    for (const Axis& row : axes) {
      if (&row == &column) continue;
      BlockAxes choice{row.variable, column.variable};
      for (size_t i = 0; i < repeated.size(); ++i) {
        choice.tall |=
            row.patterns[i] == Pattern::contiguous && column.patterns[i] == Pattern::strided;
        choice.tall |= row.patterns[i] != Pattern::fixed &&
                       column.patterns[i] == Pattern::irregular &&
                       !is_coupled(kernel.body[i], row, column);
      }
      const BlockShape shape = block_shape(choice, row.extent, column.extent);
      double outer_blocks = 1;
      double inner_blocks = 1;
      for (size_t i = 0; i < axes.size(); ++i) {
        const int64_t step = &axes[i] == &row      ? shape.rows
                             : &axes[i] == &column ? shape.columns
                                                   : 1;
        (i < first_inner ? outer_blocks : inner_blocks) *=
            static_cast<double>(ceil_div(std::max<int64_t>(axes[i].extent, 1), step));
      }
      double cost = 0;
      for (size_t i = 0; i < repeated.size(); ++i) {
        const Instr& instr = kernel.body[i];
        const bool reduces = instr.kind == Instr::Kind::reduce;
        // A reduction works through its operand, which lies in a register.
        const auto pattern = [&](const Axis& axis) {
          return reduces ? Pattern::contiguous : axis.patterns[i];
        };
        const bool coupled =
            pattern(column) == Pattern::irregular && is_coupled(instr, row, column);
        cost += block_cost(instr, pattern(row), pattern(column), coupled, shape) * outer_blocks *
                (repeated[i] || reduces ? inner_blocks : 1);
      }
      // A size that is 1 now may be larger later, so ties go to the real variables.
      if (cost <= least) {
        least = cost;
        best = choice;
      }
    }
  }
  return best;
}

}  // namespace burnish::cpu
