// A launch list whose capture is broken.
#include <gtest/gtest.h>

#include "cuda/backend.h"
#include "cuda/launch_list.h"

namespace burnish::cuda::capture_cases {
namespace {

/// Stands in for a library that sets a byte, and for the thread that waits meanwhile.
struct Disturbed final : Routine {
  void emit(const backend::Call& call, const Sizes& /*sizes*/, Launches& launches) const override {
    launches.emplace_back([this, byte = device_address(call.pointers[0])](CUstream stream) {
      if (is_capturing(stream) && ++captures == 1) driver().cuCtxSynchronize();
      check(driver().cuMemsetD8Async(byte, 7, 1, stream), "setting a byte");
    });
  }

  mutable int captures = 0;
};

TEST(CudaCapture, ARunWhoseCaptureIsBrokenLaunchesDirectlyAndTheNextTriesAgain) {
  if (take_census().devices == 0) GTEST_SKIP() << "there is no GPU";
  const Gpu gpu(0);
  const ContextScope scope(gpu.context);
  const std::shared_ptr<void> byte = gpu.allocate(1);
  const Disturbed routine;
  const std::vector<backend::Call> calls{{&routine, {byte.get()}, {-1}}};
  LaunchList list(gpu, calls, {}, {});
  for (const int captures : {0, 1, 2, 2}) {
    check(driver().cuMemsetD8Async(device_address(byte.get()), 0, 1, nullptr), "clearing a byte");
    list.run({}, nullptr);
    char result = 0;
    download({byte.get(), DType::int8, {1}, {}, Device::cuda(0)}, {&result, DType::int8, {1}});
    EXPECT_EQ(result, 7);
    EXPECT_EQ(routine.captures, captures);
  }
}

}  // namespace
}  // namespace burnish::cuda::capture_cases
