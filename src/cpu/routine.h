// The three kinds of routine, and how they are run.
#pragma once

#include <cstddef>
#include <functional>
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

/// How many tasks keep this many threads evenly busy.
constexpr int64_t tasks_for(int threads) { return threads == 1 ? 1 : 4 * threads; }

std::shared_ptr<const Routine> fused_routine(const kernel::Problem& problem, const Sizes& sizes,
                                             const Simd& simd);
std::shared_ptr<const Routine> product_routine(const kernel::Problem& problem, const Simd& simd);
std::shared_ptr<const Routine> attention_routine(const kernel::Problem& problem, const Simd& simd);

}  // namespace burnish::cpu
