// The permanent part of an engine: all that is needed to make it ready on any device.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "burnish/options.h"
#include "core/file.h"
#include "ir/graph.h"
#include "ops/signature.h"

namespace burnish::builder {

struct PortableModel {
  ir::Graph graph;
  std::vector<ops::SizeProfile> profiles;
  backend::SearchOptions search;
  /// The model section, from which the three members above were read.
  std::string encoded;
  /// In the order of the weight sections.
  std::vector<ir::WeightRef> weights;
  /// The files of which the weights are views.
  std::vector<std::shared_ptr<const MappedFile>> files;

  void require_unchanged_files() const {
    for (const auto& file : files) file->require_unchanged();
  }
};

}  // namespace burnish::builder
