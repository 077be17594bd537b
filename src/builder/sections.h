// Encoding and decoding the FlatBuffers sections of engine.fbs.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "builder/portable_model.h"
#include "builder/tuning.h"

namespace burnish::builder {

/// Encodes the graph and reads it back, so that a build lowers exactly what a load will.
PortableModel make_portable(const ir::Graph& graph, const std::vector<ops::SizeProfile>& profiles,
                            const BuildOptions& options, bool keeps_weights_apart = false);

/// Gives the weight section at a position, which must have that type and as many elements.
using WeightSource = std::function<ir::WeightRef(std::size_t, DType, const Shape&)>;

PortableModel decode_model(std::string_view bytes, const WeightSource& weights);

std::string encode_tuning(const Tuning& tuning);
Tuning decode_tuning(std::string_view bytes);

}  // namespace burnish::builder
