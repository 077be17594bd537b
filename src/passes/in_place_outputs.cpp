#include "passes/in_place_outputs.h"

#include <algorithm>

#include "core/fail.h"
#include "core/text.h"
#include "ir/functions.h"
#include "ir/rewrite.h"

namespace burnish::passes {
namespace {

using namespace ir;

int position_of(const std::vector<Port>& ports, const std::string& name, const char* side) {
  const auto found = std::ranges::find(ports, name, &Port::name);
  if (found != ports.end()) return static_cast<int>(found - ports.begin());
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back(port.name);
  fail("in_place_outputs names \"{0}\", but the model has no such {1}; its {1}s are {2}", name,
       side, quoted_list(names));
}

void mark(Graph& graph, Port& output, int position) {
  const Port& input = graph.inputs[position];
  const auto rival = std::ranges::find(graph.outputs, position, &Port::overwrites);
  if (rival != graph.outputs.end()) {
    fail("outputs \"{}\" and \"{}\" cannot both overwrite input \"{}\"; keep one in place",
         rival->name, output.name, input.name);
  }
  const Type wanted = graph[input.node].type;
  const Type given = graph[output.node].type;
  const auto may_agree = [](Dim a, Dim b) {
    return (a - b).range().low <= 0 && (a - b).range().high >= 0;
  };
  if (given.dtype != wanted.dtype || !std::ranges::equal(given.shape, wanted.shape, may_agree)) {
    fail(
        "output \"{}\" is {}, so it cannot overwrite input \"{}\", which is {}; give both one "
        "type and shape",
        output.name, to_string(given), input.name, to_string(wanted));
  }
  for (size_t i = 0; i < wanted.shape.size(); ++i) {
    graph.constraints.push_back(
        {Constraint::Kind::equal, given.shape[i], wanted.shape[i], output.name});
  }
  output.node = graph.add(Reshape{wanted.shape}, {output.node}, graph[output.node].sources);
  output.overwrites = position;
}

class StateTypes {
 public:
  explicit StateTypes(const Graph& graph) : is_state_(graph.nodes.size()) {
    for (const Port& output : graph.outputs) {
      NodeId id = output.node;
      std::vector<NodeId> path;
      for (; graph[id].is<Scatter>() || converts(graph[id]); id = graph[id].inputs[0])
        path.push_back(id);
      if (output.overwrites < 0 || id != graph.inputs[output.overwrites].node) continue;
      for (const NodeId member : path) is_state_[member] = true;
    }
  }

  std::optional<Value> operator()(Rewriter& rewriter, NodeId id) const {
    const Node& node = rewriter.old()[id];
    if (node.is<Attention>()) return attend_in_state_type(rewriter, id);
    if (!is_state_[id] || node.is<Map>()) return std::nullopt;
    // A widening moves behind the nodes that only place elements, and there meets its inverse.
    Values x = rewriter.operands(id);
    const bool combines = node.is<Scatter>() && node.as<Scatter>()->combine;
    if (!is_float_cast(x[0]) || combines ||
        size_of(x[0].operand(0).dtype()) >= size_of(node.type.dtype)) {
      return std::nullopt;
    }
    x[0] = x[0].operand(0);
    if (node.is<Scatter>()) x.back() = cast(x.back(), x[0].dtype());
    return cast(rewriter.builder().emit(node.op, x), node.type.dtype);
  }

 private:
  static bool converts(const Node& node) {
    return node.is<Reshape, Transpose>() || node.is(Fn::cast);
  }

  static bool is_float_cast(Value x) {
    return x.node().is(Fn::cast) && is_float(x.dtype()) && is_float(x.operand(0).dtype());
  }

  /// A cache that is wider than the attention is read as it is, which is only more exact.
  std::optional<Value> attend_in_state_type(Rewriter& rewriter, NodeId id) const {
    const Node& node = rewriter.old()[id];
    Values x = rewriter.operands(id);
    for (size_t i = 1; i <= 2; ++i) {
      const Node& given = rewriter.old().operand(node, i);
      if (!is_half(node.type.dtype) || !given.is(Fn::cast) || !is_state_[given.inputs[0]] ||
          !is_float_cast(x[i]) || x[i].operand(0).dtype() != DType::float32) {
        return std::nullopt;
      }
      x[i] = x[i].operand(0);
    }
    x[0] = widen(x[0]);
    return cast(rewriter.builder().emit(node.op, x), node.type.dtype);
  }

  /// By node: whether it lies on the way from an input to the output that overwrites it.
  std::vector<bool> is_state_;
};

}  // namespace

Graph mark_in_place_outputs(Graph graph,
                            const std::map<std::string, std::string>& inputs_by_output) {
  if (inputs_by_output.empty()) return graph;
  for (const auto& [output, input] : inputs_by_output) {
    Port& port = graph.outputs[position_of(graph.outputs, output, "output")];
    mark(graph, port, position_of(graph.inputs, input, "input"));
  }
  return Rewriter::run(graph, StateTypes(graph));
}

}  // namespace burnish::passes
