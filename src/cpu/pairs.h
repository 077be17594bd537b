// The left-hand operand of an integer product, in the form that Simd::multiply_pairs reads.
#pragma once

#include <cstdint>

#include "core/thread_pool.h"
#include "kernel/program.h"

namespace burnish::cpu {

/// The product as the multiplying loop sees it. If it has integers, an element of its depth is a
/// pair of them, and its `a` is the dense copy that a PairCopy makes.
kernel::Product in_pairs(kernel::Product product);

class PairCopy {
 public:
  PairCopy(const kernel::Product& product, const Sizes& sizes);

  /// Of pairs.
  int64_t elements() const;
  void run(const void* codes, void* pairs, ThreadPool& pool) const;

 private:
  bool is_signed_;
  int64_t offset_;
  int64_t depth_;
  /// Of batch, image and each axis of the window.
  Shape shape_;
  Shape strides_;
};

}  // namespace burnish::cpu
