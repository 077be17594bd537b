// A file of tuning results that builds share.
#pragma once

#include <filesystem>

#include "builder/tuning.h"
#include "core/reporter.h"

namespace burnish::builder {

/// A file that is missing gives nothing, and one that cannot be used gives a warning as well. A
/// damaged cache is renamed to end in ".damaged".
Tuning read_timing_cache(const std::filesystem::path& path, const Reporter& reporter);

/// Adds to what the file holds now, under a lock. It never replaces a file of another kind or a
/// newer format. A failure to write is a warning.
void update_timing_cache(const std::filesystem::path& path, const Tuning& tuning,
                         const Reporter& reporter);

}  // namespace burnish::builder
