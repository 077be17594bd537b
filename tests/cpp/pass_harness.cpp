#include "pass_harness.h"

#include <gtest/gtest.h>

#include <map>

#include "backend_harness.h"
#include "core/tensor.h"
#include "ir/evaluate.h"
#include "ir/text.h"

namespace burnish::passes {
namespace {

std::string canonical_text(const ir::Graph& given) {
  ir::Graph sorted;
  std::map<ir::NodeId, ir::NodeId> placed;
  const std::function<ir::NodeId(ir::NodeId)> place = [&](ir::NodeId id) {
    if (!placed.contains(id)) {
      std::vector<ir::NodeId> operands;
      for (const ir::NodeId operand : given[id].inputs) operands.push_back(place(operand));
      placed[id] = sorted.add(given[id].op, operands);
    }
    return placed[id];
  };
  for (const ir::Port& input : given.inputs) place(input.node);
  for (const ir::Port& output : given.outputs) sorted.outputs.push_back({"", place(output.node)});
  for (ir::NodeId id = 0; id < given.nodes.size(); ++id) place(id);
  return to_string(sorted);
}

void expect_same_results(const ir::Graph& before, const ir::Graph& changed, double tolerance) {
  Sizes sizes;
  for (const Dim symbol : input_symbols(before)) sizes.emplace(symbol.name(), 3 + sizes.size());
  const std::vector<Tensor> inputs = testing::random_inputs(before, sizes);
  const std::vector<Tensor> expected = evaluate(before, inputs);
  const std::vector<Tensor> actual = evaluate(changed, inputs);
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_EQ(actual[i].dtype(), expected[i].dtype()) << "output " << i;
    EXPECT_LE(relative_error(actual[i], expected[i]), tolerance) << "output " << i;
  }
}

}  // namespace

std::string graph(std::string_view text) { return canonical_text(ir::parse_graph(text)); }

std::string after(const Pass& pass, std::string_view text, double tolerance) {
  const ir::Graph before = ir::parse_graph(text);
  const ir::Graph changed = pass(before);
  expect_same_results(before, changed, tolerance);
  return canonical_text(changed);
}

bool keeps(const Pass& pass, std::string_view text) { return after(pass, text) == graph(text); }

std::string with(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

}  // namespace burnish::passes
