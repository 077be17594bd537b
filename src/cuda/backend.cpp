#include "cuda/backend.h"

#include <algorithm>
#include <array>
#include <deque>
#include <filesystem>
#include <mutex>

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/capture.h"
#include "cuda/card.h"
#include "cuda/installation.h"
#include "cuda/own_routine.h"
#include "cuda/rival.h"
#include "cuda/test_bench.h"
#include "cuda/timed_list.h"

namespace burnish::cuda {
namespace {

using backend::Stream;

class EventStopwatch final : public backend::Stopwatch {
 public:
  EventStopwatch(Gpu gpu, bool spins) : gpu_(std::move(gpu)), spins_(spins) {}

  void mark(Stream stream) override {
    const ContextScope scope(gpu_.context);
    if (idle_.empty()) idle_.push_back(gpu_.create_event(spins_));
    marks_.push_back(std::move(idle_.back()));
    idle_.pop_back();
    check(driver().cuEventRecord(marks_.back().get(), static_cast<CUstream>(stream)),
          "marking a time");
  }

  std::vector<double> laps(size_t count) override {
    const ContextScope scope(gpu_.context);
    std::vector<double> result;
    for (; result.size() < count; marks_.pop_front()) {
      result.push_back(milliseconds_between(marks_[0].get(), marks_[1].get()));
      idle_.push_back(marks_[0]);
    }
    return result;
  }

 private:
  Gpu gpu_;
  bool spins_;
  std::deque<Shared<CUevent>> marks_;
  std::vector<Shared<CUevent>> idle_;
};

class CudaBackend final : public backend::Backend {
 public:
  CudaBackend(int device, size_t tuning_bytes)
      : gpu_(device),
        tuning_bytes_(tuning_bytes),
        support_(gpu_),
        rivals_{create_cublas(gpu_), create_cudnn(gpu_)} {}

  Device device() const override { return Device::cuda(gpu_.index); }
  std::string fingerprint() const override {
    std::string card = fmt::format("{} sm_{}", gpu_.name, gpu_.architecture);
    if (!gpu_.is_limited) return card;
    return fmt::format("{} as sm_{} with {} KB", card, gpu_.hardware.capability,
                       gpu_.hardware.shared_bytes / 1024);
  }
  kernel::Target target() const override { return target_of(gpu_.hardware); }
  Facts hardware() const override { return describe_card(gpu_); }
  Facts software() const override { return loaded_versions(); }
  Ceilings ceilings() override { return ceilings_of(gpu_); }

  std::shared_ptr<void> allocate(size_t bytes) override {
    const ContextScope scope(gpu_.context);
    return gpu_.allocate(bytes);
  }

  size_t free_memory() override {
    const ContextScope scope(gpu_.context);
    return free_device_memory();
  }

  std::shared_ptr<void> allocate_pinned(size_t bytes) override {
    const ContextScope scope(gpu_.context);
    return gpu_.allocate_pinned(bytes);
  }

  void copy(const TensorView& source, const TensorView& target, Stream stream) override {
    const size_t bytes = element_count(source.shape) * size_of(source.dtype);
    if (bytes == 0) return;
    const ContextScope scope(gpu_.context);
    const auto on_host = [](const TensorView& view) {
      return view.device.kind == Device::Kind::cpu;
    };
    if (is_dense(source) && is_dense(target)) {
      return check(driver().cuMemcpyAsync(device_address(target.data), device_address(source.data),
                                          bytes, static_cast<CUstream>(stream)),
                   "copying a tensor");
    }
    if (!on_host(source) && !on_host(target))
      return support_.copy_strided(source, target, static_cast<CUstream>(stream));
    if (on_host(source) && on_host(target)) {
      synchronize(stream);
      return copy_elements(source, target);
    }
    // Strides do not cross the bus, so the tensor goes through a dense one on the strided side.
    const TensorView& strided = is_dense(source) ? target : source;
    const std::shared_ptr<void> memory =
        on_host(strided) ? allocate_host(bytes) : gpu_.allocate(bytes);
    const TensorView dense{memory.get(), source.dtype, source.shape, {}, strided.device};
    copy(source, dense, stream);
    copy(dense, target, stream);
    synchronize(stream);
  }

  void synchronize(Stream stream) override {
    const ContextScope scope(gpu_.context);
    check(driver().cuStreamSynchronize(static_cast<CUstream>(stream)), "waiting for the GPU");
  }

  void switch_stream(Stream next) override {
    // The earlier stream may no longer exist, so there is nothing to record an event on.
    if (!is_capturing(next)) wait_for_context(gpu_);
  }

  bool is_capturing(Stream stream) override {
    const ContextScope scope(gpu_.context);
    return cuda::is_capturing(static_cast<CUstream>(stream));
  }

  void with_device(const std::function<void()>& work) override {
    const ContextScope scope(gpu_.context);
    work();
  }

  std::shared_ptr<void> create_stream() override {
    const ContextScope scope(gpu_.context);
    return gpu_.create_stream();
  }

