// A model made ready on one device. Any number of sessions share it.
#pragma once

#include <atomic>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "ir/graph.h"
#include "kernel/program.h"
#include "ops/signature.h"
#include "runtime/plan.h"

namespace burnish::runtime {

/// An input or output. Each size of an input is a number or a single symbol.
struct Port {
  std::string name;
  ir::Type type;
  /// Of an output: the position of the input whose memory it overwrites, or -1.
  int overwrites = -1;
};

/// How one step of a program is run.
struct Layer {
  std::shared_ptr<const backend::Routine> routine;
  std::string tactic;
  double microseconds = 0;
  /// The elements that the step writes at the sizes that it was tuned at.
  int64_t work = 0;
  /// By slot: the weight on the device, or null.
  std::vector<void*> weights;
};

/// A stretch of kernels that runs with no help from the host.
struct Segment {
  kernel::Program program;
  /// By step: the choice at the profile's `opt`, and then those for other parts of its range.
  std::vector<std::vector<Layer>> layers;
  std::vector<std::string> names;  ///< By step.
  Dims symbols;
  std::size_t input_count = 0;
  std::vector<ir::Type> outputs;
  /// What its kernels take for granted about the sizes. The plan checks these before it runs.
  std::vector<ir::Constraint> assumptions;
};

/// All that one profile runs.
struct Variant {
  ops::SizeProfile sizes;
  Plan plan;
  std::vector<Segment> segments;
};

struct Module {
  std::shared_ptr<backend::Backend> backend;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<ir::Constraint> constraints;
  std::vector<Variant> variants;
  std::vector<std::shared_ptr<void>> weight_memory;
  /// What the memory budget leaves for a context.
  std::size_t context_budget = std::numeric_limits<std::size_t>::max();
  bool overlaps_layers = true;
  /// How many nonces all of its sessions have drawn.
  std::shared_ptr<std::atomic<int64_t>> nonces = std::make_shared<std::atomic<int64_t>>();
};

std::vector<std::string> names_of(const std::vector<Port>& ports);

/// Whether each of `sizes` lies in the profile's range.
bool fits(const ops::SizeProfile& profile, const Sizes& sizes);

}  // namespace burnish::runtime
