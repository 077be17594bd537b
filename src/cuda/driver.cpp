#include "cuda/driver.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/fail.h"
#include "cuda/limits.h"

namespace burnish::cuda {

Driver::Driver() {
  const Library library({"libcuda.so.1"}, "install NVIDIA's driver, version 545 or later");
  BURNISH_DRIVER_FUNCTIONS(BURNISH_FIND_FUNCTION)
  // The header renames this one to a version that only recent drivers have.
  library.find("cuEventElapsedTime", elapsed_milliseconds);
}

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  const char* meaning = "";
  driver().cuGetErrorName(result, &name);
  driver().cuGetErrorString(result, &meaning);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail<OutOfMemoryError>("the GPU ran out of memory while {}; free some, or use smaller shapes",
                           action);
  }
  fail<DeviceError>("CUDA reported {} ({}) while {}", name, meaning, action);
}

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "reading the driver's version");
  return version;
}

ContextScope::ContextScope(CUcontext context) noexcept {
  CUcontext current = nullptr;
  driver().cuCtxGetCurrent(&current);
  pushed_ = current != context && driver().cuCtxPushCurrent(context) == CUDA_SUCCESS;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

Gpu::Gpu(int device) : index(device) {
  const Driver& cu = driver();
  CUdevice handle = 0;
  check(cu.cuDeviceGet(&handle, device), "opening the GPU");
  CUdevice current = -1;
  if (cu.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == handle) {
    check(cu.cuCtxGetCurrent(&context), "reading the current context");
  } else {
    // It is never released: another library may come to rely on it, and starting it again is slow.
    check(cu.cuDevicePrimaryCtxRetain(&context, handle), "starting the GPU");
  }
  std::array<char, 256> text{};
  check(cu.cuDeviceGetName(text.data(), text.size() - 1, handle), "reading the GPU's name");
  name = text.data();
  architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                 attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  const Hardware whole{architecture, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                       attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                       architecture >= 90};
  const char* limits = std::getenv(kLimitsVariable);
  hardware = limited(whole, limits == nullptr ? "" : limits);
  is_limited =
      hardware.capability != whole.capability || hardware.shared_bytes != whole.shared_bytes;
  l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
}

int Gpu::attribute(CUdevice_attribute which) const {
  CUdevice handle = 0;
  int value = 0;
  check(driver().cuDeviceGet(&handle, index), "opening the GPU");
  check(driver().cuDeviceGetAttribute(&value, which, handle), "reading the GPU's properties");
  return value;
}

std::shared_ptr<void> Gpu::allocate(size_t bytes) const {
  const RelaxedCapture relaxed;
  CUdeviceptr address = 0;
  const CUresult result = driver().cuMemAlloc(&address, std::max<size_t>(bytes, 1));
  if (size_t free = 0, total = 0;
      result == CUDA_ERROR_OUT_OF_MEMORY && driver().cuMemGetInfo(&free, &total) == CUDA_SUCCESS) {
    fail<OutOfMemoryError>(
        "{} MiB of GPU memory are needed, but {} MiB are free; free some, or use smaller shapes",
        bytes >> 20U, free >> 20U);
  }
  check(result, "allocating memory");
  return own<void*>(reinterpret_cast<void*>(address),
                    [](void* held) { return driver().cuMemFree(device_address(held)); });
}

std::shared_ptr<void> Gpu::allocate_pinned(size_t bytes) const {
  void* memory = nullptr;
  check(driver().cuMemAllocHost(&memory, std::max<size_t>(bytes, 1)), "pinning host memory");
  return own(memory, driver().cuMemFreeHost);
}

Shared<CUstream> Gpu::create_stream() const {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return own(stream, driver().cuStreamDestroy);
}

Shared<CUevent> Gpu::create_event(bool spins) const {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, spins ? CU_EVENT_DEFAULT : CU_EVENT_BLOCKING_SYNC),
        "creating an event");
  return own(event, driver().cuEventDestroy);
}

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(driver().cuStreamIsCapturing(stream, &status), "querying the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

double milliseconds_between(CUevent start, CUevent end) {
  check(driver().cuEventSynchronize(end), "waiting for the GPU");
  float milliseconds = 0;
  check(driver().elapsed_milliseconds(&milliseconds, start, end), "reading a timer");
  return milliseconds;
}

}  // namespace burnish::cuda
