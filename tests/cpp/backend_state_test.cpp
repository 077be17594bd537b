// Attention that counts its keys, and scatters that write their input in place.
#include <algorithm>
#include <cmath>

#include "backend_suite.h"
#include "core/tensor.h"
#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "cuda/source.h"
#include "ir/evaluate.h"
#include "kernel/in_place.h"
#include "kernel/lower.h"

namespace burnish::testing::backend_state_cases {
namespace {

struct Counted {
  std::string type = "f32";
  int queries = 1;
  int width = 16;
  int value_width = 16;
  bool bias = false;
  /// For each of two batch entries, one count or one for each query.
  Shape counts{70, 3};
  int keys = 96;

  ir::Graph graph() const {
    return ir::parse_graph(fmt::format(R"(
      q = input {0}[2,4,{1},{2}]
      k = input {0}[2,2,t,{2}]
      v = input {0}[2,2,t,{3}]
      c = input i64[2,{4}]
      b = input f32[2,1,1,t]
      y = attention q k v {5} c scale=0.7 key_counts=true
      return y)",
                                       type, queries, width, value_width, counts.size() / 2,
                                       bias ? "b" : ""));
  }

  /// The keys and values that no query counts are NaN.
  std::vector<Tensor> inputs() const {
    std::vector<Tensor> all = random_inputs(graph(), {{"t", keys}});
    std::ranges::copy(counts, all[3].data<int64_t>());
    const int64_t each = std::ssize(counts) / 2;
    for (const Tensor& cache : {all[1], all[2]}) {
      for (int64_t i = 0; i < cache.size(); ++i) {
        const auto first = counts.begin() + i / (cache.size() / 2) * each;
        if (i / cache.shape()[3] % keys >= *std::max_element(first, first + each))
          write_scalar(cache.dtype(), cache.data(), i, {.real = NAN});
      }
    }
    return all;
  }
};

Shape causal_counts(int queries, const Shape& totals) {
  Shape counts;
  for (const int64_t total : totals) {
    for (int i = 1; i <= queries; ++i) counts.push_back(total - queries + i);
  }
  return counts;
}

TEST_P(Backends, AttentionNeverReadsPastItsKeyCounts) {
  std::vector<Counted> cases{
      {.bias = true},
      {.type = "f16", .queries = 2, .width = 24, .value_width = 40, .counts = {0, -5, 999, 33}},
      {.type = "f16", .queries = 20, .counts = causal_counts(20, {75, 9})},
  };
  if (!is_emulated()) {
    cases.insert(cases.end(),
                 {{.counts = {0, 96}},
                  {.type = "bf16", .width = 128, .value_width = 128},
                  {.width = 256, .value_width = 200},
                  {.width = 5, .value_width = 7},
                  {.queries = 70, .bias = true, .counts = causal_counts(70, {96, 30})},
                  {.type = "f64", .queries = 2, .bias = true, .counts = {0, 1, 50, 51}},
                  {.type = "f16", .queries = 3, .width = 264}});
  }
  for (const Counted& each : cases) check_on(each.graph(), each.inputs());
}

/// The first output overwrites the first input.
ir::Graph with_state(const std::string& text) {
  ir::Graph graph = ir::parse_graph(text);
  graph.outputs[0].overwrites = 0;
  return graph;
}

bool works_in_place(const ir::Graph& graph) {
  return kernel::is_in_place(kernel::lower(graph, {}), 0);
}

const char* const kDecodeStep = R"(
  cache = input f16[1,2,t,16]
  q = input f16[1,4,1,16]
  k = input f16[1,2,1,16]
  place = input i64[1]
  count = input i64[1,1]
  turned = tanh k
  next = scatter cache place turned axis=2
  y = attention q next next count scale=0.5 key_counts=true
  z = neg y
  return next z)";

TEST_P(Backends, AttentionReadsTheRowThatWasJustWritten) {
  const ir::Graph graph = with_state(kDecodeStep);
  const std::vector<Tensor> inputs = random_inputs(graph, {{"t", 50}});
  *inputs[3].data<int64_t>() = 36;
  *inputs[4].data<int64_t>() = 37;
  check_on(graph, inputs);
}

TEST(InPlace, NoStepCopiesTheCache) {
  const kernel::Program program = kernel::lower(with_state(kDecodeStep), {.vector_operands = true});
  for (const kernel::Buffer& buffer : program.buffers)
    EXPECT_TRUE(buffer.role == kernel::Role::input || buffer.elements.is_constant());
  const auto writes_input = [&](const kernel::Step& step) {
    return step.problem.slots[step.problem.written_slot()].role == kernel::Role::input;
  };
  ASSERT_EQ(std::ranges::count_if(program.steps, writes_input), 1);
  const kernel::Kernel& writer = std::ranges::find_if(program.steps, writes_input)->problem.kernel;
  EXPECT_EQ(product(kernel::extents(writer.outer)), 32);
}

