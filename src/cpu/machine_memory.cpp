// The machine's index arithmetic, and the operations that move values.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "core/narrow.h"
#include "core/saturate.h"
#include "cpu/machine.h"

namespace burnish::cpu {
namespace {

/// What a register holds a stored type as.
template <class T>
using Held = std::conditional_t<
    std::is_same_v<T, double>, double,
    std::conditional_t<std::is_integral_v<T> && !std::is_same_v<T, bool>, int64_t, float>>;

/// Whether Simd converts between the two.
template <class T, class Value>
constexpr bool kHasVectorForm = std::is_same_v<Value, float> && !std::is_same_v<T, bool>;

/// Calls `visitor` with values of the type in memory and of the type in the register, which is
/// float for codes that are converted as they move.
template <class Visitor>
void visit_move(DType stored, DType held, const Visitor& visitor) {
  if (held == DType::float32 && is_code(stored))
    return stored == DType::int8 ? visitor(std::int8_t{}, 0.0F) : visitor(std::uint8_t{}, 0.0F);
  visit_dtype(stored, [&]<class T>(T element) { visitor(element, Held<T>{}); });
}

template <class T>
void copy_run(const Plane& source, int64_t row, int64_t column, int64_t count, T* target) {
  const T* first =
      static_cast<const T*>(source.data) + row * source.row_stride + column * source.column_stride;
  if (source.column_stride == 0) {
    std::fill_n(target, count, *first);
  } else {
    std::copy_n(first, count, target);
  }
}

}  // namespace

Machine::Grid Machine::locate(const Index& index) const {
  const int64_t* cells = cells_.data();
  const int64_t across = (*index.column_step)(cells);
  return {index.start(cells) + across * cells[code_.column_cell], (*index.row_step)(cells), across};
}

void Machine::move_to(const Operation& operation, int64_t row, int64_t column) {
  for (const int position : operation.instr.positions) {
    const Plane& plane = values_[position];
    cells_[code_.operations[position].cell] = static_cast<const int64_t*>(
        plane.data)[row * plane.row_stride + column * plane.column_stride];
  }
}

void Machine::along_column(const Operation& operation, const Formula& formula, int64_t* values) {
  for (const int id : operation.instr.positions) {
    const Operation& position = code_.operations[id];
    if (position.by_row && !position.by_column)
      series_[position.cell] = static_cast<const int64_t*>(values_[id].data);
  }
  formula(cells_.data(), {shape_of(operation).rows, code_.row_cell, series_.data()}, values);
  for (const int id : operation.instr.positions) series_[code_.operations[id].cell] = nullptr;
}

void Machine::along_row(const Operation& operation, const Formula& formula, int64_t row,
                        int64_t* values) {
  move_to(operation, row, 0);
  for (const int id : operation.instr.positions) {
    const Operation& position = code_.operations[id];
    if (position.by_column) {
      series_[position.cell] =
          static_cast<const int64_t*>(values_[id].data) + row * values_[id].row_stride;
    }
  }
  cells_[code_.row_cell] += row;
  formula(cells_.data(), {shape_of(operation).columns, code_.column_cell, series_.data()}, values);
  cells_[code_.row_cell] -= row;
  for (const int id : operation.instr.positions) series_[code_.operations[id].cell] = nullptr;
}

void Machine::row_starts(const Operation& operation, const Index& index, int64_t* starts) {
  const int64_t* cells = cells_.data();
  const int64_t rows = shape_of(operation).rows;
  move_to(operation, 0, 0);
  const int64_t shift = index.column_step ? index.across(cells) : 0;
  if (index.row_step) {
    const int64_t first = index.start(cells) + shift;
    const int64_t step = (*index.row_step)(cells);
    for (int64_t r = 0; r < rows; ++r) starts[r] = first + r * step;
    return;
  }
  along_column(operation, index.start, starts);
  for (int64_t r = 0; r < rows; ++r) starts[r] += shift;
}

void Machine::evaluate_points(const Operation& operation, const Index& index, int64_t* values) {
  const auto [rows, columns] = shape_of(operation);
  int64_t* starts = temporary(kBegin);
  row_starts(operation, index, starts);
  const int64_t step = index.column_step ? (*index.column_step)(cells_.data()) : 0;
  for (int64_t r = 0; r < rows; ++r) {
    int64_t* row = values + r * columns;
    if (index.column_step) {
      for (int64_t c = 0; c < columns; ++c) row[c] = starts[r] + c * step;
    } else if (r > 0 && !index.across_by_row) {
      for (int64_t c = 0; c < columns; ++c) row[c] = values[c] + starts[r] - starts[0];
    } else {
      along_row(operation, index.across, r, row);
      for (int64_t c = 0; c < columns; ++c) row[c] += starts[r];
    }
  }
}

bool Machine::guards_hold_throughout(const Operation& operation) const {
  return std::ranges::all_of(operation.guards, [&](const Index& guard) {
    if (!guard.is_affine()) return false;
    const auto [first, down, across] = locate(guard);
    return first + std::min<int64_t>(down * (shape_.rows - 1), 0) +
               std::min<int64_t>(across * (shape_.columns - 1), 0) >=
           0;
  });
}

template <class Visit>
void Machine::for_each_run(const Operation& operation, const Visit& visit) {
  const auto [rows, columns] = shape_of(operation);
  int64_t* offsets = temporary(kOffsets);
  int64_t* guard_values = temporary(kGuard);
  if (!operation.has_runs) {
    int64_t* least = temporary(kEnd);
    std::fill_n(least, rows * columns, 0);
    for (const Index& guard : operation.guards) {
      evaluate_points(operation, guard, guard_values);
      for (int64_t i = 0; i < rows * columns; ++i) least[i] = std::min(least[i], guard_values[i]);
    }
    evaluate_points(operation, operation.index, offsets);
    for (int64_t r = 0; r < rows; ++r, least += columns, offsets += columns) {
      for (int64_t c = 0, end = 1; c < columns; c = end++) {
        if (least[c] < 0) continue;
        while (end < columns && least[end] >= 0 && offsets[end] == offsets[end - 1] + 1) ++end;
        visit(r, c, end - c, offsets[c], end - c > 1 ? 1 : 0);
      }
    }
    return;
  }
  int64_t* begin = temporary(kBegin);
  int64_t* end = temporary(kEnd);
  std::fill_n(begin, rows, 0);
  std::fill_n(end, rows, columns);
  for (const Index& guard : operation.guards) {
    row_starts(operation, guard, guard_values);
    const int64_t step = (*guard.column_step)(cells_.data());
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t first = guard_values[r];
      if (first < 0 && step > 0) {
        begin[r] = std::max(begin[r], (step - 1 - first) / step);
      } else if (first < 0) {
        end[r] = 0;
      } else if (step < 0) {
        end[r] = std::min(end[r], first / -step + 1);
      }
    }
  }
  row_starts(operation, operation.index, offsets);
  const int64_t step = (*operation.index.column_step)(cells_.data());
  for (int64_t r = 0; r < rows; ++r) {
    if (begin[r] < end[r])
      visit(r, begin[r], end[r] - begin[r], offsets[r] + begin[r] * step, step);
  }
}

