// What build and inspect both say of an engine.
#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "burnish/engine.h"

namespace burnish::cli {

using Json = nlohmann::ordered_json;

void print_json(const Json& json);

Json tensors_json(const std::vector<TensorInfo>& tensors);
Json lifts_json(const std::vector<LiftedLayer>& layers);
Json engine_json(const Engine& engine, bool with_layers);

void print_tensors(const char* role, const std::vector<TensorInfo>& tensors);
void print_engine(const Engine& engine, bool with_layers);

}  // namespace burnish::cli
