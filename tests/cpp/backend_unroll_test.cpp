// Kernels that share a launch, and threads that take several points, on the GPU.
#include <gmock/gmock.h>

#include <set>

#include "backend_suite.h"
#include "core/fail.h"
#include "cuda/backend.h"
#include "cuda/source.h"
#include "cuda_emulator.h"
#include "ir/evaluate.h"
#include "ir/rewrite.h"
#include "kernel/lower.h"
#include "kernel/merge_steps.h"

namespace burnish::testing::backend_unroll_cases {
namespace {

using ::testing::ElementsAre;
using ::testing::StartsWith;

const std::string kPoint = " size=[1,1] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0]\n";

/// `x`, which lies channels-last as it would in a model.
std::string image(const std::string& type, const std::string& batch, int channels,
                  const std::string& pixels) {
  return fmt::format(
      "given = input {0}[{1},8,{3}]\nmix = constant {0}[{2},8,1,1]\nx = conv given mix{4}", type,
      batch, channels, pixels, kPoint);
}

/// `active`, from `x`.
std::string depthwise(const std::string& type, int channels, int size, int step) {
  return fmt::format(R"(taps = constant {0}[{1},1,{2},{2}]
    d = conv x taps size=[{2},{2}] step=[{3},{3}] dilation=[1,1] before=[{4},{4}] after=[{4},{4}] groups={1}
    active = tanh d
    )",
                     type, channels, size, step, size / 2);
}

/// Returns a layer that reads the value, which so stays channels-last.
std::string projected(const std::string& type, int channels, const std::string& value) {
  return fmt::format("last = constant {}[8,{},1,1]\nresult = conv {} last{}return result", type,
                     channels, value, kPoint);
}

std::string excited(const std::string& type, const std::string& batch, int channels,
                    const std::string& pixels, int size, int step) {
  return image(type, batch, channels, pixels) + depthwise(type, channels, size, step) +
         fmt::format(R"(mean = reduce active kind=mean axes=[2,3]
    down = constant {0}[6,{1},1,1]
    squeezed = conv mean down{2}hidden = tanh squeezed
    up = constant {0}[{1},6,1,1]
    raised = conv hidden up{2}gate = sigmoid raised
    scaled = mul active gate
    )",
                     type, channels, kPoint) +
         projected(type, channels, "scaled");
}

std::vector<size_t> results_of_steps(const ir::Graph& graph) {
  std::vector<size_t> counts;
  for (const kernel::Step& step : kernel::lower(graph, {.vector_operands = true}).steps)
    counts.push_back(written_slots(step.problem).size());
  return counts;
}

TEST(MergeSteps, SqueezeAndExciteTakesThreeLaunchesWithItsDepthwiseConvolution) {
  EXPECT_THAT(results_of_steps(ir::parse_graph(excited("f16", "1", 24, "28,28", 3, 1))),
              ElementsAre(1, 1, 2, 1, 1, 1));
}

TEST(FusedTactics, TheOnlyCandidateForAFewLongRowsIsAClusterWhereThereAreAny) {
  const kernel::Program program =
      kernel::lower(ir::parse_graph("x = input f32[2,200000]\ny = softmax x axis=1\nreturn y"), {});
  const auto only = [&](const cuda::Hardware& hardware) {
    return cuda::own_tactics(program.steps.at(0).problem, {}, hardware, 1);
  };
  EXPECT_THAT(only({90, 132, 227 * 1024}), ElementsAre(StartsWith("cluster_rows:")));
  EXPECT_THAT(only({86, 82, 99 * 1024}), ElementsAre(StartsWith("rows:")));
}

class Unrolled : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "emulated_cuda") {
      backend_ = create_emulated_cuda();
    } else if (const cuda::Census census = cuda::take_census(); census.devices == 0) {
      GTEST_SKIP() << census.reason;
    } else {
      backend_ = cuda::create_backend(0);
    }
  }

  /// Runs the likeliest tactics, and the likeliest of each family that takes several points.
  void check(const std::string& text, const Sizes& sizes = {}) {
    check(ir::parse_graph(text), sizes);
  }
  void check(const ir::Graph& graph, const Sizes& sizes) {
    const std::vector<Tensor> inputs = random_inputs(graph, sizes);
    const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
    std::set<int> candidates{0};
    for (const kernel::Step& step : kernel::lower(graph, backend_->target()).steps) {
      if (step.problem.kind() != "reduce") continue;
      const std::vector<std::string> names =
          backend_->candidates(step.problem, sizes, kEveryTactic);
      std::set<std::pair<std::string, int64_t>> kinds;
      for (int i = 0; i < std::ssize(names); ++i) {
        const int64_t axes = std::ranges::count(names[i], 'x');
        if (axes > 0 && kinds.emplace(names[i].substr(0, names[i].find(':')), axes).second)
          candidates.insert(i);
      }
    }
    for (const int candidate : candidates)
      EXPECT_EQ(difference_from(expected, *backend_, graph, inputs, candidate), "");
  }

 private:
  std::shared_ptr<backend::Backend> backend_;
};

