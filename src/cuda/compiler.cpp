#include "cuda/compiler.h"

#include <nvrtc.h>

#include <array>
#include <memory>
#include <utility>

#include "core/fail.h"
#include "core/hash.h"
#include "cuda/installation.h"

namespace burnish::cuda {
namespace {

// clang-format off
#define BURNISH_NVRTC_FUNCTIONS(X) \
  X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) X(nvrtcGetErrorString) \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) \
  X(nvrtcVersion)
// clang-format on

struct Nvrtc {
  explicit Nvrtc(int driver_version) {
    const Library library = open_component(Component::nvrtc, driver_version);
    BURNISH_NVRTC_FUNCTIONS(BURNISH_FIND_FUNCTION)
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS)
      fail<DeviceError>("NVRTC reported {}", nvrtcGetErrorString(result));
  }

  /// Whether it can leave out its texture and runtime declarations, which saves about 10 ms on each
  /// kernel and does not change the code.
  bool has_minimal_mode() const {
    int major = 0;
    int minor = 0;
    check(nvrtcVersion(&major, &minor));
    return std::pair(major, minor) >= std::pair(12, 4);
  }

  BURNISH_NVRTC_FUNCTIONS(BURNISH_DECLARE_FUNCTION)
};

/// The suffix unlocks wgmma.
std::string architecture(int capability) {
  return fmt::format("-arch=sm_{}{}", capability, capability == 90 ? "a" : "");
}

constexpr std::array kOptions{"-std=c++17", "-default-device", "-w"};

}  // namespace

const std::vector<DeviceHeader>& device_headers() {
  static const std::vector<DeviceHeader> headers{
#include "device_headers.inc"
  };
  return headers;
}

std::string code_key(std::string_view source, int capability) {
  static const std::string fixed = [] {
    std::string all = fmt::format("{}", fmt::join(kOptions, " "));
    for (const DeviceHeader& header : device_headers()) all += header.text;
    return digest(all);
  }();
  return digest(fmt::format("{} {} {}", fixed, architecture(capability), source));
}

std::string compile(const std::string& source, int capability, int driver_version) {
  static const Nvrtc nvrtc(driver_version);
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const DeviceHeader& header : device_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  nvrtc.check(nvrtc.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu",
                                       static_cast<int>(names.size()), texts.data(), names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.nvrtcDestroyProgram)> owner(
      &program, nvrtc.nvrtcDestroyProgram);

  const std::string target = architecture(capability);
  std::vector<const char*> options(kOptions.begin(), kOptions.end());
  options.push_back(target.c_str());
  if (nvrtc.has_minimal_mode()) options.push_back("-minimal");
  size_t size = 0;
  if (nvrtc.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data()) !=
      NVRTC_SUCCESS) {
    nvrtc.check(nvrtc.nvrtcGetProgramLogSize(program, &size));
    std::string log(size, '\0');
    nvrtc.check(nvrtc.nvrtcGetProgramLog(program, log.data()));
    fail<DeviceError>(
        "NVRTC could not compile a kernel with {}; check that it supports this GPU:\n{}", target,
        log.c_str());
  }
  nvrtc.check(nvrtc.nvrtcGetCUBINSize(program, &size));
  std::string cubin(size, '\0');
  nvrtc.check(nvrtc.nvrtcGetCUBIN(program, cubin.data()));
  return cubin;
}

}  // namespace burnish::cuda
