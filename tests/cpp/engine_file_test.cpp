#include "builder/engine_file.h"

#include <sys/resource.h>

#include <csignal>

#include "builder/container.h"
#include "builder/sections.h"
#include "core/file_kind.h"
#include "core/tensor.h"
#include "engine_harness.h"
#include "ir/text.h"

namespace burnish::engine_test::engine_file_cases {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Not;

class SavedEngine : public OnEachDevice {
 protected:
  Scratch scratch;
};
INSTANTIATE_TEST_SUITE_P(, SavedEngine, each_device(), device_name);

TEST_P(SavedEngine, TheStoredOneMatchesOnnxRuntime) {
  const Engine engine = Engine::load(stored_path(".engine"), {.device = GetParam()});
  for (const int batch : {3, 1, 7}) expect_stored_results(engine, batch);
  for (const char* kind : {"conv", "matmul", "attention", "reduce"}) {
    EXPECT_THAT(engine.layers(), Contains(Field(&LayerInfo::kind, kind)));
  }
}

TEST_P(SavedEngine, LoadsOnItsDeviceWithoutTimingOrCompiling) {
  for (const Precision precision : {Precision::model, Precision::fp16}) {
    const Engine built = build_stored({.device = GetParam(), .precision = precision});
    built.save(scratch / "engine");
    const Engine loaded =
        Engine::load(scratch / "engine", {.device = GetParam(), .tune = TunePolicy::error});
    EXPECT_EQ(loaded.stats().tactics_timed, 0);
    EXPECT_EQ(loaded.stats().kernels_compiled, 0);
    const Tensors inputs = stored_inputs(3);
    EXPECT_EQ(relative_error(loaded.run(views(inputs)).at("scores"),
                             built.run(views(inputs)).at("scores")),
              0);
    expect_stored_results(loaded, 3, precision == Precision::fp16 ? 5e-3 : 1e-5);
    loaded.save(scratch / "again");
    EXPECT_TRUE(read_file(scratch / "again") == read_file(scratch / "engine"));
  }
}

TEST_P(SavedEngine, MovesToAndFromTheCpu) {
  build_stored({.device = GetParam()}).save(scratch / "engine");
  const Engine on_cpu = Engine::load(scratch / "engine", {.device = "cpu"});
  expect_stored_results(on_cpu, 2);
  on_cpu.save(scratch / "engine");
  expect_stored_results(on_cpu, 3);
  const BuildStats back = Engine::load(scratch / "engine", {.device = GetParam()}).stats();
  EXPECT_EQ(back.tactics_timed + back.kernels_compiled, 0);

  build_stored({.device = "cpu"}).save(scratch / "engine");
  expect_stored_results(Engine::load(scratch / "engine", {.device = GetParam()}), 2);
}

TEST_P(SavedEngine, ATimingCacheMakesBuildsIdentical) {
  const BuildOptions options{.device = GetParam(), .timing_cache = scratch / "cache"};
  build_stored(options).save(scratch / "first");
  const Engine second = build_stored(options);
  EXPECT_EQ(second.stats().tactics_timed + second.stats().kernels_compiled, 0);
  second.save(scratch / "second");
  EXPECT_TRUE(read_file(scratch / "first") == read_file(scratch / "second"));
}

class EngineFile : public ::testing::Test {
 protected:
  std::string refusal_of(std::string_view bytes) const {
    std::filesystem::remove(path);
    write_file(path, bytes);
    return refusal([&] { builder::read_engine_file(path); });
  }

  Scratch scratch;
  std::filesystem::path path = scratch / "model.engine";
  std::string intact = read_file(stored_path(".engine"));
};

TEST_F(EngineFile, KeepsTheGraphAndLargeWeights) {
  constexpr std::string_view kText = R"(
    x = input f32[n,100]
    w = constant f32[100,100]
    a = matmul x w
    b = matmul a w
    y = slice b start=[n/2,0] step=[1,2] shape=[n-n/2,50]
    return y)";
  builder::write_engine_file(path, portable_graph(kText), {});
  const ir::Graph read = builder::read_engine_file(path).model.graph;
  const ir::Graph original = ir::parse_graph(kText);
  EXPECT_EQ(ir::to_string(read), ir::to_string(original));
  EXPECT_EQ(read.source_names.all(), original.source_names.all());
  const Tensor weight = read[1].as<ir::Constant>()->weight->load();
  EXPECT_EQ(relative_error(weight, original[1].as<ir::Constant>()->weight->load()), 0);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(weight.data()) % 64, 0);
  EXPECT_LT(std::filesystem::file_size(path), 2 * weight.bytes());
}

