#include "ops/import.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "core/text.h"
#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

class ModelImporter {
 public:
  ModelImporter(const onnx::Model& model, const Signature& signature)
      : model_(model), signature_(signature) {}

  ir::Graph run() {
    const auto is_standard = [](const onnx::Node& node) { return node.domain.empty(); };
    if (std::ranges::any_of(model_.nodes, is_standard) &&
        (model_.opset < kOldestOpset || model_.opset > kNewestOpset)) {
      fail<UnsupportedError>(
          "its opset is {}, and Burnish reads {} to {}; convert it with onnx.version_converter",
          model_.opset, kOldestOpset, kNewestOpset);
    }
    if (model_.outputs.empty()) fail("the model has no outputs; export it again");
    for (const Signature::Input& input : signature_.inputs) add_input(input);
    for (const onnx::TensorData& tensor : model_.initializers) {
      if (tensor.weight) {
        values_[tensor.name] = builder_.constant(tensor.weight);
      } else {
        foreign_[tensor.name] = tensor.type_code;
      }
    }
    for (const onnx::Node* node : needed_nodes()) add_node(*node);
    report_unsupported();
    builder_.set_sources({});
    for (const onnx::ValueInfo& output : model_.outputs) {
      with_location(fmt::format("output \"{}\"", output.name), [&] { add_output(output.name); });
    }
    return builder_.finish();
  }

 private:
  IoFormat format_of(const std::string& name) const {
    const auto found = signature_.formats.find(name);
    return found == signature_.formats.end() ? IoFormat{} : found->second;
  }

  void add_input(const Signature::Input& input) {
    Value value = builder_.input(input.name, input.type);
    if (format_of(input.name).channels_last)
      value = transpose(value, to_channels_first(value.rank()));
    if (!values_.emplace(input.name, cast(value, input.model_dtype)).second) {
      fail("two inputs are named \"{}\"", input.name);
    }
  }

  void add_output(const std::string& name) {
    if (!exported_.insert(name).second) return;
    Value value = find(name);
    const IoFormat format = format_of(name);
    if (format.channels_last) value = transpose(value, to_channels_last(value.rank()));
    builder_.output(name, cast(value, format.dtype.value_or(value.dtype())));
  }

  /// The nodes that the outputs depend on, each after its producers. Files are not always sorted.
  std::vector<const onnx::Node*> needed_nodes() {
    std::unordered_map<std::string_view, const onnx::Node*> producers;
    for (const onnx::Node& node : model_.nodes) {
      for (const std::string& name : node.outputs) producers[name] = &node;
    }
    std::vector<const onnx::Node*> order;
    std::unordered_set<const onnx::Node*> seen;
    std::vector<std::pair<const onnx::Node*, size_t>> path;
    const auto visit = [&](const std::string& name) {
      if (name.empty()) return;
      needed_.insert(name);
      const auto found = producers.find(name);
      if (found != producers.end() && seen.insert(found->second).second)
        path.emplace_back(found->second, 0);
    };
    for (const onnx::ValueInfo& output : model_.outputs) {
      for (visit(output.name); !path.empty();) {
        const auto [node, next] = path.back();
        if (next < node->inputs.size()) {
          ++path.back().second;
          visit(node->inputs[next]);
        } else {
          order.push_back(node);
          path.pop_back();
        }
      }
    }
    const bool sorted = std::ranges::all_of(order, [&](const onnx::Node* node) {
      return std::ranges::all_of(node->inputs, [&](const std::string& name) {
        return name.empty() || !producers.contains(name) || producers[name] < node;
      });
    });
    if (sorted) std::ranges::sort(order);
    return order;
  }

  Value find(const std::string& name) const {
    if (const auto found = foreign_.find(name); found != foreign_.end())
      require_dtype(found->second);
    const auto found = values_.find(name);
    if (found == values_.end())
      fail("nothing before it produces \"{}\"; export the model again", name);
    return found->second;
  }

  void add_node(const onnx::Node& node) {
    const std::string name = node.name.empty() ? node.outputs.front() : node.name;
    const std::string op = node.domain.empty() ? node.op_type : node.domain + "." + node.op_type;
    builder_.set_sources({builder_.source_names().add(name)});
    try {
      const auto importer = operator_table().find(op);
      if (importer == operator_table().end())
        fail<UnsupportedError>("the operator is not implemented");
      if (std::ranges::none_of(node.inputs,
                               [&](const std::string& input) { return lost_.contains(input); })) {
        return lower(node, importer->second);
      }
    } catch (const UnsupportedError& error) {
      unsupported_[fmt::format("{}: {}", op, error.what())].push_back(name);
    } catch (const InputError& error) {
      fail("node \"{}\" ({}, opset {}): {}", name, op, model_.opset, error.what());
    }
    lost_.insert(node.outputs.begin(), node.outputs.end());
  }

  void lower(const onnx::Node& node, const Importer& importer) {
    std::vector<std::optional<Value>> inputs;
    for (const std::string& name : node.inputs) {
      inputs.push_back(name.empty() ? std::nullopt : std::optional(find(name)));
    }
    const Values results =
        importer(OnnxNode(node, std::move(inputs), model_.opset, builder_)).values;
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!needed_.contains(node.outputs[i])) continue;
      if (i >= results.size()) fail<UnsupportedError>("its output {} is not implemented", i);
      values_[node.outputs[i]] = results[i];
    }
  }

  void report_unsupported() const {
    if (unsupported_.empty()) return;
    size_t count = 0;
    std::string lines;
    for (const auto& [reason, names] : unsupported_) {
      count += names.size();
      lines += fmt::format("\n  {}: {}", reason, quoted_list(names));
    }
    fail<UnsupportedError>(
        "{} unsupported node{} (opset {}):{}\nexport the model without them; "
        "docs/operators.md lists what is supported",
        count, count == 1 ? "" : "s", model_.opset, lines);
  }

  const onnx::Model& model_;
  const Signature& signature_;
  ir::Builder builder_;
  std::unordered_map<std::string, Value> values_;
  /// Initializers of types that Burnish lacks, with ONNX's number for the type.
  std::unordered_map<std::string, int64_t> foreign_;
  std::unordered_set<std::string> needed_;
  std::unordered_set<std::string> exported_;
  /// Values that come from an unsupported node, whose readers cannot be checked further.
  std::unordered_set<std::string> lost_;
  std::map<std::string, std::vector<std::string>> unsupported_;
};

}  // namespace

ir::Graph import_model(const onnx::Model& model, const Signature& signature) {
  return ModelImporter(model, signature).run();
}

}  // namespace burnish::ops
