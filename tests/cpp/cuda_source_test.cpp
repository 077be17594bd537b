// The generated kernels compile for each generation of card, which needs NVRTC but no GPU. Where
// there is a GPU, every tactic of the same graphs is run.
#include <gtest/gtest.h>

#include <set>

#include "backend_harness.h"
#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "cuda/source.h"
#include "ir/evaluate.h"
#include "ir/text.h"

namespace burnish::testing::cuda_source_cases {
namespace {

const Sizes kSizes{{"n", 3}};

ir::Graph layers(const std::string& type, const std::string& batch) {
  std::string text = R"(
    x = input T[N,40,9,9]
    mask = input f32[N,1,1,81]
    w = constant T[48,40,3,3]
    b = constant T[1,48,1,1]
    c = conv x w size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1] tf32=true
    biased = add c b
    active = relu biased
    pooled = pool active kind=max size=[3,3] step=[1,1] dilation=[1,1] before=[1,1] after=[1,1]
    flat = reshape pooled shape=[N,48,81]
    tokens = transpose flat perm=[0,2,1]
    normal = norm tokens axes=[2] epsilon=1e-5
    split = reshape normal shape=[N,81,2,24]
    heads = transpose split perm=[0,2,1,3]
    mixed = attention heads heads heads mask scale=0.05
    v = constant T[24,20]
    m = matmul mixed v
    y = erf m
    return y active)";
  for (size_t at = 0; (at = text.find_first_of("TN", at)) != std::string::npos;)
    text.replace(at, 1, text[at] == 'T' ? type : batch);
  return ir::parse_graph(text);
}

class Nvrtc : public ::testing::TestWithParam<cuda::Hardware> {};

TEST_P(Nvrtc, CompilesEachFamilyOfKernels) {
  const cuda::Hardware hardware = GetParam();
  std::set<std::string> families;
  for (const auto& [type, batch] : {std::pair{"f16", "3"}, {"bf16", "n"}, {"f32", "3"}}) {
    for (const kernel::Step& step :
         kernel::lower(layers(type, batch), {.vector_operands = true}).steps) {
      for (const std::string& tactic : cuda::own_tactics(step.problem, kSizes, hardware, 1000)) {
        const cuda::KernelSource source = cuda::generate(step.problem, tactic, hardware);
        EXPECT_LE(source.shared_bytes, hardware.shared_bytes) << tactic;
        if (!families.insert(type + step.problem.kind() + tactic.substr(0, tactic.find(':')))
                 .second)
          continue;
        EXPECT_TRUE(cuda::compile(source.text, hardware.capability).starts_with("\177ELF"))
            << tactic;
      }
    }
  }
  EXPECT_EQ(families.contains("f16convwgmma"), hardware.capability == 90);
  EXPECT_EQ(families.contains("f16attentionmma"), hardware.capability >= 80);
  EXPECT_TRUE(
      cuda::compile("#include \"support.cuh\"\n", hardware.capability).starts_with("\177ELF"));
}

INSTANTIATE_TEST_SUITE_P(
    Cards, Nvrtc,
    ::testing::Values(cuda::Hardware{75, 40, 64 * 1024}, cuda::Hardware{86, 82, 99 * 1024},
                      cuda::Hardware{90, 132, 227 * 1024}, cuda::Hardware{120, 170, 99 * 1024}),
    [](const auto& info) { return "sm_" + std::to_string(info.param.capability); });

class CudaTactics : public ::testing::TestWithParam<std::string> {};

TEST_P(CudaTactics, EachOneMatchesTheEvaluator) {
  if (const cuda::Census census = cuda::take_census(); census.devices == 0)
    GTEST_SKIP() << census.reason;
  const auto backend = cuda::create_backend(0);
  const ir::Graph graph = layers(GetParam(), "3");
  const std::vector<Tensor> inputs = random_inputs(graph, {});
  const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
  size_t most = 0;
  for (const kernel::Step& step : kernel::lower(graph, backend->target()).steps) {
    most = std::max(most, backend->candidates(step.problem, {}, kEveryTactic).size());
  }
  for (size_t candidate = 0; candidate < most; ++candidate) {
    EXPECT_EQ(difference_from(expected, *backend, graph, inputs, static_cast<int>(candidate)), "");
  }
}

INSTANTIATE_TEST_SUITE_P(Types, CudaTactics, ::testing::Values("f16", "f32"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace burnish::testing::cuda_source_cases
