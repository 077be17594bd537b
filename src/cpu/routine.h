// The kinds of routine, and how they are run.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <limits>
#include <memory>
#include <span>

#include "backend/backend.h"
#include "core/thread_pool.h"
#include "cpu/simd.h"

namespace burnish::cpu {

/// What one run of a routine may use.
struct Launch {
  std::span<void* const> slots;
  std::byte* workspace = nullptr;
  ThreadPool* pool = nullptr;
  /// By thread. Each starts on a cache line.
  std::span<const std::shared_ptr<void>> scratches;

  std::byte* scratch(int thread) const { return static_cast<std::byte*>(scratches[thread].get()); }

  /// As ThreadPool::run, on at most `threads` threads.
  void run(int64_t count, int threads, const ThreadPool::Task& task) const {
    if (threads >= pool->size()) return pool->run(count, task);
    pool->run(threads, [&](int64_t part, int thread) {
      for (int64_t i = count * part / threads; i < count * (part + 1) / threads; ++i)
        task(i, thread);
    });
  }
};

/// A routine at one shape.
struct Job {
  /// For each thread.
  size_t scratch_bytes = 0;
  std::function<void(const Launch&)> run;
};

class Routine : public backend::Routine {
 public:
  /// The result refers to this routine.
  virtual Job bind(const Sizes& sizes, int threads) const = 0;
};

/// Lays arrays out one after another, each on a cache line.
class Layout {
 public:
  template <class T>
  struct Array {
    size_t offset = 0;
    T* in(std::byte* memory) const { return static_cast<T*>(static_cast<void*>(memory + offset)); }
  };

  template <class T>
  Array<T> add(int64_t count) {
    const Array<T> array{bytes_};
    bytes_ += (count * sizeof(T) + kLine - 1) / kLine * kLine;
    return array;
  }
  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kLine = 64;
  size_t bytes_ = 0;
};

/// Where part `part` starts, of `parts` nearly equal parts of `count` things.
constexpr int64_t part_start(int64_t count, int64_t parts, int64_t part) {
  return count / parts * part + count % parts * part / parts;
}

/// Rows in as few strips as hold them. They are nearly equal, as a short one cannot keep the
/// multipliers busy.
struct Strips {
  Strips(int64_t rows, int64_t most_rows)
      : count((rows + most_rows - 1) / most_rows), least(rows / count), longer(rows % count) {}

  int64_t start(int64_t strip) const { return strip * least + std::min(strip, longer); }
  int64_t rows(int64_t strip) const { return least + (strip < longer ? 1 : 0); }
  /// Where the strips that are as tall as this one end.
  int64_t end_of_equals(int64_t strip) const { return strip < longer ? longer : count; }

  int64_t count;
  int64_t least;
  int64_t longer;
};

/// Multiplies all the strips. `strip` is the first, but for its height, and has no ending.
inline void multiply_strips(const Multiplier& multiplier, const Strips& strips, Strip strip) {
  for (int64_t i = 0; i < strips.count; i += strip.count) {
    strip.count = strips.end_of_equals(i) - i;
    strip.result.rows = strips.rows(i);
    multiplier.run(strip);
    const int64_t rows = strip.count * strip.result.rows;
    strip.a += rows;
    strip.result.data += rows * strip.result.stride;
    if (const auto* earlier = static_cast<const float*>(strip.earlier.data))
      strip.earlier.data = earlier + rows * strip.earlier.row_stride;
    strip.prefetch += strip.count * strip.taps * strip.depth * strip.prefetch_step;
  }
}

/// How many tasks keep this many threads evenly busy.
constexpr int64_t tasks_for(int threads) { return threads == 1 ? 1 : 4 * threads; }

/// What the tuner chooses for a product.
struct Blocking {
  /// Of a slab: as much of a panel as stays in the cache while every strip of a task reads it.
  /// A sweep crosses as many panels as have this depth together.
  int64_t depth = 512;
  /// The most in a task, which should stay in the cache from one panel to the next. For Winograd's
  /// method these are tiles.
  int64_t rows = 216;
  /// The most that it takes.
  int threads = std::numeric_limits<int>::max();
};

std::shared_ptr<const Routine> fused_routine(const kernel::Problem& problem, const Sizes& sizes,
                                             const Simd& simd);
std::shared_ptr<const Routine> product_routine(const kernel::Problem& problem,
                                               const Blocking& blocking, const Simd& simd);
bool has_sweep_routine(const kernel::Problem& problem, const Simd& simd);
std::shared_ptr<const Routine> sweep_routine(const kernel::Problem& problem,
                                             const Blocking& blocking, const Simd& simd);
/// `side` is that of an output tile: 2 or 4.
bool has_winograd_routine(const kernel::Problem& problem, int64_t side, const Simd& simd);
std::shared_ptr<const Routine> winograd_routine(const kernel::Problem& problem, int64_t side,
                                                const Blocking& blocking, const Simd& simd);
bool has_winograd_stem_routine(const kernel::Problem& problem, const Simd& simd);
std::shared_ptr<const Routine> winograd_stem_routine(const kernel::Problem& problem,
                                                     const Blocking& blocking, const Simd& simd);
std::shared_ptr<const Routine> coded_weights_routine(const kernel::Problem& problem,
                                                     const Simd& simd);
bool has_dots_routine(const kernel::Problem& problem, const Simd& simd);
std::shared_ptr<const Routine> dots_routine(const kernel::Problem& problem, const Simd& simd);
bool has_depthwise_routine(const kernel::Problem& problem, const Simd& simd);
std::shared_ptr<const Routine> depthwise_routine(const kernel::Problem& problem,
                                                 const Blocking& blocking, const Simd& simd);
bool has_roll_routine(const kernel::Problem& problem, const Simd& simd);
std::shared_ptr<const Routine> roll_routine(const kernel::Problem& problem,
                                            const Blocking& blocking, const Simd& simd);
std::shared_ptr<const Routine> attention_routine(const kernel::Problem& problem, const Simd& simd);

}  // namespace burnish::cpu
