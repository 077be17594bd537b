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
  /// Those that shaped the graph and its profiles, which a refit applies again.
  BuildOptions options;
  /// Whether large weights are to stay as they are, neither merged nor scaled, so that they can be
  /// borrowed. It is stored, since a load must lower the graph as its build did.
  bool keeps_weights_apart = false;
  std::string producer;
  /// The model section, from which the members above were read.
  std::string encoded;
  /// The weight sections in order. The graph's large constants are views of them.
  std::vector<ir::WeightRef> sections;
  /// The files of which the weights are views.
  std::vector<std::shared_ptr<const MappedFile>> files;

  void require_unchanged_files() const {
    for (const auto& file : files) file->require_unchanged();
  }
};

}  // namespace burnish::builder
