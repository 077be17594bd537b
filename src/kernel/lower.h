#pragma once

#include "ir/graph.h"
#include "kernel/program.h"

namespace burnish::kernel {

/// What a backend wants of the programs that it is given.
struct Target {
  /// Whether products want a depth of whole 16-byte vectors, contiguous in both operands. Channels
  /// are then padded and constant weights transposed to suit.
  bool vector_operands = false;
  /// Whether the best tactic changes so much with the shape that each part of a range gets its own.
  bool tunes_across_ranges = false;
  /// Whether it has kernels for a StemProblem.
  bool has_stems = false;
  /// Whether its own products keep up with the libraries', and can start beside earlier steps.
  bool overlaps_products = false;
  /// Which quantized products it has kernels for. The others are computed in floats.
  bool multiplies_int8 = false;
  bool multiplies_fp8 = false;
  bool unpacks_weights = false;
};

/// Decomposes composites, assigns layouts and fuses. The result depends on nothing else.
Program lower(const ir::Graph& graph, const Target& target);

}  // namespace burnish::kernel
