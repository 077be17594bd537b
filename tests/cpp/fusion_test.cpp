// Each fusion and layout choice fires, and holds back where it would change the result. Every graph
// is also run against the reference evaluator.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backend_harness.h"
#include "cpu/backend.h"
#include "cuda_emulator.h"
#include "ir/text.h"

namespace burnish::testing::fusion_cases {
namespace {

using ::testing::ElementsAre;

constexpr const char* kSame = " size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]\n";

kernel::Program lowered(const std::string& text, bool for_gpu = false) {
  const ir::Graph graph = ir::parse_graph(text);
  const auto backend = for_gpu ? create_emulated_cuda() : cpu::create_backend(1);
  expect_matches_oracle(*backend, graph, {{"n", 3}});
  return kernel::lower(graph, backend->target());
}

std::vector<std::string> kinds(const kernel::Program& program) {
  std::vector<std::string> result;
  for (const kernel::Step& step : program.steps) result.push_back(step.problem.kind());
  return result;
}

std::vector<std::string> steps(const std::string& text) { return kinds(lowered(text)); }

/// The first step is the one that brings the caller's `x` into channels-last memory.
std::string conv_block(const std::string& rest) {
  return std::string(R"(
    x = input f32[n,8,5,5]
    w = constant f32[8,8,3,3]
    b = constant f32[1,8,1,1]
    c = conv x w)") +
         kSame + "biased = add c b\n" + rest;
}

TEST(Fusion, ConvTakesBiasResidualAndActivation) {
  EXPECT_THAT(steps(conv_block("sum = add biased x\n y = relu sum\n return y")),
              ElementsAre("pointwise", "conv"));
}

std::string group_norm_block(const std::string& results) {
  return conv_block(R"(
    groups = reshape biased shape=[n,2,4,5,5]
    normal = norm groups axes=[2,3,4] epsilon=1e-5
    merged = reshape normal shape=[n,8,5,5]
    gain = constant f32[1,8,1,1]
    scaled = mul merged gain
    gate = sigmoid scaled
    active = mul scaled gate
    y = conv active w)" +
                    std::string(kSame) + results);
}

TEST(Fusion, GroupNormTakesItsScaleAndActivationOnTheGpu) {
  EXPECT_THAT(kinds(lowered(group_norm_block("return y"), true)),
              ElementsAre("pointwise", "conv", "reduce", "conv"));
}

TEST(Fusion, ALargeGroupNormIsAveragedInStagesAndStoresNoDifferences) {
  const kernel::Program program = lowered(R"(
    x = input f16[1,16,128,130]
    shifted = exp x
    w = constant f16[16,16,1,1]
    c = conv shifted w size=[1,1] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0]
    groups = reshape c shape=[1,2,8,128,130]
    normal = norm groups axes=[2,3,4] epsilon=1e-5
    merged = reshape normal shape=[1,16,128,130]
    y = tanh merged
    return y)",
                                          true);
  EXPECT_THAT(kinds(program), ElementsAre("pointwise", "conv", "reduce", "reduce", "pointwise"));
  for (const kernel::Buffer& buffer : program.buffers)
    EXPECT_TRUE(buffer.dtype == DType::float16 || buffer.elements.value() <= 16 * 130);
}

TEST(Fusion, GroupNormEndsAtAValueThatIsAlsoAnOutput) {
  EXPECT_GT(lowered(group_norm_block("return y scaled merged"), true).steps.size(), 5);
}

TEST(Fusion, EpilogueEndsAtAValueThatIsAlsoAnOutput) {
  EXPECT_THAT(steps(conv_block("y = relu biased\n return y biased")),
              ElementsAre("pointwise", "conv", "pointwise", "pointwise"));
}

TEST(Fusion, EpilogueEndsAtAValueWithASecondConsumer) {
  const kernel::Program program =
      lowered(conv_block("y = relu biased\n top = reduce biased kind=max axes=[1]\n return y top"));
  EXPECT_THAT(kinds(program), ElementsAre("pointwise", "conv", "pointwise", "reduce"));
  EXPECT_THAT(to_string(program.steps[1].problem.kernel),
              ::testing::Not(::testing::HasSubstr("relu")));
}

TEST(Fusion, MatMulTakesAnActivationThatReadsItsInputTwice) {
  EXPECT_THAT(steps(R"(
    x = input f32[n,4,8]
    r = input f32[n,4,16]
    w = constant f32[8,16]
    b = constant f32[1,1,16]
    m = matmul x w
    biased = add m b
    gate = sigmoid biased
    silu = mul biased gate
    y = add silu r
    return y)"),
              ElementsAre("pointwise", "matmul"));
}

TEST(Fusion, EpilogueDoesNotTakeAValueAndItsTranspose) {
  EXPECT_THAT(steps(R"(
    x = input f32[8,8]
    w = constant f32[8,8]
    m = matmul x w
    t = transpose m perm=[1,0]
    y = add m t
    return y)"),
              ElementsAre("pointwise", "matmul", "pointwise"));
}

TEST(Fusion, PointwiseAndMovementChainIsOneKernel) {
  EXPECT_THAT(steps(R"(
    x = input f32[n,4,6]
    a = tanh x
    t = transpose a perm=[0,2,1]
    r = reshape t shape=[n,24]
    s = slice r start=[0,3] step=[1,2] shape=[n,10]
    y = exp s
    return y)"),
              ElementsAre("pointwise"));
}

