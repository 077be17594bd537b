#include "ops/compose.h"

#include <algorithm>

namespace burnish::ops {

Value apply_operator(std::string_view op, const Values& inputs, onnx::Attributes attributes) {
  constexpr int64_t kOpset = 22;
  const auto importer = operator_table().find(op);
  if (importer == operator_table().end()) fail<UnsupportedError>("{} is not implemented", op);
  onnx::Node proto;
  proto.op_type = op;
  proto.inputs.assign(inputs.size(), "input");
  proto.outputs = {"output"};
  proto.attributes = std::move(attributes);
  const OnnxNode node(proto, {inputs.begin(), inputs.end()}, kOpset, *inputs[0].builder);
  return importer->second(node).values[0];
}

void accept_only(const OnnxNode& node, std::initializer_list<std::string_view> attributes,
                 size_t inputs, std::initializer_list<std::string_view> later) {
  for (const auto& entry : node.proto().attributes) {
    if (std::ranges::find(attributes, entry.first) == attributes.end())
      fail<UnsupportedError>("its attribute \"{}\" is not implemented", entry.first);
  }
  for (size_t i = inputs; i < node.input_count(); ++i) {
    if (!node.has_input(i)) continue;
    const bool is_named = i - inputs < later.size();
    fail<UnsupportedError>("its input {}, \"{}\", is not implemented", i,
                           is_named ? later.begin()[i - inputs] : node.proto().inputs[i]);
  }
}

void refuse_flag(const OnnxNode& node, std::string_view name) {
  if (node.flag(name)) fail<UnsupportedError>("its attribute \"{}\" is not implemented", name);
}

}  // namespace burnish::ops
