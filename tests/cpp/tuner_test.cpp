#include <set>
#include <thread>

#include "builder/engine_file.h"
#include "builder/pipeline.h"
#include "builder/tuning_sizes.h"
#include "engine_harness.h"
#include "fake_backend.h"
#include "ir/text.h"
#include "runtime/session.h"

namespace burnish::engine_test::tuner_cases {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr std::string_view kOneLayer = "x = input f32[n,8]\ny = relu x\nreturn y";
constexpr std::string_view kThreeLayersOfTwoKinds = R"(
  a = input f32[n,8]
  b = input f32[n,8]
  c = input f32[n,8]
  x = relu a
  y = relu b
  z = exp c
  return x y z)";

class Tuner : public ::testing::Test {
 protected:
  std::shared_ptr<CompiledModel> tune(const builder::Tuning& known = {}) {
    backend = std::make_shared<FakeBackend>(tactics, hardware);
    load.log = [&](LogLevel level, const std::string& text) { logs[level].push_back(text); };
    return builder::compile(portable_graph(graph, build), known, backend, load, WeightPolicy::copy,
                            guidance);
  }

  static std::string winner(const std::shared_ptr<CompiledModel>& model) {
    return model->module.variants[0].segments[0].layers[0][0].tactic;
  }

  std::string_view graph = kOneLayer;
  std::vector<FakeTactic> tactics{{"own", 10}, {"fast", 5}};
  std::string hardware = "fake";
  BuildOptions build;
  LoadOptions load;
  builder::Guidance guidance;
  std::shared_ptr<FakeBackend> backend;
  std::map<LogLevel, std::vector<std::string>> logs;
  Scratch scratch;
};

TEST_F(Tuner, AnEarlierChoiceLosesOnlyToAClearWin) {
  tactics = {{"own", 10}, {"old", 5}, {"new", 6}};
  guidance.earlier = tune()->tuning;
  tactics = {{"own", 10}, {"new", 4.8}, {"old", 5}};
  EXPECT_EQ(winner(tune()), "old");
  tactics[1].microseconds = 4.7;
  EXPECT_EQ(winner(tune()), "new");
  tactics = {{"own", 10}, {.name = "old", .microseconds = 1, .wrong = true}};
  EXPECT_EQ(winner(tune()), "own");
}

TEST_F(Tuner, AnEarlierChoiceCompetesEvenIfTheSearchOrTheCacheWouldPassItOver) {
  guidance.earlier = tune()->tuning;
  build.optimization_level = 0;
  const builder::Guidance earlier = std::exchange(guidance, {});
  const builder::Tuning cache = tune()->tuning;
  guidance = earlier;
  EXPECT_EQ(winner(tune(cache)), "fast");
  EXPECT_THAT(backend->races, ElementsAre(ElementsAre("own", "fast")));
}

TEST_F(Tuner, AReplayTimesNothingAlsoWhenTheProblemsKeyHasChanged) {
  guidance = {tune()->tuning, false};
  tactics = {{"own", 1}, {"fast", 5}};
  for (const std::string_view text : {kOneLayer, {"x = input f32[n,8]\ny = exp x\nreturn y"}}) {
    graph = text;
    EXPECT_EQ(winner(tune()), "fast");
    EXPECT_THAT(backend->races, IsEmpty());
  }
  hardware = "another";
  EXPECT_EQ(winner(tune()), "own");
  EXPECT_THAT(logs[LogLevel::warning], Contains(HasSubstr("a choice for 0 of 1")));
}

TEST_F(Tuner, AForcedTacticWinsIfItIsRightAndIsPassedOverWhereItIsAbsent) {
  tactics.push_back({"slow", 50});
  build.layer_tactics = {{"*", "slow"}};
  const builder::Tuning stored = tune()->tuning;
  EXPECT_EQ(winner(tune(stored)), "slow");
  EXPECT_THAT(backend->races, IsEmpty());
  tactics.back().wrong = true;
  EXPECT_EQ(winner(tune()), "fast");
  EXPECT_THAT(logs[LogLevel::warning], Contains(HasSubstr("can take the tactic \"slow\"")));
  guidance.insists_on_tactics = true;
  EXPECT_THROW(tune(), InputError);
}

