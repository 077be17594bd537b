// Many threads on one engine and one timing cache. ThreadSanitizer runs these too.
#include <atomic>
#include <barrier>
#include <thread>

#include "api/access.h"
#include "builder/pipeline.h"
#include "builder/timing_cache.h"
#include "core/tensor.h"
#include "engine_harness.h"

namespace burnish::engine_test::concurrency_cases {
namespace {

using ::testing::HasSubstr;

constexpr int kThreads = 8;

void on_each_thread(const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  for (int id = 0; id < kThreads; ++id) threads.emplace_back(work, id);
}

/// The stored model's inputs at one batch size, and ONNX Runtime's answer.
struct Batch {
  explicit Batch(int64_t size)
      : inputs(stored_inputs(size)), scores(stored_tensors({"scores"}, size).at("scores")) {}

  void bind(Context& context) const {
    for (const auto& [name, tensor] : inputs) context.bind(name, tensor.view());
  }

  Tensor run(Context& context, void* stream = nullptr) const {
    Tensor result(scores.dtype(), scores.shape());
    bind(context);
    context.bind("scores", result.view());
    context.enqueue(stream);
    context.synchronize();
    return result;
  }

  bool is_right(const Tensor& result) const { return relative_error(result, scores) < 1e-5; }

  Tensors inputs;
  Tensor scores;
};

class Concurrency : public OnEachDevice {
 protected:
  static Engine open() {
    return build_stored({.device = GetParam(), .threads = 2, .optimization_level = 0});
  }
  static backend::Backend& backend_of(const Engine& engine) {
    return *ApiAccess::model(engine)->module.backend;
  }
};
INSTANTIATE_TEST_SUITE_P(, Concurrency, each_device(), device_name);

TEST_P(Concurrency, TenThousandCallsOfMixedShapesAreRight) {
  constexpr int kCalls = 10'000 / kThreads;
  const Engine engine = open();
  std::vector<Batch> batches;
  for (int64_t size = 12; size > 0; --size) batches.emplace_back(size);
  std::atomic<int> right{0};
  on_each_thread([&](int id) {
    Context context = engine.create_context();
    const std::shared_ptr<void> stream = backend_of(engine).create_stream();
    batches.front().run(context, stream.get());
    const size_t held = context.activation_bytes();
    for (int i = 0; i < kCalls; ++i) {
      const Batch& batch = batches[(7 * i + i / 12 + id) % batches.size()];
      const Tensor scores = i % 3 == 0 ? engine.run(views(batch.inputs)).at("scores")
                                       : batch.run(context, stream.get());
      right += batch.is_right(scores) ? 1 : 0;
    }
    EXPECT_EQ(context.activation_bytes(), held);
  });
  EXPECT_EQ(right, kCalls * kThreads);
}

// On the GPU a context's second run captures a graph, and a change of stream waits for the card.
TEST_P(Concurrency, ContextsChangeStreamsWhileOthersAreNew) {
  const Engine engine = open();
  const Batch batch(3);
  on_each_thread([&](int /*id*/) {
    const std::array streams{backend_of(engine).create_stream(),
                             backend_of(engine).create_stream()};
    for (int round = 0; round < 20; ++round) {
      Context context = engine.create_context();
      for (int run = 0; run < 4; ++run)
        EXPECT_TRUE(batch.is_right(batch.run(context, streams[run % 2].get())));
    }
  });
}

TEST_P(Concurrency, ThreadsBuildSaveAndLoadSideBySide) {
  const Scratch scratch;
  const Engine shared = open();
  on_each_thread([&](int id) {
    (id % 2 == 0 ? shared : open()).save(scratch / "one.engine");
    expect_stored_results(Engine::load(scratch / "one.engine", {.device = GetParam()}), 1 + id);
  });
}

TEST_P(Concurrency, ContextsTakeTurnsInTheCallersMemory) {
  const Engine engine = open();
  const std::array batches{Batch(9), Batch(2)};
  std::array contexts{engine.create_context(), engine.create_context()};
  batches[0].run(contexts[0]);
  const size_t held = contexts[0].activation_bytes();
  const size_t bytes = contexts[0].activation_bytes_needed();
  ASSERT_GT(bytes, 0);

  constexpr int64_t kGuard = 256;
  const std::shared_ptr<void> memory = engine.allocate(bytes + kGuard);
  const Shape all{static_cast<int64_t>(bytes) + kGuard};
  const TensorView lent{memory.get(), DType::uint8, all, {}, engine.device()};
  const Tensor poison = filled(DType::uint8, all, make_scalar(0xFF, DType::uint8));
  const Tensor left(DType::uint8, all);
  for (int turn = 0; turn < 6; ++turn) {
    backend_of(engine).copy(poison.view(), lent, nullptr);
    contexts[turn % 2].set_activation_memory(memory.get(), bytes);
    EXPECT_TRUE(batches[turn % 2].is_right(batches[turn % 2].run(contexts[turn % 2])));
    backend_of(engine).copy(lent, left.view(), nullptr);
    backend_of(engine).synchronize(nullptr);
    const std::string_view after(left.data<char>(), left.bytes());
    EXPECT_LT(after.find_last_not_of('\xFF'), bytes);
  }
  EXPECT_LE(contexts[0].activation_bytes(), held - bytes);

  contexts[0].set_activation_memory(memory.get(), bytes - 1);
  EXPECT_THAT(refusal([&] { batches[0].run(contexts[0]); }),
              HasSubstr("needs " + std::to_string(bytes)));
  EXPECT_THAT(refusal([&] {
                contexts[0].set_activation_memory(static_cast<char*>(memory.get()) + 4, bytes);
              }),
              HasSubstr("aligned"));
  contexts[0].set_activation_memory(nullptr, 0);
  EXPECT_TRUE(batches[0].is_right(batches[0].run(contexts[0])));
}

TEST(SharedTimingCache, KeepsEveryWritersRecords) {
  constexpr int kRounds = 10;
  const Scratch scratch;
  std::barrier start(kThreads);
  on_each_thread([&](int id) {
    start.arrive_and_wait();
    for (int round = 0; round < kRounds; ++round) {
      builder::Tuning tuning;
      tuning.records[std::to_string(id * kRounds + round)] = {"device", "tactic"};
      builder::update_timing_cache(scratch / "timing.cache", tuning, {});
    }
  });
  EXPECT_EQ(builder::read_timing_cache(scratch / "timing.cache", {}).records.size(),
            kThreads * kRounds);
  EXPECT_EQ(scratch.names(), std::vector<std::string>{"timing.cache"});
}

}  // namespace
}  // namespace burnish::engine_test::concurrency_cases
