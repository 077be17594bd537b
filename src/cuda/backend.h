#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "backend/backend.h"

namespace burnish::cuda {

struct Census {
  int devices = 0;
  /// With no devices: why, and what to do about it.
  std::string reason;
  /// Whether the machine has a GPU whose driver does not work, as opposed to no GPU.
  bool broken = false;
};

/// Never throws.
Census take_census();

/// Throws DeviceError, with the cause and the remedy, if the device cannot be used. Timing
/// tactics takes at most `tuning_bytes`, or with 0 whatever is free.
std::shared_ptr<backend::Backend> create_backend(int device, std::size_t tuning_bytes = 0);

/// Waits for the work on all of the device's streams.
void wait_for_device(int device);
/// Copies a dense view on any GPU to a dense one on the host, and waits.
void download(const TensorView& source, const TensorView& target);

}  // namespace burnish::cuda
