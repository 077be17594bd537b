// Joins a model's graph to the engine's inputs and outputs.
#include "ops/import.h"

#include <algorithm>
#include <exception>

#include "onnx/node_count.h"
#include "ops/graph_import.h"

namespace burnish::ops {
namespace {

/// One attempt at a whole model, under one set of guesses.
class ModelImporter {
 public:
  ModelImporter(const onnx::Model& model, const Signature& signature)
      : model_(model), signature_(signature) {}

  ir::Graph run(Guesses& guesses) {
    NamedItems inputs;
    for (const Signature::Input& input : signature_.inputs) add_input(input, inputs);
    const Items outputs = import_graph(model_, std::move(inputs), builder_, guesses);
    builder_.set_sources({});
    for (size_t i = 0; i < outputs.size(); ++i) {
      with_location(fmt::format("output \"{}\"", model_.outputs[i].name),
                    [&] { add_output(model_.outputs[i], outputs[i]); });
    }
    if (exported_.empty()) {
      fail<UnsupportedError>(
          "its outputs are all empty sequences or optionals, so it gives nothing");
    }
    return builder_.finish();
  }

  /// Whether each output has the rank that the file gives for it.
  bool ranks_as_declared() const { return ranks_as_declared_; }

 private:
  IoFormat format_of(const std::string& name) const {
    const auto found = signature_.formats.find(name);
    return found == signature_.formats.end() ? IoFormat{} : found->second;
  }

  void add_input(const Signature::Input& input, NamedItems& inputs) {
    Value value = builder_.input(input.name, input.type);
    if (format_of(input.name).channels_last)
      value = transpose(value, to_channels_first(value.rank()));
    if (!inputs.emplace(input.name, Item::of(cast(value, input.model_dtype))).second) {
      fail("two inputs are named \"{}\"", input.name);
    }
  }

  void add_output(const onnx::ValueInfo& output, const Item& item) {
    if (item.varies_in_length()) {
      fail<UnsupportedError>(
          "it is a sequence whose length is not known when the engine is built; join it with "
          "ConcatFromSequence, or fix the inputs' shapes");
    }
    if (item.kind == Item::Kind::omitted) fail("it has no value; export the model again");
    const IoFormat format = format_of(output.name);
    for (size_t i = 0; i < item.values.size(); ++i) {
      const std::string name =
          item.is_sequence() ? fmt::format("{}.{}", output.name, i) : output.name;
      Value value = item.values[i];
      if (const auto [entry, fresh] = exported_.emplace(name, value); !fresh) {
        if (entry->second != value) fail("two outputs would be named \"{}\"; rename one", name);
        continue;
      }
      ranks_as_declared_ &= !output.shape || std::ssize(*output.shape) == value.rank();
      if (format.channels_last) value = transpose(value, to_channels_last(value.rank()));
      builder_.output(name, cast(value, format.dtype.value_or(value.dtype())));
    }
  }

  const onnx::Model& model_;
  const Signature& signature_;
  ir::Builder builder_;
  std::unordered_map<std::string, Value> exported_;
  bool ranks_as_declared_ = true;
};

}  // namespace

ir::Graph import_model(const onnx::Model& model, const Signature& signature) {
  constexpr int kMostAttempts = 32;
  if (model.outputs.empty()) fail("the model has no outputs; export it again");
  const bool standard = std::ranges::any_of(model.nodes, &std::string::empty, &onnx::Node::domain);
  if (standard && (model.opset < kOldestOpset || model.opset > kNewestOpset)) {
    fail<UnsupportedError>(
        "its opset is {}, and Burnish reads {} to {}; convert it with onnx.version_converter",
        model.opset, kOldestOpset, kNewestOpset);
  }
  if (onnx::has_too_many_nodes(model)) {
    fail("with its functions expanded it has more than {} nodes; export a smaller model",
         onnx::kMostNodes);
  }
  Guesses guesses(signature.profiles.front().opt);
  std::optional<ir::Graph> misdeclared;
  std::exception_ptr first_error;
  for (int attempt = 0; attempt < kMostAttempts && (attempt == 0 || guesses.advance()); ++attempt) {
    try {
      ModelImporter importer(model, signature);
      ir::Graph graph = importer.run(guesses);
      if (guesses.empty() || importer.ranks_as_declared()) return graph;
      if (!misdeclared) misdeclared = std::move(graph);
    } catch (const InputError&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (!misdeclared) std::rethrow_exception(first_error);
  return *std::move(misdeclared);
}

}  // namespace burnish::ops
