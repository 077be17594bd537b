// A product's `b`, and its packing into panels.
#pragma once

#include <string>

#include "cpu/panels.h"
#include "kernel/program.h"

namespace burnish::cpu {

/// Whether `b` is a weight that is the same at every shape, so that it can be packed once.
bool is_packed_ahead(const kernel::Problem& problem);

/// The operand at one shape.
struct RightOperand {
  /// `stored` is the type of the panels' elements.
  RightOperand(const kernel::Product& product, const Sizes& sizes, const Simd& simd,
               DType stored = DType::float32);

  int64_t elements() const { return batches * panels.elements(); }
  int64_t pieces() const { return batches * panels.count(); }
  /// Differs between operands that pack the same weight differently.
  std::string name() const;

  void pack(const void* source, int64_t piece, void* packed) const;
  Tensor pack(const void* source) const;
  /// Whether `unpack` gives all the elements of a weight of this shape.
  bool covers(const Shape& shape) const;
  /// Puts the packed elements back where `pack` read them, among those of `target`.
  void unpack(const void* packed, const Tensor& target) const;

  Panels panels;
  Matrix matrix;
  int64_t batch_stride;
  /// How many different matrices there are.
  int64_t batches;
};

}  // namespace burnish::cpu
