#include "cpu/backend.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <random>
#include <utility>

#include "backend/named_range.h"
#include "core/fail.h"
#include "core/tensor.h"
#include "cpu/direct.h"
#include "cpu/free_memory.h"
#include "cpu/processor.h"
#include "cpu/routine.h"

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

class Executable final : public backend::Executable {
 public:
  Executable(std::span<const backend::Call> calls, const Sizes& sizes,
             std::shared_ptr<ThreadPool> pool, bool timed = false)
      : pool_(std::move(pool)), timed_(timed) {
    size_t scratch_bytes = 0;
    for (const backend::Call& call : calls) {
      steps_.push_back(
          {call, static_cast<const Routine*>(call.routine)->bind(sizes, pool_->size())});
      scratch_bytes = std::max(scratch_bytes, steps_.back().job.scratch_bytes);
    }
    for (int thread = 0; thread < pool_->size(); ++thread)
      scratches_.push_back(allocate_host(scratch_bytes));
  }

  void run(std::span<void* const> ports, backend::Stream /*stream*/) override {
    for (auto& [call, job] : steps_) {
      for (size_t slot = 0; slot < call.ports.size(); ++slot) {
        if (call.ports[slot] >= 0) call.pointers[slot] = ports[call.ports[slot]];
      }
      const backend::NamedRange range(call.layer);
      const Clock::time_point start = timed_ ? Clock::now() : Clock::time_point();
      job.run({call.pointers, static_cast<std::byte*>(call.workspace), pool_.get(), scratches_});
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
  std::vector<std::shared_ptr<void>> scratches_;
};

std::string tactic_for(const kernel::Problem& problem) {
  if (problem.product() != nullptr) return "cpu.panels";
  if (problem.direct() != nullptr) return "cpu." + problem.kind();
  return problem.attention() != nullptr ? "cpu.attention" : "cpu.blocks";
}

Tensor random_slot(const kernel::Slot& slot, const Sizes& sizes, std::uint32_t seed) {
  std::minstd_rand random(seed);
  std::uniform_real_distribution<float> uniform(is_float(slot.dtype) ? -1 : 0,
                                                is_float(slot.dtype) ? 1 : 2);
  const Tensor values(DType::float32, {evaluate(slot.elements, sizes)});
  std::generate_n(values.data<float>(), values.size(), [&] { return uniform(random); });
  return values.converted(slot.dtype);
}

class Backend final : public backend::Backend {
 public:
  explicit Backend(int threads) : pool_(std::make_shared<ThreadPool>(threads)) {}

  Device device() const override { return Device::cpu(); }
  std::string fingerprint() const override { return fmt::format("CPU {}", simd_.name); }
  kernel::Target target() const override { return {.multiplies_int8 = true}; }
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

  std::vector<std::string> candidates(const kernel::Problem& problem, const Sizes& /*sizes*/,
                                      const backend::SearchOptions& /*options*/) override {
    return {tactic_for(problem)};
  }

  std::shared_ptr<const backend::Routine> prepare(const kernel::Problem& problem,
                                                  const Sizes& sizes, const std::string& tactic,
                                                  backend::CodeCache& /*code*/) override {
    if (tactic != tactic_for(problem)) {
      fail<Error>("the CPU has no tactic \"{}\" for a {} layer; rebuild the engine", tactic,
                  problem.kind());
    }
    if (problem.product() != nullptr) return product_routine(problem, simd_);
    if (problem.attention() != nullptr) return attention_routine(problem, simd_);
    if (problem.direct() != nullptr) return direct_routine(problem);
    return fused_routine(problem, sizes, simd_);
  }

  std::vector<backend::Measurement> measure(
      const kernel::Problem& problem, const Sizes& sizes,
      std::span<const backend::Routine* const> routines) override {
    constexpr double kTolerance = 1e-2;
    std::vector<backend::Measurement> measurements;
    Tensor expected;
    for (const backend::Routine* routine : routines) {
      const auto [result, microseconds] = time(problem, sizes, *routine);
      if (measurements.empty()) expected = result;
      const double error = relative_error(result, expected);
      measurements.push_back(
          error <= kTolerance
              ? backend::Measurement{.microseconds = microseconds}
              : backend::Measurement{.failure = fmt::format("its result is off by {:.2g}", error)});
    }
    return measurements;
  }

  std::unique_ptr<backend::Executable> link(std::span<const backend::Call> calls,
                                            const Sizes& sizes,
                                            const backend::LinkOptions& options) override {
    return std::make_unique<Executable>(calls, sizes, pool_, options.timed);
  }

 private:
  /// The written slot, and the best of a few times in microseconds.
  std::pair<Tensor, double> time(const kernel::Problem& problem, const Sizes& sizes,
                                 const backend::Routine& routine) {
    constexpr int kRuns = 3;
    const std::shared_ptr<void> workspace = allocate(routine.workspace(sizes));
    backend::Call call{.routine = &routine, .workspace = workspace.get()};
    std::vector<Tensor> slots;
    for (int slot = 0; slot < std::ssize(problem.slots); ++slot) {
      const Tensor values = random_slot(problem.slots[slot], sizes, slot + 1);
      slots.push_back(routine.packing(slot).empty() ? values : routine.pack(slot, values));
      call.pointers.push_back(slots.back().data());
    }
    Executable executable({&call, 1}, sizes, pool_);
    Stopwatch stopwatch;
    stopwatch.mark(nullptr);
    for (int run = 0; run < kRuns; ++run) {
      executable.run({}, nullptr);
      stopwatch.mark(nullptr);
    }
    return {slots[problem.written_slot()], 1e3 * std::ranges::min(stopwatch.laps(kRuns))};
  }

  const Simd& simd_ = best_simd();
  std::shared_ptr<ThreadPool> pool_;
};

}  // namespace

std::shared_ptr<backend::Backend> create_backend(int threads) {
  return std::make_shared<Backend>(threads > 0 ? threads : usable_cores());
}

}  // namespace burnish::cpu
