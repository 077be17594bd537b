// Weights on a device that the host cannot read, as the builder sees a GPU.
#include <cmath>
#include <cstring>
#include <set>

#include "builder/engine_file.h"
#include "builder/pipeline.h"
#include "builder/sections.h"
#include "core/strides.h"
#include "engine_harness.h"
#include "fake_backend.h"
#include "ir/functions.h"
#include "ir/origin.h"
#include "passes/passes.h"

namespace burnish::engine_test::weights_cases {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

constexpr int64_t kWidth = 256;
constexpr size_t kMatrixBytes = kWidth * kWidth * 2;

struct FakeGpu : FakeBackend {
  using FakeBackend::FakeBackend;
  Device device() const override { return Device::cuda(); }
  kernel::Target target() const override {
    return {.vector_operands = true, .overlaps_products = true};
  }
  size_t free_memory() override { return free; }
  std::vector<backend::Measurement> measure(const kernel::Problem& problem, const Sizes& sizes,
                                            std::span<const backend::Routine* const> routines,
                                            int streams) override {
    if (!can_time) fail<OutOfMemoryError>("no room to time it");
    return FakeBackend::measure(problem, sizes, routines, streams);
  }

  size_t free = size_t{1} << 30U;
  bool can_time = true;
};

class DeviceWeights : public ::testing::Test {
 protected:
  /// Two sibling layers and then one that is tied to the first, each read as nn.Linear holds it.
  builder::PortableModel model(bool keeps_apart) {
    ir::Builder builder;
    const auto linear = [&](ir::Value x, const Tensor& matrix) {
      const TensorView view{matrix.data(), matrix.dtype(), matrix.shape(), {}, Device::cuda()};
      const auto download = [this](const TensorView& source, const TensorView& target) {
        ++downloads;
        copy_elements(source, target);
      };
      const ir::WeightRef weight = ir::memory_weight(view, nullptr, download, true);
      return matmul(x, transpose(builder.constant(weight), {1, 0}));
    };
    const Dim rows = Dim::symbol("n", 1, 8 * least_rows);
    const ir::Value x = builder.input("x", {DType::float16, {rows, kWidth}});
    const ir::Value hidden = linear(x, first);
    builder.output(
        "y", linear(normalizes ? builder.emit(ir::Norm{{1}, 1e-5}, {hidden}) : hidden, first));
    builder.output("z", linear(x, second));
    const ir::Graph graph = passes::assign_precision(builder.finish(), {Precision::fp16}, {});
    const auto fixed = [](int64_t n) {
      return ops::SizeProfile{{{"n", n}}, {{"n", n}}, {{"n", n}}};
    };
    return builder::make_portable(graph, {fixed(least_rows), fixed(8 * least_rows)}, {},
                                  keeps_apart);
  }

  std::shared_ptr<CompiledModel> compile(WeightPolicy policy) {
    options.log = [&](LogLevel /*level*/, const std::string& text) { logs.push_back(text); };
    return builder::compile(model(policy == WeightPolicy::borrow), {}, gpu, options, policy);
  }

  static Tensor patterned(int start) {
    Tensor values(DType::float16, {kWidth, kWidth});
    for (int64_t i = 0; i < values.size(); ++i)
      values.data<Float16>()[i] = Float16(std::sin(static_cast<float>(start + i * i % 9973)));
    return values;
  }

  static std::set<void*> addresses(const CompiledModel& model) {
    std::set<void*> found;
    for (const runtime::Variant& variant : model.module.variants) {
      for (const std::vector<runtime::Layer>& layers : variant.segments[0].layers) {
        found.insert(layers[0].weights.begin(), layers[0].weights.end());
      }
    }
    found.erase(nullptr);
    return found;
  }

  builder::EngineFile saved(const CompiledModel& model) {
    builder::write_engine_file(scratch / "engine", model.portable, model.tuning);
    return builder::read_engine_file(scratch / "engine");
  }

  static void expect_each_matrix_once(const builder::PortableModel& stored) {
    ASSERT_EQ(stored.sections.size(), 2);
    for (const int i : {0, 1}) {
      EXPECT_EQ(std::memcmp(stored.sections[i]->load().data(), patterned(i).data(), kMatrixBytes),
                0);
    }
  }

