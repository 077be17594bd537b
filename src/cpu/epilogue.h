// What becomes of a product's sums. As much as fits a Tail is done in registers, and the rest by a
// Machine while the block is in the cache.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "cpu/machine.h"

namespace burnish::cpu {

class Epilogue {
 public:
  /// Blocks span the product's rows and columns. If `joins_groups`, the columns of all batches are
  /// side by side instead, and there is one batch.
  Epilogue(const kernel::Problem& problem, bool joins_groups, const Simd& simd);

  /// Whether the tail is all of it, so that sums go from registers to their place in memory.
  bool is_direct() const { return places_[kTarget].slot >= 0; }
  /// Whether it is direct, and has neither a scale nor codes.
  bool is_light() const {
    return is_direct() && places_[kScale].slot < 0 && tail_.addend_type == DType::float32 &&
           tail_.codes_type == DType::float32;
  }
  bool only_biases_and_clamps() const {
    return is_light() && places_[kAddend].slot < 0 && tail_.activation == Activation::none;
  }
  size_t scratch_bytes() const { return is_direct() ? 0 : Machine::scratch_bytes(rest_); }

 private:
  friend class Finisher;

  /// Memory that is contiguous along the columns.
  template <class Size>
  struct Place {
    int slot = -1;
    Size offset{};
    Size batch_stride{};
    Size row_stride{};
  };
  enum Part : std::uint8_t { kScale, kBias, kAddend, kAddendScale, kLow, kHigh, kTarget, kParts };

  static std::optional<Place<Dim>> place_of(const kernel::Problem& problem, int id,
                                            DType dtype = DType::float32);
  bool absorb_addend(const kernel::Problem& problem, int addend);
  /// Moves a map of `value` into the tail, if it fits at `next` or later.
  bool absorb(const kernel::Problem& problem, int id, int value, int& next);

  std::array<Place<Dim>, kParts> places_;
  Tail tail_;
  Bytecode rest_;

 public:
  /// The epilogue at one shape.
  struct Bound {
    Bound(const Epilogue& epilogue, const Sizes& sizes);

    const Epilogue* epilogue;
    std::array<Place<int64_t>, kParts> places;
    std::vector<int64_t> cells;
  };
};

/// One thread's state, in one batch.
class Finisher {
 public:
  Finisher(const Epilogue::Bound& bound, int64_t batch, std::span<void* const> slots,
           std::byte* scratch);

  Ending ending(int64_t row, int64_t column) const { return {&tail_, row, column}; }
  /// Where the block at this place is to be stored after its tail: `spare`, or its final memory.
  Rows destination(int64_t row, int64_t column, const Rows& spare) const {
    if (target_ == nullptr) return spare;
    return {target_ + row * target_stride_ + column, target_stride_, spare.rows, spare.columns};
  }
  /// Does what is left for such a block.
  void complete(int64_t row, int64_t column, const Rows& block);
  /// Does all of it for sums that have had no tail, and may overwrite them.
  void finish(int64_t row, int64_t column, const Rows& sums);

 private:
  const Bytecode& rest_;
  Tail tail_;
  float* target_ = nullptr;
  int64_t target_stride_ = 0;
  std::optional<Machine> machine_;
};

}  // namespace burnish::cpu
