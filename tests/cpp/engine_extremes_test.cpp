// Numbers at the ends of int64. They are here, and not in Python, so that UBSan sees them.
#include <limits>

#include "core/tensor.h"
#include "engine_harness.h"

namespace burnish::engine_test::extremes {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Limits = std::numeric_limits<int64_t>;

Engine build_untuned(const Network& network) {
  return build(network, {.device = "cpu", .optimization_level = 0});
}

TEST(Extremes, AConstantIndexOutOfRangeIsRefused) {
  const auto picker = [](int64_t index) {
    Network network(19);
    const auto x = network.add_input("x", DType::int64, {4});
    const auto indices = network.add_constant(integer_tensor({1}, {index}));
    network.add_output("y", network.add_node("Gather", {x, indices}, {}, "pick"));
    return build_untuned(network);
  };
  for (const int64_t index : Shape{Limits::min(), -5, 4, Limits::max()}) {
    EXPECT_THAT(refusal([&] { picker(index); }), HasSubstr("node \"pick\"")) << index;
  }
  const Tensor x = integer_tensor({4}, {10, 11, 12, 13});
  EXPECT_THAT(to_integers(picker(-4).run({{"x", x.view()}}).at("y")), ElementsAre(10));
  EXPECT_THAT(to_integers(picker(3).run({{"x", x.view()}}).at("y")), ElementsAre(13));
}

TEST(Extremes, ScalingAnEmptyAxisUpIsRefused) {
  Network network(19);
  const auto x = network.add_input("x", DType::float32, {1, 1, 0, 4});
  const auto sizes = network.add_input("sizes", DType::int64, {2});
  network.add_output(
      "y", network.add_node("Resize", {x, {}, {}, sizes},
                            {{"axes", Shape{2, 3}}, {"keep_aspect_ratio_policy", "not_smaller"}}));
  const Engine engine = build_untuned(network);
  const Tensor wanted = integer_tensor({2}, {1, 3});
  EXPECT_THAT(
      refusal([&] {
        engine.run({{"x", {nullptr, DType::float32, {1, 1, 0, 4}}}, {"sizes", wanted.view()}});
      }),
      HasSubstr("more elements than any memory holds"));
}

}  // namespace
}  // namespace burnish::engine_test::extremes
