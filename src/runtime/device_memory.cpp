#include "runtime/device_memory.h"

#include <algorithm>
#include <bit>

#include "burnish/error.h"
#include "runtime/memory_plan.h"

namespace burnish::runtime {

void Memory::grow(backend::Backend& backend, std::size_t wanted, std::size_t expected) {
  // With some slack, sizes that creep upward reallocate only now and then.
  const std::size_t needed = aligned_size(std::max<std::size_t>(wanted, 1));
  const std::size_t roomy = std::max({needed, aligned_size(bytes + bytes / 4), expected});
  *this = {};
  try {
    *this = {backend.allocate(roomy), roomy};
  } catch (const OutOfMemoryError&) {
    if (roomy == needed) throw;
    *this = {backend.allocate(needed), needed};
  }
}

int BufferPool::take(std::size_t bytes) {
  const std::size_t rounded = std::bit_ceil(std::max(bytes, kArenaAlignment));
  auto found = std::ranges::find_if(buffers_, [&](const Buffer& buffer) {
    return buffer.users == 0 && buffer.memory.bytes == rounded;
  });
  if (found == buffers_.end()) {
    found = buffers_.insert(found, {{backend_.allocate(rounded), rounded}});
  }
  found->users = 1;
  return static_cast<int>(found - buffers_.begin());
}

void BufferPool::release_all() {
  for (Buffer& buffer : buffers_) buffer.users = 0;
}

std::size_t BufferPool::bytes() const {
  std::size_t total = 0;
  for (const Buffer& buffer : buffers_) total += buffer.memory.bytes;
  return total;
}

}  // namespace burnish::runtime
