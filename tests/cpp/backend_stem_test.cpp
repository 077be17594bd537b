// Convolutions over few channels, with the cast before them and the max pool after them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backend_suite.h"
#include "core/tensor.h"
#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "cuda/source.h"
#include "kernel/lower.h"

namespace burnish::testing::backend_stem_cases {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

constexpr const char* kSeven = "size=[7,7] step=[2,2] dilation=[1,1] before=[3,3] after=[3,3]";
constexpr const char* kThree = "size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]";
constexpr const char* kPoolThree = "size=[3,3] step=[2,2] dilation=[1,1] before=[1,1] after=[1,1]";
constexpr const char* kPoolTwo = "size=[2,2] step=[2,2] dilation=[1,1] before=[0,0] after=[0,0]";

/// ResNet's first layers, with `maps` from `c` to `r`.
std::string pooled_stem(const std::string& image,
                        const std::string& maps = "s = add c b\nr = relu s",
                        const std::string& pool = kPoolThree) {
  return fmt::format(R"(
    x = input f16[{}]
    w = constant f16[64,3,7,7]
    b = constant f16[1,64,1,1]
    c = conv x w {}
    {}
    y = pool r kind=max {}
    return y)",
                     image, kSeven, maps, pool);
}

TEST_P(Backends, StemWithPool) { check(pooled_stem("2,3,21,72")); }

TEST_P(Backends, StemWithMoreTilesThanBlocksAndPaddingThatVaries) {
  check(fmt::format(R"(
    x = input f16[n,1,5,w]
    k = constant f16[4,1,2,3]
    c = conv x k size=[2,3] step=[1,2] dilation=[1,1] before=[0,w%2] after=[0,1]
    y = pool c kind=max {}
    return y)",
                    kPoolThree),
        {{"n", is_emulated() ? 40 : 2200}, {"w", is_emulated() ? 17 : 16}});
}

TEST_P(Backends, StemOfAnySize) {
  for (const auto& [n, h, w] : {std::array{1, 1, 1}, {2, 9, 35}, {1, 18, 16}})
    check(pooled_stem("n,3,h,w"), {{"n", n}, {"h", h}, {"w", w}});
}

TEST_P(Backends, StemOfInterleavedBytes) {
  check(fmt::format(R"(
    x = input u8[2,11,37,3]
    t = transpose x perm=[0,3,1,2]
    f = cast t dtype=bf16
    w = constant bf16[21,3,3,3]
    c = conv f w {}
    s = sigmoid c
    y = mul c s
    return y)",
                    kThree));
}

TEST_P(Backends, StemOfFrames) {
  check(R"(
    x = input f16[2,3,3,9,40]
    w = constant f16[48,3,1,7,7]
    c = conv x w size=[1,7,7] step=[2,2,2] dilation=[1,1,1] before=[0,3,3] after=[0,3,3]
    y = relu c
    return y)");
}

TEST_P(Backends, StemWithSmallPool) {
  check(fmt::format(R"(
    x = input f32[3,1,13,19]
    f = cast x dtype=f16
    w = constant f16[6,1,3,3]
    c = conv f w {}
    y = pool c kind=max {}
    return y)",
                    kThree, kPoolTwo));
}

TEST_P(Backends, StemWithLopsidedWindowsFillsItsSlice) {
  check(R"(
    x = input f16[2,4,14,40]
    w = constant f16[72,4,4,5]
    c = conv x w size=[4,5] step=[1,2] dilation=[1,1] before=[0,2] after=[2,1]
    p = pool c kind=max size=[3,3] step=[2,2] dilation=[1,1] before=[2,0] after=[2,2]
    r = relu p
    o = input f16[2,8,8,10]
    both = concat o r axis=1
    v = constant f16[8,80,1,1]
    y = conv both v size=[1,1] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0]
    return y)");
}

TEST_P(Backends, StemKeepsWhatIsNotFiniteInItsWindows) {
  if (GetParam() == "cpu") GTEST_SKIP() << "it has no stem kernel";
  if (GetParam() == "cuda" && !cuda::create_backend(0)->target().has_stems)
    GTEST_SKIP() << "the card has no stem kernel";
  for (const auto& [size, window] : {std::pair{3, kThree}, {7, kSeven}}) {
    SCOPED_TRACE(window);
    const ir::Graph graph = ir::parse_graph(fmt::format(R"(
      x = input f16[2,3,21,72]
      w = constant f16[16,3,{0},{0}]
      c = conv x w {1}
      r = relu c
      y = pool r kind=max {2}
      return y)",
                                                        size, window, kPoolThree));
    const std::vector<Tensor> inputs = random_inputs(graph, {});
    write_scalar(DType::float16, inputs[0].data(), 9 * 72 + 22, {.real = INFINITY});
    write_scalar(DType::float16, inputs[0].data(), 4 * 21 * 72 + 71, {.real = -INFINITY});
    write_scalar(DType::float16, inputs[0].data(), 20 * 72 + 50, {.real = NAN});
    check_on(graph, inputs);
  }
}

constexpr kernel::Target kGpu{.vector_operands = true, .has_stems = true};

/// What each step is.
std::vector<std::string> steps(const std::string& text) {
  std::vector<std::string> result;
  for (const kernel::Step& step : kernel::lower(ir::parse_graph(text), kGpu).steps) {
    const kernel::StemProblem* stem = step.problem.stem();
    result.push_back(stem == nullptr      ? step.problem.kind()
                     : stem->pool.empty() ? "stem"
                                          : "pooled");
  }
  return result;
}

std::string convolution(const std::string& type, const std::string& image,
                        const std::string& filters, const std::string& window) {
  return fmt::format("x = input {0}[{1}]\nw = constant {0}[{2}]\ny = conv x w {3}\nreturn y", type,
                     image, filters, window);
}

