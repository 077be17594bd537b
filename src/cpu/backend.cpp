#include "cpu/backend.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <utility>

#include "backend/named_range.h"
#include "core/fail.h"
#include "core/tensor.h"
#include "cpu/free_memory.h"
#include "cpu/processor.h"
#include "cpu/tactics.h"

namespace burnish::cpu {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds(Clock::duration time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

class Stopwatch final : public backend::Stopwatch {
 public:
  void mark(backend::Stream /*stream*/) override { marks_.push_back(Clock::now()); }

  std::vector<double> laps(size_t count) override {
    std::vector<double> laps;
    for (; laps.size() < count; marks_.pop_front())
      laps.push_back(milliseconds(marks_[1] - marks_[0]));
    return laps;
  }

 private:
  std::deque<Clock::time_point> marks_;
};

/// A buffer for each thread of a pool. They belong to the calling thread, since a set for each of a
/// context's shapes would take hundreds of megabytes and scatter the heap.
std::span<const std::shared_ptr<void>> scratches(size_t threads, size_t bytes) {
  thread_local std::vector<std::shared_ptr<void>> buffers;
  thread_local size_t size = 0;
  if (bytes > size) buffers.clear();
  if (buffers.empty()) size = bytes;
  while (buffers.size() < threads) buffers.push_back(allocate_host(size));
  return buffers;
}

class Executable final : public backend::Executable {
 public:
  Executable(std::span<const backend::Call> calls, const Sizes& sizes,
             std::shared_ptr<ThreadPool> pool, bool timed = false)
      : pool_(std::move(pool)), timed_(timed) {
    for (const backend::Call& call : calls) {
      steps_.push_back(
          {call, static_cast<const Routine*>(call.routine)->bind(sizes, pool_->size())});
      scratch_bytes_ = std::max(scratch_bytes_, steps_.back().job.scratch_bytes);
    }
  }

  void run(std::span<void* const> ports, backend::Stream /*stream*/) override {
    const auto buffers = scratches(pool_->size(), scratch_bytes_);
    for (auto& [call, job] : steps_) {
      for (size_t slot = 0; slot < call.ports.size(); ++slot) {
        if (call.ports[slot] >= 0) call.pointers[slot] = ports[call.ports[slot]];
      }
      const backend::NamedRange range(call.layer);
      const Clock::time_point start = timed_ ? Clock::now() : Clock::time_point();
      job.run({call.pointers, static_cast<std::byte*>(call.workspace), pool_.get(), buffers});
      if (timed_) times_.push_back(milliseconds(Clock::now() - start));
    }
  }

  std::vector<double> take_times() override { return std::exchange(times_, {}); }

 private:
  struct Step {
    backend::Call call;
    Job job;
  };

  std::shared_ptr<ThreadPool> pool_;
  bool timed_;
  std::vector<double> times_;
  std::vector<Step> steps_;
  size_t scratch_bytes_ = 0;
};

/// In a whole network, a layer mostly finds its weights gone from the caches.
void evict([[maybe_unused]] const Tensor& weight) {
#if defined(__x86_64__)
  constexpr size_t kCacheLine = 64;
  for (size_t at = 0; at < weight.bytes(); at += kCacheLine)
    __builtin_ia32_clflush(weight.data<char>() + at);
  __builtin_ia32_mfence();
#endif
}

Tensor random_slot(const kernel::Slot& slot, const Sizes& sizes, std::uint32_t seed) {
  std::minstd_rand random(seed);
  std::uniform_real_distribution<float> uniform(is_float(slot.dtype) ? -1 : 0,
                                                is_float(slot.dtype) ? 1 : 2);
  const Tensor values(DType::float32, {evaluate(slot.elements, sizes)});
  std::generate_n(values.data<float>(), values.size(), [&] { return uniform(random); });
  return values.converted(slot.dtype);
}

/// Within a network, a layer finds the workers awake.
void wake(ThreadPool& pool) {
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(1);
  std::atomic<int> arrived{0};
  pool.run(pool.size(), [&](int64_t /*task*/, int /*thread*/) {
    ++arrived;
    while (arrived < pool.size() && Clock::now() < deadline) std::this_thread::yield();
  });
}

/// Routines that are ready to run on the same random data.
class Trial {
 public:
  Trial(const kernel::Problem& problem, const Sizes& sizes,
        std::span<const backend::Routine* const> routines, const std::shared_ptr<ThreadPool>& pool)
      : pool_(*pool) {
    for (const kernel::Slot& slot : problem.slots)
      slots.push_back(random_slot(slot, sizes, slots.size() + 1));
    size_t bytes = 0;
    for (const backend::Routine* routine : routines)
      bytes = std::max(bytes, routine->workspace(sizes));
    workspace_ = allocate_host(bytes);
    std::memset(workspace_.get(), 0, bytes);
    std::map<std::pair<int, std::string>, Tensor> packed;
    for (const backend::Routine* routine : routines) {
      backend::Call call{.routine = routine, .workspace = workspace_.get()};
      std::vector<Tensor>& weights = weights_.emplace_back();
      for (int slot = 0; slot < std::ssize(slots); ++slot) {
        const std::string packing = routine->packing(slot);
        const auto [entry, added] = packed.try_emplace({slot, packing}, slots[slot]);
        if (added && !packing.empty()) entry->second = routine->pack(slot, slots[slot]);
        if (!packing.empty()) weights.push_back(entry->second);
        call.pointers.push_back(entry->second.data());
      }
      executables_.emplace_back(std::span(&call, 1), sizes, pool);
    }
  }

  /// Gives the milliseconds.
  double run(size_t routine) {
    std::ranges::for_each(weights_[routine], evict);
    wake(pool_);
    const Clock::time_point start = Clock::now();
    executables_[routine].run({}, nullptr);
    return milliseconds(Clock::now() - start);
  }

  std::vector<Tensor> slots;

 private:
  ThreadPool& pool_;
  std::shared_ptr<void> workspace_;
  std::vector<std::vector<Tensor>> weights_;
  std::deque<Executable> executables_;
};

class Backend final : public backend::Backend {
 public:
  Backend(int threads, const Simd& simd)
      : simd_(simd), pool_(std::make_shared<ThreadPool>(threads, ThreadPool::Sharing::by_thread)) {}

  Device device() const override { return Device::cpu(); }
  std::string fingerprint() const override { return fmt::format("CPU {}", simd_.name); }
  kernel::Target target() const override {
    return {.multiplies_int8 = true, .unpacks_weights = true};
  }
  Facts hardware() const override {
    return {{"Device", processor_name()},
            {"Instruction set", simd_.name},
            {"Threads", std::to_string(pool_->size())}};
  }
  Ceilings ceilings() override { return measure_ceilings(simd_, *pool_); }

  std::shared_ptr<void> allocate(size_t bytes) override { return allocate_host(bytes); }
  size_t free_memory() override { return free_host_memory(); }
  std::shared_ptr<void> allocate_pinned(size_t bytes) override { return allocate_host(bytes); }
  void copy(const TensorView& source, const TensorView& target,
            backend::Stream /*stream*/) override {
    copy_elements(source, target);
  }
  void synchronize(backend::Stream /*stream*/) override {}
  void switch_stream(backend::Stream /*next*/) override {}
  std::shared_ptr<void> create_stream() override { return nullptr; }
  std::unique_ptr<backend::Stopwatch> create_stopwatch(bool /*spins*/) override {
    return std::make_unique<Stopwatch>();
  }

  std::vector<std::string> candidates(const kernel::Problem& problem, const Sizes& sizes,
                                      const backend::SearchOptions& options) override {
    return list_tactics(problem, sizes, options.level, pool_->size(), simd_);
  }

  std::shared_ptr<const backend::Routine> prepare(const kernel::Problem& problem,
                                                  const Sizes& sizes, const std::string& tactic,
                                                  backend::CodeCache& /*code*/) override {
    return make_routine(problem, sizes, tactic, simd_);
  }

  /// The routines take turns, so that other load on the machine slows them alike.
  std::vector<backend::Measurement> measure(const kernel::Problem& problem, const Sizes& sizes,
                                            std::span<const backend::Routine* const> routines,
                                            int /*streams*/) override {
    constexpr int kRounds = 5;
    constexpr double kMostMilliseconds = 200;
    // A code may come out one step away.
    const int written = problem.written_slot();
    const double tolerance = problem.slots[written].dtype == DType::float32 ? 1e-4 : 1e-2;
    Trial trial(problem, sizes, routines, pool_);
    std::vector<backend::Measurement> measurements(routines.size());
    Tensor expected;
    double spent = 0;
    for (int round = 0; round < kRounds && spent < kMostMilliseconds; ++round) {
      for (size_t i = 0; i < routines.size(); ++i) {
        backend::Measurement& measurement = measurements[i];
        if (!measurement.failure.empty()) continue;
        const double time = trial.run(i);
        spent += time;
        measurement.microseconds =
            std::min(measurement.microseconds.value_or(INFINITY), 1e3 * time);
        if (round > 0) continue;
        if (i == 0) expected = dense_copy(trial.slots[written].view());
        if (const double error = relative_error(trial.slots[written], expected);
            !(error <= tolerance))
          measurement = {.failure = fmt::format("its result is off by {:.2g}", error)};
      }
    }
    return measurements;
  }

  void end_tuning() override { malloc_trim(0); }

  std::unique_ptr<backend::Executable> link(std::span<const backend::Call> calls,
                                            const Sizes& sizes,
                                            const backend::LinkOptions& options) override {
    return std::make_unique<Executable>(calls, sizes, pool_, options.timed);
  }

 private:
  const Simd& simd_;
  std::shared_ptr<ThreadPool> pool_;
};

}  // namespace

std::shared_ptr<backend::Backend> create_backend(int threads) {
  return create_backend(threads, best_simds().front());
}

std::shared_ptr<backend::Backend> create_backend(int threads, const Simd& simd) {
  return std::make_shared<Backend>(threads > 0 ? threads : usable_cores(), simd);
}

}  // namespace burnish::cpu
