// The device memory that a session holds.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "backend/backend.h"

namespace burnish::runtime {

struct Memory {
  std::shared_ptr<void> data;
  std::size_t bytes = 0;

  bool holds(std::size_t wanted) const { return data && wanted <= bytes; }
  /// Frees the memory, and then takes at least `wanted` bytes, and `expected` if there is room.
  void grow(backend::Backend& backend, std::size_t wanted, std::size_t expected = 0);
};

/// Buffers for the tensors that pass between segments. All work is on one stream, so a buffer may
/// be taken again as soon as its last reader has been queued. Sizes are powers of two, which bounds
/// the pool however the shapes vary, and lets a repeated run take the same buffers again.
class BufferPool {
 public:
  static constexpr int kNone = -1;

  explicit BufferPool(backend::Backend& backend) : backend_(backend) {}

  /// A buffer with one user.
  int take(std::size_t bytes);
  void* address(int buffer) const { return buffers_[buffer].memory.data.get(); }
  std::size_t capacity(int buffer) const { return buffers_[buffer].memory.bytes; }
  void add_users(int buffer, int count) {
    if (buffer != kNone) buffers_[buffer].users += count;
  }
  void release_all();
  std::size_t bytes() const;

 private:
  struct Buffer {
    Memory memory;
    int users = 0;
  };

  backend::Backend& backend_;
  std::vector<Buffer> buffers_;
};

}  // namespace burnish::runtime
