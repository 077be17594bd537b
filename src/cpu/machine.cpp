// The machine's dispatch and arithmetic.
#include "cpu/machine.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/typed_maps.h"

namespace burnish::cpu {
namespace {

using Kind = kernel::Instr::Kind;

Scalar read(DType dtype, const Plane& plane, int64_t row, int64_t column) {
  const int64_t at = row * plane.row_stride + column * plane.column_stride;
  if (dtype == DType::float64) return {.real = static_cast<const double*>(plane.data)[at]};
  if (!held_as_float(dtype)) return {.integer = static_cast<const int64_t*>(plane.data)[at]};
  const float value = static_cast<const float*>(plane.data)[at];
  return dtype == DType::boolean ? Scalar{.integer = value != 0} : Scalar{.real = value};
}

void write(DType dtype, void* data, int64_t at, Scalar value) {
  if (dtype == DType::float64) {
    static_cast<double*>(data)[at] = value.real;
  } else if (dtype == DType::boolean) {
    static_cast<float*>(data)[at] = value.integer != 0 ? 1 : 0;
  } else if (is_float(dtype)) {
    static_cast<float*>(data)[at] = static_cast<float>(value.real);
  } else {
    static_cast<int64_t*>(data)[at] = dtype == DType::int64 || is_narrow(dtype)
                                          ? value.integer
                                          : cast_scalar(value, DType::int64, dtype).integer;
  }
}

}  // namespace

size_t Machine::scratch_bytes(const Bytecode& code) {
  return (kTemporaries + std::max(code.registers, 1)) * kRegisterBytes;
}

Machine::Machine(const Bytecode& code, std::vector<int64_t> cells, std::span<void* const> slots,
                 std::byte* scratch)
    : code_(code),
      simd_(*code.simd),
      cells_(std::move(cells)),
      series_(cells_.size()),
      slots_(slots),
      scratch_(scratch),
      values_(code.operations.size()) {}

void Machine::reset(const Phase& phase) {
  for (const auto [id, target] : phase.actions) {
    const Operation& operation = code_.operations[id];
    const kernel::Instr& instr = operation.instr;
    if (instr.kind != Kind::reduce) continue;
    const auto [rows, columns] = shape_of(operation);
    write(instr.dtype, register_at(target), 0, ir::identity(instr.reduction, instr.dtype));
    const auto spread = [count = rows * columns](auto* data) {
      std::fill_n(data, count, +data[0]);
    };
    if (held_as_float(instr.dtype)) {
      spread(register_at<float>(target));
    } else if (instr.dtype == DType::float64) {
      spread(register_at<double>(target));
    } else {
      spread(register_at<int64_t>(target));
    }
    publish(id, register_at(target));
  }
}

void Machine::run(const Phase& phase) {
  for (const auto [id, target] : phase.actions) {
    const Operation& operation = code_.operations[id];
    const kernel::Instr& instr = operation.instr;
    switch (instr.kind) {
      case Kind::constant:
        values_[id].data = held_as_float(instr.dtype)
                               ? static_cast<const void*>(&operation.constant)
                           : is_float(instr.dtype) ? static_cast<const void*>(&instr.value.real)
                                                   : &instr.value.integer;
        break;
      case Kind::accumulator:
        values_[id] = accumulator_;
        break;
      case Kind::index:
        index(id, register_at(target));
        break;
      case Kind::position:
        position(id, register_at(target));
        break;
      case Kind::load:
        load(id, register_at(target));
        break;
      case Kind::choose:
        choose(id, register_at(target));
        break;
      case Kind::map:
        if (operation.map != nullptr) {
          map_vectors(id, register_at<float>(target));
        } else {
          map_scalars(id, register_at(target));
        }
        break;
      case Kind::reduce:
        reduce(id, register_at(target));
        break;
      case Kind::store:
        store(id);
        break;
    }
  }
}

void Machine::index(int id, void* target) {
  const Operation& operation = code_.operations[id];
  const DType dtype = operation.instr.dtype;
  publish(id, target);
  if (dtype == DType::int64) {
    evaluate_points(operation, operation.index, static_cast<int64_t*>(target));
    return;
  }
  int64_t* values = temporary(kOffsets);
  evaluate_points(operation, operation.index, values);
  const auto [rows, columns] = shape_of(operation);
  for (int64_t i = 0; i < rows * columns; ++i) {
    write(dtype, target, i, {.real = static_cast<double>(values[i]), .integer = values[i]});
  }
}

void Machine::position(int id, void* target) {
  const Operation& operation = code_.operations[id];
  const int operand = operation.instr.operands[0];
  const DType dtype = code_.operations[operand].instr.dtype;
  const int64_t extent = operation.extent(cells_.data());
  const auto [rows, columns] = shape_of(operation);
  auto* positions = static_cast<int64_t*>(target);
  const Plane picks = values_[operand];
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      const int64_t given = read(dtype, picks, r, c).integer;
      positions[r * columns + c] =
          std::max<int64_t>(std::min(given < 0 ? given + extent : given, extent - 1), 0);
    }
  }
  publish(id, target);
}