TEST_P(Unrolled, SqueezeAndExcite) {
  check(excited("f16", "2", 24, "14,14", 3, 1));
  check(excited("f32", "1", 10, "25,19", 5, 2));
}

TEST_P(Unrolled, SqueezeAndExciteOnABatchOfAnySize) {
  check(excited("bf16", "n", 8, "12,16", 3, 1), {{"n", 3}});
}

TEST_P(Unrolled, WindowsWithTails) {
  check(image("f16", "n", 8, "h,w") + depthwise("f16", 8, 3, 1) + projected("f16", 8, "active"),
        {{"n", 2}, {"h", 5}, {"w", 11}});
  check(image("f32", "2", 12, "9,13") + depthwise("f32", 12, 5, 2) +
        projected("f32", 12, "active"));
  check(image("f16", "n", 8, "h,w") + depthwise("f16", 8, 3, 1) + projected("f16", 8, "active"),
        {{"n", 1}, {"h", 1}, {"w", 1}});
  for (const std::string kind : {"max", "mean"}) {
    check(image("f16", "1", 16, "15,27") + "y = pool x kind=" + kind +
          " size=[3,3] step=[2,2] dilation=[1,1] before=[1,1] after=[1,1]\n" +
          projected("f16", 16, "y"));
  }
}

TEST_P(Unrolled, RowsThatShareTheirWeights) {
  check(R"(
    x = input f16[n,200]
    gain = constant f16[1,200]
    normal = norm x axes=[1] epsilon=1e-5
    y = mul normal gain
    return y)",
        {{"n", 37}});
}

TEST_P(Unrolled, AClassifierAfterAGlobalMean) {
  check(image("f16", "3", 40, "5,3") + R"(mean = reduce x kind=mean axes=[2,3]
    flat = reshape mean shape=[3,40]
    w = constant f16[40,101]
    y = matmul flat w
    return y)");
}

TEST_P(Unrolled, ResultsThatSharedALaunchAreAllStored) {
  const ir::Graph graph = ir::parse_graph(R"(
    x = input i8[n,70]
    total = reduce x kind=sum axes=[1]
    d = sub x total
    top = reduce d kind=max axes=[1]
    both = concat total top axis=1
    y = neg both
    return y)");
  EXPECT_THAT(results_of_steps(graph), ElementsAre(2, 1));
  check(graph, {{"n", 5}});
}

TEST_P(Unrolled, AShortReductionIsRepeatedByItsReader) {
  const ir::Graph graph = ir::parse_graph(R"(
    x = input f32[23,20]
    table = input f32[5,20]
    low = reduce table kind=min axes=[0]
    y = sub x low
    return y)");
  EXPECT_THAT(results_of_steps(graph), ElementsAre(1));
  check(graph, {});
}

TEST_P(Unrolled, AGroupNormInStagesFarFromZero) {
  const auto bounded = [](Dim size) {
    return substitute(size, [](Dim symbol) { return Dim::symbol(symbol.name(), 1, 512); });
  };
  const ir::Graph graph = ir::Rewriter::run(
      ir::parse_graph(image("f32", "2", 12, "h,w") + R"(offset = constant f32[1,1,1,1] values=[500]
    far = add x offset
    rounded = cast far dtype=f16
    groups = reshape rounded shape=[2,4,3,h,w]
    normal = norm groups axes=[2,3,4] epsilon=1e-5
    y = reshape normal shape=[2,12,h,w]
    return y)"),
      [](ir::Rewriter&, ir::NodeId) { return std::nullopt; }, bounded);
  EXPECT_THAT(results_of_steps(graph), ElementsAre(1, 1, 2, 2, 1));
  check(graph, {{"h", 7}, {"w", 19}});
}

INSTANTIATE_TEST_SUITE_P(Every, Unrolled, ::testing::Values("cuda", "emulated_cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace burnish::testing::backend_unroll_cases