TEST(Fusion, ValueReadAtTwoIndicesIsComputedOnce) {
  EXPECT_THAT(steps(R"(
    x = input f32[6,6]
    a = tanh x
    t = transpose a perm=[1,0]
    y = add a t
    return y)"),
              ElementsAre("pointwise", "pointwise"));
}

TEST(Fusion, NormTakesTheWorkBeforeAndAfterIt) {
  EXPECT_THAT(steps(R"(
    ids = input i64[n,5]
    table = constant f32[20,16]
    scale = constant f32[1,1,16]
    x = gather table ids axis=0
    normal = norm x axes=[2] epsilon=1e-5
    y = mul normal scale
    return y)"),
              ElementsAre("reduce"));
}

TEST(Fusion, HalfPrecisionIsNotWidenedInMemoryForANorm) {
  const kernel::Program program = lowered(R"(
    x = input f16[n,16]
    w = constant f16[16,16]
    m = matmul x w
    y = norm m axes=[1] epsilon=1e-5
    return y)");
  ASSERT_THAT(kinds(program), ElementsAre("pointwise", "matmul", "reduce"));
  for (const kernel::Buffer& buffer : program.buffers) EXPECT_EQ(buffer.dtype, DType::float16);
}

TEST(Fusion, ReductionsOverDifferentAxesStayApart) {
  EXPECT_THAT(steps(R"(
    x = input f32[6,6]
    rows = reduce x kind=sum axes=[1]
    columns = reduce x kind=max axes=[0]
    shifted = sub x rows
    y = mul shifted columns
    return y)"),
              ElementsAre("reduce", "reduce"));
}

TEST(Layout, ChannelsLastSpreadsThroughPoolsWithNoConversion) {
  const kernel::Program program = lowered(conv_block(std::string("p = pool biased kind=max") +
                                                     kSame + "y = conv p w" + kSame + "return y"));
  ASSERT_THAT(kinds(program), ElementsAre("pointwise", "conv", "reduce", "conv"));
  EXPECT_EQ(to_string(program.steps[3].problem.product()->a.strides), "[8,200,1,40,8]");
}

TEST(Layout, OddChannelsArePaddedByTheConvolutionThatMakesThem) {
  const kernel::Program program = lowered(std::string(R"(
    x = input f16[1,8,5,5]
    w = constant f16[13,8,3,3]
    b = constant f16[1,13,1,1]
    v = constant f16[8,13,3,3]
    c = conv x w)") + kSame + "biased = add c b\n r = relu biased\n y = conv r v" +
                                              kSame + "return y",
                                          true);
  ASSERT_THAT(kinds(program), ElementsAre("pointwise", "conv", "conv"));
  EXPECT_EQ(program.steps[1].problem.product()->columns, 16);
  EXPECT_EQ(program.steps[2].problem.product()->depth, 16);
}

TEST(Layout, OddChannelsThatAreAlsoAnOutputArePaddedByACopy) {
  const kernel::Program program = lowered(std::string(R"(
    x = input f16[1,8,5,5]
    w = constant f16[13,8,3,3]
    v = constant f16[8,13,3,3]
    c = conv x w)") + kSame + "y = conv c v" + kSame +
                                              "return y c",
                                          true);
  ASSERT_THAT(kinds(program), ElementsAre("pointwise", "conv", "pointwise", "conv", "pointwise"));
  EXPECT_EQ(program.steps[1].problem.product()->columns, 13);
}

TEST(Layout, StridedStemBecomesADenseConvolutionOverBlocks) {
  const kernel::Program program = lowered(R"(
    x = input f16[1,3,12,12]
    w = constant f16[8,3,7,7]
    y = conv x w size=[7,7] step=[2,2] dilation=[1,1] before=[3,3] after=[3,3]
    return y)",
                                          true);
  ASSERT_THAT(kinds(program), ElementsAre("pointwise", "conv"));
  EXPECT_EQ(program.steps[1].problem.product()->depth, 16);
  EXPECT_EQ(program.steps[1].problem.product()->taps(), 16);
}

std::string concat_block(const std::string& operands, int channels) {
  return conv_block("u = constant f32[8,8,3,3]\n d = conv x u" + std::string(kSame) +
                    "both = concat " + operands + " axis=1\n v = constant f32[4," +
                    std::to_string(channels) + ",3,3]\n y = conv both v" + kSame + "return y");
}

TEST(ConcatElimination, ProducersWriteIntoItsSlices) {
  const kernel::Program program = lowered(concat_block("biased d", 16));
  ASSERT_THAT(kinds(program), ElementsAre("pointwise", "conv", "conv", "conv"));
  const auto written = [&](size_t i) {
    return program.steps[i].buffers[program.steps[i].problem.written_slot()];
  };
  EXPECT_EQ(written(1), written(2));
}

TEST(ConcatElimination, RepeatedOperandAndInputAreCopied) {
  EXPECT_THAT(steps(concat_block("biased d biased x", 32)),
              ElementsAre("pointwise", "conv", "conv", "pointwise", "pointwise", "conv"));
}

TEST(Layout, AttentionReadsAndWritesItsNeighboursMemory) {
  EXPECT_THAT(steps(R"(
    x = input f32[n,5,16]
    w = constant f32[16,16]
    projected = matmul x w
    split = reshape projected shape=[n,5,2,8]
    heads = transpose split perm=[0,2,1,3]
    mixed = attention heads heads heads scale=0.1
    back = transpose mixed perm=[0,2,1,3]
    joined = reshape back shape=[n,5,16]
    y = matmul joined w
    return y)"),
              ElementsAre("pointwise", "matmul", "attention", "matmul"));
}

}  // namespace
}  // namespace burnish::testing::fusion_cases
