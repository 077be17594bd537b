// A fused kernel, scheduled for blocks of points.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cpu/block_axes.h"
#include "cpu/formula.h"
#include "cpu/simd.h"
#include "kernel/program.h"

namespace burnish::cpu {

/// Registers hold these types as float, a boolean being 0 or 1. They hold float64 as double, and
/// integers as int64_t.
constexpr bool held_as_float(DType dtype) {
  return compute_type(dtype) == DType::float32 || dtype == DType::boolean;
}

/// A formula on a block: start + across, where only `across` changes along the columns.
struct Index {
  Formula start;
  Formula across;
  /// The slope of `start`, if it has one.
  std::optional<Formula> row_step;
  /// The slope of `across`, if it has one that all rows share.
  std::optional<Formula> column_step;
  bool across_by_row = false;

  bool is_affine() const { return row_step && column_step; }
};

/// An instruction, with what it takes to run it. Its value has one row unless `by_row`, and one
/// column unless `by_column`, in which case its rows are contiguous.
struct Operation {
  kernel::Instr instr;
  bool by_row = false;
  bool by_column = false;
  /// Of a load or store: the type in memory.
  DType stored = DType::float32;
  Index index;
  std::vector<Index> guards;
  /// Whether the index and all guards have a column step.
  bool has_runs = false;
  /// Of a position: its variable's cell and extent.
  int cell = 0;
  Formula extent;
  /// Of a constant that is held as float.
  float constant = 0;
  /// Of a map or reduce: its vector form, if it has one.
  Simd::Map map = nullptr;
  /// Of a map: a store whose memory can serve as its register, or -1.
  int direct_store = -1;
};

struct Action {
  int operation = 0;
  /// The register for its value.
  int target = 0;
};

struct Phase {
  /// Whether it repeats for each block of the inner domain.
  bool loops = false;
  std::vector<Action> actions;
};

struct Bytecode {
  const Simd* simd = nullptr;
  /// By cell. The outer variables come first, and the inner ones next.
  Dims variables;
  int outer_count = 0;
  int inner_count = 0;
  BlockAxes axes;
  int row_cell = 0;
  int column_cell = 0;
  std::vector<Operation> operations;
  std::vector<Phase> phases;
  int registers = 0;

  bool is_inner(int cell) const { return cell >= outer_count; }
  /// The cells' values at the first point of the domain.
  std::vector<int64_t> first_cells(const Sizes& sizes) const;
};

Bytecode compile(const kernel::Problem& problem, const BlockAxes& axes, const Simd& simd);

}  // namespace burnish::cpu
