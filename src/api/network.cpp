#include "burnish/network.h"

#include <algorithm>
#include <atomic>

#include "api/access.h"
#include "core/fail.h"
#include "core/overloaded.h"
#include "core/tensor.h"
#include "cuda/backend.h"
#include "ir/origin.h"
#include "onnx/generated_names.h"
#include "onnx/type_code.h"
#include "ops/import.h"
#include "ops/onnx_node.h"

namespace burnish {
namespace {

void require_defined_here(bool defined_here) {
  if (!defined_here) fail("a network read from ONNX cannot be extended; edit the model instead");
}

void check_view(const TensorView& view) {
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    fail("the tensor has {} axes but {} strides; give one for each axis, or none",
         view.shape.size(), view.strides.size());
  }
  if (element_count(view.shape) > 0 && view.data == nullptr) {
    fail("the tensor is {}, but its data is null", to_string(view.shape));
  }
}

ir::WeightRef borrowed_weight(const TensorView& view, std::shared_ptr<const void> owner) {
  check_view(view);
  if (view.device == Device::cpu()) return ir::memory_weight(view, std::move(owner), {}, true);
  // The caller may still be writing it, on a stream that is not known here.
  cuda::wait_for_device(view.device.index);
  const ir::WeightRef weight = ir::memory_weight(view, std::move(owner), cuda::download, true);
  return element_count(view.shape) <= ir::kLargestSmallWeight ? ir::kept(weight) : weight;
}

void check_port_name(const onnx::Model& model, const std::string& name) {
  if (name.empty() || name.front() == onnx::kGeneratedPrefix) {
    fail("an input or output cannot be named \"{}\"; start its name with a letter", name);
  }
  const auto named = [&](const onnx::ValueInfo& port) { return port.name == name; };
  if (std::ranges::any_of(model.inputs, named) || std::ranges::any_of(model.outputs, named)) {
    fail("the network has an input or output \"{}\" already; choose another name", name);
  }
}

onnx::Axis to_onnx(const Network::Axis& axis) {
  if (const auto* name = std::get_if<std::string>(&axis)) return {.name = *name};
  const int64_t size = std::get<int64_t>(axis);
  if (size < -1) fail("{} is not a size; for one that varies, give -1 or a name", size);
  return {.size = size};
}

}  // namespace

/// What a network shares with its copies and its subgraphs.
struct Network::Family {
  std::atomic<int64_t> values = 0;
  std::atomic<int64_t> nodes = 0;
};

Network::Network(onnx::Model model) : model_(std::make_shared<onnx::Model>(std::move(model))) {}

Network::Network(int opset)
    : model_(std::make_shared<onnx::Model>()), family_(std::make_shared<Family>()) {
  if (opset < ops::kOldestOpset || opset > ops::kNewestOpset) {
    fail<UnsupportedError>("Burnish has no opset {}; choose one from {} to {}", opset,
                           ops::kOldestOpset, ops::kNewestOpset);
  }
  model_->origin = "network";
  model_->opset = opset;
}

Network Network::from_onnx(const std::filesystem::path& path) {
  return Network(onnx::read_model(path));
}

Network Network::from_onnx_bytes(std::string bytes) {
  return Network(onnx::read_model_bytes(std::move(bytes)));
}

void Network::save(const std::filesystem::path& path) const {
  if (is_subgraph_) fail("a subgraph is no model; save the network that holds it");
  onnx::write_model(path, *model_);
}

Network ApiAccess::network(onnx::Model model) { return Network(std::move(model)); }

onnx::Model& Network::edit() {
  require_defined_here(family_ != nullptr);
  if (model_.use_count() > 1) model_ = std::make_shared<onnx::Model>(*model_);
  return *model_;
}

Network::Value Network::new_value(const std::string& name) {
  Value value;
  value.family_ = family_;
  // The names of a subgraph's own inputs and outputs must not hide those around it.
  const bool as_given = !name.empty() && !is_subgraph_;
  value.name_ =
      as_given ? name : fmt::format("{}{}#{}", onnx::kGeneratedPrefix, name, family_->values++);
  return value;
}

const std::string& Network::name_of(const Value& value) const {
  if (value.family_ && value.family_ != family_) {
    fail("it was given a value of another network; add that input or constant to this one");
  }
  return value.name_;
}

