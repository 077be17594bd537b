// Scatter, Cumulate, TopK and Suppress.
#include <array>
#include <limits>
#include <random>

#include "backend_suite.h"
#include "core/tensor.h"
#include "cuda/compiler.h"
#include "cuda/source.h"
#include "kernel/lower.h"

namespace burnish::testing::backend_direct_cases {
namespace {

constexpr std::array kKinds{"sum", "product", "min", "max"};

std::string scatter_graph(const std::string& type, const std::string& attributes) {
  return fmt::format(R"(
    x = input {0}[a,n,b]
    i = input i64[m]
    u = input {0}[a,m,b]
    y = scatter x i u axis=1 {1}
    return y)",
                     type, attributes);
}

std::string cumulate_graph(const std::string& type, const std::string& kind) {
  return fmt::format("x = input {}[a,n,b]\ny = cumulate x axis=1 kind={}\nreturn y", type, kind);
}

std::string top_k_graph(const std::string& type, const std::string& count, bool largest) {
  return fmt::format("x = input {}[a,n]\ny = top_k x count={} largest={}\nreturn y", type, count,
                     largest);
}

const std::string kSuppress = R"(
  boxes = input f32[a,n,4]
  candidates = input bool[a,n]
  threshold = input f32[]
  limit = input i64[]
  y = suppress boxes candidates threshold limit
  return y)";

/// Random indices lie in [-9, 9], so with 7 places some are negative and some are dropped.
TEST_P(Backends, ScatterKeepsTheLastUpdate) {
  for (const char* type : {"f32", "f16", "i64", "bool"})
    check(scatter_graph(type, ""), {{"a", 2}, {"n", 7}, {"b", 3}, {"m", 600}});
  check(scatter_graph("f32", ""), {{"a", 1}, {"n", 700}, {"b", 1}, {"m", 5}});
  check(scatter_graph("f32", ""), {{"a", 2}, {"n", 7}, {"b", 3}, {"m", 0}});
  check_on_hardware(scatter_graph("f32", ""), {{"a", 1}, {"n", 11}, {"b", 9000}, {"m", 40}});
}

