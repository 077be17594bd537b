#pragma once

#include <cstddef>

#include "core/reporter.h"
#include "runtime/module.h"

namespace burnish::builder {

/// Puts each weight on the device in the form that its routine reads, one tensor at a time, and
/// points the layers at it. The programs then let go of their weights. Returns the bytes used.
std::size_t upload_weights(runtime::Module& module, const Reporter& reporter);

}  // namespace burnish::builder
