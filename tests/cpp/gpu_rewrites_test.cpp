// The rewrites that pay only on a GPU: what they make of a graph, and that it then runs right.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "backend_harness.h"
#include "builder/planner.h"
#include "core/tensor.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda_emulator.h"
#include "ir/evaluate.h"
#include "ir/origin.h"
#include "ir/text.h"
#include "pass_harness.h"
#include "passes/norm_weights.h"
#include "passes/passes.h"

namespace burnish::passes::gpu_rewrites_cases {
namespace {

using ::testing::ElementsAre;

ir::Graph sums(const ir::Graph& given) { return merge_sums(given, false); }
ir::Graph norms(const ir::Graph& given) {
  return merge_siblings(fold_norms(given, false, 0), false);
}
ir::Graph upsampling(const ir::Graph& given) { return fold_upsampling(given, false); }

constexpr double kHalf = 2e-3;

/// The kind of each step that a GPU gets.
std::vector<std::string> steps_of(const std::string& text) {
  const kernel::Target target{.vector_operands = true, .overlaps_products = true};
  std::vector<std::string> kinds;
  for (const kernel::Step& step :
       builder::lower_segment(ir::parse_graph(text), target, false).steps) {
    kinds.push_back(step.problem.kind());
  }
  return kinds;
}

std::string at_batch(int batch, std::string text) {
  while (text.find("[n,") != std::string::npos)
    text = with(text, "[n,", fmt::format("[{},", batch));
  return text;
}

std::string window(int size, int step, int padding) {
  return fmt::format(
      " size=[{0},{0}] step=[{1},{1}] dilation=[1,1] before=[{2},{2}] after=[{2},{2}]\n", size,
      step, padding);
}

const std::string kTwoProducts = R"(
    x = input f32[n,8]
    z = input f32[n,16]
    v = constant f32[8,2] values=[1]
    w = constant f32[16,2] values=[1]
    c = constant f32[1,2] values=[1,2]
    d = constant f32[1,2] values=[10,20]
    p = matmul x v
    q = matmul z w
    a = add p c
    b = add q d
    y = add a b
    return y)";

TEST(MergeSums, TwoProductsBecomeOne) {
  EXPECT_EQ(after(sums, kTwoProducts), graph(R"(
    x = input f32[n,8]
    z = input f32[n,16]
    w = constant f32[24,2] values=[1]
    c = constant f32[1,2] values=[11,22]
    both = concat x z axis=1
    stored = stage both fastest=1
    p = matmul stored w
    y = add p c
    return y)"));
}

TEST(MergeSums, HoldsBackIfATermIsNeededOrDiffers) {
  EXPECT_TRUE(keeps(sums, kTwoProducts + " p"));
  EXPECT_TRUE(keeps(sums, kTwoProducts + " b"));
  EXPECT_TRUE(keeps(sums, with(kTwoProducts, "return y", "r = relu a\nreturn y r")));
  EXPECT_TRUE(keeps(sums, with(kTwoProducts, "add a b", "sub a b")));
  EXPECT_TRUE(keeps(sums, with(kTwoProducts, "b = add q d", "b = relu q")));
  EXPECT_TRUE(keeps(sums, with(kTwoProducts, "f32[n,16]", "f32[1,16]")));
  EXPECT_TRUE(keeps(sums, with(kTwoProducts, "matmul z w", "matmul z w tf32=true")));
}

/// A bottleneck after a pool, with a projection shortcut.
std::string bottleneck(const std::string& batch, int step) {
  return "image = input f16[" + batch + ",8,9,7]\nx = pool image kind=max" + window(3, 1, 1) +
         "u = constant f16[16,8,3,3]\nh = conv x u" + window(3, step, 1) +
         "r = relu h\nv = constant f16[40,16,1,1]\np = conv r v" + window(1, 1, 0) +
         "w = constant f16[40,8,1,1]\nq = conv x w" + window(1, step, 0) +
         "c = constant f16[1,40,1,1]\nb = add q c\ns = add p b\ny = relu s\nreturn y";
}

TEST(MergeSums, ProducersWriteAndOtherReadersReadTheSlicesInPlace) {
  EXPECT_THAT(steps_of(bottleneck("1", 1)), ElementsAre("reduce", "conv", "conv"));
}

TEST(MergeSums, ABareProductWritesIntoASliceWhoseRowsAreEvenlySpaced) {
  const auto cpu = cpu::create_backend(1);
  for (const auto& [axis, copies] : {std::pair{2, 0}, {1, 1}}) {
    const ir::Graph given = ir::parse_graph(fmt::format(R"(
      x = input f32[n,5,8]
      w = constant f32[8,8]
      p = matmul x w
      r = relu x
      both = concat p r axis={}
      v = constant f32[{},4]
      stored = stage both fastest=2
      y = matmul stored v
      return y)",
                                                        axis, axis == 2 ? 16 : 8));
    testing::expect_matches_oracle(*cpu, given, {{"n", 3}});
    EXPECT_EQ(kernel::lower(given, cpu->target()).steps.size(), 4 + copies);
  }
}

TEST(MergeSums, CopiesAStridedInputOnlyIfTheResultIsLarge) {
  EXPECT_EQ(std::ranges::count(steps_of(bottleneck("65536", 2)), "conv"), 2);
  EXPECT_EQ(std::ranges::count(steps_of(bottleneck("1", 2)), "conv"), 3);
}

const std::string kLayer = R"(
    tokens = input f16[n,5,8]
    embedding = constant f16[8,128]
    x = matmul tokens embedding)";