TEST_F(Tuner, RacesAreRepeatedOnRequest) {
  guidance.timing_repeats = 3;
  EXPECT_EQ(winner(tune()), "fast");
  EXPECT_EQ(backend->races.size(), 3);
}

TEST_F(Tuner, EachNumberOfStreamsHasRecordsOfItsOwn) {
  const builder::Tuning alone = tune()->tuning;
  EXPECT_EQ(backend->last_streams, 1);
  build.tune_streams = 4;
  tactics[1].microseconds = 20;
  const auto shared = tune(alone);
  EXPECT_EQ(backend->last_streams, 4);
  EXPECT_EQ(winner(shared), "own");
  build.tune_streams = 1;
  EXPECT_EQ(winner(tune(shared->tuning)), "fast");
  EXPECT_THAT(backend->races, IsEmpty());
}

TEST_F(Tuner, EachPartOfARangeGetsItsOwnChoiceAndNoShapeTunes) {
  backend = std::make_shared<FakeBackend>(
      std::vector<FakeTactic>{{.name = "light", .microseconds_per_element = 1}, {"heavy", 200}});
  backend->wants.tunes_across_ranges = true;
  builder::PortableModel portable = portable_graph(graph);
  portable.profiles = {{{{"n", 1}}, {{"n", 64}}, {{"n", 512}}}};
  runtime::Session session(builder::module_of(builder::compile(portable, {}, backend, {})));
  const std::pair before(backend->preparations.load(), backend->races.size());
  EXPECT_EQ(before.second, 6);  // At 1, 4, 16, 64, 181 and 512.

  const Tensor x(DType::float32, {512, 8});
  for (int64_t rows = 512; rows >= 1; --rows) {
    session.bind("x", {x.data(), x.dtype(), {rows, 8}});
    session.enqueue(nullptr);
    // 32 rows lie halfway, by ratio, between 16 and 64.
    EXPECT_EQ(backend->last_linked, rows < 32 ? "light" : "heavy") << rows;
  }
  EXPECT_EQ(std::pair(backend->preparations.load(), backend->races.size()), before);
}

TEST_F(Tuner, ABoundedRangeTakesItsMemoryOnce) {
  backend = std::make_shared<FakeBackend>(tactics);
  backend->wants.tunes_across_ranges = true;
  builder::PortableModel portable =
      portable_graph("x = input f32[n,8]\nw = constant f32[8,8]\ny = matmul x w\nreturn y");
  portable.profiles = {{{{"n", 1}}, {{"n", 64}}, {{"n", 512}}}};
  runtime::Session session(builder::module_of(builder::compile(portable, {}, backend, {})));
  const Tensor x(DType::float32, {512, 8});
  std::set<int> allocations;
  for (int64_t rows = 1; rows <= 512; ++rows) {
    session.bind("x", {x.data(), x.dtype(), {rows, 8}});
    session.enqueue(nullptr);
    allocations.insert(backend->allocations);
  }
  EXPECT_EQ(allocations.size(), 1);
}

TEST_F(Tuner, NothingIsTimedAtSizesThatTheModelWouldRefuse) {
  builder::PortableModel portable = portable_graph(R"(
    x = input f32[12]
    k = input i64[]
    r = read_size k symbol=_n0 typical=5
    m = reshape x shape=[_n0,2]
    y = relu m
    return y)");
  portable.graph.constraints.push_back(
      {ir::Constraint::Kind::equal, Dim::symbol("_n0", 0) * 2, 12});
  backend = std::make_shared<FakeBackend>(tactics);
  EXPECT_EQ(winner(builder::compile(portable, {}, backend, {})), "own");
  EXPECT_THAT(backend->races, IsEmpty());
}

TEST_F(Tuner, TheFastestRightCandidateWins) {
  tactics = {{"own", 10},
             {.name = "wrong", .wrong = true},
             {"fast", 5},
             {.name = "broken", .broken = true}};
  const auto model = tune();
  EXPECT_EQ(winner(model), "fast");
  EXPECT_THAT(backend->races, ElementsAre(ElementsAre("own", "wrong", "fast")));
  EXPECT_THAT(logs[LogLevel::debug], Contains(HasSubstr("wrong: rejected: its result is wrong")));
  EXPECT_THAT(logs[LogLevel::debug], Contains(HasSubstr("broken does not compile")));
  EXPECT_THAT(logs[LogLevel::debug], Contains("pointwise \"y\" (float32 32): fast: 5.00 us"));
  ASSERT_EQ(model->tuning.code.size(), 1);
  EXPECT_EQ(*model->tuning.code.begin()->second, "code of fast");
}

