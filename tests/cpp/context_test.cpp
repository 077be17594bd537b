#include <cstdlib>
#include <new>
#include <thread>

#include "api/access.h"
#include "builder/pipeline.h"
#include "core/tensor.h"
#include "engine_harness.h"
#include "fake_backend.h"
#include "ir/evaluate.h"
#include "ir/text.h"
#include "runtime/session.h"

namespace {
thread_local std::size_t heap_allocations = 0;
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++heap_allocations;
  return std::malloc(std::max<std::size_t>(bytes, 1));
}
void* operator new(std::size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace burnish::engine_test::context_cases {
namespace {

using ::testing::HasSubstr;

/// The last step reads the input across its rows, so writing over it in place gives wrong results.
constexpr std::string_view kGraph = R"(
  x = input f32[n,8]
  w = constant f32[8,8]
  a = matmul x w
  s = softmax a axis=1
  r = slice x start=[n-1,7] step=[-1,-1] shape=[n,8]
  y = add s r
  return y)";

Tensor input(int64_t rows, std::uint32_t seed = 0) {
  return random_tensor(DType::float32, {rows, 8}, seed);
}
Tensor oracle(const Tensor& x) { return ir::evaluate(ir::parse_graph(kGraph), {x})[0]; }

class Running : public OnEachDevice {
 protected:
  const Engine& engine() {
    if (!engine_) engine_ = graph_engine(kGraph, GetParam());
    return *engine_;
  }
  backend::Backend& device() { return *ApiAccess::model(engine())->module.backend; }

  /// Memory on the device with room for any of these tests' layouts.
  TensorView buffer(const Shape& shape, const Shape& strides = {}, int offset = 0) {
    memory_.push_back(engine().allocate(4 * element_count(shape) * sizeof(float) + 64));
    return {static_cast<float*>(memory_.back().get()) + offset, DType::float32, shape, strides,
            engine().device()};
  }

  TensorView put(const Tensor& values, TensorView target) {
    device().copy(values.view(), target, nullptr);
    device().synchronize(nullptr);
    return target;
  }

  void expect_result(const TensorView& y, const Tensor& x) {
    const Tensor host(y.dtype, y.shape);
    if (y.device == Device::cpu()) {
      copy_elements(y, host.view());
    } else {
      device().copy(y, host.view(), nullptr);
      device().synchronize(nullptr);
    }
    ASSERT_EQ(host.shape(), x.shape());
    EXPECT_LT(relative_error(host, oracle(x)), 1e-5);
  }

  static void run(Context& context, void* stream = nullptr) {
    context.enqueue(stream);
    context.synchronize();
  }

 private:
  std::optional<Engine> engine_;
  std::vector<std::shared_ptr<void>> memory_;
};
INSTANTIATE_TEST_SUITE_P(, Running, each_device(), device_name);

TEST_P(Running, BuffersMayMoveBetweenQueuedRuns) {
  Context context = engine().create_context();
  const std::array streams{device().create_stream(), device().create_stream()};
  std::vector<std::pair<TensorView, TensorView>> buffers;
  for (int i = 0; i < 12; ++i)
    buffers.emplace_back(put(input(5, i), buffer({5, 8})), buffer({5, 8}));
  for (int i = 0; i < 12; ++i) {
    context.bind("x", buffers[i].first);
    context.bind("y", buffers[i].second);
    context.enqueue(streams.at(i / 3 % 2).get());
    EXPECT_EQ(context.output("y").data, buffers[i].second.data);
  }
  context.synchronize();
  for (int i = 0; i < 12; ++i) expect_result(buffers[i].second, input(5, i));
}

TEST_P(Running, AnyLayoutIsStaged) {
  Context context = engine().create_context();
  const Tensor x = input(5);
  const std::vector<std::pair<Shape, int>> layouts{
      {{}, 1}, {{1, 5}, 0}, {{20, 2}, 3}, {{-8, 1}, 32}, {{8, 1}, 0}};
  for (const auto& [strides, offset] : layouts) {
    const TensorView y = buffer({5, 8}, strides, offset);
    context.bind("x", put(x, buffer({5, 8}, strides, offset)));
    context.bind("y", y);
    run(context);
    expect_result(y, x);
  }
  const TensorView repeated = strided_view(x, {5, 8}, {0, 1});
  const Tensor on_host(DType::float32, {5, 8});
  context.bind("x", repeated);
  context.bind("y", on_host.view());
  run(context);
  expect_result(on_host.view(), dense_copy(repeated));
}

TEST_P(Running, AnOutputMayOverwriteAnInput) {
  Context context = engine().create_context();
  const TensorView both = put(input(3000), buffer({3000, 8}));
  context.bind("x", both);
  context.bind("y", both);
  run(context);
  expect_result(both, input(3000));
}

TEST_P(Running, AnUnboundOutputMayFeedTheNextRun) {
  Context context = engine().create_context();
  const Tensor x = input(3000);
  context.bind("x", x.view());
  run(context);
  context.bind("x", context.output("y"));
  run(context);
  expect_result(context.output("y"), oracle(x));
}

TEST_P(Running, TheAllocatorPlacesUnboundOutputs) {
  Context context = engine().create_context();
  const Tensor x = input(5);
  context.bind("x", x.view());
  for (const int offset : {0, 1}) {
    const TensorView y = buffer({5, 8}, {}, offset);
    context.set_output_allocator([&](const std::string& name, DType, const Shape& shape) {
      EXPECT_EQ(name, "y");
      EXPECT_EQ(shape, y.shape);
      return y.data;
    });
    run(context);
    EXPECT_EQ(context.output("y").data, y.data);
    expect_result(y, x);
  }
  context.set_output_allocator([](auto&&...) { return nullptr; });
  EXPECT_THROW(context.enqueue(), OutOfMemoryError);
}

TEST_P(Running, ShapesComeAndGoInOneArena) {
  Context context = engine().create_context();
  size_t grown = 0;
  for (int round = 0; round < 2; ++round) {
    for (int64_t rows = 1; rows < 80; ++rows) {
      for (const Tensor& x : {input(rows), input(2)}) {
        context.bind("x", x.view());
        EXPECT_EQ(context.output_shape("y"), x.shape());
        run(context);
        expect_result(context.output("y"), x);
      }
    }
    if (round == 0) grown = context.activation_bytes();
  }
  EXPECT_EQ(context.activation_bytes(), grown);
}

TEST_P(Running, ThreadsShareAnEngine) {
  const Engine& shared = engine();
  std::vector<std::jthread> threads;
  for (int id = 0; id < 4; ++id) {
    threads.emplace_back([&, id] {
      Context context = shared.create_context();
      const std::shared_ptr<void> stream = device().create_stream();
      for (int i = 0; i < 20; ++i) {
        const Tensor x = input(40 + id + i % 2, 100 * id + i);
        const Tensor y(x.dtype(), x.shape());
        context.bind("x", x.view());
        context.bind("y", y.view());
        run(context, stream.get());
        expect_result(y.view(), x);
        expect_result(shared.run({{"x", x.view()}}).at("y").view(), x);
      }
    });
  }
}

TEST_P(Running, AContextOutlivesItsEngine) {
  Context context = graph_engine(kGraph, GetParam()).create_context();
  const Tensor x = input(3);
  context.bind("x", x.view());
  run(context);
  expect_result(context.output("y"), x);
}

TEST_P(Running, AnOutputMayBeAnInputOrAConstant) {
  const Engine passing = graph_engine(R"(
    x = input f32[n,8]
    unused = input f32[]
    c = constant i64[2] values=[3,4]
    same = cast x
    return x same c)",
                                      GetParam());
  const Tensor x = input(3);
  const Tensors outputs = passing.run({{"x", x.view()}, {"unused", {x.data(), DType::float32}}});
  EXPECT_EQ(relative_error(outputs.at("x"), x), 0);
  EXPECT_EQ(relative_error(outputs.at("same"), x), 0);
  EXPECT_EQ(to_integers(outputs.at("c")), (Shape{3, 4}));
  const Engine no_inputs = graph_engine("c = constant i64[] values=[7]\nreturn c", GetParam());
  EXPECT_EQ(to_integers(no_inputs.run({}).at("c")), Shape{7});
}

TEST(Binding, EachMistakeIsNamed) {
  const Engine engine = graph_engine(R"(
    a = input f32[n,8]
    b = input f32[n,8]
    y = add a b
    z = sub a b
    return y z)",
                                     "cpu");
  Context context = engine.create_context();
  const Tensor x = input(2);
  const auto bind = [&](const char* name, const TensorView& view) {
    return refusal([&] { context.bind(name, view); });
  };
  const auto enqueue = [&] { return refusal([&] { context.enqueue(); }); };
  constexpr DType kFloat = DType::float32;
  EXPECT_THAT(bind("c", x.view()), HasSubstr(R"(no input or output "c"; its inputs are "a", "b")"));
  EXPECT_THAT(bind("a", {x.data(), DType::int32, {2, 8}}),
              HasSubstr("is int32, but the engine takes float32"));
  EXPECT_THAT(bind("a", {x.data(), kFloat, {16}}), HasSubstr("of rank 1"));
  EXPECT_THAT(bind("a", {x.data(), kFloat, {4, 4}}), HasSubstr("axis 1 is fixed at 8"));
  EXPECT_THAT(bind("a", {x.data(), kFloat, {-1, 8}}), HasSubstr("negative"));
  EXPECT_THAT(bind("a", {x.data(), kFloat, {2, 8}, {1}}), HasSubstr("1 strides for 2 axes"));
  EXPECT_THAT(bind("a", {nullptr, kFloat, {2, 8}}), HasSubstr("null"));
  EXPECT_THAT(bind("y", {x.data(), kFloat, {2, 8}, {}, Device::cuda()}), HasSubstr("is on cuda:0"));
  EXPECT_THAT(bind("y", {x.data(), kFloat, {2, 8}, {0, 1}}), HasSubstr("stride 0"));
  EXPECT_THAT(refusal([&] { context.output("y"); }), HasSubstr("call enqueue"));
  EXPECT_THAT(refusal([&] { context.output_shape("a"); }), HasSubstr(R"(no output "a")"));

  context.bind("a", x.view());
  EXPECT_THAT(enqueue(), HasSubstr(R"(input "b" is missing)"));
  context.bind("b", {x.data(), kFloat, {1, 8}});
  EXPECT_THAT(enqueue(),
              HasSubstr(R"("n" is 2 on axis 0 of input "a", but 1 on axis 0 of input "b")"));
  context.bind("b", x.view());
  const Tensor y = input(3);
  context.bind("y", y.view());
  EXPECT_THAT(enqueue(), HasSubstr("bound as 3x8, but these inputs give 2x8"));
  context.bind("y", {y.data(), kFloat, {2, 8}});
  context.bind("z", {y.data<float>() + 8, kFloat, {2, 8}});
  EXPECT_THAT(enqueue(), HasSubstr("overlap"));
  context.unbind("z");
  EXPECT_EQ(enqueue(), "(accepted)");
  context.unbind("a");
  EXPECT_THAT(enqueue(), HasSubstr(R"(input "a" is missing)"));

  EXPECT_EQ(engine.run({{"a", x.view()}, {"b", x.view()}}).size(), 2);
  EXPECT_THAT(refusal([&] { engine.run({{"a", x.view()}}); }), HasSubstr(R"("b" is missing)"));
  EXPECT_THAT(refusal([&] { engine.run({{"y", x.view()}}); }), HasSubstr(R"(no input "y")"));
}