  std::unique_ptr<backend::Stopwatch> create_stopwatch(bool spins) override {
    return std::make_unique<EventStopwatch>(gpu_, spins);
  }

  std::vector<std::string> candidates(const kernel::Problem& problem, const Sizes& sizes,
                                      const backend::SearchOptions& options) override {
    constexpr std::array<size_t, 6> kOwnTactics{1, 2, 4, 8, 14, 28};
    const size_t count = kOwnTactics.at(options.level);
    const bool anchored = problem.product() != nullptr || problem.attention() != nullptr;
    std::vector<std::string> names =
        own_tactics(problem, sizes, gpu_.hardware, anchored ? count : (count + 1) / 2,
                    options.level == 0 ? 1 : options.streams);
    const ContextScope scope(gpu_.context);
    for (const std::unique_ptr<Rival>& rival : rivals_) {
      if (options.level == 0 || std::ranges::count(options.disabled_libraries, rival->name()) > 0)
        continue;
      try {
        for (const std::string& variant : rival->variants(problem, sizes, options))
          names.push_back(rival->name() + ":" + variant);
      } catch (const DeviceError&) {
        // Preparing the bare name fails in the same way, which puts the reason in the tuner's log.
        names.push_back(rival->name());
      }
    }
    return names;
  }

  std::shared_ptr<const backend::Routine> prepare(const kernel::Problem& problem,
                                                  const Sizes& sizes, const std::string& tactic,
                                                  backend::CodeCache& code) override {
    const ContextScope scope(gpu_.context);
    for (const std::unique_ptr<Rival>& rival : rivals_) {
      if (tactic == rival->name()) rival->variants(problem, sizes, {});
      const std::string prefix = rival->name() + ":";
      if (tactic.starts_with(prefix))
        return rival->prepare(problem, sizes, tactic.substr(prefix.size()), code);
    }
    return std::make_shared<OwnRoutine>(gpu_, generate(problem, tactic, gpu_.hardware), code);
  }

  std::vector<backend::Measurement> measure(const kernel::Problem& problem, const Sizes& sizes,
                                            std::span<const backend::Routine* const> routines,
                                            int streams) override {
    const std::scoped_lock lock(tuning_);
    const ContextScope scope(gpu_.context);
    if (!bench_) bench_ = std::make_unique<TestBench>(gpu_, support_, tuning_bytes_);
    return bench_->measure(problem, sizes, routines, streams);
  }

  void end_tuning() override {
    const std::scoped_lock lock(tuning_);
    bench_.reset();
  }

  std::unique_ptr<backend::Executable> link(std::span<const backend::Call> calls,
                                            const Sizes& sizes,
                                            const backend::LinkOptions& options) override {
    const ContextScope scope(gpu_.context);
    backend::LinkOptions allowed = options;
    allowed.replays &= captures_runs_;
    if (options.timed) return create_timed_list(gpu_, support_, calls, sizes, allowed);
    return std::make_unique<LaunchList>(gpu_, calls, sizes, allowed);
  }

 private:
  Gpu gpu_;
  size_t tuning_bytes_;
  bool captures_runs_ = may_capture_runs();
  SupportKernels support_;
  std::array<std::unique_ptr<Rival>, 2> rivals_;
  std::mutex tuning_;
  std::unique_ptr<TestBench> bench_;
};

void require_device(int device) {
  const Census census = take_census();
  if (census.devices == 0)
    fail<DeviceError>("no CUDA GPU is available: {}; or use the device \"cpu\"", census.reason);
  if (device < 0 || device >= census.devices) {
    fail<DeviceError>("there is no cuda:{}; this machine has cuda:0 to cuda:{}", device,
                      census.devices - 1);
  }
}

}  // namespace

Census take_census() {
  Census census;
  try {
    const CUresult result = driver().cuInit(0);
    if (result == CUDA_ERROR_NO_DEVICE)
      return {0, "the driver shows no GPU; check CUDA_VISIBLE_DEVICES and nvidia-smi", false};
    check(result, "starting the driver; check that nvidia-smi works");
    check(driver().cuDeviceGetCount(&census.devices), "counting the GPUs");
  } catch (const DeviceError& error) {
    std::error_code ignored;
    return {0, error.what(), std::filesystem::exists("/dev/nvidiactl", ignored)};
  }
  return census;
}

std::shared_ptr<backend::Backend> create_backend(int device, size_t tuning_bytes) {
  require_device(device);
  return std::make_shared<CudaBackend>(device, tuning_bytes);
}

void wait_for_device(int device) {
  require_device(device);
  wait_for_context(Gpu(device));
}

void download(const TensorView& source, const TensorView& target) {
  const size_t bytes = element_count(source.shape) * size_of(source.dtype);
  const ContextScope scope(Gpu(source.device.index).context);
  check(driver().cuMemcpyAsync(device_address(target.data), device_address(source.data), bytes,
                               nullptr),
        "reading a weight");
  check(driver().cuStreamSynchronize(nullptr), "reading a weight");
}

}  // namespace burnish::cuda
