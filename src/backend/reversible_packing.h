#pragma once

#include <functional>

#include "ir/weight.h"

namespace burnish::backend {

/// A Routine whose packing can be undone. An engine then needs no second copy of a weight to save
/// it.
class ReversiblePacking {
 public:
  using Unpack = std::function<Tensor(const void* packed)>;

  /// The inverse of `pack`, on host memory. It is empty if the packing leaves some of `weight` out.
  virtual Unpack unpacker(int slot, const ir::Weight& weight) const = 0;

 protected:
  ~ReversiblePacking() = default;
};

}  // namespace burnish::backend
