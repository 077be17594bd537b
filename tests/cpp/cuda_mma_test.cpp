// The large tiles of the main loop that cards before Hopper run, which small cases never rank
// first.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include "backend_harness.h"
#include "cuda/backend.h"
#include "cuda/source.h"
#include "cuda_emulator.h"
#include "ir/evaluate.h"
#include "ir/text.h"

namespace burnish::testing::cuda_mma_cases {
namespace {

constexpr cuda::Hardware kAmpere{86, 84, 99 * 1024};

void check_large_tiles(backend::Backend& backend, const std::string& text, int most) {
  const ir::Graph graph = ir::parse_graph(text);
  const std::vector<Tensor> inputs = random_inputs(graph, {});
  const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
  const kernel::Problem problem = kernel::lower(graph, backend.target()).steps.back().problem;
  int checked = 0;
  for (const std::string& tactic : cuda::own_tactics(problem, {}, kAmpere, 1000)) {
    if (!tactic.starts_with("mma:128")) continue;
    EXPECT_EQ(difference_from(expected, backend, graph, inputs, 0, tactic), "") << tactic;
    if (++checked == most) break;
  }
  EXPECT_GT(checked, 0);
}

/// The rows end inside the second band of tiles.
std::string gated(int rows, int depth) {
  return fmt::format(R"(
    x = input f16[{0},{1}]
    w = constant f16[{1},72]
    v = constant f16[{1},72]
    p = matmul x w
    q = matmul x v
    y = sub p q
    return y)",
                     rows, depth);
}

TEST(LargeMmaTiles, MatchTheEvaluatorInEmulation) {
  check_large_tiles(*create_emulated_cuda(), gated(1040, 136), 1);
}

TEST(LargeMmaTiles, MatchTheEvaluatorOnCuda) {
  if (const cuda::Census census = cuda::take_census(); census.devices == 0)
    GTEST_SKIP() << census.reason;
  check_large_tiles(*cuda::create_backend(0), gated(1160, 200), 2);
}

}  // namespace
}  // namespace burnish::testing::cuda_mma_cases
