// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

#include <memory>
#include <string>
#include <vector>

#include "cuda/library.h"
#include "cuda/source.h"

namespace burnish::cuda {

// clang-format off
#define BURNISH_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuGetErrorName) X(cuGetErrorString) X(cuDriverGetVersion) X(cuDeviceGetCount) X(cuDeviceGet) \
  X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) \
  X(cuCtxGetDevice) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxSynchronize) X(cuMemAlloc) X(cuMemFree) \
  X(cuMemGetInfo) X(cuMemAllocHost) X(cuMemFreeHost) X(cuMemcpyAsync) X(cuMemsetD8Async) X(cuStreamCreate) \
  X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamIsCapturing) X(cuStreamBeginCapture) \
  X(cuStreamEndCapture) X(cuStreamGetCaptureInfo) X(cuThreadExchangeStreamCaptureMode) X(cuEventCreate) \
  X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize) X(cuModuleLoadData) X(cuModuleUnload) \
  X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuLaunchKernelEx) X(cuGraphInstantiateWithFlags) \
  X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuGraphExecKernelNodeSetParams) \
  X(cuTensorMapEncodeTiled) X(cuTensorMapEncodeIm2col) X(cuStreamWaitEvent)
// clang-format on

struct Driver {
  Driver();
  BURNISH_DRIVER_FUNCTIONS(BURNISH_DECLARE_FUNCTION)
  CUresult (*elapsed_milliseconds)(float*, CUevent, CUevent) = nullptr;
};

/// Throws DeviceError if there is no driver.
const Driver& driver();

/// Throws DeviceError unless the result is success. `action` completes "while ...".
void check(CUresult result, const char* action);

/// As 12040 for CUDA 12.4.
int driver_version();

/// Makes a context current for a scope.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) noexcept;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

/// Lets this thread allocate, free and load during a capture of the caller's, without breaking it.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

template <class Handle>
using Shared = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// One card, in the context that was current for it or else in its primary one. Apart from
/// releasing what they return, its functions need that context to be current.
struct Gpu {
  explicit Gpu(int device);

  int index = 0;
  CUcontext context = nullptr;
  std::string name;
  int architecture = 0;  // The card's own capability, which kernels are compiled for.
  /// What kernels may use. It is less than the card has if `is_limited`: see limits.h.
  Hardware hardware;
  bool is_limited = false;
  size_t l2_bytes = 0;

  std::shared_ptr<void> allocate(size_t bytes) const;
  std::shared_ptr<void> allocate_pinned(size_t bytes) const;
  Shared<CUstream> create_stream() const;
  /// Unless it `spins`, a thread sleeps while it waits for the event.
  Shared<CUevent> create_event(bool spins = true) const;
  int attribute(CUdevice_attribute which) const;

  template <class Handle>
  Shared<Handle> own(Handle handle, CUresult (*release)(Handle)) const {
    return {handle, [release, owner = context](Handle held) {
              const ContextScope scope(owner);
              const RelaxedCapture relaxed;
              release(held);
            }};
  }
};

inline CUdeviceptr device_address(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
bool is_capturing(CUstream stream);
double milliseconds_between(CUevent start, CUevent end);

}  // namespace burnish::cuda
