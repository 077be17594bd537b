// NVRTC, with the device headers built in. It needs no GPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace burnish::cuda {

struct DeviceHeader {
  const char* name;
  const char* text;
};

/// The files of src/cuda/kernels.
const std::vector<DeviceHeader>& device_headers();

/// A hash of all that the compiled code depends on.
std::string code_key(std::string_view source, int capability);

/// A cubin. `driver_version`, if given, keeps to an NVRTC whose code that driver can load.
std::string compile(const std::string& source, int capability, int driver_version = 0);

}  // namespace burnish::cuda
