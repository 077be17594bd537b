// A product's `a` in the form that the inner loops read, which may be a copy made for each run.
#pragma once

#include <cstdint>

#include "cpu/routine.h"
#include "kernel/program.h"

namespace burnish::cpu {

/// Whether the product's rows end in a word of correction, as Codes describes.
bool is_corrected(const kernel::Product& product, const Simd& simd);

class LeftOperand {
 public:
  /// If `may_join`, a shallow convolution's last window axis becomes a part of its depth.
  LeftOperand(const kernel::Product& product, bool may_join, const Simd& simd);

  /// The product as the loops see it, whose `a` is in floats or words.
  const kernel::Product& seen() const { return seen_; }
  bool joins() const { return joins_; }
  size_t workspace(const Sizes& sizes) const;
  /// As in Strip. The lists follow the whole copy, and lie as far apart as its rows.
  int64_t aside(const Sizes& sizes) const;

  /// The copying at one shape.
  class Copy {
   public:
    Copy(const LeftOperand& operand, const Sizes& sizes);
    /// The memory that `seen().a` refers to.
    const float* run(const Launch& launch) const;

   private:
    void copy_pixel(const char* source, float* target) const;

    const LeftOperand& operand_;
    int64_t offset_;
    int64_t depth_;
    /// Of a pixel in the copy.
    int64_t width_;
    int64_t aside_;
    /// Of batch, image and each axis of the window.
    Shape shape_;
    Shape strides_;
    /// Of the last axis in the copy: the zeros at its start, and its whole length.
    int64_t before_ = 0;
    int64_t line_;
  };

 private:
  const Simd& simd_;
  kernel::Product product_;
  kernel::Product seen_;
  bool joins_;
  bool copies_;
  /// Of the copy.
  Dim width_;
  Dim elements_;
};

}  // namespace burnish::cpu
