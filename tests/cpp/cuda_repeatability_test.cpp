// Results keep their bits over many runs, and whether or not kernels overlap.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <regex>
#include <set>

#include "api/access.h"
#include "backend_harness.h"
#include "builder/pipeline.h"
#include "coded_text.h"
#include "core/tensor.h"
#include "cuda/backend.h"
#include "cuda/limits.h"
#include "engine_harness.h"
#include "graph_writer.h"
#include "ir/evaluate.h"
#include "ir/text.h"

namespace burnish::testing::cuda_repeatability_cases {
namespace {

using Value = GraphWriter::Value;

constexpr int kRuns = 1000;

/// Backends that are made while it lives start each kernel only once the one before has ended.
class WithoutOverlap {
 public:
  WithoutOverlap() {
    if (const char* limits = std::getenv(cuda::kLimitsVariable)) outer_ = limits;
    set(outer_.empty() ? "overlap=off" : outer_ + ",overlap=off");
  }
  WithoutOverlap(const WithoutOverlap&) = delete;
  WithoutOverlap& operator=(const WithoutOverlap&) = delete;
  ~WithoutOverlap() { set(outer_); }

 private:
  static void set(const std::string& limits) { setenv(cuda::kLimitsVariable, limits.c_str(), 1); }

  std::string outer_;
};

/// Runs a graph of one output on two sets of inputs in turn, so that stale data cannot pass.
class Repeater {
 public:
  /// Starts a run on the default stream. The ports are the inputs, and then the output.
  using Run = std::function<void(const std::vector<TensorView>& ports)>;

  Repeater(backend::Backend& backend, const ir::Graph& graph) : backend_(backend) {
    for (size_t set = 0; set < 2; ++set) {
      for (const Tensor& input : random_inputs(graph, {}, set + 1)) {
        const TensorView view = allocate(input.dtype(), input.shape());
        backend.copy(input.view(), view, nullptr);
        inputs_.at(set).push_back(view);
      }
    }
    const ir::Type& type = graph[graph.outputs.at(0).node].type;
    output_ = {nullptr, type.dtype, evaluate(type.shape, {}), {}, backend.device()};
    bytes_ = element_count(output_.shape) * size_of(type.dtype);
    stride_ = round_up(static_cast<int64_t>(bytes_), 256);
    on_device_ = allocate(DType::uint8, {kBatch * stride_});
    memory_.push_back(backend.allocate_pinned(kBatch * stride_));
    on_host_ = {memory_.back().get(), DType::uint8, on_device_.shape};
  }

  /// Takes what later runs must give.
  void record(const Run& run) {
    run_batch(run, 0, 2);
    for (int set = 0; set < 2; ++set) {
      expected_.at(set) = Tensor(output_.dtype, output_.shape);
      std::memcpy(expected_.at(set).data(), result(set), bytes_);
    }
    const double change = relative_error(expected_[0], expected_[1]);
    EXPECT_TRUE(std::isfinite(change) && change > 0.01) << "other inputs change it by " << change;
  }

  int count_differing_runs(const Run& run) {
    int differing = 0;
    for (int first = 0; first < kRuns; first += kBatch) {
      run_batch(run, first, kBatch);
      for (int i = 0; i < kBatch; ++i)
        differing += std::memcmp(result(i), expected_.at((first + i) % 2).data(), bytes_) != 0;
    }
    return differing;
  }

 private:
  /// Runs between two waits. As it is odd, each place for an output sees both sets in turn.
  static constexpr int kBatch = 125;

  TensorView allocate(DType dtype, const Shape& shape) {
    memory_.push_back(backend_.allocate(element_count(shape) * size_of(dtype)));
    return {memory_.back().get(), dtype, shape, {}, backend_.device()};
  }

  const char* result(int place) const {
    return static_cast<const char*>(on_host_.data) + place * stride_;
  }

