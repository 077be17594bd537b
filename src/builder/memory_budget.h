// What an engine needs of its device's memory, and what it does when that is short.
#pragma once

#include <cstddef>
#include <string>

#include "builder/weight_upload.h"
#include "onnx/model.h"

namespace burnish::builder {

/// The bytes that building and one context may add on the device.
struct MemoryBudget {
  /// A request of 0, or of more than is free, gives what is free.
  MemoryBudget(backend::Backend& backend, std::size_t requested);

  std::size_t bytes = 0;
  bool is_all_free = false;
};

/// Whether the policy will end in borrowing, judged before the model is optimized.
bool expects_to_borrow(const onnx::Model& model, const BuildOptions& options, Device device,
                       const MemoryBudget& budget);

struct MemoryNeeds {
  bool borrow = false;
  WeightBytes weights;
  /// Of the hungriest profile, at the sizes that it is tuned at.
  std::size_t activations = 0;

  std::size_t total() const { return weights.own + activations; }
};

/// Settles the policy, and throws OutOfMemoryError if the engine cannot fit. Before tactics are
/// chosen it counts no workspace and no packing.
MemoryNeeds fit_to_budget(runtime::Module& module, const ir::Graph& graph, WeightPolicy policy,
                          const MemoryBudget& budget);

/// "copying 1.2 GiB of weights, as ...".
std::string explain_choice(const MemoryNeeds& needs, const MemoryBudget& budget);

[[noreturn]] void fail_to_pack(std::size_t needed, std::size_t room);

}  // namespace burnish::builder
