#include "cuda/timed_list.h"

namespace burnish::cuda {
namespace {

/// The runs that may be queued before their times have to be fetched.
constexpr size_t kRingLength = 64;
constexpr size_t kRingWords = 1 + kRingLength;

class TimedList final : public backend::Executable {
 public:
  TimedList(const Gpu& gpu, SupportKernels& support, std::span<const backend::Call> calls,
            const Sizes& sizes, const backend::LinkOptions& options)
      : context_(gpu.context),
        calls_(calls.size()),
        words_((calls_ + 1) * kRingWords),
        rings_(gpu.allocate(bytes())),
        list_(gpu, calls, sizes, options, [&](size_t position) {
          auto* const rings = static_cast<std::uint64_t*>(rings_.get());
          KernelLaunch stamp = support.stamp(rings + position * kRingWords, kRingLength);
          // The first waits for the whole run before, so that no stamp meets its own earlier
          // launch.
          stamp.overlaps &= position > 0;
          return stamp;
        }) {}

  void run(std::span<void* const> ports, backend::Stream stream) override {
    const ContextScope scope(context_);
    if (runs_ - fetched_ == kRingLength) fetch();
    stream_ = static_cast<CUstream>(stream);
    if (runs_++ == 0)
      check(driver().cuMemsetD8Async(device_address(rings_.get()), 0, bytes(), stream_), "timing");
    list_.run(ports, stream);
  }

  std::vector<double> take_times() override {
    const ContextScope scope(context_);
    if (fetched_ < runs_) fetch();
    return std::exchange(times_, {});
  }

 private:
  size_t bytes() const { return words_.size() * sizeof(std::uint64_t); }

  void fetch() {
    check(driver().cuMemcpyAsync(device_address(words_.data()), device_address(rings_.get()),
                                 bytes(), stream_),
          "reading the layers' times");
    check(driver().cuStreamSynchronize(stream_), "reading the layers' times");
    for (; fetched_ < runs_; ++fetched_) {
      const std::uint64_t* stamps = words_.data() + 1 + fetched_ % kRingLength;
      for (size_t call = 0; call < calls_; ++call, stamps += kRingWords)
        times_.push_back(static_cast<double>(stamps[kRingWords] - stamps[0]) / 1e6);
    }
  }

  CUcontext context_;
  size_t calls_;
  std::vector<std::uint64_t> words_;
  /// One before the first call, and one after each.
  std::shared_ptr<void> rings_;
  LaunchList list_;
  CUstream stream_ = nullptr;
  size_t runs_ = 0;
  size_t fetched_ = 0;
  std::vector<double> times_;
};

}  // namespace

std::unique_ptr<backend::Executable> create_timed_list(const Gpu& gpu, SupportKernels& support,
                                                       std::span<const backend::Call> calls,
                                                       const Sizes& sizes,
                                                       const backend::LinkOptions& options) {
  return std::make_unique<TimedList>(gpu, support, calls, sizes, options);
}

}  // namespace burnish::cuda
