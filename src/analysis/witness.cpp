#include "analysis/witness.h"

#include <algorithm>
#include <set>

#include "analysis/onnx_runtime.h"
#include "analysis/stored_tensors.h"
#include "api/access.h"
#include "core/fail.h"
#include "core/strides.h"
#include "core/tensor.h"

namespace burnish::analysis {
namespace {

/// The tensors of the model that the engine knows of, and that are not outputs.
std::vector<std::string> inner_tensors(const onnx::Model& model, const CompiledModel& subject) {
  std::set<std::string> inner;
  for (const onnx::Node& node : model.nodes) inner.insert(node.outputs.begin(), node.outputs.end());
  for (const onnx::ValueInfo& output : model.outputs) inner.erase(output.name);
  std::vector<std::string> names = subject.portable.graph.source_names.tensors();
  std::erase_if(names, [&](const std::string& name) { return inner.erase(name) == 0; });
  return names;
}

bool is_alike(const BuildOptions& reference, const BuildOptions& subject) {
  const auto plain = [](Precision given) {
    return given == Precision::model ? Precision::fp32 : given;
  };
  return subject.device.starts_with(reference.device) && subject.padded_outputs.empty() &&
         plain(subject.precision) == plain(reference.precision) &&
         subject.quantize == reference.quantize;
}

}  // namespace

BuildOptions options_of(const CompiledModel& subject) {
  BuildOptions options = subject.portable.options;
  options.device = to_string(subject.module.backend->device());
  return options;
}

Unfused::Unfused(const onnx::Model& model, const CompiledModel& subject, BuildOptions options)
    : model_(model), options_(std::move(options)) {
  for (const std::string& name : inner_tensors(model, subject)) model_.outputs.push_back({name});
  options_.optimization_level = 0;
  options_.io_formats.clear();
  options_.padded_outputs.clear();
  options_.in_place_outputs.clear();
  options_.layer_tactics.clear();
  options_.log = nullptr;
}

Tensors Unfused::run(const Tensors& inputs) {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, tensor] : inputs) shapes[name] = tensor.shape();
  if (!engine_ || shapes != shapes_) {
    options_.profiles = {{}};
    for (const auto& [name, shape] : shapes) options_.profiles[0][name] = {shape, shape, shape};
    engine_ = ApiAccess::engine(builder::build(model_, options_));
    shapes_ = shapes;
  }
  return run_on_copies(*engine_, inputs);
}

Witness::Witness(const Engine& subject, const Reference& reference, const CompareOptions& options)
    : subject_(*ApiAccess::model(subject)),
      reference_(reference),
      model_(options.model ? &ApiAccess::model(*options.model) : nullptr) {
  const BuildOptions& built = subject_.portable.options;
  if (model_ != nullptr) {
    signature_ = with_location(model_->origin, [&] {
      return ops::resolve_signature(*model_, built.profiles, built.io_formats);
    });
  } else if (std::holds_alternative<BuildOptions>(reference) ||
             std::holds_alternative<OnnxRuntime>(reference)) {
    fail(
        "this reference needs the ONNX model that the engine was built from; name it with --model");
  }
  if (std::holds_alternative<OnnxRuntime>(reference) && !built.padded_outputs.empty())
    fail("ONNX Runtime does not pad outputs; compare with the CPU, or without --pad-output");
  if (const auto* engine = std::get_if<Engine>(&reference)) engine_ = *engine;
}

bool Witness::knows_every_tensor() const {
  if (model_ == nullptr) return false;
  if (const auto* saved = std::get_if<TensorSets>(&reference_)) {
    const auto is_saved = [&](const std::string& name) { return saved->front().contains(name); };
    return std::ranges::any_of(inner_tensors(*model_, subject_), is_saved);
  }
  return std::holds_alternative<BuildOptions>(reference_) ||
         std::holds_alternative<OnnxRuntime>(reference_);
}

Tensors Witness::for_model(Tensors inputs) const {
  for (const ops::Signature::Input& input : signature_.inputs) {
    Tensor& tensor = inputs.at(input.name);
    if (signature_.formats.at(input.name).channels_last)
      tensor = dense_copy(permuted(tensor.view(), ops::to_channels_first(tensor.shape().size())));
    tensor = tensor.converted(input.model_dtype);
  }
  return inputs;
}

Tensors Witness::as_subject_gives(Tensors results) const {
  if (std::holds_alternative<TensorSets>(reference_)) return results;
  for (const auto& [name, format] : signature_.formats) {
    const auto found = results.find(name);
    if (found == results.end()) continue;
    Tensor& tensor = found->second;
    if (format.channels_last)
      tensor = dense_copy(permuted(tensor.view(), ops::to_channels_last(tensor.shape().size())));
    if (format.dtype && !is_float(*format.dtype)) tensor = tensor.converted(*format.dtype);
  }
  return results;
}

Tensors Witness::model_tensors(size_t iteration, const Tensors& inputs) {
  if (const auto* saved = std::get_if<TensorSets>(&reference_)) return saved->at(iteration);
  if (const auto* runtime = std::get_if<OnnxRuntime>(&reference_))
    return run_onnx_runtime(*runtime, *model_, for_model(inputs), inner_tensors(*model_, subject_));
  if (!unfused_) unfused_.emplace(*model_, subject_, std::get<BuildOptions>(reference_));
  return unfused_->run(for_model(inputs));
}

Tensors Witness::results(size_t iteration, const Tensors& inputs, bool everything) {
  if (std::holds_alternative<std::monostate>(reference_)) return {};
  if (const auto* saved = std::get_if<TensorSets>(&reference_)) return saved->at(iteration);
  // The same build again would prove nothing, but one that stores every tensor checks the fusions.
  const auto* build = std::get_if<BuildOptions>(&reference_);
  if (build != nullptr && is_alike(*build, options_of(subject_)))
    return as_subject_gives(model_tensors(iteration, inputs));
  Tensors results;
  if (everything && knows_every_tensor())
    results = as_subject_gives(model_tensors(iteration, inputs));
  if (const auto* runtime = std::get_if<OnnxRuntime>(&reference_))
    return everything
               ? results
               : as_subject_gives(run_onnx_runtime(*runtime, *model_, for_model(inputs), {}));
  if (!engine_) {
    BuildOptions options = std::get<BuildOptions>(reference_);
    const BuildOptions& built = subject_.portable.options;
    options.profiles = built.profiles;
    options.io_formats = built.io_formats;
    options.padded_outputs = built.padded_outputs;
    engine_ = ApiAccess::engine(builder::build(*model_, options));
  }
  if (everything && results.empty()) {
    for (StoredTensor& stored : watch_run(ApiAccess::model(*engine_), inputs).tensors)
      results[stored.name] = stored.value;
  }
  for (auto& [name, tensor] :
       with_location("the reference", [&] { return run_on_copies(*engine_, inputs); }))
    results[name] = tensor;
  return results;
}

}  // namespace burnish::analysis
