// Which steps of a segment run at a shape.
#include "builder/pipeline.h"
#include "core/tensor.h"
#include "cuda_emulator.h"
#include "engine_harness.h"
#include "kernel/merge_steps.h"
#include "runtime/session.h"

namespace burnish::engine_test::schedule_cases {
namespace {

TEST(Schedule, AStepRunsIfAnyOfItsResultsHasElements) {
  const builder::PortableModel portable = portable_graph(R"(
    x = input f32[4,8]
    k = input i64[]
    r = read_size k symbol=_n0 typical=4
    rows = slice x start=[0,0] step=[1,1] shape=[_n0,8]
    top = reduce rows kind=max axes=[0]
    below = sub rows top
    total = reduce below kind=sum axes=[0]
    shares = div below total
    y = exp top
    return shares y)",
                                                         {.optimization_level = 0});
  const auto model = builder::compile(portable, {}, testing::create_emulated_cuda(), {});
  const kernel::Program& program = model->module.variants[0].segments.back().program;
  ASSERT_EQ(kernel::written_slots(program.steps[0].problem).size(), 2);

  runtime::Session session(builder::module_of(model));
  const Tensor x = filled(DType::float32, {4, 8}, {});
  const Tensor y(DType::float32, {1, 8});
  session.bind("x", x.view());
  session.bind("y", y.view());
  for (const auto& [rows, expected] : {std::pair{4, 1.0F}, {0, 0.0F}}) {
    const Tensor k = integer_tensor({}, {rows});
    session.bind("k", k.view());
    session.enqueue(nullptr);
    EXPECT_THAT(std::vector(y.data<float>(), y.data<float>() + 8), ::testing::Each(expected));
  }
}

}  // namespace
}  // namespace burnish::engine_test::schedule_cases
