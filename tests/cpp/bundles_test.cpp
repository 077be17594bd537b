// Independent pieces of work that share a launch on the GPU.
#include <gmock/gmock.h>

#include <algorithm>

#include "backend_suite.h"
#include "cuda/source.h"
#include "kernel/in_place.h"
#include "kernel/lower.h"

namespace burnish::testing::bundles_cases {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr kernel::Target kGpu{.vector_operands = true};

std::vector<std::string> kinds(const ir::Graph& graph, const kernel::Target& target = kGpu) {
  std::vector<std::string> result;
  for (const kernel::Step& step : kernel::lower(graph, target).steps)
    result.push_back(step.problem.kind());
  return result;
}

std::vector<std::string> kinds(const std::string& text) { return kinds(ir::parse_graph(text)); }

std::string shared_norm(const char* results) {
  return fmt::format(R"(
    x = input f16[2,n,24]
    g = constant f16[1,1,24]
    b = constant f16[1,1,24]
    h = constant f16[1,1,24]
    c = constant f16[1,1,24]
    w = constant f16[24,8]
    v = constant f16[24,16]
    normal = norm x axes=[2] epsilon=1e-5
    scaled = mul normal g
    first = add scaled b
    p = matmul first w
    other = mul normal h
    second = add other c
    q = matmul second v
    return p q {})",
                     results);
}

TEST(Bundles, TwoNormsOfOneInputAreOneKernel) {
  EXPECT_THAT(kinds(shared_norm("")), ElementsAre("reduce", "matmul", "matmul"));
}

TEST_P(Backends, TwoNormsOfOneInput) {
  check(shared_norm(""), {{"n", 5}});
  check_on_hardware(shared_norm("scaled"), {{"n", 1}});
}

/// Turns the first 16 of the 48 elements that begin at `start`.
std::string rotary(const char* name, int start) {
  return fmt::format(R"(
    {0}_all = slice heads start=[0,0,0,{1}] step=[1,1,1,1] shape=[n,2,1,16]
    {0}_low = slice heads start=[0,0,0,{1}] step=[1,1,1,1] shape=[n,2,1,8]
    {0}_high = slice heads start=[0,0,0,{2}] step=[1,1,1,1] shape=[n,2,1,8]
    {0}_rest = slice heads start=[0,0,0,{3}] step=[1,1,1,1] shape=[n,2,1,32]
    {0}_minus = neg {0}_high
    {0}_swapped = concat {0}_minus {0}_low axis=3
    {0}_even = mul {0}_all cosine
    {0}_odd = mul {0}_swapped sine
    {0}_turned = add {0}_even {0}_odd
    {0} = concat {0}_turned {0}_rest axis=3)",
                     name, start, start + 8, start + 16);
}

/// The caches are updated in place.
ir::Graph decoder_layer() {
  ir::Graph graph = ir::parse_graph(R"(
    keys = input f16[n,2,9,48]
    values = input f16[n,2,9,48]
    heads = input f16[n,2,1,144]
    cosine = input f16[n,1,1,16]
    sine = input f16[n,1,1,16]
    key_place = input i64[1]
    value_place = input i64[1])" + rotary("q", 0) +
                                    rotary("k", 48) + R"(
    v = slice heads start=[0,0,0,96] step=[1,1,1,1] shape=[n,2,1,48]
    new_keys = scatter keys key_place k axis=2
    new_values = scatter values value_place v axis=2
    y = attention q new_keys new_values scale=0.2
    return new_keys new_values y)");
  graph.outputs[0].overwrites = 0;
  graph.outputs[1].overwrites = 1;
  return graph;
}

TEST(Bundles, RotaryEmbeddingsAndCacheWritesAreOneKernelOfWholeVectors) {
  const kernel::Program program = kernel::lower(decoder_layer(), kGpu);
  ASSERT_THAT(kinds(decoder_layer()), ElementsAre("pointwise", "attention", "pointwise"));
  EXPECT_TRUE(kernel::is_in_place(program, 0) && kernel::is_in_place(program, 1));
  const cuda::Hardware card{86, 84, 99 * 1024};
  EXPECT_THAT(cuda::generate(program.steps[0].problem, "pointwise:v8t1", card).text,
              Not(HasSubstr("convert<f32>(static_cast<f16*>")));
  EXPECT_GT(kinds(decoder_layer(), {}).size(), 5);
}

TEST_P(Backends, RotaryEmbeddingsAndCacheWrites) {
  check_on(decoder_layer(), random_inputs(decoder_layer(), {{"n", 5}}));
}

constexpr const char* kOddPieces = R"(
  x = input f32[3,7]
  ids = input i64[5]
  one = input i32[]
  table = constant f16[11,3]
  turned = transpose x perm=[1,0]
  a = exp turned
  b = gather table ids axis=0
  c = neg one
  d = gather x ids axis=1
  return a b c d)";

TEST(Bundles, TinyKernelsOfAnyShapeShareALaunch) {
  EXPECT_THAT(kinds(kOddPieces), ElementsAre("pointwise"));
}

TEST_P(Backends, TinyKernelsOfOddShapes) { check(kOddPieces); }

TEST(Bundles, LargeOrUnevenKernelsStayApart) {
  for (const auto& [x, y] :
       {std::pair{"4096,1024", "4096,1024"}, {"n,8", "n,512"}, {"n,8", "m,8"}, {"n,7", "n,8"}}) {
    const std::string text = fmt::format(
        "x = input f32[{}]\n y = input f32[{}]\n a = exp x\n b = exp y\n return a b", x, y);
    EXPECT_THAT(kinds(text), ElementsAre("pointwise", "pointwise")) << text;
  }
}

/// The old state is read, and then overwritten twice.
ir::Graph read_then_overwritten() {
  ir::Graph graph = ir::parse_graph(R"(
    state = input f32[8,8]
    row = input f32[1,8]
    place = input i64[1]
    before = exp state
    once = scatter state place row axis=0
    minus = neg row
    twice = scatter once place minus axis=0
    turned = transpose before perm=[1,0]
    y = add before turned
    return twice y)");
  graph.outputs[0].overwrites = 0;
  return graph;
}

TEST_P(Backends, AStateIsReadAndThenOverwrittenTwice) {
  const std::vector<Tensor> inputs = random_inputs(read_then_overwritten(), {});
  *inputs[2].data<int64_t>() = 3;
  check_on(read_then_overwritten(), inputs);
}

TEST(Bundles, StepsThatTouchOneStateKeepTheirOrder) {
  const kernel::Program program = kernel::lower(read_then_overwritten(), kGpu);
  ASSERT_TRUE(kernel::is_in_place(program, 0));
  const auto is_state = [&](int id) {
    return program.buffers[id].role == kernel::Role::input && program.buffers[id].port == 0;
  };
  for (const kernel::Step& step : program.steps)
    EXPECT_LE(std::ranges::count_if(step.buffers, is_state), 1) << to_string(program);
}

}  // namespace
}  // namespace burnish::testing::bundles_cases
