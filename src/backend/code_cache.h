#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

namespace burnish::backend {

/// Compiled kernels and library plans, by a hash of all that they were made from. Thread-safe.
class CodeCache {
 public:
  using Code = std::shared_ptr<const std::string>;

  /// Null if absent.
  Code find(const std::string& key) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : found->second;
  }

  Code insert(const std::string& key, std::string code) {
    const std::scoped_lock lock(mutex_);
    return entries_[key] = std::make_shared<const std::string>(std::move(code));
  }

  std::map<std::string, Code> entries() const {
    const std::scoped_lock lock(mutex_);
    return entries_;
  }

  /// A backend calls this each time it has to compile.
  void count_compilation() { ++compilations_; }
  std::size_t compilations() const { return compilations_; }

 private:
  mutable std::mutex mutex_;
  std::map<std::string, Code> entries_;
  std::atomic<std::size_t> compilations_{0};
};

}  // namespace burnish::backend
