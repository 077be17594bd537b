// The whole backend of a build without CUDA headers.
#include "core/fail.h"
#include "cuda/backend.h"
#include "cuda/installation.h"

namespace burnish::cuda {
namespace {

constexpr const char* kCause = "this Burnish was built without CUDA";
constexpr const char* kRemedy = "build it again with -DBURNISH_CUDA=ON, which says what it lacks";

bool has_gpu() {
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

[[noreturn]] void refuse() {
  fail<DeviceError>("no CUDA GPU is available: {}; {}, or use the device \"cpu\"", kCause, kRemedy);
}

}  // namespace

Census take_census() { return {0, fmt::format("{}; {}", kCause, kRemedy), has_gpu()}; }

std::shared_ptr<backend::Backend> create_backend(int /*device*/, size_t /*tuning_bytes*/) {
  refuse();
}

void wait_for_device(int /*device*/) { refuse(); }
void download(const TensorView& /*source*/, const TensorView& /*target*/) { refuse(); }

std::vector<Finding> examine_installation() {
  return {{.name = "CUDA",
           .status = Finding::Status::missing,
           .detail = kCause,
           .cost = "no GPU can be used",
           .remedy = kRemedy,
           .is_fault = has_gpu()}};
}

}  // namespace burnish::cuda