  void run_batch(const Run& run, int first, int count) {
    for (int i = 0; i < count; ++i) {
      std::vector<TensorView> ports = inputs_.at((first + i) % 2);
      ports.emplace_back(output_).data = static_cast<char*>(on_device_.data) + i * stride_;
      run(ports);
    }
    on_device_.shape = on_host_.shape = {count * stride_};
    backend_.copy(on_device_, on_host_, nullptr);
    backend_.synchronize(nullptr);
  }

  backend::Backend& backend_;
  std::vector<std::shared_ptr<void>> memory_;
  std::array<std::vector<TensorView>, 2> inputs_;
  TensorView output_;
  size_t bytes_ = 0;
  int64_t stride_ = 0;
  TensorView on_device_;
  TensorView on_host_;
  std::array<Tensor, 2> expected_;
};

struct Case {
  std::string name;
  Value (*define)(GraphWriter& g);
  /// Off where the products are there only to run before and after the other kernels.
  bool tries_products = true;
  /// The graph, if nothing defines it.
  std::string given{};

  std::string text() const {
    if (define == nullptr) return given;
    GraphWriter g;
    return g.text(define(g));
  }
};

Value attention(GraphWriter& g, const Shape& queries, int64_t keys, const Value* last = nullptr,
                const std::string& attributes = "") {
  const Shape shape{queries[0], queries[1], keys, queries[3]};
  std::vector<Value> operands;
  for (const Shape& each : {queries, shape, shape})
    operands.push_back(g.node("neg", {g.input(each)}));
  if (last != nullptr) operands.push_back(*last);
  return g.node("attention", operands, "scale=0.5 " + attributes);
}

/// Between them they reach each family of tactics, with work for many blocks.
const std::vector<Case> kLayers{
    {"twin_products",
     [](GraphWriter& g) {
       const Value x = g.input({17'001, 72});
       const Value first = g.node("relu", {g.dense(x, 8)});
       return g.node("add", {first, g.dense(x, 8)});
     }},
    {"few_rows", [](GraphWriter& g) { return g.dense(g.input({3, 2056}), 520); }},
    {"deep_convolution", [](GraphWriter& g) { return g.conv(g.input({2, 264, 7, 7}), 136, 3); }},
    {"gate",
     [](GraphWriter& g) {
       const Value both = g.dense(g.input({300, 136}), 400);
       return g.node("mul", {g.part(both, 1, 0, 2), g.silu(g.part(both, 1, 1, 2))});
     }},
    {"stem",
     [](GraphWriter& g) {
       return g.max_pool(g.node("relu", {g.conv(g.input({4, 3, 96, 104}), 64, 7, 2)}), 3, 2);
     }},
    {"depthwise_and_excite",
     [](GraphWriter& g) {
       const Value x = g.silu(g.conv(g.conv(g.input({2, 8, 45, 43}), 48, 1), 48, 3, 1, 48));
       const Value mean = g.node("reduce", {x}, "kind=mean axes=[2,3]", {2, 48, 1, 1});
       const Value scale = g.node("sigmoid", {g.conv(g.silu(g.conv(mean, 12, 1)), 48, 1)});
       return g.conv(g.node("mul", {x, scale}), 8, 1);
     },
     false},
    {"group_norm",
     [](GraphWriter& g) {
       return g.conv(g.silu(g.group_norm(g.conv(g.input({2, 8, 48, 48}), 160, 1), 16)), 8, 1);
     },
     false},
    {"layer_norm", [](GraphWriter& g) { return g.layer_norm(g.dense(g.input({333, 8}), 328)); },
     false},
    {"masked_attention",
     [](GraphWriter& g) {
       const Value mask = g.input({3, 1, 1, 197});
       return attention(g, {3, 4, 197, 64}, 197, &mask);
     }},
    {"long_attention", [](GraphWriter& g) { return attention(g, {1, 3, 700, 40}, 700); }},
    {"decoding",
     [](GraphWriter& g) {
       const Value counts = g.node("constant i64[2,1]", {}, "values=[613,70]", {2, 1});
       return attention(g, {2, 4, 1, 128}, 640, &counts, "key_counts=true");
     }},
    {"single_precision",
     [](GraphWriter& g) {
       const Value weights = g.node("constant f32[200,24]", {}, "", {200, 24});
       const Value x = g.node("matmul", {g.input({1, 2, 150, 200}, "f32"), weights});
       return g.node("attention", {x, x, x}, "scale=0.01");
     }},
    {"long_columns",
     [](GraphWriter& g) {
       return g.node("reduce", {g.layer_norm(g.input({12'544, 40}))}, "kind=sum axes=[0]");
     }},
    {"int8", nullptr, true, coded_dense("i8", "300", 1040, 192, 5)},
    {"fp8", nullptr, true, coded_dense("f8e4m3", "300", 1040, 72)},
    {"packed", nullptr, true, packed_dense("f16", "u4", "3", 4104, 520, 64, true)},
    {"sort", [](GraphWriter& g) { return g.node("top_k", {g.input({3, 5000})}, "count=900"); }},
    {"scattered_sums",
     [](GraphWriter& g) {
       const Value sums = g.node("cumulate", {g.input({2, 9000, 3}, "f32")}, "axis=1 kind=sum");
       return g.node("scatter", {g.input({2, 10, 3}, "f32"), g.input({9000}, "i64"), sums},
                     "axis=1 combine=true kind=sum");
     }},
};

/// In each, some products can read their operands while earlier kernels are still running.
const std::vector<Case> kNetworks{
    {"residual",
     [](GraphWriter& g) {
       Value x = g.conv(g.input({2, 8, 28, 28}), 64, 1);
       for (int block = 0; block < 4; ++block) {
         const Value body = g.conv(g.node("relu", {g.conv(x, 64, 3)}), 64, 1);
         x = g.node("tanh", {g.node("add", {body, g.conv(x, 64, 1)})});
       }
       return x;
     }},
    {"inception",
     [](GraphWriter& g) {
       Value x = g.conv(g.input({2, 8, 28, 28}), 96, 1);
       for (int block = 0; block < 3; ++block) {
         const std::vector<Value> branches{g.conv(x, 32, 5), g.conv(g.max_pool(x, 3, 1), 32, 1),
                                           g.conv(x, 32, 3)};
         x = g.node("concat", branches, "axis=1", x.shape);
       }
       return x;
     }},
    {"parallel_decoder",
     [](GraphWriter& g) {
       Value x = g.input({40, 256});
       for (int layer = 0; layer < 3; ++layer) {
         const Value left = g.layer_norm(x);
         const Value right = g.layer_norm(x);
         const Value mixed = g.dense(g.self_attention(g.dense(left, 768), 2, 4), 256);
         const Value fed = g.dense(g.silu(g.dense(right, 1024)), 256);
         x = g.node("add", {g.node("add", {mixed, fed}), x});
       }
       return x;
     }},
};

/// Tactics of one variety differ only in sizes. A count of 1, as of splits, makes another variety.
std::string variety_of(const std::string& tactic) {
  std::string family = tactic.substr(0, tactic.find(':'));
  if (family == "cublaslt" || family == "cudnn") return family;
  static const std::regex number("[0-9]{2,}|[2-9]");
  return std::regex_replace(tactic, number, "#");
}

/// The likeliest tactic of each variety.
std::vector<std::string> varied_tactics(backend::Backend& backend, const kernel::Problem& problem) {
  std::vector<std::string> tactics;
  std::set<std::string> seen;
  for (const std::string& tactic : every_tactic(backend, problem, {})) {
    if (seen.insert(variety_of(tactic)).second) tactics.push_back(tactic);
  }
  return tactics;
}

Repeater::Run runner(backend::Executable& executable) {
  return [&executable](const std::vector<TensorView>& ports) {
    std::vector<void*> addresses;
    addresses.reserve(ports.size());
    for (const TensorView& port : ports) addresses.push_back(port.data);
    executable.run(addresses, nullptr);
  };
}

Repeater::Run runner(const Engine& engine, Context& context) {
  std::vector<TensorInfo> infos = engine.inputs();
  infos.push_back(engine.outputs().at(0));
  return [infos, &context](const std::vector<TensorView>& ports) {
    for (size_t i = 0; i < ports.size(); ++i) context.bind(infos[i].name, ports[i]);
    context.enqueue();
  };
}

class OnCuda : public ::testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (const cuda::Census census = cuda::take_census(); census.devices == 0)
      GTEST_SKIP() << census.reason;
  }
};

using CudaTacticsRepeat = OnCuda;

TEST_P(CudaTacticsRepeat, WithAndWithoutOverlap) {
  const auto backend = cuda::create_backend(0);
  const auto serial = (WithoutOverlap(), cuda::create_backend(0));
  const ir::Graph graph = ir::parse_graph(GetParam().text());
  const kernel::Program program = kernel::lower(graph, backend->target());
  std::map<std::string, std::vector<std::string>> tactics;
  size_t rounds = 0;
  for (const kernel::Step& step : program.steps) {
    std::vector<std::string>& each = tactics[step.problem.key()];
    each = varied_tactics(*backend, step.problem);
    if (step.problem.product() != nullptr && !GetParam().tries_products) each.resize(1);
    rounds = std::max(rounds, each.size());
  }
  Repeater repeater(*backend, graph);
  for (size_t round = 0; round < rounds; ++round) {
    std::set<std::string> used;
    const auto choose = [&](const kernel::Problem& problem) {
      const std::vector<std::string>& each = tactics.at(problem.key());
      return *used.insert(each[round % each.size()]).first;
    };
    with_executable(*serial, program, {}, graph.inputs.size(), choose,
                    [&](backend::Executable& executable) { repeater.record(runner(executable)); });
    with_executable(*backend, program, {}, graph.inputs.size(), choose, [&](auto& executable) {
      EXPECT_EQ(repeater.count_differing_runs(runner(executable)), 0)
          << fmt::format("with {}", fmt::join(used, ", "));
    });
  }
}

using CudaEnginesRepeat = OnCuda;

// Only an engine reuses its memory, which is what makes an early read or write go wrong.
TEST_P(CudaEnginesRepeat, WithAndWithoutOverlap) {
  const auto backend = cuda::create_backend(0);
  const engine_test::Scratch scratch;
  // Nothing overlaps with a library's kernel.
  const BuildOptions options{.optimization_level = 1, .disabled_libraries = {"cublaslt", "cudnn"}};
  ApiAccess::engine(
      builder::compile(engine_test::portable_graph(GetParam().text(), options), {}, backend, {}))
      .save(scratch / "engine");
  const LoadOptions as_tuned{.device = "cuda", .tune = TunePolicy::error};
  const Engine engine = Engine::load(scratch / "engine", as_tuned);
  const Engine serial = (WithoutOverlap(), Engine::load(scratch / "engine", as_tuned));
  Context context = engine.create_context();
  Context serial_context = serial.create_context();

  Repeater repeater(*backend, ir::parse_graph(GetParam().text()));
  repeater.record(runner(serial, serial_context));
  EXPECT_EQ(repeater.count_differing_runs(runner(serial, serial_context)), 0);
  EXPECT_EQ(repeater.count_differing_runs(runner(engine, context)), 0);
}

std::string name_of(const ::testing::TestParamInfo<Case>& info) { return info.param.name; }

INSTANTIATE_TEST_SUITE_P(Layers, CudaTacticsRepeat, ::testing::ValuesIn(kLayers), name_of);
INSTANTIATE_TEST_SUITE_P(Networks, CudaEnginesRepeat, ::testing::ValuesIn(kNetworks), name_of);

}  // namespace
}  // namespace burnish::testing::cuda_repeatability_cases