  Tensor first = patterned(0);
  Tensor second = patterned(1);
  std::shared_ptr<FakeGpu> gpu =
      std::make_shared<FakeGpu>(std::vector<FakeTactic>{{"own", 10}, {"fast", 5, 1 << 20}});
  LoadOptions options;
  std::vector<std::string> logs;
  bool normalizes = false;
  int64_t least_rows = 1;
  int downloads = 0;
  Scratch scratch;
};

TEST_F(DeviceWeights, BorrowingNeitherReadsNorCopiesThemAndALoadRepeatsIt) {
  const auto built = compile(WeightPolicy::borrow);
  EXPECT_THAT(addresses(*built), UnorderedElementsAre(first.data(), second.data()));
  EXPECT_EQ(downloads + gpu->allocations + gpu->copies, 0);
  EXPECT_EQ(built->stats.borrowed_bytes, 2 * kMatrixBytes);

  const builder::EngineFile file = saved(*built);
  expect_each_matrix_once(file.model);
  const auto loaded = builder::compile(file.model, file.tuning, gpu, {.tune = TunePolicy::error});
  EXPECT_EQ(loaded->stats.kernels_compiled, 0);
  EXPECT_EQ(loaded->stats.weight_bytes, 2 * kMatrixBytes);
}

TEST_F(DeviceWeights, CopyingStaysOnTheDeviceAndSavingReadsTheMergedCopy) {
  const auto built = compile(WeightPolicy::copy);
  EXPECT_EQ(built->stats.weight_bytes, 3 * kMatrixBytes);
  for (const Tensor& matrix : {first, second}) std::memset(matrix.data(), 0, kMatrixBytes);
  expect_each_matrix_once(saved(*built).model);
  EXPECT_EQ(downloads, 0);
}

TEST_F(DeviceWeights, AFoldedNormIsUploadedOnceAndTheOriginalIsSaved) {
  normalizes = true;
  least_rows = 8192;
  const auto borrowing = compile(WeightPolicy::borrow);
  EXPECT_THAT(addresses(*borrowing), UnorderedElementsAre(first.data(), second.data()));
  EXPECT_EQ(downloads, 0);

  const auto built = compile(WeightPolicy::copy);
  EXPECT_GT(downloads, 0);
  EXPECT_EQ(built->stats.weight_bytes, 3 * kMatrixBytes);
  for (const Tensor& matrix : {first, second}) std::memset(matrix.data(), 0, kMatrixBytes);
  const builder::EngineFile file = saved(*built);
  expect_each_matrix_once(file.model);
  const auto loaded = builder::compile(file.model, file.tuning, gpu, {.tune = TunePolicy::error});
  EXPECT_EQ(loaded->stats.kernels_compiled, 0);
}

TEST_F(DeviceWeights, WhatCannotFitIsRefusedBeforeAnythingIsCompiled) {
  gpu->free = 2 * kMatrixBytes;
  EXPECT_THROW(compile(WeightPolicy::copy), OutOfMemoryError);
  EXPECT_EQ(gpu->preparations + gpu->allocations, 0);
}

TEST_F(DeviceWeights, AWorkspaceOverTheBudgetLosesAndTheTimingCacheIsLeftAlone) {
  options = {.timing_cache = scratch / "cache", .memory_budget = 1 << 19};
  const auto built = compile(WeightPolicy::borrow);
  for (const auto& [key, record] : built->tuning.records) EXPECT_EQ(record.tactic, "own");
  EXPECT_FALSE(built->tuning.records.empty());
  EXPECT_EQ(built->module.context_budget, 1 << 19);
  EXPECT_THAT(scratch.names(), IsEmpty());
}

TEST_F(DeviceWeights, WithNoRoomToTimeTheFirstTacticIsTakenAndRecorded) {
  gpu->can_time = false;
  const auto built = compile(WeightPolicy::borrow);
  EXPECT_THAT(logs, Contains(HasSubstr("guess: no room to time it")));
  const auto again = builder::compile(model(true), built->tuning, gpu, {.tune = TunePolicy::error});
  EXPECT_EQ(again->module.variants[0].segments[0].layers[0][0].tactic, "own");
}

TEST(Strides, AViewTakesANewShapeOnlyWithinItsRuns) {
  EXPECT_EQ(restride({4, 6}, {1, 4}, {2, 2, 3, 2}), Shape({2, 1, 8, 4}));
  EXPECT_EQ(restride({4, 6}, {6, 1}, {3, 8}), Shape({8, 1}));
  EXPECT_EQ(restride({4, 6}, {1, 4}, {24}), std::nullopt);
  EXPECT_EQ(restride({4, 6}, {12, 1}, {8, 3}), std::nullopt);
}

}  // namespace
}  // namespace burnish::engine_test::weights_cases