TEST_P(Backends, ScatterCombinesEveryUpdate) {
  for (const std::string kind : kKinds) {
    const Sizes sizes{{"a", 2}, {"n", 7}, {"b", 3}, {"m", 50}};
    check(scatter_graph("f32", "combine=true kind=" + kind), sizes);
    for (const char* type : {"bf16", "f64", "i8", "u32", "i64", "u64", "bool"})
      check_on_hardware(scatter_graph(type, "combine=true kind=" + kind), sizes);
  }
  const std::string sums = scatter_graph("i64", "combine=true kind=sum");
  for (const int64_t updates : {0, 1, 2500})
    check(sums, {{"a", 1}, {"n", 12}, {"b", 2}, {"m", updates}});
  check_on_hardware(sums, {{"a", 1}, {"n", 8}, {"b", 1}, {"m", 100'000}});
}

TEST_P(Backends, ScatterDropsAnUpdateThatIsOutOfRangeOnAnyAxis) {
  const ir::Graph graph = ir::parse_graph(R"(
    x = input f32[5,6,2]
    t = transpose x perm=[2,1,0]
    i = input i64[4,8]
    j = input i32[4,8]
    one = input f32[2,1,1]
    u = broadcast one shape=[2,4,8]
    s = scatter t i j u axis=1 combine=true kind=sum
    y = concat s t axis=2
    return y s)");
  const std::vector<Tensor> inputs = random_inputs(graph, {});
  inputs[1].data<int64_t>()[0] = std::numeric_limits<int64_t>::min();
  inputs[1].data<int64_t>()[1] = std::numeric_limits<int64_t>::max();
  check_on(graph, inputs);
}

TEST_P(Backends, CumulateAlongShortAndLongAxes) {
  for (const std::string kind : kKinds) {
    check(cumulate_graph("f32", kind), {{"a", 2}, {"n", 300}, {"b", 3}});
    for (const char* type : {"f16", "f64", "i16", "i64", "u64", "bool"})
      check_on_hardware(cumulate_graph(type, kind), {{"a", 2}, {"n", 40}, {"b", 1}});
  }
  for (const auto& [n, b] : {std::pair{0, 3}, {1, 1}, {5, 70}, {5000, 1}, {2100, 2}})
    check(cumulate_graph("i32", "sum"), {{"a", 2}, {"n", n}, {"b", b}});
  check_on_hardware(cumulate_graph("f32", "sum"), {{"a", 1}, {"n", 700'000}, {"b", 1}});
}

TEST_P(Backends, TopKOrdersTiesByPosition) {
  for (const int64_t n : {0, 1, 3, 100, 1024, 1025, 3500})
    check(top_k_graph("i32", "n", true), {{"a", 2}, {"n", n}});
  check(top_k_graph("i32", "2", false), {{"a", 300}, {"n", 5}});
  check(top_k_graph("i32", "1500", false), {{"a", 2}, {"n", 4100}});
  check(top_k_graph("i64", "7", false), {{"a", 2}, {"n", 2500}});
  for (const char* type : {"f16", "f64", "i8", "u32", "u64", "bool"})
    check_on_hardware(top_k_graph(type, "9", true), {{"a", 3}, {"n", 50}});
  check_on_hardware(top_k_graph("f32", "1000", true), {{"a", 1}, {"n", 200'000}});
}

TEST_P(Backends, TopKPutsNanAboveInfinityAndBothZerosTogether) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  for (const auto& [type, largest] : {std::pair{"f32", true}, {"f64", false}}) {
    const ir::Graph graph = ir::parse_graph(top_k_graph(type, "n", largest));
    const std::vector<Tensor> inputs = random_inputs(graph, {{"a", 1}, {"n", 12}});
    int64_t at = 0;
    for (const double value : {-0.0, kInfinity, -kNan, 0.0, -kInfinity, kNan, -0.0, 1e-42, -1e-42})
      write_scalar(inputs[0].dtype(), inputs[0].data(), at++, {.real = value});
    check_on(graph, inputs);
  }
}

TEST_P(Backends, SuppressIsGreedyAcrossBatchesAndPanels) {
  const ir::Graph graph = ir::parse_graph(kSuppress);
  for (const auto& [groups, n, limit] :
       {std::array{2, 0, 5}, {3, 9, -1}, {3, 70, 4}, {2, 600, 150}, {1, 5000, 5000}}) {
    const std::vector<Tensor> inputs = random_inputs(graph, {{"a", groups}, {"n", n}});
    // Small whole numbers give empty boxes, equal boxes, and ratios that equal the threshold.
    std::minstd_rand random(n);
    for (int64_t i = 0; i < inputs[0].size(); ++i) {
      float* corner = inputs[0].data<float>() + i;
      *corner = i % 4 < 2 ? static_cast<float>(random() % 24)
                          : corner[-2] + static_cast<float>(random() % 12);
    }
    *inputs[2].data<float>() = 0.25F;
    *inputs[3].data<int64_t>() = limit;
    check_on(graph, inputs);
  }
}

TEST(DirectKernels, CompileForOldAndNewCards) {
  for (const int capability : {75, 90}) {
    const bool old = capability == 75;
    for (const std::string& text : {scatter_graph(old ? "u8" : "f64", ""),
                                    scatter_graph(old ? "u64" : "f32", "combine=true kind=max"),
                                    cumulate_graph(old ? "i64" : "f32", "sum"),
                                    top_k_graph(old ? "f64" : "f32", "n", old), kSuppress}) {
      const kernel::Program program = kernel::lower(ir::parse_graph(text), {});
      ASSERT_EQ(program.steps.size(), 1) << "it should read and write the caller's memory";
      const kernel::Problem& problem = program.steps[0].problem;
      const std::string source = cuda::generate(problem, problem.kind(), {capability}).text;
      EXPECT_TRUE(cuda::compile(source, capability).starts_with("\177ELF"));
    }
  }
}

}  // namespace
}  // namespace burnish::testing::backend_direct_cases
