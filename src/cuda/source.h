// Burnish's own kernels: which could serve a problem, and their CUDA source. None of it needs a
// GPU.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernel/lower.h"
#include "kernel/program.h"

namespace burnish::cuda {

/// What code generation needs to know of a card.
struct Hardware {
  int capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
  int shared_bytes = 0;   // The most that one block may have.
  bool overlaps = false;  // Whether a kernel may start before the previous one ends.
};

/// What the card's kernels want of the programs that they are given.
kernel::Target target_of(const Hardware& hardware);

/// The launches of a kernel at one shape, in order.
struct Passes {
  struct Launch {
    int64_t blocks = 0;
    std::vector<int64_t> words;  ///< The arguments after the addresses.
  };
  std::vector<Launch> launches;
  size_t workspace = 0;
};

/// How the copy engine sees one of the slots. Axes are fastest first.
struct TensorMap {
  struct Axis {
    Dim size;
    Dim stride;
    int box = 1;  ///< How much of it one copy takes.
  };
  /// An axis that a convolution's window moves along. Its corner goes from `low` to size + `high`.
  struct Sweep {
    Dim low;
    Dim high;
    int step = 1;
  };

  int slot = 0;
  Dim offset;
  std::vector<Axis> axes;
  /// If there are any, they belong to the axes after the first, and a copy takes `pixels` corners.
  std::vector<Sweep> sweeps;
  int pixels = 0;
  int element_bytes = 2;
};

/// The kernel takes one struct: an address for each slot, the value of each symbol, and a Manner.
/// Any tensor maps follow, from a multiple of their size.
struct KernelSource {
  std::string name;
  std::string text;
  Dims symbols;
  Dim blocks;
  int threads = 0;
  int shared_bytes = 0;
  /// If set, it stands for `symbols` and `blocks`, the workspace's address follows the slots', and
  /// there is no Manner.
  std::function<Passes(const Sizes&)> passes;
  std::vector<TensorMap> maps;
  std::vector<int> written_slots{};
  /// The activations that it reads after Manner::wait_for_operands, and never through L1.
  std::vector<int> early_slots{};
};

/// Leaves out launches that have no blocks.
Passes passes_of(const KernelSource& source, const Sizes& sizes);

/// By the cost model's rank: at most `count` tactics that may lead, one of which comes first, and
/// fewer of those that use the copy engine or spread a reduction over a cluster. With several
/// `streams`, as many again follow that suit one stream's share of the card.
std::vector<std::string> own_tactics(const kernel::Problem& problem, const Sizes& sizes,
                                     const Hardware& hardware, size_t count, int streams = 1);

/// Throws Error if the tactic does not serve this problem on this card.
KernelSource generate(const kernel::Problem& problem, const std::string& tactic,
                      const Hardware& hardware);

}  // namespace burnish::cuda
