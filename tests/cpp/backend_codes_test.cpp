// Quantized layers give the evaluator's codes on every backend.
#include <gmock/gmock.h>

#include "backend_suite.h"
#include "coded_text.h"
#include "core/narrow.h"
#include "core/saturate.h"
#include "core/tensor.h"
#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "cuda/source.h"
#include "ir/evaluate.h"
#include "kernel/lower.h"
#include "passes/passes.h"

namespace burnish::testing::backend_codes_cases {
namespace {

using ::testing::ElementsAre;

constexpr cuda::Hardware kAmpere{86, 84, 99 * 1024};
constexpr cuda::Hardware kHopper{90, 132, 227 * 1024};
const std::string kPadded = "size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]";

/// Each step's kind and type.
std::vector<std::string> steps_of(const std::string& text, const kernel::Target& target) {
  std::vector<std::string> steps;
  for (const kernel::Step& step : kernel::lower(ir::parse_graph(text), target).steps)
    steps.push_back(step.problem.kind() + " " + short_name(step.problem.dtype()));
  return steps;
}

/// Two convolutions, of which the second adds the first one's input.
std::string residual_block(int64_t width) {
  return "x = input f32[2,32,6,5]\n" + through_codes("a", "x", 4, "u8", 0x1p-8) +
         coded_weights("w", "i8", {width, 32, 3, 3}, {width, 1, 1, 1}) + "c = conv a w " + kPadded +
         "\nr = relu c\n" + through_codes("m", "r", 4, "u8", 0x1p-5) +
         coded_weights("v", "i8", {32, width, 3, 3}, {32, 1, 1, 1}) + "d = conv m v " + kPadded +
         "\ns = add d a\ny = relu s\n" + through_codes("z", "y", 4, "u8", 0x1p-1) +
         "return z_codes";
}

TEST(Saturate, RoundsToE4m3AsTheGeneralEncoderDoes) {
  for (std::uint64_t bits = 0; bits < std::uint64_t{1} << 32U; bits += 0x8000) {
    for (const std::uint32_t nudge : {0, 1}) {
      const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(bits) + nudge);
      const float held = std::isnan(value) ? value : std::clamp(value, -448.0F, 448.0F);
      ASSERT_EQ(saturate_to_e4m3(value), encode_narrow(DType::float8_e4m3fn, held)) << value;
    }
  }
}

TEST(LowerQuantization, KeepsCodesBetweenLayers) {
  EXPECT_THAT(steps_of(residual_block(20), cuda::target_of(kHopper)),
              ElementsAre("pointwise u8", "conv u8", "conv u8"));
  EXPECT_THAT(steps_of(residual_block(20), {.multiplies_int8 = true}),
              ElementsAre("pointwise u8", "conv u8", "conv u8"));
}

TEST(LowerQuantization, FallsBackToFloatsOnlyWhereItMust) {
  const auto product_in = [](const std::string& text, const cuda::Hardware& card) {
    return steps_of(text, cuda::target_of(card)).back();
  };
  EXPECT_EQ(product_in(coded_dense("i8", "5", 32, 16, -128), kAmpere), "matmul u8");
  EXPECT_EQ(product_in(coded_dense("i8", "5", 32, 16, 7), kAmpere), "matmul i8");
  EXPECT_EQ(product_in(coded_dense("i8", "5", 32, 16), {75, 40, 64 * 1024}), "matmul f32");
  EXPECT_EQ(product_in(coded_dense("f8e4m3", "5", 32, 16), kHopper), "matmul f8e4m3");
  // This card multiplies no FP8, and so reads the decoded weights.
  EXPECT_EQ(product_in(coded_dense("f8e4m3", "5", 32, 16), kAmpere), "matmul f16");
  EXPECT_EQ(product_in(packed_dense("f16", "u4", "5", 64, 16, 32, true), kAmpere), "matmul i4b");
  EXPECT_EQ(product_in(packed_dense("f16", "u4", "5", 64, 16, 8, true), kAmpere), "matmul f16");
}

TEST_P(Backends, QuantizeRoundsToEvenAndSaturates) {
  const std::vector<float> values{-INFINITY, -1e30F, -129.5F, -128.5F, -2.5F, -0.5F, 0.001F,   0.5F,
                                  1.5F,      126.5F, 127.5F,  255.5F,  464,   3e9F,  INFINITY, NAN};
  for (const int64_t count : {16, 15}) {
    const ir::Graph graph = ir::parse_graph(
        fmt::format("x = input f32[{}]\n", count) + through_codes("a", "x", 1, "i8", 1) +
        through_codes("b", "x", 1, "u8", 1, 3) + through_codes("c", "x", 1, "f8e4m3", 1) +
        through_codes("d", "x", 1, "i4", 1, -2) + "return a_codes b_codes c d");
    const Tensor x(DType::float32, {count}, values.data(), nullptr);
    check_on(graph, {x});
    if (count < 16) continue;
    EXPECT_THAT(
        to_integers(ir::evaluate(graph, {x})[0]),
        ElementsAre(-128, -128, -128, -128, -2, 0, 0, 0, 2, 126, 127, 127, 127, 127, 127, 0));
  }
}

TEST_P(Backends, IntegerMatMul) {
  check(coded_dense("i8", "19", 144, 24));
  check(coded_dense("u8", "n", 37, 5, 9), {{"n", 3}});
  check_on_hardware(coded_dense("i8", "1", 16, 1, -128));
  check_on_hardware(coded_dense("u8", "70", 1200, 80, 128));
}

TEST_P(Backends, IntegerSumsNeitherSaturateNorRound) {
  // Pairs of these overflow 16 bits, and the first half's sum has more digits than a float32.
  const int64_t depth = is_emulated() ? 2048 : 8192;
  const ir::Graph graph = ir::parse_graph(
      fmt::format("x = input u8[2,{0}]\ns = constant f32[1,1] values=[1]\na = dequantize x s\n"
                  "h = constant i8[{1},8] values=[127]\nl = constant i8[{1},8] values=[-127]\n"
                  "c = concat h l axis=0\nw = dequantize c s\ny = matmul a w\nreturn y",
                  depth, depth / 2));
  const Tensor x = filled(DType::uint8, {2, depth}, {.integer = 255});
  x.data<std::uint8_t>()[5] = 254;
  x.data<std::uint8_t>()[2 * depth - 1] = 252;
  check_on(passes::simplify(graph), {x});
}

TEST_P(Backends, IntegerConvolution) {
  check(residual_block(20));
  check(coded_conv("i8", "1,16,7,6", {8, 16, 3, 3}, kPadded, 5));
  check_on_hardware(
      coded_conv("u8", "n,45,3,5,4", {24, 45, 3, 1, 1},
                 "size=[3,1,1] step=[2,1,1] dilation=[1,1,1] before=[1,0,0] after=[1,0,0]"),
      {{"n", 2}});
  check_on_hardware(coded_conv("i8", "2,48,5,5", {32, 24, 3, 3}, kPadded + " groups=2"));
  check_on_hardware(coded_conv("i8", "2,8,5,5", {8, 1, 3, 3}, kPadded + " groups=8", -3));
}

TEST_P(Backends, Fp8Products) {
  check(coded_dense("f8e4m3", "19", 144, 24));
  check_on_hardware(coded_conv("f8e4m3", "2,24,7,6", {16, 24, 3, 3}, kPadded));
}

TEST_P(Backends, PoolsAndConcatsOfCodes) {
  check("x = input f32[2,16,6,6]\n" + through_codes("a", "x", 4, "i8", 0x1p-7, 3) +
        "p = pool a kind=max " + kPadded + "\nj = concat p a axis=1\n" +
        through_codes("z", "j", 4, "u8", 0x1p-6, 100) + "return z_codes");
}

TEST_P(Backends, PackedWeights) {
  check(packed_dense("f16", "u4", "3", 328, 40, 64, true));
  check(packed_dense("f16", "i8", "1", 136, 17, 0, false));
  check(packed_dense("bf16", "i4", "n", 64, 16, 16, false), {{"n", 9}});
  check(packed_dense("bf16", "u8", "2", 264, 8, 256, true));
  check_on_hardware(packed_dense("bf16", "i8", "70", 8, 1, 0, false));
  check_on_hardware(packed_dense("f16", "u8", "5", 96, 33, 32, true));
}

class PackedTactics : public ::testing::TestWithParam<int> {
 protected:
  static ir::Graph graph() {
    return ir::parse_graph(GetParam() == 4 ? packed_dense("f16", "u4", "67", 2440, 72, 64, true)
                                           : packed_dense("f16", "i8", "5", 3336, 264, 0, false));
  }
  static kernel::Problem problem() {
    return kernel::lower(graph(), cuda::target_of(kAmpere)).steps.back().problem;
  }
};

TEST_P(PackedTactics, EachMatchesTheEvaluatorOnCuda) {
  if (const cuda::Census census = cuda::take_census(); census.devices == 0)
    GTEST_SKIP() << census.reason;
  const auto backend = cuda::create_backend(0);
  const std::vector<Tensor> inputs = random_inputs(graph(), {});
  const std::vector<Tensor> expected = ir::evaluate(graph(), inputs);
  for (const std::string& tactic : cuda::own_tactics(problem(), {}, kAmpere, 1000))
    EXPECT_EQ(difference_from(expected, *backend, graph(), inputs, 0, tactic), "") << tactic;
}

INSTANTIATE_TEST_SUITE_P(Bits, PackedTactics, ::testing::Values(4, 8));

TEST(QuantizedSource, CompilesForEachCard) {
  for (const cuda::Hardware& card :
       {cuda::Hardware{75, 40, 64 * 1024}, kAmpere, cuda::Hardware{89, 128, 99 * 1024}, kHopper}) {
    for (const std::string& text :
         {coded_dense("u8", "19", 144, 24), coded_dense("f8e4m3", "19", 144, 24),
          packed_dense("f16", "u4", "3", 328, 40, 64, true)}) {
      for (const kernel::Step& step :
           kernel::lower(ir::parse_graph(text), cuda::target_of(card)).steps) {
        const std::string tactic = cuda::own_tactics(step.problem, {}, card, 1).at(0);
        EXPECT_TRUE(cuda::compile(cuda::generate(step.problem, tactic, card).text, card.capability)
                        .starts_with("\177ELF"))
            << tactic;
      }
    }
  }
}

}  // namespace
}  // namespace burnish::testing::backend_codes_cases
