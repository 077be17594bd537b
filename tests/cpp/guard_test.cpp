#include <algorithm>
#include <cmath>
#include <random>

#include "engine_harness.h"

namespace burnish::engine_test::guard_cases {
namespace {

constexpr std::int64_t kWidth = 64;
constexpr size_t kLayers = 12;

Tensor normal(std::int64_t rows, float deviation, size_t seed) {
  const Tensor tensor(DType::float32, {rows, kWidth});
  std::mt19937 random(seed);
  std::normal_distribution<float> values(0, deviation);
  std::generate_n(tensor.data<float>(), tensor.size(), [&] { return values(random); });
  return tensor;
}

/// Guards a chain of products, whose tuned engines score `once_tuned` of what untuned ones do.
Optimized guarded(double max_drop, const std::function<double(double)>& once_tuned) {
  Network network(22);
  Network::Value x = network.add_input("x", DType::float32, {32, kWidth});
  for (size_t i = 0; i < kLayers; ++i) {
    const Network::Value weight = network.add_constant(normal(kWidth, 0.125F, i));
    x = network.add_node("MatMul", {network.add_node("Tanh", {x}), weight});
  }
  network.add_output("y", x);

  bool is_tuned = false;
  OptimizeOptions options{.max_drop = max_drop};
  options.build.device = "cpu";
  options.build.precision = Precision::fp32;
  options.build.quantize = Quantization::int8;
  options.build.optimization_level = 0;
  options.build.progress = [&](const Progress& progress) {
    is_tuned = !progress.phase.starts_with("trying");
  };
  options.metric = [&](const Tensors& outputs, const Tensors& reference) {
    const double error = named_metric("relative_error")(outputs, reference);
    return is_tuned ? once_tuned(error) : error;
  };
  const auto read = [](size_t i) { return Sample{.inputs = {{"x", normal(32, 1, 100 + i)}}}; };
  return optimize(network, {4, read}, options);
}

double unguarded_drop() { return guarded(10, std::identity{}).trials.back().drop; }

TEST(Guard, LiftsMoreIfTheTunedEngineIsOverTheLimit) {
  const double limit = 0.8 * unguarded_drop();
  const size_t enough_untuned = guarded(limit, std::identity{}).engine.lifted_layers().size();
  const Optimized result = guarded(limit, [](double error) { return 1.5 * error; });

  ASSERT_EQ(result.trials.size(), 2);
  ASSERT_EQ(result.chosen, 1);
  EXPECT_LE(result.trials[1].drop, limit);
  EXPECT_GT(result.engine.lifted_layers().size(), enough_untuned);
  EXPECT_EQ(result.engine.lifted_layers().size(), result.trials[1].lifted_layers.size());
}

TEST(Guard, GivesUpIfNoTunedEngineMeetsTheLimit) {
  const double limit = 2 * unguarded_drop();
  for (const double drop : {1.01 * limit, double{NAN}}) {
    const Optimized result = guarded(limit, [&](double) { return drop; });

    ASSERT_EQ(result.trials.size(), 2);
    EXPECT_EQ(result.chosen, 0);
    EXPECT_EQ(result.engine.quantization(), Quantization::none);
    EXPECT_THAT(result.trials[1].obstacle, ::testing::HasSubstr("over the limit once it is tuned"));
  }
}

}  // namespace
}  // namespace burnish::engine_test::guard_cases
