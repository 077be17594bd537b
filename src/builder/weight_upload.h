#pragma once

#include <cstddef>

#include "builder/portable_model.h"
#include "core/reporter.h"
#include "runtime/module.h"

namespace burnish::builder {

struct WeightBytes {
  std::size_t own = 0;
  std::size_t borrowed = 0;
};

/// What `upload_weights` will need, without reading any weight. Every step must have a layer.
WeightBytes weigh(runtime::Module& module, bool borrow);

/// Puts each weight on the device in the form that its routine reads, one tensor at a time and in
/// at most `room` bytes, and points the layers at it. The programs then let go of their weights.
/// With `borrow`, a lent weight that has that form already stays where it is. Without it, the
/// model's sections no longer read any lent memory afterwards.
/// Under the `policy` of borrowing, weights may also be read where they lie in the model's files.
/// Under the automatic one, the CPU keeps large tables as paged copies.
WeightBytes upload_weights(runtime::Module& module, const PortableModel& model, bool borrow,
                           WeightPolicy policy, std::size_t room, const Reporter& reporter);

}  // namespace burnish::builder