TEST_F(EngineFile, EveryTruncationIsNamed) {
  for (size_t size = 1; size < intact.size(); size += size < 100 ? 1 : 13) {
    ASSERT_THAT(refusal_of(intact.substr(0, size)),
                AllOf(HasSubstr("model.engine"), HasSubstr("truncated")))
        << size;
  }
  EXPECT_THAT(refusal_of(intact + "x"), HasSubstr("damaged"));
}

TEST_F(EngineFile, AFlippedBitInAnyByteIsFound) {
  ASSERT_EQ(refusal_of(intact), "(accepted)");
  for (size_t at = 0; at < intact.size(); ++at) {
    std::string bytes = intact;
    bytes[at] = static_cast<char>(bytes[at] ^ (1 << (at % 8)));
    ASSERT_THAT(refusal([&] { builder::Container{bytes}; }), Not("(accepted)")) << at;
  }
}

TEST_F(EngineFile, MalformedMetadataBehindATrueChecksumIsAnError) {
  const std::string model = builder::read_engine_file(stored_path(".engine")).model.encoded;
  const auto zeros = [](size_t /*index*/, DType dtype, const Shape& shape) {
    if (element_count(shape) > 1000) throw InputError("no such weight");
    return ir::resident_weight(filled(dtype, shape, {}));
  };
  size_t refused = 0;
  for (size_t at = 0; at < model.size(); ++at) {
    std::string bytes = model;
    bytes[at] = static_cast<char>(bytes[at] ^ (1 << (at % 8)));
    refused += refusal([&] { builder::decode_model(bytes, zeros); }) == "(accepted)" ? 0 : 1;
  }
  EXPECT_GT(refused, model.size() / 2);
}

TEST_F(EngineFile, OtherFilesAreNamed) {
  EXPECT_THAT(refusal([&] { Engine::load(path); }), HasSubstr("No such file"));
  EXPECT_THAT(refusal_of(""), HasSubstr("empty"));
  EXPECT_THAT(refusal_of(read_file(stored_path(".onnx"))), HasSubstr("looks like an ONNX model"));
  EXPECT_THAT(refusal_of("ftrt and so on"), HasSubstr("TensorRT plan"));
  EXPECT_THAT(refusal_of(kTimingCacheMagic), HasSubstr("timing cache"));
  EXPECT_FALSE(is_engine_file(path));
  EXPECT_TRUE(is_engine_file(stored_path(".engine")));
  intact[kEngineMagic.size()] = builder::kFormatVersion + 1;
  EXPECT_THAT(refusal_of(intact), HasSubstr("upgrade Burnish"));
}

TEST_F(EngineFile, AFailedSaveLeavesTheOldFile) {
  const Engine engine = Engine::load(stored_path(".engine"), {.device = "cpu"});
  write_file(path, "old");
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit tight{intact.size() / 2, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &tight), 0);
  const std::string message = refusal([&] { engine.save(path); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(message, HasSubstr("cannot write"));
  EXPECT_EQ(read_file(path), "old");
  EXPECT_THAT(scratch.names(), ElementsAre("model.engine"));
}

TEST_F(EngineFile, ARewrittenSourceIsNotSaved) {
  write_file(scratch / "model.onnx", read_file(stored_path(".onnx")));
  const Engine engine = build(Network::from_onnx(scratch / "model.onnx"), {.device = "cpu"});
  write_file(scratch / "model.onnx", "something else");
  EXPECT_THAT(refusal([&] { engine.save(path); }), HasSubstr("rewritten"));
  EXPECT_THAT(scratch.names(), ElementsAre("model.onnx"));
  expect_stored_results(engine, 3);
}

}  // namespace
}  // namespace burnish::engine_test::engine_file_cases