TEST_F(Tuner, AnEarlierCandidateWinsANearTie) {
  tactics = {{"own", 10}, {"likely", 9.85}, {"other", 9.7}};
  EXPECT_EQ(winner(tune()), "likely");
}

TEST_F(Tuner, FailsWhenNoCandidateWorks) {
  tactics = {{.name = "own", .broken = true}};
  EXPECT_THROW(tune(), DeviceError);
  tactics = {{.name = "own", .wrong = true}, {.name = "other", .wrong = true}};
  EXPECT_THROW(tune(), DeviceError);
}

TEST_F(Tuner, KeepsToTheWorkspaceLimit) {
  tactics = {{"own", 10}, {"greedy", 1, 1001}};
  build.workspace_limit = 1000;
  EXPECT_EQ(winner(tune()), "own");
  EXPECT_THAT(backend->races, IsEmpty());
  build.workspace_limit = 1001;
  EXPECT_EQ(winner(tune()), "greedy");
}

TEST_F(Tuner, AFirstCandidateOverTheLimitStillChecksTheOthers) {
  tactics = {{"own", 1, 1001}, {"lean", 10}};
  build.workspace_limit = 1000;
  EXPECT_EQ(winner(tune()), "lean");
  EXPECT_THAT(backend->races, ElementsAre(ElementsAre("own", "lean")));
  EXPECT_THAT(logs[LogLevel::warning], IsEmpty());
  tactics.pop_back();
  EXPECT_EQ(winner(tune()), "own");
  EXPECT_THAT(logs[LogLevel::warning], ElementsAre(HasSubstr("workspace limit")));
}

TEST_F(Tuner, EqualLayersAreTunedOnce) {
  graph = kThreeLayersOfTwoKinds;
  EXPECT_EQ(tune()->module.variants[0].segments[0].layers.size(), 3);
  EXPECT_EQ(backend->races.size(), 2);
}

TEST_F(Tuner, ARecordSavesTimingAndCompiling) {
  const auto model = tune(tune()->tuning);
  EXPECT_EQ(winner(model), "fast");
  EXPECT_THAT(backend->races, IsEmpty());
  EXPECT_EQ(model->stats.kernels_compiled, 0);
}

TEST_F(Tuner, ARecordThatNoLongerPreparesIsRetuned) {
  const builder::Tuning known = tune()->tuning;
  tactics = {{"own", 10}, {"new", 2}};
  EXPECT_EQ(winner(tune(known)), "new");
}

TEST_F(Tuner, ARecordFromAnotherSearchIsNotTrusted) {
  build.optimization_level = 0;
  const auto guessed = tune();
  EXPECT_EQ(winner(guessed), "own");
  EXPECT_THAT(backend->races, IsEmpty());
  build.optimization_level = 3;
  tactics[1].workspace = 100;
  const auto tuned = tune(guessed->tuning);
  EXPECT_EQ(winner(tuned), "fast");

  build.workspace_limit = 99;
  EXPECT_EQ(winner(tune(tuned->tuning)), "own");
  build = {.disabled_libraries = {"cudnn"}};
  EXPECT_GT(tune(tuned->tuning)->stats.tactics_timed, 0);
}

TEST_F(Tuner, NeverGuessesAndRecordsNothing) {
  load.tune = TunePolicy::never;
  const auto model = tune();
  EXPECT_EQ(winner(model), "own");
  EXPECT_THAT(backend->races, IsEmpty());
  EXPECT_THAT(model->tuning.records, IsEmpty());
}

TEST_F(Tuner, ErrorRefusesOnlyWhatWouldBeTimed) {
  const builder::Tuning known = tune()->tuning;
  load.tune = TunePolicy::error;
  EXPECT_EQ(winner(tune(known)), "fast");
  hardware = "other";
  EXPECT_THAT(refusal([&] { tune(known); }), HasSubstr("no tuning for other"));
  tactics.pop_back();
  EXPECT_EQ(winner(tune(known)), "own");
}