template <class T, class Value>
void Machine::gather(const Operation& operation, const T* memory, Value* values) {
  const auto [rows, columns] = shape_of(operation);
  int64_t* starts = temporary(kBegin);
  int64_t* offsets = temporary(kOffsets);
  row_starts(operation, operation.index, starts);
  for (int64_t r = 0; r < rows; ++r, values += columns) {
    if (r == 0 || operation.index.across_by_row) {
      along_row(operation, operation.index.across, r, offsets);
    } else if (starts[r] == starts[r - 1]) {
      // An enlarged image reads each row several times.
      std::copy_n(values - columns, columns, values);
      continue;
    }
    const int64_t start = starts[r];
    for (int64_t c = 0; c < columns; ++c)
      values[c] = convert<Value>(load_element(memory + (start + offsets[c])));
  }
}

void Machine::load(int id, void* target) {
  const Operation& operation = code_.operations[id];
  const void* memory = slots_[operation.instr.slot];
  move_to(operation, 0, 0);
  const bool whole = guards_hold_throughout(operation);
  if (whole && operation.stored == DType::float32 && operation.index.is_affine()) {
    const auto [first, down, across] = locate(operation.index);
    if (operation.by_column ? across == 1 : !operation.by_row || down == 1) {
      values_[id] = {static_cast<const float*>(memory) + first, down, across};
      return;
    }
  }
  const BlockShape shape = shape_of(operation);
  visit_move(operation.stored, operation.instr.dtype, [&]<class T, class Value>(T, Value) {
    auto* values = static_cast<Value*>(target);
    if (whole && !operation.index.column_step)
      return gather(operation, static_cast<const T*>(memory), values);
    if (!whole) std::fill_n(values, shape.rows * shape.columns, 0);
    for_each_run(operation, [&](int64_t r, int64_t c, int64_t count, int64_t offset, int64_t step) {
      const T* from = static_cast<const T*>(memory) + offset;
      Value* to = values + r * shape.columns + c;
      if constexpr (kHasVectorForm<T, Value>) {
        if (step == 1) return simd_.widen(operation.stored, from, to, count);
      }
      for (int64_t i = 0; i < count; ++i) to[i] = convert<Value>(load_element(from + i * step));
    });
  });
  publish(id, target);
}

