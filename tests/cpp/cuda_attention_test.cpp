// Hopper's attention kernel. Between them, the cases run each of its forms.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backend_harness.h"
#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "cuda/source.h"
#include "ir/evaluate.h"
#include "ir/text.h"
#include "kernel/lower.h"

namespace burnish::testing::cuda_attention_cases {
namespace {

constexpr cuda::Hardware kHopper{90, 132, 227 * 1024};

struct Case {
  std::string name;
  std::string type = "f16";
  int batch = 1;
  int heads = 1;
  int key_heads = heads;
  std::string queries = "197";
  std::string keys = "197";
  int width = 64;
  int value_width = width;
  std::string bias{};
  bool has_counts = false;
  std::string attributes = "scale=0.7";
  Sizes sizes{};
  /// Changes the random inputs: q, k, v, and then the bias and the counts.
  void (*prepare)(const std::vector<Tensor>&) = nullptr;

  /// The negations bring the operands into the engine's own memory.
  ir::Graph graph() const {
    std::string text;
    const auto operand = [&](const char* name, const std::string& lines, int count, int columns) {
      text += fmt::format(
          "{0}0 = input {1}[{2},{3},{4},{5}]\n{0}1 = neg {0}0\n{0} = transpose {0}1 "
          "perm=[0,2,1,3]\n",
          name, type, batch, lines, count, columns);
    };
    operand("q", queries, heads, width);
    operand("k", keys, key_heads, width);
    operand("v", keys, key_heads, value_width);
    if (!bias.empty()) text += fmt::format("b = input {}\n", bias);
    if (has_counts) text += fmt::format("c = input i64[{},{}]\n", batch, queries);
    return ir::parse_graph(fmt::format("{}y = attention q k v {} {} {} {}\nreturn y", text,
                                       bias.empty() ? "" : "b", has_counts ? "c" : "", attributes,
                                       has_counts ? "key_counts=true" : ""));
  }
};

/// Rows lose their last keys, their first keys, or all of them, to either kind of mask.
template <bool kIsInfinite>
void mask_rows(const std::vector<Tensor>& inputs) {
  const int64_t keys = inputs[3].shape()[3];
  for (int64_t row = 0; row < inputs[3].size() / keys; ++row) {
    const int64_t count = row % 4 == 3 ? keys : 7 * row % keys;
    std::fill_n(inputs[3].data<float>() + row * keys + (row % 2 == 0 ? keys - count : 0), count,
                kIsInfinite ? -INFINITY : -FLT_MAX);
  }
}

/// The first batch entry is causal and the second sees nothing. What none sees is NaN.
void hide_keys(const std::vector<Tensor>& inputs) {
  const Tensor& counts = inputs.back();
  const int64_t queries = counts.shape()[1];
  for (int64_t i = 0; i < counts.size(); ++i) counts.data<int64_t>()[i] = i < queries ? i : -1;
  for (const Tensor& operand : {inputs[1], inputs[2]}) {
    for (int64_t i = (queries - 1) * operand.shape()[2] * operand.shape()[3]; i < operand.size();
         ++i)
      write_scalar(operand.dtype(), operand.data(), i, {.real = NAN});
  }
}

const std::vector<Case>& cases() {
  static const std::vector<Case> all{
      {.name = "tiny", .queries = "1", .keys = "1", .width = 8},
      {.name = "tails"},
      {.name = "narrow", .heads = 2, .keys = "77", .width = 40},
      {.name = "two_panels", .type = "bf16", .queries = "70", .keys = "256", .width = 80},
      {.name = "whole_panels", .queries = "70", .keys = "140", .width = 128},
      {.name = "three_panels", .queries = "65", .keys = "70", .width = 160},
      {.name = "wider_values", .queries = "30", .keys = "700", .width = 24, .value_width = 72},
      {.name = "many_runs",
       .batch = 35,
       .heads = 20,
       .key_heads = 4,
       .queries = "3",
       .keys = "5",
       .width = 8},
      {.name = "many_tiles", .batch = 134, .queries = "65", .keys = "66", .width = 8},
      {.name = "any_size",
       .batch = 2,
       .heads = 4,
       .key_heads = 2,
       .queries = "s",
       .keys = "t",
       .width = 16,
       .bias = "f16[2,1,1,t]",
       .sizes = {{"s", 67}, {"t", 131}}},
      {.name = "key_mask", .batch = 2, .queries = "128", .keys = "128", .bias = "f16[2,1,1,128]"},
      {.name = "row_bias", .heads = 2, .keys = "21", .width = 8, .bias = "bf16[1,2,197,1]"},
      {.name = "negative_scale", .keys = "70", .width = 8, .attributes = "scale=-0.5"},
      {.name = "huge_scores", .keys = "70", .width = 8, .attributes = "scale=1e10"},
      {.name = "lowest_mask",
       .keys = "150",
       .width = 8,
       .bias = "f32[1,1,197,150]",
       .prepare = mask_rows<false>},
      {.name = "infinite_mask",
       .keys = "149",
       .width = 8,
       .bias = "f32[1,1,197,149]",
       .attributes = "scale=0.7 zero_masked_rows=true",
       .prepare = mask_rows<true>},
      {.name = "causal",
       .batch = 2,
       .keys = "240",
       .width = 8,
       .value_width = 72,
       .has_counts = true,
       .prepare = hide_keys},
  };
  return all;
}

kernel::Problem attention_of(const ir::Graph& graph) {
  for (const kernel::Step& step : kernel::lower(graph, {.vector_operands = true}).steps) {
    if (step.problem.attention() != nullptr) return step.problem;
  }
  fail<Error>("the graph has no attention");
}

/// This case's share of the tactics.
std::vector<std::string> tactics_of(size_t number, const kernel::Problem& problem) {
  constexpr size_t kShare = 2;
  std::vector<std::string> all = cuda::own_tactics(problem, cases()[number].sizes, kHopper, 1000);
  std::erase_if(all, [](const std::string& name) { return !name.starts_with("tma:"); });
  std::ranges::sort(all);
  std::vector<std::string> share;
  for (size_t i = 0; i < std::min(kShare, all.size()); ++i)
    share.push_back(all[(number + i * all.size() / kShare) % all.size()]);
  return share;
}

std::string name_of(const ::testing::TestParamInfo<size_t>& info) {
  return cases()[info.param].name;
}

class AttentionSource : public ::testing::TestWithParam<size_t> {};

TEST_P(AttentionSource, Compiles) {
  const kernel::Problem problem = attention_of(cases()[GetParam()].graph());
  const std::vector<std::string> tactics = tactics_of(GetParam(), problem);
  ASSERT_FALSE(tactics.empty());
  const cuda::KernelSource source = cuda::generate(problem, tactics.front(), kHopper);
  EXPECT_LE(source.shared_bytes, kHopper.shared_bytes);
  EXPECT_TRUE(cuda::compile(source.text, kHopper.capability).starts_with("\177ELF"));
}

class CudaAttention : public ::testing::TestWithParam<size_t> {};

TEST_P(CudaAttention, MatchesTheEvaluator) {
  if (const cuda::Census census = cuda::take_census(); census.devices == 0)
    GTEST_SKIP() << census.reason;
  const auto backend = cuda::create_backend(0);
  if (!backend->fingerprint().ends_with("sm_90")) GTEST_SKIP() << "it needs a Hopper card";
  const Case& test = cases()[GetParam()];
  const ir::Graph graph = test.graph();
  const std::vector<Tensor> inputs = random_inputs(graph, test.sizes);
  if (test.prepare != nullptr) test.prepare(inputs);
  const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
  for (const std::string& tactic : tactics_of(GetParam(), attention_of(graph))) {
    EXPECT_EQ(difference_from(expected, *backend, graph, inputs, 0, tactic), "") << tactic;
  }
}

INSTANTIATE_TEST_SUITE_P(Cases, AttentionSource, ::testing::Range<size_t>(0, cases().size()),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Cases, CudaAttention, ::testing::Range<size_t>(0, cases().size()),
                         name_of);

}  // namespace
}  // namespace burnish::testing::cuda_attention_cases
