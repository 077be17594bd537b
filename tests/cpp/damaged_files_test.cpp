// A quick, seeded sample of what the fuzzers do for minutes.
#include <array>
#include <random>
#include <set>

#include "builder/engine_file.h"
#include "core/tensor.h"
#include "engine_harness.h"
#include "readers.h"

namespace burnish::engine_test::damaged_files_cases {
namespace {

namespace fs = std::filesystem;

/// Calls `visit` with truncations of the bytes, and with copies that have a few bits flipped.
void for_each_damage(const std::string& intact, int count,
                     const std::function<void(const std::string&)>& visit) {
  std::mt19937 random(intact.size());
  for (int i = 0; i < count; ++i) {
    std::string bytes = intact;
    if (i % 4 == 0) bytes.resize(random() % bytes.size());
    for (int flip = 0; flip < i % 4; ++flip) {
      char& byte = bytes[random() % bytes.size()];
      byte = static_cast<char>(byte ^ (1U << (random() % 8)));
    }
    SCOPED_TRACE("damage " + std::to_string(i));
    if (bytes != intact) visit(bytes);
  }
}

void expect_no_other_error(const std::string& reader, const std::string& intact, int count) {
  const readers::Reader& read = readers::all().at(reader);
  ASSERT_TRUE(read(intact));
  int refused = 0;
  for_each_damage(intact, count, [&](const std::string& bytes) {
    EXPECT_NO_THROW(refused += read(bytes) ? 0 : 1);
  });
  EXPECT_GT(refused, 0);
}

TEST(DamagedFiles, AreReadOrRefused) {
  const std::map<std::string, std::string> by_ending{{".onnx", "onnx"},
                                                     {".engine", "engine"},
                                                     {".cache", "cache"},
                                                     {".npy", "tensor"},
                                                     {".npz", "tensor"}};
  std::set<std::string> tried;
  for (const auto& entry : fs::recursive_directory_iterator(BURNISH_TEST_DATA)) {
    const auto found = by_ending.find(entry.path().extension());
    if (found == by_ending.end() || entry.file_size() > 25'000) continue;
    // A file in memory has no folder to hold its weights.
    if (entry.path().parent_path().filename() == "external_weight_files") continue;
    SCOPED_TRACE(entry.path());
    expect_no_other_error(found->second, read_file(entry.path()), 60);
    tried.insert(found->first);
  }
  EXPECT_EQ(tried.size(), by_ending.size());
}

TEST(DamagedFiles, AProfileIsReadOrRefused) {
  const Engine engine = build_stored({.device = "cpu", .optimization_level = 0});
  const RunProfile profile =
      profile_engine(engine, {.warmup_seconds = 0, .seconds = 0, .iterations = 3});
  expect_no_other_error("log", to_json(profile), 200);
}

TEST(DamagedFiles, NoEngineLoads) {
  for (const char* suffix : {".engine", "_plain.engine", "_quantized.engine"}) {
    for_each_damage(read_file(stored_path(suffix)), 1000, [](const std::string& bytes) {
      const readers::MemoryFile file(bytes);
      EXPECT_THROW(Engine::load(file.path(), {.device = "cpu"}), InputError);
    });
  }
}

TEST(DamagedFiles, AnyByteOfABooleanWeightIsReadAsTrueOrFalse) {
  const Scratch scratch;
  builder::PortableModel model = portable_graph(R"(
    x = input f32[2]
    z = input f32[2]
    c = constant bool[2] values=[0,1]
    y = select c x z
    return y)");
  std::array<std::uint8_t, 2> bytes{0, 9};
  model.sections.at(0) = ir::resident_weight(Tensor(DType::boolean, {2}, bytes.data(), nullptr));
  builder::write_engine_file(scratch / "engine", model, {});
  const Tensor read = builder::read_engine_file(scratch / "engine").model.sections.at(0)->load();
  EXPECT_EQ(read.data<std::uint8_t>()[0], 0);
  EXPECT_EQ(read.data<std::uint8_t>()[1], 1);
}

TEST(DamagedFiles, NoCacheChangesAResultOrGoesUnmentioned) {
  const Scratch scratch;
  const auto path = scratch / "timing.cache";
  for_each_damage(read_file(stored_path(".cache")), 24, [&](const std::string& bytes) {
    write_file(path, bytes);
    bool warned = false;
    const auto log = [&](LogLevel level, const std::string& /*text*/) {
      warned |= level == LogLevel::warning;
    };
    expect_stored_results(build_stored({.device = "cpu", .timing_cache = path, .log = log}), 3);
    EXPECT_TRUE(warned || bytes.empty());
  });
}

}  // namespace
}  // namespace burnish::engine_test::damaged_files_cases