const std::string kNormalized = kLayer + R"(
    gamma = constant f16[1,1,128]
    beta = constant f16[1,1,128]
    normal = norm x axes=[2] epsilon=1e-12
    scaled = mul normal gamma
    shifted = add scaled beta
    w = constant f16[128,144]
    c = constant f16[1,1,144]
    p = matmul shifted w
    y = add p c)";

TEST(FoldNorms, LeavesAScaleForEachRow) {
  const std::string text = kLayer + R"(
    gamma = constant f16[1,1,128]
    normal = norm x axes=[2] epsilon=0.25 center=false
    scaled = mul normal gamma
    w = constant f16[128,16]
    y = matmul scaled w
    return y)";
  EXPECT_EQ(after(norms, text, kHalf), graph(kLayer + R"(
    wide = cast x dtype=f32
    squares = mul wide wide
    mean = reduce squares kind=mean axes=[2]
    epsilon = constant f32[1,1,1] values=[0.25]
    sum = add mean epsilon
    scale = rsqrt sum
    stored = stage scale
    w = constant f16[128,16]
    p = matmul x w
    y = mul p stored
    return y)"));
}

const std::string kSiblings = kNormalized + R"(
    v = constant f16[128,8]
    z = matmul shifted v
    return y z)";

const std::string kGated = kNormalized + R"(
    a = slice y start=[0,0,0] step=[1,1,1] shape=[n,5,72]
    b = slice y start=[0,0,72] step=[1,1,1] shape=[n,5,72]
    g = tanh b
    z = mul a g
    return z)";

TEST(FoldNorms, SiblingsAndGatesStillShareOneProduct) {
  EXPECT_THAT(after(norms, kSiblings, kHalf), ::testing::Not(::testing::HasSubstr("norm")));
  EXPECT_THAT(steps_of(at_batch(4096, kSiblings)),
              ElementsAre("pointwise", "matmul", "reduce", "matmul", "pointwise", "pointwise"));
  EXPECT_THAT(steps_of(at_batch(4096, kGated)),
              ElementsAre("pointwise", "matmul", "reduce", "matmul"));
}

TEST(FoldNorms, HoldsBackIfTheNormalizedValueIsNeeded) {
  const std::string text = kNormalized + "\nreturn y";
  EXPECT_FALSE(after(norms, text, kHalf) == graph(text));
  EXPECT_TRUE(keeps(norms, text + " scaled"));
  EXPECT_TRUE(keeps(norms, kNormalized + "\nr = relu shifted\nreturn y r"));
  EXPECT_TRUE(keeps(norms, with(text, "axes=[2]", "axes=[1,2]")));
  EXPECT_TRUE(keeps(norms, with(text, "beta = constant f16[1,1,", "beta = constant f16[1,5,")));
  EXPECT_TRUE(keeps(norms, with(text, "x = matmul tokens embedding", "x = input f16[n,5,128]")));
  EXPECT_TRUE(keeps([](const ir::Graph& given) { return fold_norms(given, true, 0); }, text));
}

