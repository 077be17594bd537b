#pragma once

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

/// Throws DeviceError, with the cause and the remedy, if the device cannot be used.
std::shared_ptr<backend::Backend> create_backend(int device);

}  // namespace burnish::cuda
