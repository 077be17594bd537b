// Hands a model's layers to the tuner, and gives each the routine that it chose.
#pragma once

#include "builder/pipeline.h"

namespace burnish::builder {

/// `room` is what the memory budget leaves for a workspace.
void choose_tactics(CompiledModel& model, const LoadOptions& options, const Guidance& guidance,
                    std::size_t room, const Reporter& reporter);

}  // namespace burnish::builder