TEST(StemLowering, OneStepReadsTheInputThroughCastsAndTransposes) {
  EXPECT_THAT(steps(pooled_stem("n,3,h,w")), ElementsAre("pooled"));
  EXPECT_THAT(steps(fmt::format(R"(
    x = input u8[n,32,32,3]
    f = cast x dtype=f32
    t = transpose f perm=[0,3,1,2]
    h = cast t dtype=f16
    w = constant f16[8,3,3,3]
    y = conv h w {}
    return y)",
                                kThree)),
              ElementsAre("stem"));
}

TEST(StemLowering, PoolJoinsOnlyWhereThatIsExact) {
  const auto after = [](const std::string& maps, const std::string& pool = kPoolThree) {
    return steps(pooled_stem("1,3,32,32", maps, pool)).front();
  };
  EXPECT_EQ(after("s = sub c b\nt = min b s\nr = sigmoid t"), "pooled");
  EXPECT_EQ(after("k = constant f16[1,1,1,1] values=[0.5]\nr = mul c k"), "pooled");
  EXPECT_EQ(after("k = constant f16[1,1,1,1] values=[-0.5]\nr = mul c k"), "stem");
  EXPECT_EQ(after("r = mul c b"), "stem");
  EXPECT_EQ(after("r = sub b c"), "stem");
  EXPECT_EQ(after("r = abs c"), "stem");
  EXPECT_EQ(after("s = sigmoid c\nr = mul c s"), "stem");
  EXPECT_EQ(after("k = constant f16[1,1,1,16]\nr = add c k"), "stem");
  EXPECT_EQ(after("r = relu c", "size=[2,2] step=[2,2] dilation=[1,1] before=[0,0] after=[0,2]"),
            "stem");
  EXPECT_EQ(after("r = relu c", kThree), "stem");
  EXPECT_EQ(steps(pooled_stem("1,3,32,32") + " r").front(), "stem");
}

TEST(StemLowering, LeavesToAProductWhatItWouldNotWin) {
  for (const std::string& text :
       {convolution("f32", "1,3,32,32", "8,3,3,3", kThree),
        convolution("f16", "1,5,32,32", "8,5,3,3", kThree),
        convolution("f16", "1,4,32,32", "320,4,3,3", kThree),
        convolution("f16", "1,3,32,4", "8,3,3,3", kThree),
        convolution("f16", "1,3,64,64", "8,3,4,4",
                    "size=[4,4] step=[4,4] dilation=[1,1] before=[0,0] after=[0,0]")}) {
    EXPECT_THAT(steps(text), ElementsAre("pointwise", "conv")) << text;
  }
}

TEST(StemSource, FitsEveryCardAndCompiles) {
  for (const int filters : {1, 17, 45, 100, 128}) {
    const std::string text =
        convolution("bf16", "n,4,h,w", fmt::format("{},4,7,7", filters), kSeven);
    const kernel::Problem problem = kernel::lower(ir::parse_graph(text), kGpu).steps.at(0).problem;
    EXPECT_EQ(problem.kind(), "conv");
    const cuda::Hardware hardware{filters < 100 ? 90 : 120, 40, 64 * 1024};
    const std::vector<std::string> tactics =
        cuda::own_tactics(problem, {{"n", 8}, {"h", 99}, {"w", 99}}, hardware, 1000);
    ASSERT_FALSE(tactics.empty()) << filters;
    for (const std::string& tactic : tactics)
      EXPECT_LE(cuda::generate(problem, tactic, hardware).shared_bytes, hardware.shared_bytes);
    if (filters != 1 && filters != 128) continue;
    const auto wgmma = std::ranges::find_if(
        tactics, [](const std::string& name) { return name.starts_with("stem_wgmma:"); });
    ASSERT_EQ(wgmma != tactics.end(), hardware.capability == 90);
    EXPECT_THAT(
        cuda::compile(
            cuda::generate(problem, wgmma != tactics.end() ? *wgmma : tactics[0], hardware).text,
            hardware.capability),
        StartsWith("\177ELF"));
  }
}

std::string patches_with(const std::string& rest) {
  return R"(
    x = input f16[n,3,8,12]
    w = constant f16[16,3,4,4]
    c = conv x w size=[4,4] step=[4,4] dilation=[1,1] before=[0,0] after=[0,0]
    flat = reshape c shape=[n,16,6]
    patches = transpose flat perm=[0,2,1]
    token = constant f16[1,1,16]
    tokens = broadcast token shape=[n,1,16]
    both = concat tokens patches axis=1
    positions = constant f16[1,7,16]
    s = add both positions
    r = relu s
    v = constant f16[16,8]
    y = matmul r v
    )" + rest;
}

TEST_P(Backends, PatchesWithTokenAndPositions) { check(patches_with("return y"), {{"n", 3}}); }

TEST(PatchEmbedding, ProductAddsThePositionsUnlessTheConcatIsReadElsewhere) {
  const auto first_epilogue = [](const std::string& text) {
    for (const kernel::Step& step : kernel::lower(ir::parse_graph(text), kGpu).steps) {
      if (step.problem.kind() == "conv") return to_string(step.problem.kernel);
    }
    return std::string();
  };
  EXPECT_THAT(first_epilogue(patches_with("return y")), AllOf(HasSubstr("add"), HasSubstr("relu")));
  EXPECT_THAT(first_epilogue(patches_with("return y both")),
              AllOf(HasSubstr("store"), Not(HasSubstr("add"))));
}

}  // namespace
}  // namespace burnish::testing::backend_stem_cases