void Machine::apply(Simd::Map map, std::span<Plane> operands, const Operation& result,
                    Rows rows) const {
  if (!result.by_column) {
    for (Plane& operand : operands) operand = {operand.data, 0, operand.row_stride};
    rows = {rows.data, 0, 1, rows.rows};
  } else if (rows.stride == rows.columns &&
             std::ranges::all_of(operands, [&](const Plane& operand) {
               return operand.row_stride == operand.column_stride * rows.columns;
             })) {
    rows = {rows.data, 0, 1, rows.rows * rows.columns};
  }
  map(operands.data(), rows);
}

void Machine::round(DType dtype, const Rows& rows) const {
  const int64_t runs = rows.stride == rows.columns ? 1 : rows.rows;
  const int64_t count = rows.rows * rows.columns / runs;
  for (int64_t r = 0; r < runs; ++r) {
    simd_.narrow(dtype, rows.data + r * rows.stride, temporary(kOffsets), count);
    simd_.widen(dtype, temporary(kOffsets), rows.data + r * rows.stride, count);
  }
}

void Machine::map_vectors(int id, float* target) {
  const Operation& operation = code_.operations[id];
  const kernel::Instr& instr = operation.instr;
  const BlockShape shape = shape_of(operation);
  Rows result{target, shape.columns, shape.rows, shape.columns};
  if (operation.direct_store >= 0) {
    const Operation& store = code_.operations[operation.direct_store];
    const Grid grid = locate(store.index);
    result.data = static_cast<float*>(slots_[store.instr.slot]) + grid.first;
    result.stride = grid.down;
  }
  std::array<Plane, 3> operands;
  for (size_t i = 0; i < instr.operands.size(); ++i) operands[i] = values_[instr.operands[i]];
  apply(operation.map, {operands.data(), instr.operands.size()}, operation, result);
  if (instr.fn == ir::Fn::cast && is_half(instr.dtype)) round(instr.dtype, result);
  values_[id] = {result.data, operation.by_row ? result.stride : 0, operation.by_column ? 1 : 0};
}

void Machine::map_scalars(int id, void* target) {
  const Operation& operation = code_.operations[id];
  const kernel::Instr& instr = operation.instr;
  const DType from = code_.operations[instr.operands.back()].instr.dtype;
  const auto [rows, columns] = shape_of(operation);
  std::array<Plane, 3> planes;
  for (size_t i = 0; i < instr.operands.size(); ++i) planes[i] = values_[instr.operands[i]];
  if (run_typed({instr.fn, from, instr.dtype, planes, rows, columns, target})) {
    return publish(id, target);
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      std::array<Scalar, 3> operands;
      for (size_t i = 0; i < instr.operands.size(); ++i) {
        const int operand = instr.operands[i];
        operands[i] = read(code_.operations[operand].instr.dtype, values_[operand], r, c);
      }
      write(instr.dtype, target, r * columns + c, ir::apply(instr.fn, from, instr.dtype, operands));
    }
  }
  publish(id, target);
}

void Machine::reduce(int id, void* target) {
  const Operation& operation = code_.operations[id];
  const kernel::Instr& instr = operation.instr;
  const Operation& operand = code_.operations[instr.operands[0]];
  const bool folds_rows = code_.is_inner(code_.row_cell);
  const bool folds_columns = code_.is_inner(code_.column_cell);
  const BlockShape kept = shape_of(operation);
  const int64_t rows = folds_rows ? shape_.rows : kept.rows;
  const int64_t columns = folds_columns ? shape_.columns : kept.columns;
  const Plane totals = values_[id];
  Plane x = values_[instr.operands[0]];

  if (operation.map == nullptr || (folds_rows && !operand.by_row) ||
      (folds_columns && !operand.by_column)) {
    const ir::Fn join = ir::combiner(instr.reduction);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) {
        write(instr.dtype, target, r * totals.row_stride + c * totals.column_stride,
              ir::apply(join, instr.dtype, instr.dtype,
                        {read(instr.dtype, totals, r, c), read(operand.instr.dtype, x, r, c)}));
      }
    }
    return;
  }
  if (folds_columns) {
    auto* partial = register_at<float>(kBegin - kTemporaries);
    simd_.fold_each_row(instr.reduction, x, rows, columns, partial);
    x = {partial, operand.by_row ? 1 : 0, 0};
  }
  if (folds_rows) {
    auto* partial = register_at<float>(kEnd - kTemporaries);
    if (operation.by_column) {
      simd_.fold_each_column(instr.reduction, x, rows, columns, partial);
    } else {
      simd_.fold_each_row(instr.reduction, x, 1, rows, partial);
    }
    x = {partial, 0, totals.column_stride};
  }
  std::array operands{totals, x};
  apply(operation.map, operands, operation,
        {static_cast<float*>(target), kept.columns, kept.rows, kept.columns});
}

}  // namespace burnish::cpu
