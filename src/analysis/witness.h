// The values that an engine's are held against.
#pragma once

#include <optional>
#include <vector>

#include "analysis/tensor_check.h"
#include "builder/pipeline.h"

namespace burnish::analysis {

/// The model, built so that every tensor is an output.
class Unfused {
 public:
  /// It takes and gives tensors in the model's own types and layouts, at the shapes of each run.
  Unfused(const onnx::Model& model, const CompiledModel& subject, BuildOptions options);
  Tensors run(const Tensors& inputs);

 private:
  onnx::Model model_;
  BuildOptions options_;
  std::optional<Engine> engine_;
  std::map<std::string, Shape> shapes_;
};

class Witness {
 public:
  Witness(const Engine& subject, const Reference& reference, const CompareOptions& options);

  /// The outputs as the subject gives them, and with `everything` any other tensor that it knows.
  Tensors results(std::size_t iteration, const Tensors& inputs, bool everything);
  /// Whether `results` can give every tensor of the model.
  bool knows_every_tensor() const;

  /// The subject's inputs, or a model's results, in the types and layouts of the other side.
  Tensors for_model(Tensors inputs) const;
  Tensors as_subject_gives(Tensors results) const;
  /// All tensors, as the model gives them. It needs `knows_every_tensor`.
  Tensors model_tensors(std::size_t iteration, const Tensors& inputs);

 private:
  const CompiledModel& subject_;
  const Reference& reference_;
  const onnx::Model* model_;
  ops::Signature signature_;
  std::optional<Engine> engine_;
  std::optional<Unfused> unfused_;
};

/// The options of the engine, for its device.
BuildOptions options_of(const CompiledModel& subject);

}  // namespace burnish::analysis
