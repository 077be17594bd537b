#pragma once

#include <filesystem>

#include "builder/portable_model.h"
#include "builder/tuning.h"

namespace burnish::builder {

struct EngineFile {
  PortableModel model;
  Tuning tuning;
};

/// Large weights stay in the mapping.
EngineFile read_engine_file(const std::filesystem::path& path);

/// Holds one weight in memory at a time.
void write_engine_file(const std::filesystem::path& path, const PortableModel& model,
                       const Tuning& tuning);

}  // namespace burnish::builder
