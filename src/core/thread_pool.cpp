#include "core/thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/cpu_quota.h"

namespace burnish {
namespace {

/// Spins until `ready`, for no longer than the usual gap between two layers.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

int usable_cores() {
  static const std::optional<int> quota = quota_cores("/sys/fs/cgroup", "/proc/self/cgroup");
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
  return std::min(cores, quota.value_or(cores));
}

ThreadPool::ThreadPool(int threads, Sharing sharing)
    : parts_(sharing == Sharing::by_thread ? std::max(threads, 1) : 1), process_(getpid()) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back([this, thread] { work(thread); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  epoch_ += 2;
  epoch_.notify_all();
  for (std::thread& worker : workers_) {
    if (getpid() == process_) {
      worker.join();
    } else {
      worker.detach();
    }
  }
}

void ThreadPool::run(std::int64_t count, const Task& task) {
  const std::unique_lock lock(owner_, std::try_to_lock);
  if (count <= 1 || workers_.empty() || !lock.owns_lock()) {
    for (std::int64_t i = 0; i < count; ++i) task(i, 0);
    return;
  }
  task_ = &task;
  for (std::int64_t i = 0, start = 0; i < std::ssize(parts_); ++i) {
    parts_[i].next.store(start, std::memory_order_relaxed);
    start += (count - start + std::ssize(parts_) - i - 1) / (std::ssize(parts_) - i);
    parts_[i].end = start;
  }
  ++epoch_;
  epoch_.notify_all();
  drain(0);
  // Closing the loop first means that a worker still asleep is never waited for.
  ++epoch_;
  if (!spin_until([&] { return busy_ == 0; })) {
    for (int busy = busy_; busy != 0; busy = busy_) busy_.wait(busy);
  }
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::work(int thread) {
  std::uint32_t seen = 0;
  while (!stopping_) {
    if (!spin_until([&] { return epoch_ != seen; })) epoch_.wait(seen);
    seen = epoch_;
    if (seen % 2 == 0) continue;
    ++busy_;
    if (epoch_ == seen) drain(thread);
    if (--busy_ == 0) busy_.notify_all();
  }
}

void ThreadPool::drain(int thread) {
  try {
    for (size_t turn = 0; turn < parts_.size(); ++turn) {
      Part& part = parts_[(thread + turn) % parts_.size()];
      while (part.next < part.end) {
        if (const std::int64_t i = part.next++; i < part.end) (*task_)(i, thread);
      }
    }
  } catch (...) {
    for (Part& part : parts_) part.next = part.end;
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
}

}  // namespace burnish