TEST(FoldNorms, OnlyNormsThatAreAlwaysLargeAreFolded) {
  const auto large = [](const ir::Graph& given) { return fold_norms(given, false, 1000); };
  const std::string text = kNormalized + "\nreturn y";
  EXPECT_TRUE(keeps(large, text));
  EXPECT_TRUE(keeps(large, at_batch(1, text)));
  EXPECT_NE(after(large, at_batch(2, text), kHalf), graph(at_batch(2, text)));
}

TEST(FoldNorms, HoldsBackIfTheWeightsWouldLeaveTheirRange) {
  const auto with_values = [](const char* gamma, const char* w) {
    return with(with(kNormalized, "f16[1,1,128]", fmt::format("f16[1,1,128] values=[{}]", gamma)),
                "f16[128,144]", fmt::format("f16[128,144] {}", w)) +
           "\nreturn y";
  };
  EXPECT_TRUE(keeps(norms, with_values("0.00001", "")));
  EXPECT_TRUE(keeps(norms, with_values("300", "values=[300,0,-1,0,1,0,0]")));
}

TEST(FoldNorms, EqualFoldsAreUploadedOnce) {
  const ir::WeightRef w =
      ir::parse_graph("w = constant f16[128,8]\nreturn w")[0].as<ir::Constant>()->weight;
  const auto identity = [&](double scale, bool center) {
    const Tensor numbers = filled(DType::float32, {128}, {.real = scale});
    return ir::identity_of(*absorb_norm(w, numbers, numbers, center).value().matrix);
  };
  EXPECT_EQ(identity(0.1, true), identity(0.1, true));
  EXPECT_NE(identity(0.1, true), identity(0.2, true));
  EXPECT_NE(identity(0.1, true), identity(0.1, false));
}

/// After a norm, as in BERT.
const std::string kResidual = kNormalized + R"(
    v = constant f16[144,128]
    q = matmul y v
    sum = add q shifted
    z = norm sum axes=[2] epsilon=1e-12
    return z)";

TEST(FoldNorms, AResidualIsRecomputedInTheEpilogueThatAddsIt) {
  EXPECT_THAT(steps_of(at_batch(4096, kResidual)),
              ElementsAre("pointwise", "matmul", "reduce", "matmul", "matmul", "reduce"));
  EXPECT_TRUE(keeps(norms, with(kResidual, "z = norm sum axes=[2] epsilon=1e-12", "z = relu sum")));
}

const std::string kEnlarged = R"(
    x = input f16[n,64,9,10]
    a = reshape x shape=[n,64,9,1,10]
    b = broadcast a shape=[n,64,9,2,10]
    c = reshape b shape=[n,64,18,10,1]
    d = broadcast c shape=[n,64,18,10,2]
    large = reshape d shape=[n,64,18,20]
    w = constant f16[8,64,3,3]
    bias = constant f16[1,8,1,1] values=[1,-2,3]
    p = conv large w)" + window(3, 1, 1) +
                              "s = add p bias\ny = relu s\nreturn y";