void Machine::choose(int id, void* target) {
  const Operation& operation = code_.operations[id];
  const Plane inside = values_[operation.instr.operands[0]];
  const Plane outside = values_[operation.instr.operands[1]];
  const Operation& first = code_.operations[operation.instr.operands[0]];
  move_to(operation, 0, 0);
  const bool whole = guards_hold_throughout(operation);
  // A register may be reused once its operation has been read, so only memory can be shared.
  const auto* address = static_cast<const std::byte*>(inside.data);
  const bool in_register =
      !std::less{}(address, scratch_) && std::less{}(address, scratch_ + scratch_bytes(code_));
  if (whole && !in_register && first.by_row == operation.by_row &&
      first.by_column == operation.by_column) {
    values_[id] = inside;
    return;
  }
  const BlockShape shape = shape_of(operation);
  const auto fill = [&](auto* values) {
    for (int64_t r = 0; r < shape.rows; ++r) {
      copy_run(whole ? inside : outside, r, 0, shape.columns, values + r * shape.columns);
    }
    if (whole) return;
    for_each_run(operation, [&](int64_t r, int64_t c, int64_t count, int64_t, int64_t) {
      copy_run(inside, r, c, count, values + r * shape.columns + c);
    });
  };
  if (held_as_float(operation.instr.dtype)) {
    fill(static_cast<float*>(target));
  } else if (operation.instr.dtype == DType::float64) {
    fill(static_cast<double*>(target));
  } else {
    fill(static_cast<int64_t*>(target));
  }
  publish(id, target);
}

void Machine::store(int id) {
  const Operation& operation = code_.operations[id];
  const int operand = operation.instr.operands[0];
  if (code_.operations[operand].direct_store == id) return;
  const Plane value = values_[operand];
  void* memory = slots_[operation.instr.slot];
  const DType held = code_.operations[operand].instr.dtype;
  visit_move(operation.stored, held, [&]<class T, class Value>(T, Value) {
    for_each_run(operation, [&](int64_t r, int64_t c, int64_t count, int64_t offset, int64_t step) {
      const Value* from =
          static_cast<const Value*>(value.data) + r * value.row_stride + c * value.column_stride;
      T* to = static_cast<T*>(memory) + offset;
      if constexpr (kHasVectorForm<T, Value>) {
        if (step == 1 && value.column_stride == 1)
          return simd_.narrow(operation.stored, from, to, count);
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (kHasVectorForm<T, Value> && sizeof(T) == 1) {
          saturate_elements(from + i * value.column_stride, operation.stored, to + i * step, 1);
        } else {
          to[i * step] = convert<T>(from[i * value.column_stride]);
        }
      }
    });
  });
}

}  // namespace burnish::cpu
