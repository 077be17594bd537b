#include "kernel/interleave.h"

#include <gmock/gmock.h>

#include "ir/text.h"
#include "kernel/lower.h"
#include "pass_harness.h"

namespace burnish::kernel::interleave_cases {
namespace {

using passes::with;
using ::testing::ElementsAre;

/// The last source of each step but the first, which copies the input.
std::vector<std::string> order_of(const ir::Graph& graph) {
  Program program = lower(graph, {.vector_operands = true});
  interleave_branches(program);
  std::vector<std::string> names;
  for (const Step& step : program.steps) names.push_back(graph.source_names[step.sources.back()]);
  return {names.begin() + 1, names.end()};
}

const std::string kBranches = R"(
    x = input f16[4,16]
    u = constant f16[16,24]
    v = constant f16[24,8]
    w = constant f16[16,32]
    z = constant f16[32,8]
    a1 = matmul x u
    a2 = matmul a1 v
    b1 = matmul x w
    b2 = matmul b1 z
    y = add a2 b2
    return y)";

TEST(Interleave, BranchesTakeTurns) {
  EXPECT_THAT(order_of(ir::parse_graph(kBranches)), ElementsAre("a1", "b1", "a2", "y"));
}

TEST(Interleave, LargeTensorsAreReadAtOnce) {
  EXPECT_THAT(order_of(ir::parse_graph(with(kBranches, "f16[4,", "f16[1000000,"))),
              ElementsAre("a1", "a2", "b1", "y"));
}

TEST(Interleave, AStepStaysBehindWhatItsEpilogueReads) {
  const std::string text = with(with(kBranches, "add a2 b2", "add a2 b1"), "[24,8]", "[24,32]");
  EXPECT_THAT(order_of(ir::parse_graph(with(text, "b2 = matmul b1 z", ""))),
              ElementsAre("a1", "a2", "y"));
}

TEST(Interleave, AWriteInPlaceStaysBehindTheReadersOfTheOldState) {
  ir::Graph graph = ir::parse_graph(R"(
    state = input f16[4,16]
    place = constant i64[1] values=[2]
    row = input f16[1,16]
    x = input f16[4,16]
    w = constant f16[16,16]
    h = matmul x w
    p = matmul h w
    y = add p state
    next = scatter state place row axis=0
    return next y)");
  graph.outputs[0].overwrites = 0;
  // The first step of the scatter only prepares its operands.
  EXPECT_THAT(order_of(graph), ElementsAre("next", "h", "y", "next"));
}

}  // namespace
}  // namespace burnish::kernel::interleave_cases
