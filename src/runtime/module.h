// A model made ready on one device. It does not change, so any number of sessions share it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "ir/graph.h"
#include "kernel/program.h"
#include "ops/signature.h"

namespace burnish::runtime {

/// An input or output. Each size of an input is a number or a single symbol.
struct Port {
  std::string name;
  ir::Type type;
};

/// How one step of a program is run.
struct Layer {
  std::shared_ptr<const backend::Routine> routine;
  std::string tactic;
  double microseconds = 0;
  /// By slot: the weight on the device, or null.
  std::vector<void*> weights;
};

/// The program for one profile.
struct Variant {
  ops::SizeProfile sizes;
  kernel::Program program;
  std::vector<Layer> layers;  ///< By step.
};

struct Module {
  std::shared_ptr<backend::Backend> backend;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<ir::Constraint> constraints;
  std::vector<Variant> variants;
  std::vector<std::shared_ptr<void>> weight_memory;
};

std::vector<std::string> names_of(const std::vector<Port>& ports);

/// Whether each of `sizes` lies in the profile's range.
bool fits(const ops::SizeProfile& profile, const Sizes& sizes);

}  // namespace burnish::runtime
