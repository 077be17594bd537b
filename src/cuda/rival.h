// The libraries whose tactics compete with our own kernels.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cuda/launch_list.h"

namespace burnish::cuda {

/// A library is loaded only when it is first needed. Calls need the GPU's context to be current.
class Rival {
 public:
  Rival() = default;
  Rival(const Rival&) = delete;
  Rival& operator=(const Rival&) = delete;
  virtual ~Rival() = default;

  /// It starts each of its tactics' names, before a colon.
  virtual std::string name() const = 0;
  /// What follows the colon, for each tactic worth timing. Throws DeviceError if it is not
  /// installed.
  virtual std::vector<std::string> variants(const kernel::Problem& problem, const Sizes& sizes,
                                            const backend::SearchOptions& options) = 0;
  virtual std::shared_ptr<const Routine> prepare(const kernel::Problem& problem, const Sizes& sizes,
                                                 const std::string& variant,
                                                 backend::CodeCache& code) = 0;
};

std::unique_ptr<Rival> create_cublas(const Gpu& gpu);
std::unique_ptr<Rival> create_cudnn(const Gpu& gpu);

}  // namespace burnish::cuda
