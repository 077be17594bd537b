#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace burnish {

/// The cores that this process may run on.
int usable_cores();

/// Runs loops on several threads. Workers spin briefly between loops, then sleep.
class ThreadPool {
 public:
  /// Takes the task's number, and the number of the thread, which is below `size()`.
  using Task = std::function<void(std::int64_t, int)>;

  enum class Sharing : std::uint8_t {
    in_order,  ///< Tasks start in the order of their numbers.
    /// Each thread starts on its own part of the numbers, and then helps the others. From loop to
    /// loop it so finds the same part of the data in its cache.
    by_thread,
  };

  /// `threads` counts the calling thread.
  explicit ThreadPool(int threads, Sharing sharing = Sharing::in_order);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  /// Runs tasks 0 to count - 1, and rethrows the first error. The caller is thread 0. If another
  /// caller has the workers, or they were lost in a fork, this one works alone.
  void run(std::int64_t count, const Task& task);

 private:
  void work(int thread);
  void drain(int thread);

  /// Tasks that no thread has taken yet.
  struct alignas(64) Part {
    std::atomic<std::int64_t> next{0};
    std::int64_t end = 0;
  };

  std::vector<Part> parts_;
  std::vector<std::thread> workers_;
  int process_;
  std::mutex owner_;
  const Task* task_ = nullptr;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> stopping_{false};
  /// Odd while a loop is open to workers.
  alignas(64) std::atomic<std::uint32_t> epoch_{0};
  alignas(64) std::atomic<int> busy_{0};
};

}  // namespace burnish
