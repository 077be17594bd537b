// Hopper's main loop. Between them, the cases run each of its tile shapes.
#include <gtest/gtest.h>

#include <algorithm>

#include "backend_harness.h"
#include "coded_text.h"
#include "core/fail.h"
#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "cuda/source.h"
#include "ir/evaluate.h"
#include "ir/text.h"

namespace burnish::testing::cuda_tma_cases {
namespace {

constexpr cuda::Hardware kHopper{90, 132, 227 * 1024};

struct Case {
  std::string name;
  std::string graph;
  Sizes sizes{};
};

std::string dense(const char* type, const char* rows, int depth, int columns) {
  return fmt::format(R"(
    x = input {0}[{1},{2}]
    r = input {0}[{1},{3}]
    w = constant {0}[{2},{3}]
    b = constant {0}[1,{3}]
    p = matmul x w
    s = add p b
    e = erf s
    y = add e r
    return y)",
                     type, rows, depth, columns);
}

std::string convolution(const char* x, const char* w, const char* window) {
  return fmt::format(R"(
    x = input f16[{}]
    w = constant f16[{}]
    c = conv x w {}
    y = relu c
    return y)",
                     x, w, window);
}

const std::vector<Case>& cases() {
  static const std::vector<Case> all{
      {"tiny", dense("f16", "1", 8, 8)},
      {"tails", dense("bf16", "301", 200, 296)},
      {"deep", dense("f16", "n", 1096, 72), {{"n", 135}}},
      {"many_tiles", dense("f16", "n", 72, 8), {{"n", 70'001}}},
      {"many_bands", dense("f16", "2200", 8, 520)},
      {"few_rows", dense("f16", "19", 1480, 200)},
      {"streamed", dense("f16", "2", 2120, 2000)},
      {"gated", R"(
         x = input f16[70,520]
         w = constant f16[520,144]
         p = matmul x w
         a = slice p start=[0,0] step=[1,1] shape=[70,72]
         b = slice p start=[0,72] step=[1,1] shape=[70,72]
         s = sigmoid b
         y = mul a s
         return y)"},
      {"batches",
       "a = input f16[3,150,72]\nb = input f16[3,40,72]\nt = transpose b perm=[0,2,1]\n"
       "y = matmul a t\nreturn y"},
      {"one_pixel", convolution("3,40,9,11", "48,40,1,1",
                                "size=[1,1] step=[1,1] dilation=[1,1] before=[0,0] after=[0,0]")},
      {"line",
       convolution("2,16,333", "24,16,5", "size=[5] step=[2] dilation=[3] before=[4] after=[1]")},
      {"lopsided", convolution("3,80,17,14", "40,80,3,2",
                               "size=[3,2] step=[2,1] dilation=[1,2] before=[2,0] after=[0,1]")},
      {"any_size",
       convolution("n,64,h,w", "16,64,3,3",
                   "size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]"),
       {{"n", 5}, {"h", 7}, {"w", 9}}},
      {"stem", convolution("2,5,45,38", "24,5,7,7",
                           "size=[7,7] step=[2,2] dilation=[1,1] before=[3,3] after=[3,3]")},
      {"unpadded_rows",
       convolution("2,24,9,20", "8,24,2,3",
                   "size=[2,3] step=[1,2] dilation=[1,1] before=[1,0] after=[0,0]")},
      {"volume",
       convolution("2,24,5,8,9", "16,24,3,1,2",
                   "size=[3,1,2] step=[1,2,3] dilation=[1,1,1] before=[1,0,0] after=[1,0,1]")},
      {"int8_tails", coded_dense("i8", "301", 208, 296, 5)},
      {"int8_wide_stores", coded_dense("u8", "n", 160, 272), {{"n", 530}}},
      {"int8_deep", coded_dense("i8", "35", 2192, 80)},
      {"int8_lopsided",
       coded_conv("u8", "3,80,17,14", {48, 80, 3, 2},
                  "size=[3,2] step=[2,1] dilation=[1,2] before=[2,0] after=[0,1]")},
      {"int8_volume",
       coded_conv("i8", "2,45,5,8,9", {144, 45, 3, 1, 2},
                  "size=[3,1,2] step=[1,2,3] dilation=[1,1,1] before=[1,0,0] after=[1,0,1]")},
      {"fp8_tails", coded_dense("f8e4m3", "301", 208, 296)},
      {"fp8_deep", coded_conv("f8e4m3", "2,144,7,7", {32, 144, 3, 3},
                              "size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]")},
  };
  return all;
}

kernel::Problem product_of(const ir::Graph& graph) {
  for (const kernel::Step& step :
       kernel::lower(graph,
                     {.vector_operands = true, .multiplies_int8 = true, .multiplies_fp8 = true})
           .steps) {
    if (step.problem.product() != nullptr) return step.problem;
  }
  fail<Error>("the graph has no product");
}

/// This case's share of the tactics.
std::vector<std::string> tactics_of(size_t number, const kernel::Problem& problem) {
  constexpr size_t kShares = 13;
  std::vector<std::string> all = cuda::own_tactics(problem, cases()[number].sizes, kHopper, 1000);
  std::erase_if(all, [](const std::string& name) { return !name.starts_with("tma"); });
  std::ranges::sort(all);
  std::vector<std::string> share;
  for (size_t i = number % kShares; i < all.size(); i += kShares) share.push_back(all[i]);
  return share;
}

std::string name_of(const ::testing::TestParamInfo<size_t>& info) {
  return cases()[info.param].name;
}

class TmaSource : public ::testing::TestWithParam<size_t> {};

TEST_P(TmaSource, CompilesAndNeverLeads) {
  const kernel::Problem problem = product_of(ir::parse_graph(cases()[GetParam()].graph));
  const std::vector<std::string> tactics = tactics_of(GetParam(), problem);
  ASSERT_FALSE(tactics.empty());
  const cuda::KernelSource source = cuda::generate(problem, tactics.front(), kHopper);
  EXPECT_LE(source.shared_bytes, kHopper.shared_bytes);
  EXPECT_TRUE(cuda::compile(source.text, kHopper.capability).starts_with("\177ELF"));
  EXPECT_FALSE(
      cuda::own_tactics(problem, cases()[GetParam()].sizes, kHopper, 1)[0].starts_with("tma"));
}

class CudaTma : public ::testing::TestWithParam<size_t> {};

TEST_P(CudaTma, MatchesTheEvaluator) {
  if (const cuda::Census census = cuda::take_census(); census.devices == 0)
    GTEST_SKIP() << census.reason;
  const auto backend = cuda::create_backend(0);
  if (!backend->fingerprint().ends_with("sm_90")) GTEST_SKIP() << "it needs a Hopper card";
  const ir::Graph graph = ir::parse_graph(cases()[GetParam()].graph);
  const std::vector<Tensor> inputs = random_inputs(graph, cases()[GetParam()].sizes);
  const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
  for (const std::string& tactic : tactics_of(GetParam(), product_of(graph))) {
    EXPECT_EQ(difference_from(expected, *backend, graph, inputs, 0, tactic), "") << tactic;
  }
}

INSTANTIATE_TEST_SUITE_P(Cases, TmaSource, ::testing::Range<size_t>(0, cases().size()), name_of);
INSTANTIATE_TEST_SUITE_P(Cases, CudaTma, ::testing::Range<size_t>(0, cases().size()), name_of);

}  // namespace
}  // namespace burnish::testing::cuda_tma_cases
