// The tensors that --input names, in whatever form they were saved.
#pragma once

#include "source.h"

namespace burnish::cli {

/// Each has its input's type.
Tensors read_inputs(const Arguments& arguments, const Engine& engine);

}  // namespace burnish::cli