TEST_F(Tuner, AnEngineFileKeepsEveryDevicesRecords) {
  const auto reloaded = [&](const std::shared_ptr<CompiledModel>& model) {
    builder::write_engine_file(scratch / "engine", model->portable, model->tuning);
    return builder::read_engine_file(scratch / "engine").tuning;
  };
  builder::Tuning known = reloaded(tune());
  hardware = "other";
  known = reloaded(tune(known));
  EXPECT_EQ(backend->races.size(), 1);
  for (const char* name : {"fake", "other"}) {
    hardware = name;
    const BuildStats stats = tune(known)->stats;
    EXPECT_EQ(stats.tactics_timed + stats.kernels_compiled, 0) << name;
  }
}

TEST_F(Tuner, TheTimingCacheGathersBuilds) {
  load.timing_cache = scratch / "cache";
  tune();
  graph = "x = input f32[n,8]\ny = tanh x\nreturn y";
  EXPECT_EQ(tune()->tuning.records.size(), 1);
  graph = kOneLayer;
  const auto model = tune();
  EXPECT_EQ(winner(model), "fast");
  EXPECT_EQ(model->stats.tactics_timed + model->stats.kernels_compiled, 0);
  EXPECT_THAT(logs[LogLevel::warning], IsEmpty());
}

TEST_F(Tuner, ADamagedTimingCacheIsReplaced) {
  load.timing_cache = scratch / "cache";
  tune();
  write_file(load.timing_cache, read_file(load.timing_cache).substr(0, 100));
  EXPECT_GT(tune()->stats.tactics_timed, 0);
  EXPECT_EQ(tune()->stats.tactics_timed, 0);
  EXPECT_THAT(logs[LogLevel::warning], ElementsAre(HasSubstr("truncated")));
}

TEST_F(Tuner, AFileThatIsNoTimingCacheIsLeftAlone) {
  load.timing_cache = scratch / "notes";
  write_file(load.timing_cache, "precious");
  tune();
  EXPECT_EQ(read_file(load.timing_cache), "precious");
  EXPECT_THAT(logs[LogLevel::warning], ElementsAre(HasSubstr("not a Burnish timing cache")));
}

TEST_F(Tuner, AnInterruptedBuildKeepsWhatItTuned) {
  struct Stop {};
  graph = kThreeLayersOfTwoKinds;
  load.timing_cache = scratch / "cache";
  load.progress = [caller = std::this_thread::get_id()](const Progress& progress) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    if (progress.phase == "tuning") throw Stop{};
  };
  EXPECT_THROW(tune(), Stop);
  load.progress = {};
  tune();
  EXPECT_EQ(backend->races.size(), 1);
}

TEST(TuningSizes, DefaultsMoveToWhereTheModelAcceptsThem) {
  using Kind = ir::Constraint::Kind;
  const Dim a = Dim::symbol("a");
  const Dim b = Dim::symbol("b");
  const auto settled = [](std::vector<ir::Constraint> constraints) {
    const ops::Signature signature{.profiles = {{{{"a", 0}, {"b", 0}},
                                                 {{"a", 128}, {"b", 128}},
                                                 {{"a", kUnbounded}, {"b", kUnbounded}}}},
                                   .defaulted = {"a", "b"}};
    return builder::settle_profiles({.constraints = std::move(constraints)}, signature, {})[0].opt;
  };
  EXPECT_EQ(settled({{Kind::at_most, a, 77}}), (Sizes{{"a", 77}, {"b", 128}}));
  EXPECT_EQ(settled({{Kind::at_most, a, 77}, {Kind::equal, a, b}}), (Sizes{{"a", 77}, {"b", 77}}));
  EXPECT_EQ(settled({{Kind::equal, (a / 16) * (b / 16), 196}}), (Sizes{{"a", 224}, {"b", 224}}));
  EXPECT_THAT(refusal([&] { settled({{Kind::equal, a * 2, 7, "odd"}}); }),
              HasSubstr("node \"odd\" needs 2*a == 7"));
}

}  // namespace
}  // namespace burnish::engine_test::tuner_cases
