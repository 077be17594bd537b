// The operators that plugins have added to this process.
#pragma once

#include <functional>
#include <span>

#include "burnish/tensor.h"
#include "ir/op.h"

namespace burnish::plugin {

/// A plugin's operator with its attributes. Any number of threads may run it at once.
struct Implementation {
  /// The views are dense. The stream is null on the host.
  std::function<void(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                     void* stream)>
      run;
  /// Whether it takes host memory, as on a GPU one without a CUDA implementation does.
  bool on_host = true;
};

/// Throws UnsupportedError, with the plugin's name, if it is not registered or cannot serve here.
Implementation instantiate(const ir::Custom& op, Device device);

}  // namespace burnish::plugin
