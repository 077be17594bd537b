#pragma once

#include <memory>
#include <utility>

#include "burnish/engine.h"
#include "burnish/network.h"

namespace burnish {

/// The way from the public classes to what they hide, and back.
struct ApiAccess {
  static const onnx::Model& model(const Network& network) { return *network.model_; }
  static const std::shared_ptr<const CompiledModel>& model(const Engine& engine) {
    return engine.model_;
  }
  static Engine engine(std::shared_ptr<const CompiledModel> model) {
    return Engine(std::move(model));
  }
  static Network network(onnx::Model model);
  static Context context(std::unique_ptr<runtime::Session> session);
};

}  // namespace burnish
