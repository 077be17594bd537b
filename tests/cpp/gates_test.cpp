// Gated activations: when two products become one, and that the one is right with every tactic.
#include <gmock/gmock.h>

#include "backend_suite.h"
#include "cuda/library_product.h"
#include "kernel/lower.h"

namespace burnish::testing::gates_cases {
namespace {

using ::testing::ElementsAre;

constexpr kernel::Target kGpu{.vector_operands = true};

std::string swiglu(const char* type, int depth, int columns) {
  return fmt::format(R"(
    x = input {0}[n,3,{1}]
    w = constant {0}[{1},{2}]
    v = constant {0}[{1},{2}]
    g = matmul x w
    s = sigmoid g
    silu = mul g s
    up = matmul x v
    y = mul silu up
    return y)",
                     type, depth, columns);
}

/// `whole` has 2 * `columns`, and `rest` reads its halves `value` and `gate`.
std::string halves(int depth, int columns, int step, const std::string& rest) {
  return fmt::format(R"(
    x = input f16[n,3,{0}]
    w = constant f16[{0},{1}]
    b = constant f16[1,1,{1}]
    p = matmul x w
    whole = add p b
    value = slice whole start=[0,0,0] step=[1,1,{3}] shape=[n,3,{2}]
    gate = slice whole start=[0,0,{4}] step=[1,1,{3}] shape=[n,3,{2}]
    {5})",
                     depth, 2 * columns, columns, step, step == 1 ? columns : 1, rest);
}

constexpr const char* kGeglu = "e = erf gate\n a = mul gate e\n y = mul value a\n return y";

constexpr const char* kGatedConvolution = R"(
    x = input f16[2,8,9,7]
    w = constant f16[48,8,3,3]
    b = constant f16[1,48,1,1]
    c = conv x w size=[3,3] step=[2,1] dilation=[1,1] before=[1,1] after=[1,1]
    whole = add c b
    value = slice whole start=[0,24,0,0] step=[1,1,1,1] shape=[2,24,5,7]
    gate = slice whole start=[0,0,0,0] step=[1,1,1,1] shape=[2,24,5,7]
    s = sigmoid gate
    y = mul value s
    return y)";

std::string square_pair(const std::string& rest) {
  return R"(
    x = input f32[8,8]
    w = constant f32[8,8]
    v = constant f32[8,8]
    p = matmul x w
    q = matmul x v
    )" + rest;
}

/// How many accumulators each product has.
std::vector<size_t> accumulators(const std::string& text, const kernel::Target& target = kGpu) {
  std::vector<size_t> counts;
  for (const kernel::Step& step : kernel::lower(ir::parse_graph(text), target).steps) {
    if (const kernel::Product* product = step.problem.product())
      counts.push_back(cuda::right_operands(*product).size());
  }
  return counts;
}

TEST(Gates, ProductsThatMeetAreOneOnTheGpuAlone) {
  EXPECT_THAT(accumulators(swiglu("f16", 16, 13)), ElementsAre(2));
  EXPECT_THAT(accumulators(swiglu("f16", 16, 13), {}), ElementsAre(1, 1));
}

TEST(Gates, HalvesReadViewsOfOneWeight) {
  for (const std::string& text :
       {halves(16, 24, 1, kGeglu), halves(16, 24, 2, kGeglu), std::string(kGatedConvolution)}) {
    const kernel::Program program = kernel::lower(ir::parse_graph(text), kGpu);
    ASSERT_EQ(program.steps.size(), 2) << text;
    const kernel::Step& step = program.steps[1];
    const kernel::Product& product = *step.problem.product();
    ASSERT_TRUE(product.second_b);
    EXPECT_EQ(product.columns, 24);
    EXPECT_EQ(step.buffers[product.b.slot], step.buffers[product.second_b.value().slot]);
  }
}

TEST(Gates, HalvesThatDoNotMeetOrAreNotAllStayOneProduct) {
  EXPECT_THAT(accumulators(halves(16, 8, 1, "return value gate")), ElementsAre(1));
  EXPECT_THAT(accumulators(halves(16, 8, 1, "y = mul value gate\n return y whole")),
              ElementsAre(1));
}

TEST(Gates, ProductsStayApartUnlessEachElementMeetsItsTwin) {
  EXPECT_THAT(accumulators(square_pair("t = transpose p perm=[1,0]\n y = mul t q\n return y")),
              ElementsAre(1, 1));
  EXPECT_THAT(accumulators(square_pair("t = transpose q perm=[1,0]\n y = mul p t\n return y")),
              ElementsAre(1, 1));
  EXPECT_THAT(accumulators(square_pair("y = mul p q\n return y p")), ElementsAre(1, 1));
  EXPECT_THAT(accumulators(square_pair("z = exp x\n r = matmul z w\n y = mul q r\n return y")),
              ElementsAre(1, 1));
}

TEST(Gates, ALibraryLeavesEachAccumulatorInASlotOfItsOwn) {
  const kernel::Problem problem =
      kernel::lower(ir::parse_graph(swiglu("f16", 16, 8)), kGpu).steps.back().problem;
  const kernel::Problem rest = cuda::split_epilogue(problem).remainder.value();
  ASSERT_EQ(rest.slots.size(), problem.slots.size() + 2);
  for (size_t slot = problem.slots.size(); slot < rest.slots.size(); ++slot)
    EXPECT_EQ(std::ranges::count(rest.kernel.body, slot, &kernel::Instr::slot), 1);
}

TEST_P(Backends, GatedProducts) {
  check(halves(13, 8, 2, kGeglu), {{"n", 7}});
  check(halves(264, 40, 1, kGeglu), {{"n", 6}});
  check_on_hardware(swiglu("bf16", 72, 137), {{"n", 45}});
}

TEST_P(Backends, GatedConvolution) { check(kGatedConvolution); }

TEST_P(Backends, ProductsThatMeetAfterTheSameMoves) {
  check(square_pair(R"(
    b = constant f32[1,8]
    biased = add p b
    s = transpose biased perm=[1,0]
    t = transpose q perm=[1,0]
    y = sub s t
    return y)"));
}

}  // namespace
}  // namespace burnish::testing::gates_cases