TEST(FoldUpsampling, ConvolvesTheSmallImage) {
  EXPECT_EQ(after(upsampling, kEnlarged, kHalf), graph(R"(
    x = input f16[n,64,9,10]
    w = constant f16[32,64,2,2]
    bias = constant f16[1,8,1,1] values=[1,-2,3]
    p = conv x w)" + window(2, 1, 1) + R"(
    phases = reshape p shape=[n,2,2,8,10,11]
    dealt = transpose phases perm=[0,3,4,1,5,2]
    large = reshape dealt shape=[n,8,20,22]
    s = add large bias
    r = relu s
    y = slice r start=[0,0,1,1] step=[1,1,1,1] shape=[n,8,18,20]
    return y)"));
}

TEST(FoldUpsampling, TakesAnyFactorOnAnyAxis) {
  EXPECT_THAT(after(upsampling, R"(
    x = input f32[1,64,3,9,1]
    b = broadcast x shape=[1,64,3,9,3]
    large = reshape b shape=[1,64,3,27]
    w = constant f32[8,64,2,3]
    y = conv large w size=[2,3] step=[1,1] dilation=[1,1] before=[1,1] after=[0,1]
    return y)"),
              ::testing::HasSubstr("f32[24,64,2,2]"));
}

TEST(FoldUpsampling, HoldsBackWhereItWouldBeWrongOrSlower) {
  EXPECT_TRUE(keeps(upsampling, with(kEnlarged, "before=[1,1]", "before=[0,1]")));
  EXPECT_TRUE(keeps(upsampling, with(kEnlarged, "step=[1,1]", "step=[1,2]")));
  EXPECT_TRUE(keeps(upsampling, with(kEnlarged, "[8,64,3,3]", "[8,64,3,3] values=[2e4,2e4,0]")));
  // Whole images are repeated, not pixels.
  EXPECT_TRUE(keeps(upsampling, R"(
    x = input f32[1,64,1,40]
    b = broadcast x shape=[1,64,2,40]
    large = reshape b shape=[1,64,80]
    w = constant f32[8,64,3]
    y = conv large w size=[3] step=[1] dilation=[1] before=[1] after=[1]
    return y)"));
  // The weights are most of the work, and would grow.
  EXPECT_TRUE(keeps(upsampling, R"(
    x = input f32[1,64,2,1]
    b = broadcast x shape=[1,64,2,2]
    large = reshape b shape=[1,64,4]
    w = constant f32[64,64,3]
    y = conv large w size=[3] step=[1] dilation=[1] before=[1] after=[1]
    return y)"));
}

TEST(FoldUpsampling, OtherReadersKeepTheirValues) {
  EXPECT_THAT(after(upsampling, kEnlarged + " large p s", kHalf),
              ::testing::HasSubstr("f16[32,64,2,2]"));
}

/// The parameter is "cuda" or "emulated_cuda".
class Rewritten : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() != "cuda") {
      backend_ = testing::create_emulated_cuda();
    } else if (const cuda::Census census = cuda::take_census(); census.devices == 0) {
      GTEST_SKIP() << census.reason;
    } else {
      backend_ = cuda::create_backend(0);
    }
  }

  /// Compares with what the graph gave before it was rewritten.
  void check(const ir::Graph& given, const std::vector<Tensor>& inputs) {
    const ir::Graph rewritten = norms(sums(upsampling(given)));
    ASSERT_NE(to_string(rewritten), to_string(given));
    const std::vector<Tensor> expected = ir::evaluate(given, inputs);
    // The emulator runs the first candidate, which is the plainest.
    const int candidate = GetParam() == "cuda" ? 1 : 0;
    EXPECT_EQ(testing::difference_from(expected, *backend_, rewritten, inputs, candidate), "");
  }

  void check(const std::string& text) {
    const ir::Graph given = ir::parse_graph(text);
    check(given, testing::random_inputs(given, {{"n", 3}}));
  }

  std::shared_ptr<backend::Backend> backend_;
};

TEST_P(Rewritten, Shortcuts) {
  check(bottleneck("n", 1));
  if (GetParam() == "cuda") check(bottleneck("n", 2));
}

TEST_P(Rewritten, NormsBeforeSiblingsAndGates) {
  check(kGated);
  if (GetParam() == "cuda") check(kSiblings);
}

TEST_P(Rewritten, NormAsAResidual) { check(kResidual); }

TEST_P(Rewritten, NormsOfHardRows) {
  const ir::Graph given = ir::parse_graph(with(kNormalized, kLayer, R"(
    rows = input f16[n,5,128]
    zeros = constant f16[128,128] values=[0]
    nothing = matmul rows zeros
    x = add nothing rows)") + "\nreturn y");
  // A large mean, sums beyond float16, sums below it, and constant rows.
  for (const auto& [mean, spread] : {std::pair{200.0, 1.0}, {0, 6e4}, {0, 1e-6}, {3, 0}}) {
    const Tensor rows = testing::random_inputs(given, {{"n", 1}})[0].converted(DType::float64);
    for (double& value : std::span(rows.data<double>(), rows.size())) value = mean + spread * value;
    check(given, {rows.converted(DType::float16)});
  }
  // A library would store the sums in float16 before they are scaled.
  const kernel::Program program = kernel::lower(norms(given), backend_->target());
  EXPECT_THAT(backend_->candidates(program.steps.back().problem, {{"n", 1}}, testing::kEveryTactic),
              ::testing::Each(::testing::Not(::testing::StartsWith("cu"))));
}

TEST_P(Rewritten, Upsampling) { check(kEnlarged); }

INSTANTIATE_TEST_SUITE_P(Every, Rewritten, ::testing::Values("cuda", "emulated_cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace burnish::passes::gpu_rewrites_cases
