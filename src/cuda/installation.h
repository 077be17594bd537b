// NVIDIA's driver and libraries, as this machine has them.
#pragma once

#include <cstdint>
#include <vector>

#include "burnish/doctor.h"
#include "cuda/library.h"

namespace burnish::cuda {

enum class Component : std::uint8_t { nvrtc, cublaslt, runtime, cudnn };

/// Opens a copy that suits the driver, or throws DeviceError with the command that installs one.
/// `driver_version` is as 12040 for CUDA 12.4, or 0 without a driver.
Library open_component(Component component, int driver_version);

/// Of the driver, and of each component that this process has loaded.
Facts loaded_versions();

/// The driver, each GPU and each component.
std::vector<Finding> examine_installation();

}  // namespace burnish::cuda
