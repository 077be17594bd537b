// Where each row of a product's left-hand operand starts, for each tap. Reading through such a
// table makes a convolution a matrix product without copying its input.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernel/program.h"

namespace burnish::cpu {

class RowTable {
 public:
  RowTable(const kernel::Product& product, const Sizes& sizes);

  /// What one tap reads for a run of rows that are neighbours along the last axis.
  struct Reach {
    int64_t offset = 0;  ///< For the run's first row, even if that is in the padding.
    /// The rows, counted from the run's first, for which it is inside the input.
    int64_t begin = 0;
    int64_t end = 0;
  };
  using Visit = std::function<void(int64_t row, int64_t count, std::span<const Reach> taps)>;

  int64_t taps() const { return std::ssize(taps_); }
  /// The distance in memory between neighbours in a run.
  int64_t step() const { return axes_.back().step * axes_.back().stride; }
  /// Cuts `count` rows from `first` on into runs.
  void for_each_run(int64_t batch, int64_t first, int64_t count, const Visit& visit) const;
  /// Fills `table` for those rows, in the order tap, row. Taps in the padding get `zeros`.
  void fill(const float* a, const float* zeros, int64_t batch, int64_t first, int64_t count,
            const float** table) const;

 private:
  struct Axis {
    int64_t input = 0;
    int64_t step = 1;
    int64_t stride = 0;
  };

  int64_t offset_ = 0;
  int64_t batch_stride_ = 0;
  /// The images are the first.
  std::vector<Axis> axes_;
  Shape outputs_;
  /// For each tap: its position along each axis, when the output's is 0.
  std::vector<Shape> positions_;
  /// For each tap: its offset when the output's position is 0, and its range along the last axis.
  std::vector<Reach> taps_;
};

}  // namespace burnish::cpu
