// Runs bytecode on one block of points at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/bytecode.h"
#include "cpu/window.h"

namespace burnish::cpu {

/// One thread's state.
class Machine {
 public:
  static size_t scratch_bytes(const Bytecode& code);

  Machine(const Bytecode& code, std::vector<int64_t> cells, std::span<void* const> slots,
          std::byte* scratch);

  /// The value of a variable at the block's first point.
  int64_t& cell(int cell) { return cells_[cell]; }
  /// The block's size, of at most kBlockPoints.
  BlockShape& shape() { return shape_; }
  void set_accumulator(const Plane& sums) { accumulator_ = sums; }

  /// Starts the phase's reductions afresh.
  void reset(const Phase& phase);
  void run(const Phase& phase);
  /// Does all the rounds of the window's phase.
  void run(const Window& window);

 private:
  /// The value of an affine Index at row r and column c is first + r * down + c * across.
  struct Grid {
    int64_t first = 0;
    int64_t down = 0;
    int64_t across = 0;
  };

  /// Arrays that any one operation may use, with an element for each point.
  enum Temporary : std::uint8_t { kOffsets, kGuard, kBegin, kEnd, kTemporaries };

  template <class T = void>
  T* register_at(int index) const;
  int64_t* temporary(Temporary which) const;
  BlockShape shape_of(const Operation& operation) const;
  /// Makes `data` the value, with dense rows.
  void publish(int id, const void* data);

  Grid locate(const Index& index) const;
  void move_to(const Operation& operation, int64_t row, int64_t column);
  /// Evaluates a formula down the block's first column.
  void along_column(const Operation& operation, const Formula& formula, int64_t* values);
  /// Evaluates a formula along one row of the block.
  void along_row(const Operation& operation, const Formula& formula, int64_t row, int64_t* values);
  /// Gives `start` for each row, and adds `across` at the first column if that has a step.
  void row_starts(const Operation& operation, const Index& index, int64_t* starts);
  void evaluate_points(const Operation& operation, const Index& index, int64_t* values);
  bool guards_hold_throughout(const Operation& operation) const;
  /// Calls `visit(row, column, count, offset, step)` on runs of points that cover where the guards
  /// hold.
  template <class Visit>
  void for_each_run(const Operation& operation, const Visit& visit);

  /// Loads a block whose index has no column step, and whose guards hold throughout.
  template <class T, class Value>
  void gather(const Operation& operation, const T* memory, Value* values);

  void index(int id, void* target);
  void position(int id, void* target);
  void load(int id, void* target);
  void choose(int id, void* target);
  void store(int id);
  void map_vectors(int id, float* target);
  void map_scalars(int id, void* target);
  void reduce(int id, void* target);
  void apply(Simd::Map map, std::span<Plane> operands, const Operation& result, Rows rows) const;
  void round(DType dtype, const Rows& rows) const;

  const Bytecode& code_;
  const Simd& simd_;
  std::vector<int64_t> cells_;
  /// For a Line. All are null between operations.
  std::vector<const int64_t*> series_;
  std::span<void* const> slots_;
  std::byte* scratch_;
  BlockShape shape_;
  Plane accumulator_;
  std::vector<Plane> values_;
};

/// A register's size. It is no multiple of the page size, so that registers share no cache sets.
constexpr size_t kRegisterBytes = kBlockPoints * sizeof(int64_t) + 320;

template <class T>
T* Machine::register_at(int index) const {
  return static_cast<T*>(static_cast<void*>(scratch_ + (kTemporaries + index) * kRegisterBytes));
}

inline int64_t* Machine::temporary(Temporary which) const {
  return register_at<int64_t>(which - kTemporaries);
}

inline BlockShape Machine::shape_of(const Operation& operation) const {
  return {operation.by_row ? shape_.rows : 1, operation.by_column ? shape_.columns : 1};
}

inline void Machine::publish(int id, const void* data) {
  const Operation& operation = code_.operations[id];
  values_[id] = {data, operation.by_row ? shape_of(operation).columns : 0,
                 operation.by_column ? 1 : 0};
}

}  // namespace burnish::cpu
