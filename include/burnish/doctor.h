// What this machine offers, and what it lacks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "burnish/export.h"
#include "burnish/options.h"

namespace burnish {

struct Finding {
  enum class Status : std::uint8_t { ok, missing, mismatched, broken };

  std::string name{};
  Status status = Status::ok;
  std::string version{};
  std::string path{};
  std::string detail{};
  /// Unless it is ok: what that costs, and the command or step that mends it.
  std::string cost{};
  std::string remedy{};
  /// Whether it holds back a device that the machine has.
  bool is_fault = false;
};

BURNISH_API std::string to_string(Finding::Status status);

/// The processor, the GPUs, the driver and each library. It starts each one that is there.
BURNISH_API std::vector<Finding> diagnose();

struct DeviceInfo {
  Device device{};
  Facts facts{};
  std::vector<Quantization> quantizations{};  ///< Those that it has kernels for.
};

/// Takes a name as `BuildOptions::device` does.
BURNISH_API DeviceInfo describe_device(const std::string& device);

}  // namespace burnish