Network::Value Network::add_input(const std::string& name, DType dtype,
                                  const std::vector<Axis>& shape) {
  onnx::Model& model = edit();
  check_port_name(model, name);
  std::vector<onnx::Axis> axes;
  with_location(fmt::format("input \"{}\"", name), [&] {
    for (const Axis& axis : shape) axes.push_back(to_onnx(axis));
  });
  Value value = new_value(name);
  model.inputs.push_back({value.name_, onnx::code_of(dtype), std::move(axes)});
  return value;
}

Network::Value Network::add_constant(const Tensor& tensor) {
  return add_constant(tensor.view(), std::make_shared<Tensor>(tensor));
}

Network::Value Network::add_constant(const TensorView& tensor, std::shared_ptr<const void> owner) {
  onnx::Model& model = edit();
  const ir::WeightRef weight =
      with_location("constant", [&] { return borrowed_weight(tensor, std::move(owner)); });
  Value value = new_value();
  model.initializers.push_back({value.name_, onnx::code_of(tensor.dtype), weight});
  return value;
}

Network::Value Network::add_node(const std::string& op, const std::vector<Value>& inputs,
                                 const Attributes& attributes, const std::string& name) {
  return add_multi_output_node(op, inputs, 1, attributes, name).front();
}

std::vector<Network::Value> Network::add_multi_output_node(const std::string& op,
                                                           const std::vector<Value>& inputs,
                                                           std::size_t output_count,
                                                           const Attributes& attributes,
                                                           const std::string& name) {
  onnx::Model& model = edit();
  const size_t dot = op.rfind('.');
  onnx::Node node{.name = name, .op_type = dot == std::string::npos ? op : op.substr(dot + 1)};
  if (dot != std::string::npos && op.substr(0, dot) != "ai.onnx") node.domain = op.substr(0, dot);
  if (name.empty()) node.name = fmt::format("{}_{}", node.op_type, family_->nodes++);

  const Overloaded convert{
      [](const auto& plain) -> onnx::Attribute { return plain; },
      [](DType dtype) -> onnx::Attribute { return onnx::code_of(dtype); },
      [](const TensorView& view) -> onnx::Attribute {
        const Tensor values = borrowed_weight(view, nullptr)->load();
        return onnx::TensorData{
            {}, onnx::code_of(view.dtype), ir::resident_weight(dense_copy(values.view()))};
      },
      [&](const Network& body) -> onnx::Attribute {
        if (!body.is_subgraph_ || body.family_ != family_) {
          fail("a body must come from this network's subgraph()");
        }
        model.opsets.insert(body.model_->opsets.begin(), body.model_->opsets.end());
        return std::make_shared<const onnx::Graph>(*body.model_);
      }};
  with_location(fmt::format("node \"{}\" ({})", node.name, op), [&] {
    if (output_count == 0) fail("it needs at least one output");
    for (const Value& input : inputs) node.inputs.push_back(name_of(input));
    for (const auto& [key, value] : attributes) node.attributes[key] = std::visit(convert, value);
  });

  std::vector<Value> outputs;
  while (outputs.size() < output_count) {
    node.outputs.push_back(outputs.emplace_back(new_value()).name_);
  }
  if (!node.domain.empty()) model.opsets.try_emplace(node.domain, 1);
  model.nodes.push_back(std::move(node));
  return outputs;
}

void Network::add_output(const std::string& name, const Value& value) {
  onnx::Model& model = edit();
  check_port_name(model, name);
  with_location(fmt::format("output \"{}\"", name), [&] {
    if (name_of(value).empty()) fail("its value is empty; pass one that the network returned");
  });
  const std::string port = new_value(name).name_;
  model.nodes.push_back(
      {.name = name, .op_type = "Identity", .inputs = {value.name_}, .outputs = {port}});
  model.outputs.push_back({.name = port});
}

Network Network::subgraph() const {
  require_defined_here(family_ != nullptr);
  Network body(static_cast<int>(model_->opset));
  body.family_ = family_;
  body.is_subgraph_ = true;
  return body;
}

std::vector<std::string> supported_operators() {
  std::vector<std::string> names = ops::structural_operators();
  for (const auto& entry : ops::operator_table()) names.push_back(entry.first);
  std::ranges::sort(names);
  return names;
}

}  // namespace burnish
