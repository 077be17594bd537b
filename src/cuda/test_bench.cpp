#include "cuda/test_bench.h"

#include <algorithm>
#include <limits>

#include "core/fail.h"
#include "core/narrow.h"
#include "core/tensor.h"

namespace burnish::cuda {
namespace {

using kernel::Problem;

size_t aligned(size_t bytes) { return round_up(static_cast<int64_t>(bytes), 1024); }

/// How far two right answers may differ, from rounding at different points.
double tolerance(const Problem& problem) {
  double most = problem.product() != nullptr && problem.product()->tf32 ? 5e-3 : 1e-4;
  for (const kernel::Slot& slot : problem.slots) {
    if (slot.dtype == DType::float16) most = std::max(most, 5e-3);
    if (slot.dtype == DType::bfloat16 || slot.dtype == DType::float8_e4m3fn) most = 3e-2;
  }
  // Integers are read exactly, but a result near the middle of two codes may become either.
  if (is_code(problem.slots[problem.written_slot()].dtype)) most = std::max(most, 5e-3);
  return most;
}

}  // namespace

size_t free_device_memory() {
  size_t free = 0;
  size_t total = 0;
  check(driver().cuMemGetInfo(&free, &total), "asking how much memory is free");
  return free;
}

TestBench::TestBench(Gpu gpu, SupportKernels& support, size_t limit)
    : gpu_(std::move(gpu)),
      support_(support),
      stream_(gpu_.create_stream()),
      start_(gpu_.create_event()),
      end_(gpu_.create_event()),
      limit_(limit == 0 ? std::numeric_limits<size_t>::max() : limit),
      zero_bytes_(aligned(std::clamp<size_t>(limit_ / 4, 1, 2 * gpu_.l2_bytes))),
      zeros_(gpu_.allocate(zero_bytes_)) {
  check(driver().cuMemsetD8Async(device_address(zeros_.get()), 0, zero_bytes_, stream_.get()),
        "preparing to tune");
}

size_t TestBench::room() const {
  return std::min(limit_ - std::min(limit_, zero_bytes_), capacity_ + free_device_memory());
}

char* TestBench::reserve(size_t bytes) {
  if (bytes > capacity_) {
    memory_.reset();
    capacity_ = 0;
    memory_ = gpu_.allocate(bytes);
    capacity_ = bytes;
  }
  return static_cast<char*>(memory_.get());
}

double TestBench::time(const Lists& lists) {
  const Driver& cu = driver();
  const size_t beside = lists.size() - 1;
  while (lanes_.size() < beside) lanes_.push_back({gpu_.create_stream(), gpu_.create_event()});
  // The eviction also keeps the GPU busy while the graphs are being launched.
  for (size_t i = 0; i < lists.size(); ++i)
    support_.evict(zeros_.get(), zero_bytes_, stream_.get());
  check(cu.cuEventRecord(start_.get(), stream_.get()), "timing a tactic");
  lists.back()->run({}, stream_.get());
  for (size_t i = 0; i < beside; ++i) {
    CUstream stream = lanes_[i].stream.get();
    check(cu.cuStreamWaitEvent(stream, start_.get(), 0), "timing a tactic");
    lists[i]->run({}, stream);
    check(cu.cuEventRecord(lanes_[i].end.get(), stream), "timing a tactic");
    check(cu.cuStreamWaitEvent(stream_.get(), lanes_[i].end.get(), 0), "timing a tactic");
  }
  check(cu.cuEventRecord(end_.get(), stream_.get()), "timing a tactic");
  return milliseconds_between(start_.get(), end_.get());
}

std::vector<backend::Measurement> TestBench::measure(
    const Problem& problem, const Sizes& sizes, std::span<const backend::Routine* const> routines,
    int streams) {
  std::vector<size_t> bytes;
  size_t total = 0;
  for (const kernel::Slot& slot : problem.slots)
    total += bytes.emplace_back(aligned(evaluate(slot.elements, sizes) * size_of(slot.dtype)));
  // Small layers repeat more, to drown the cost of the launch. Each repeat has weights of its own.
  const size_t repeats =
      std::clamp<size_t>((size_t{256} << 20U) / std::max<size_t>(total, 1), 3, 16);
  const int written = problem.written_slot();
  const size_t available = room();
  const size_t operands = total + streams * bytes[written];
  const auto fits = [&](const backend::Routine* routine) {
    return operands + streams * aligned(routine->workspace(sizes)) <= available;
  };
  if (!fits(routines.front())) {
    fail<OutOfMemoryError>("timing it takes {} KiB, and {} KiB are left", operands >> 10U,
                           available >> 10U);
  }
  size_t workspace = 0;
  for (const backend::Routine* routine : routines) {
    if (fits(routine)) workspace = std::max(workspace, aligned(routine->workspace(sizes)));
  }
  size_t needed = operands + streams * workspace;
  std::vector<size_t> copies(bytes.size(), 1);
  for (size_t slot = 0; slot < bytes.size(); ++slot) {
    if (problem.slots[slot].role != kernel::Role::weight || bytes[slot] >= gpu_.l2_bytes) continue;
    copies[slot] = std::min(repeats, 1 + (available - needed) / std::max<size_t>(bytes[slot], 1));
    needed += (copies[slot] - 1) * bytes[slot];
  }

  char* const scratch = reserve(needed);
  // The results of the streams after the first follow it.
  char* const expected = scratch + streams * workspace;
  char* next = expected + streams * bytes[written];
  std::vector<backend::Call> calls(repeats, {nullptr, {}, std::vector<int>(bytes.size(), -1)});
  for (size_t slot = 0; slot < bytes.size(); next += bytes[slot] * copies[slot], ++slot) {
    const DType dtype = problem.slots[slot].dtype;
    support_.fill_random(next, dtype,
                         static_cast<int64_t>(bytes[slot] * copies[slot] / size_of(dtype)),
                         static_cast<int64_t>(slot), stream_.get());
    for (size_t i = 0; i < repeats; ++i)
      calls[i].pointers.push_back(next + i % copies[slot] * bytes[slot]);
  }
  if (const auto* attention = problem.attention(); attention != nullptr && attention->key_counts) {
    // Random counts would leave nothing to time. These are clamped to the number of keys.
    const int slot = attention->key_counts->slot;
    check(driver().cuMemsetD8Async(device_address(calls[0].pointers[slot]), 1,
                                   bytes[slot] * copies[slot], stream_.get()),
          "preparing to tune");
  }
  void* const result = calls[0].pointers[written];
  const kernel::Slot& output = problem.slots[written];

  std::vector<backend::Measurement> measurements(routines.size());
  std::vector<Lists> lists(routines.size());
  for (size_t i = 0; i < routines.size(); ++i) {
    try {
      if (!fits(routines[i])) fail<OutOfMemoryError>("its workspace does not fit the memory left");
      // All ones is a NaN in every float type, so an element that is left unwritten shows.
      check(driver().cuMemsetD8Async(device_address(result), 0xFF, bytes[written], stream_.get()),
            "checking a tactic");
      Lists ready;
      for (int stream = 0; stream < streams; ++stream) {
        for (backend::Call& call : calls) {
          call.routine = routines[i];
          call.workspace = scratch + stream * workspace;
          call.pointers[written] = stream == 0 ? result : expected + stream * bytes[written];
        }
        ready.push_back(std::make_unique<LaunchList>(gpu_, calls, sizes,
                                                     backend::LinkOptions{.side_by_side = false}));
      }
      ready.front()->run({}, stream_.get());
      if (i == 0)
        check(driver().cuMemcpyAsync(device_address(expected), device_address(result),
                                     bytes[written], stream_.get()),
              "checking a tactic");
      const double error = support_.compare(result, expected, output.dtype,
                                            evaluate(output.elements, sizes), stream_.get());
      if (!(error <= tolerance(problem)))
        fail<Error>("its result differs from the first tactic's by {:.2g}", error);
      // A list's second run captures its graph.
      for (const auto& list : ready) {
        if (list != ready.front()) list->run({}, stream_.get());
        list->run({}, stream_.get());
      }
      lists[i] = std::move(ready);
    } catch (const Error& error) {
      // A fault on the GPU ruins the context, and must not pass for one bad tactic.
      check(driver().cuStreamSynchronize(stream_.get()), "trying a tactic");
      if (i == 0) throw;
      measurements[i].failure = error.what();
    }
  }

  // Rounds go over all the routines in turn, so that a drifting clock favours none.
  constexpr int kRounds = 5;
  std::vector<std::vector<double>> samples(routines.size());
  double best = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < routines.size(); ++i) {
      if (lists[i].empty() || (round >= 2 && std::ranges::min(samples[i]) > 1.3 * best)) continue;
      best = std::min(best, samples[i].emplace_back(time(lists[i])));
    }
  }
  for (size_t i = 0; i < routines.size(); ++i) {
    if (samples[i].empty()) continue;
    std::ranges::sort(samples[i]);
    measurements[i].microseconds =
        1e3 * samples[i][(samples[i].size() - 1) / 2] / static_cast<double>(repeats);
  }
  return measurements;
}

}  // namespace burnish::cuda
