#include <algorithm>
#include <numeric>

#include "analysis/benchmark.h"
#include "analysis/verdict.h"
#include "api/access.h"
#include "builder/device_choice.h"
#include "builder/pipeline.h"
#include "builder/sections.h"
#include "core/tensor.h"
#include "engine_harness.h"
#include "ir/text.h"
#include "runtime/shape_binding.h"

namespace burnish::engine_test::engine_cases {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

Profile batches(int64_t low, int64_t opt, int64_t high) {
  return {{"image", {{low, 3, 8, 8}, {opt, 3, 8, 8}, {high, 3, 8, 8}}}};
}

class Building : public OnEachDevice {};
INSTANTIATE_TEST_SUITE_P(, Building, each_device(), device_name);

TEST_P(Building, TheFirstProfileThatFitsRuns) {
  const Scratch scratch;
  build_stored({.device = GetParam(),
                .profiles = {batches(2, 2, 2), batches(1, 3, 4), batches(8, 8, 9)},
                .optimization_level = 0})
      .save(scratch / "engine");
  const Engine engine = Engine::load(scratch / "engine", {.device = GetParam()});
  ASSERT_EQ(engine.profiles().size(), 3);
  EXPECT_EQ(engine.profiles()[1].at("tokens").max, (Shape{4, 16}));
  const runtime::Module& module = ApiAccess::model(engine)->module;
  for (const auto& [batch, variant] : {std::pair{2, 0}, {1, 1}, {4, 1}, {9, 2}}) {
    EXPECT_EQ(runtime::bind_sizes(module, {{batch, 3, 8, 8}, {batch, 16}}).variant, variant);
    expect_stored_results(engine, batch);
  }
  EXPECT_EQ(refusal([&] { expect_stored_results(engine, 12); }),
            "input \"image\" is 12x3x8x8, outside the engine's ranges 2x3x8x8..2x3x8x8, "
            "1x3x8x8..4x3x8x8, 8x3x8x8..9x3x8x8\n"
            "  rebuild with --shape image=8x3x8x8:8x3x8x8:12x3x8x8");
  EXPECT_THAT(refusal([&] { engine.layers(3); }), HasSubstr("no profile 3"));
}

TEST_P(Building, ProfilesShareTheirWeights) {
  const auto weight_bytes = [&](std::vector<Profile> profiles) {
    return build_stored(
               {.device = GetParam(), .profiles = std::move(profiles), .optimization_level = 0})
        .stats()
        .weight_bytes;
  };
  const size_t one = weight_bytes({batches(1, 2, 4)});
  EXPECT_GT(one, 0);
  EXPECT_LE(weight_bytes({batches(1, 2, 2), batches(2, 2, 4)}), one);
}

TEST_P(Building, AnEmptyBatchRuns) {
  const Engine engine =
      build_stored({.device = GetParam(), .profiles = {batches(0, 2, 4)}, .optimization_level = 0});
  const Tensors outputs = engine.run({{"image", {nullptr, DType::float32, {0, 3, 8, 8}}},
                                      {"tokens", {nullptr, DType::int64, {0, 16}}}});
  EXPECT_EQ(outputs.at("scores").shape(), (Shape{0, 16, 5}));
  expect_stored_results(engine, 3);
}

TEST_P(Building, ABenchmarkSplitsTheLatency) {
  const Engine engine = build_stored({.device = GetParam(), .optimization_level = 0});
  for (const bool transfers : {true, false}) {
    const BenchmarkResult result = benchmark(engine, {.shapes = {{"tokens", {5, 16}}},
                                                      .warmup_seconds = 0,
                                                      .seconds = 0,
                                                      .iterations = 70,
                                                      .transfers = transfers});
    EXPECT_EQ(result.iterations, 70);
    EXPECT_EQ(result.shapes.at("image"), (Shape{5, 3, 8, 8}));
    EXPECT_GT(result.compute.min, 0);
    EXPECT_GT(result.throughput, 0);
    EXPECT_EQ(result.host_to_device.max > 0, transfers && GetParam() == "cuda");
    EXPECT_NEAR(result.latency.mean,
                result.host_to_device.mean + result.compute.mean + result.device_to_host.mean,
                1e-9);
  }
  EXPECT_THAT(refusal([&] { benchmark(engine, {.shapes = {{"picture", {1}}}}); }),
              HasSubstr("no input \"picture\""));
  EXPECT_THAT(refusal([&] { benchmark(engine, {.shapes = {{"image", {1}}}}); }), HasSubstr("rank"));
  EXPECT_THAT(refusal([&] { benchmark(engine, {.seconds = -1}); }), HasSubstr("-1 seconds"));
}

TEST(Build, SaysWhatItAssumed) {
  std::vector<std::string> lines;
  const Engine engine =
      build_stored({.optimization_level = 0,
                    .log = [&](LogLevel, const std::string& text) { lines.push_back(text); }});
  EXPECT_EQ(engine.device(), available_devices().size() > 1 ? Device::cuda() : Device::cpu());
  EXPECT_THAT(lines, Contains(HasSubstr("\"auto\" is " + to_string(engine.device()))));
  EXPECT_THAT(lines, Contains(HasSubstr("default batch=1")));
  EXPECT_EQ(engine.outputs()[0].shape, (Shape{-1, 16, 5}));
  EXPECT_THAT(engine.inputs()[1].axes, ElementsAre("batch", "16"));
  EXPECT_EQ(engine.profiles()[0].at("tokens").max, (Shape{kUnbounded, 16}));
}

TEST(Build, BadOptionsAreNamed) {
  const auto refused = [](const BuildOptions& options) {
    return refusal([&] { build_stored(options); });
  };
  for (const char* device : {"gpu", "cuda:", "cuda:-1", "cuda:1x", ""}) {
    EXPECT_THAT(refused({.device = device}), HasSubstr("is not a device"));
  }
  EXPECT_THAT(refused({.threads = -1}), HasSubstr("thread count"));
  EXPECT_THAT(refused({.optimization_level = 6}), HasSubstr("0 to 5"));
  EXPECT_THAT(refused({.disabled_libraries = {"mkl"}}), HasSubstr("\"mkl\""));
  const Scratch scratch;
  EXPECT_THAT(refused({.timing_cache = scratch / "absent/cache"}), HasSubstr("does not exist"));
  EXPECT_THAT(refused({.profiles = {batches(4, 2, 8)}}), HasSubstr("stored.onnx: input \"image\""));
  EXPECT_THROW(build_stored({.device = "cuda:99"}), DeviceError);
}

TEST(Build, ConstraintsSurviveTheFileAndAreCheckedAtEachRun) {
  ir::Graph graph = ir::parse_graph("x = input f32[n]\ny = relu x\nreturn y");
  graph.constraints.push_back({ir::Constraint::Kind::at_most, Dim::symbol("n"), 77, "/positions"});
  const Scratch scratch;
  const ops::SizeProfile profile{{{"n", 1}}, {{"n", 4}}, {{"n", kUnbounded}}};
  ApiAccess::engine(builder::compile(builder::make_portable(graph, {profile}, {}), {},
                                     builder::open_device("cpu", 1, {}), {}))
      .save(scratch / "engine");
  const Engine engine = Engine::load(scratch / "engine", {.device = "cpu"});
  const auto run = [&](int64_t size) {
    return refusal([&] { engine.run({{"x", random_tensor(DType::float32, {size}).view()}}); });
  };
  EXPECT_EQ(run(77), "(accepted)");
  EXPECT_THAT(run(78), HasSubstr("\"x\" is 78\n  node \"/positions\" needs n <= 77"));
}

TEST(Benchmark, PercentilesAreByNearestRank) {
  std::vector<double> samples(200);
  std::iota(samples.rbegin(), samples.rend(), 1);
  const Distribution d = analysis::summarize(samples);
  EXPECT_THAT((std::array{d.min, d.mean, d.median, d.p90, d.p95, d.p99, d.max}),
              ElementsAre(1, 100.5, 100.5, 180, 190, 198, 200));
  EXPECT_EQ(analysis::summarize({7}).p99, 7);
}

TEST(Benchmark, WarnsOfInstabilityAndOfWhatBoundsTheResult) {
  const auto warnings = [](double enqueue, double transfer, const auto& compute,
                           const BenchmarkOptions& options = {}) {
    BenchmarkResult result{.enqueue = {.median = enqueue},
                           .host_to_device = {.median = transfer},
                           .compute = {.median = 10},
                           .streams = options.streams};
    for (int run = 0; run < 30; ++run) result.runs.push_back({.compute_end = compute(run)});
    return analysis::warnings_of(result, true, options, {});
  };
  const auto steady = [](int run) { return run == 7 ? 30.0 : 10.0; };
  EXPECT_THAT(warnings(7, 9, steady), ElementsAre());
  EXPECT_THAT(warnings(9, 0, steady, {.cuda_graph = false}),
              ElementsAre(HasSubstr("use a CUDA graph")));
  EXPECT_THAT(warnings(3, 0, steady, {.streams = 4}), ElementsAre(HasSubstr("bound by enqueue")));
  EXPECT_THAT(warnings(1, 65, steady), ElementsAre(HasSubstr("bound by transfers")));
  EXPECT_THAT(warnings(1, 0, [](int run) { return 9.5 + run / 30.0; }),
              ElementsAre(HasSubstr("moved from")));
  EXPECT_THAT(warnings(1, 0, [](int run) { return 9.5 + run % 2; }),
              ElementsAre(HasSubstr("middle half")));
}

TEST(Diff, TheNoiseOfPairedRoundsIgnoresAnOutlierAndShrinksWithTheirNumber) {
  std::vector<double> ratios{0.99, 1, 1, 1.01, 0.99, 1.01, 3, 0.98, 1.02};
  const double noise = analysis::paired_noise_percent(ratios);
  EXPECT_NEAR(noise, 4 * 1.2533 * 1.4826 / 3, 1e-6);
  for (int i = 0; i < 27; ++i) ratios.push_back(ratios[i]);
  EXPECT_NEAR(analysis::paired_noise_percent(ratios), noise / 2, 1e-6);
}

TEST(Network, ASavedModelsBooleansAreZeroOrOne) {
  const Scratch scratch;
  std::string bytes("\0\x09\xFF\0\x02\x01", 6);
  Network network(18);
  const auto mask = network.add_constant(Tensor(DType::boolean, {6}, bytes.data(), nullptr));
  network.add_output("y", network.add_node("Not", {mask}));
  network.save(scratch / "m.onnx");
  EXPECT_NE(read_file(scratch / "m.onnx").find(std::string("\0\1\1\0\1\1", 6)), std::string::npos);
}

TEST(Network, ASavedModelBuildsTheSameEngine) {
  const Scratch scratch;
  int count = 0;
  for (const auto& folder : std::filesystem::directory_iterator(BURNISH_TEST_DATA "/cases")) {
    const Network network = Network::from_onnx(folder.path() / "model.onnx");
    network.save(scratch / "copy.onnx");
    const BuildOptions options{.device = "cpu", .timing_cache = scratch / "timings"};
    build(network, options).save(scratch / "a.engine");
    build(Network::from_onnx(scratch / "copy.onnx"), options).save(scratch / "b.engine");
    EXPECT_TRUE(read_file(scratch / "a.engine") == read_file(scratch / "b.engine")) << folder;
    ++count;
  }
  EXPECT_GT(count, 10);
}

TEST(RandomTensor, IsSeededAndInRange) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    const Tensor values = random_tensor(dtype, {20000}, 1).converted(DType::float32);
    const auto [low, high] = std::ranges::minmax(std::span(values.data<float>(), 20000));
    EXPECT_TRUE(low >= -1 && low < -0.99 && high > 0.99 && high < 1) << low << " " << high;
    EXPECT_EQ(relative_error(random_tensor(dtype, {20000}, 1), values), 0);
    EXPECT_GT(relative_error(random_tensor(dtype, {20000}, 2), values), 1);
  }
  EXPECT_THAT(to_integers(random_tensor(DType::int64, {2})), ElementsAre(1, 1));
}

TEST(TensorFile, WritesWhatNumPyWrote) {
  const Scratch scratch;
  save_tensor(scratch / "copy.npy", load_tensor(stored_path("_tokens.npy")));
  EXPECT_TRUE(read_file(scratch / "copy.npy") == read_file(stored_path("_tokens.npy")));
  const Tensor half = random_tensor(DType::bfloat16, {3, 2});
  save_tensor(scratch / "half.npy", half);
  EXPECT_EQ(load_tensor(scratch / "half.npy").dtype(), DType::float32);
  EXPECT_EQ(relative_error(load_tensor(scratch / "half.npy"), half), 0);
  write_file(scratch / "text.npy", "1, 2, 3");
  EXPECT_THAT(refusal([&] { load_tensor(scratch / "text.npy"); }), HasSubstr("text.npy: "));
}

}  // namespace
}  // namespace burnish::engine_test::engine_cases
