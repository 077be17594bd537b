#include "cpu/processor.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>

#include "core/tensor.h"

namespace burnish::cpu {
namespace {

/// The best rate of a few tries, in which each task returns the amount of its work.
double best_rate(ThreadPool& pool, int64_t tasks, const std::function<int64_t(int64_t)>& task) {
  using Clock = std::chrono::steady_clock;
  constexpr int kTries = 5;
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    std::atomic<int64_t> amount{0};
    const Clock::time_point start = Clock::now();
    pool.run(tasks, [&](int64_t number, int /*thread*/) { amount += task(number); });
    const std::chrono::duration<double> seconds = Clock::now() - start;
    best = std::max(best, static_cast<double>(amount) / seconds.count());
  }
  return best;
}

}  // namespace

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

Ceilings measure_ceilings(const Simd& simd, ThreadPool& pool) {
  constexpr int64_t kRounds = 50'000;
  const double flops = best_rate(pool, int64_t{64} * pool.size(),
                                 [&](int64_t /*task*/) { return simd.multiply_idly(kRounds); });
  // More than the last cache of most processors.
  constexpr int64_t kPieces = 128;
  constexpr int64_t kPieceBytes = int64_t{1} << 20U;
  const std::shared_ptr<void> zeros = allocate_host(kPieces * kPieceBytes);
  std::memset(zeros.get(), 0, kPieces * kPieceBytes);
  const double bytes = best_rate(pool, kPieces, [&](int64_t piece) {
    const char* start = static_cast<const char*>(zeros.get()) + piece * kPieceBytes;
    return std::memchr(start, 1, kPieceBytes) == nullptr ? kPieceBytes : 0;
  });
  // Products of 16-bit floats are computed in FP32, and those of INT8 in pairs.
  return {.bytes = bytes, .fp32 = flops, .tf32 = flops, .fp16 = flops, .int8 = 2 * flops};
}

}  // namespace burnish::cpu