// Random indices lie in [-9, 9], so they repeat, wrap and fall outside.
TEST_P(Backends, ScatterInPlaceKeepsTheLastUpdateAndDropsStrays) {
  for (const char* text : {
           R"(x = input f32[3,6,8]
              i = input i64[m]
              u = input f32[3,m,8]
              y = scatter x i u axis=1
              return y)",
           R"(x = input i16[7,5]
              i = input i32[m,2]
              j = input i64[m,2]
              u = input i16[m,2]
              y = scatter x i j u axis=0
              return y)",
       }) {
    const ir::Graph graph = with_state(text);
    EXPECT_TRUE(works_in_place(graph)) << text;
    check_on(graph, random_inputs(graph, {{"m", 40}}));
    if (is_emulated()) break;
  }
}

TEST_P(Backends, ScatterInPlaceOfARunOfPositions) {
  if (is_emulated()) GTEST_SKIP() << "its kernels are emulated above";
  // A run that is longer than the axis wraps onto itself.
  for (const int length : {1, 4, 6, 15}) {
    const ir::Graph graph = with_state(fmt::format(R"(
      x = input f32[9,6]
      start = input i64[9,1]
      u = input f32[9,{0}]
      r = iota length=9
      column = reshape r shape=[9,1]
      rows = broadcast column shape=[9,{0}]
      s = iota length={0}
      steps = reshape s shape=[1,{0}]
      places = add start steps
      y = scatter x rows places u axis=0
      return y)",
                                                   length));
    const auto sorts_out = [](const kernel::Step& step) {
      return step.problem.direct() != nullptr;
    };
    EXPECT_EQ(std::ranges::any_of(kernel::lower(graph, {}).steps, sorts_out), length > 6);
    EXPECT_TRUE(works_in_place(graph));
    check_on(graph, random_inputs(graph, {}));
  }
}

TEST_P(Backends, ScatterInPlaceWaitsForTheReadersOfItsData) {
  if (is_emulated()) GTEST_SKIP() << "its kernels are emulated above";
  for (const auto& [rest, in_place] : {std::pair{"z = exp x", true}, {"z = sub y x", false}}) {
    const ir::Graph graph = with_state(fmt::format(R"(
      x = input f32[10,8]
      i = input i64[4]
      u = slice x start=[5,7] step=[1,-1] shape=[4,8]
      y = scatter x i u axis=0
      {}
      return y z)",
                                                   rest));
    EXPECT_EQ(works_in_place(graph), in_place);
    check_on(graph, random_inputs(graph, {}));
  }
}

TEST(Decoding, KernelsCompileForEachCard) {
  for (const auto& [type, hardware] : {std::pair{"f32", cuda::Hardware{75, 40, 64 * 1024}},
                                       {"bf16", cuda::Hardware{90, 132, 227 * 1024}}}) {
    const ir::Graph graph = Counted{type, 1, 128, 128, true}.graph();
    const kernel::Problem problem =
        kernel::lower(graph, {.vector_operands = true}).steps.front().problem;
    const std::vector<std::string> tactics =
        cuda::own_tactics(problem, {{"t", 2048}}, hardware, 99);
    EXPECT_TRUE(tactics.front().starts_with("decode:")) << tactics.front();
    const auto other = std::ranges::find_if(
        tactics, [](const std::string& name) { return !name.starts_with("decode:"); });
    for (const std::string& tactic : {tactics.front(), *other}) {
      const std::string source = cuda::generate(problem, tactic, hardware).text;
      EXPECT_TRUE(cuda::compile(source, hardware.capability).starts_with("\177ELF")) << tactic;
    }
  }
}

TEST(Decoding, EachCudaTacticMatchesTheEvaluator) {
  if (const cuda::Census census = cuda::take_census(); census.devices == 0)
    GTEST_SKIP() << census.reason;
  const auto backend = cuda::create_backend(0);
  const Counted test{"f16", 1, 128, 128, true, {613, 5}, 640};
  const ir::Graph graph = test.graph();
  const std::vector<Tensor> inputs = test.inputs();
  const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
  const kernel::Problem problem = kernel::lower(graph, backend->target()).steps.front().problem;
  const auto tactics = backend->candidates(problem, {{"t", test.keys}}, kEveryTactic);
  for (int i = 0; i < std::ssize(tactics); ++i) {
    if (!tactics[i].starts_with("decode:")) continue;
    EXPECT_EQ(difference_from(expected, *backend, graph, inputs, i), "") << tactics[i];
  }
}

}  // namespace
}  // namespace burnish::testing::backend_state_cases