class SteadyState : public ::testing::Test {
 protected:
  void run(int64_t rows, int offset = 0, void* stream = nullptr) {
    view.data = memory.data<float>() + offset;
    view.shape[0] = rows;
    context.bind("x", view);
    context.enqueue(stream);
  }

  std::shared_ptr<FakeBackend> backend =
      std::make_shared<FakeBackend>(std::vector<FakeTactic>{{"own"}});
  std::shared_ptr<CompiledModel> model = builder::compile(portable_graph(kGraph), {}, backend, {});
  Context context = ApiAccess::engine(model).create_context();
  Tensor memory = input(1000);
  TensorView view = memory.view();
};

TEST_F(SteadyState, KnownShapesAtNewAddressesAllocateNothing) {
  run(9);
  run(5);
  const std::array before{backend->allocations, backend->copies, backend->links};
  const size_t heap_before = heap_allocations;
  for (int i = 0; i < 100; ++i) run(i % 3 == 0 ? 9 : 5, 4 * i);
  EXPECT_EQ(heap_allocations, heap_before);
  EXPECT_EQ((std::array{backend->allocations, backend->copies, backend->links}), before);
}

TEST_F(SteadyState, TheLeastRecentShapeIsForgotten) {
  constexpr int kKept = runtime::Session::kMostShapes;
  for (int rows = kKept + 1; rows >= 1; --rows) run(rows);
  run(kKept);
  EXPECT_EQ(backend->links, kKept + 1);
  run(kKept + 1);
  EXPECT_EQ(backend->links, kKept + 2);
}

TEST_F(SteadyState, AGrownArenaIsLinkedAgain) {
  for (const int rows : {1, 1000, 1}) run(rows);
  EXPECT_EQ(backend->links, 3);
}

TEST_F(SteadyState, OnlyAnotherStreamIsOrdered) {
  int other = 0;
  run(1);
  run(1);
  EXPECT_EQ(backend->switches, 0);
  run(1, 0, &other);
  run(1, 0, &other);
  EXPECT_EQ(backend->switches, 1);
}

}  // namespace
}  // namespace burnish::engine_test::context_cases
