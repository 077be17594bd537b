// The way from a model or an engine file to something that runs.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "builder/portable_model.h"
#include "builder/tuning.h"
#include "burnish/engine.h"
#include "core/reporter.h"
#include "onnx/model.h"
#include "runtime/module.h"

namespace burnish {

/// What lies behind an Engine.
struct CompiledModel {
  builder::PortableModel portable;
  /// The choices for this device, and what the engine's file held for others.
  builder::Tuning tuning;
  runtime::Module module;
  BuildStats stats;
};

namespace builder {

/// `known` has choices and kernels that need not be made again.
std::shared_ptr<const CompiledModel> build(const onnx::Model& model, const BuildOptions& options,
                                           Tuning known = {});
std::shared_ptr<const CompiledModel> load(const std::filesystem::path& path,
                                          const LoadOptions& options);
/// Builds `model` as `built` was built, on the same backend and with its choices.
std::shared_ptr<const CompiledModel> refit(const CompiledModel& built, const onnx::Model& model,
                                           const RefitOptions& options);

/// The graph before it is quantized and given its precision, which is what a calibration measures.
ir::Graph import_graph(const onnx::Model& model, const ops::Signature& signature,
                       const BuildOptions& options, bool keeps_weights_apart,
                       const Reporter& reporter);

/// The half that building and loading share. It reads neither `device` nor `threads`.
std::shared_ptr<CompiledModel> compile(PortableModel portable, Tuning tuning,
                                       std::shared_ptr<backend::Backend> backend,
                                       const LoadOptions& options,
                                       WeightPolicy policy = WeightPolicy::copy,
                                       const Guidance& guidance = {});

inline std::shared_ptr<const runtime::Module> module_of(
    const std::shared_ptr<const CompiledModel>& model) {
  return {model, &model->module};
}

}  // namespace builder
}  // namespace burnish
