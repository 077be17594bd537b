// What is particular to the CPU: its own transcendental functions, conversions and threads.
#include <bit>
#include <cfloat>
#include <future>

#include "backend_suite.h"
#include "burnish/error.h"
#include "core/tensor.h"
#include "cpu/backend.h"
#include "cpu/formula.h"
#include "ir/evaluate.h"
#include "kernel/lower.h"

namespace burnish::testing::backend_cpu_cases {
namespace {

/// Floats of every sign and exponent, with infinities and NaNs among them.
Tensor floats_of_every_size() {
  constexpr std::uint32_t kStep = 20011;
  Tensor values(DType::float32, {UINT32_MAX / kStep});
  for (std::uint32_t i = 0; i < values.size(); ++i)
    values.data<float>()[i] = std::bit_cast<float>(i * kStep);
  values.data<float>()[1] = INFINITY;
  values.data<float>()[2] = -INFINITY;
  return values;
}

double units_in_last_place(float actual, float expected) {
  if (actual == expected || (std::isnan(actual) && std::isnan(expected))) return 0;
  if (!std::isfinite(actual) || !std::isfinite(expected)) return INFINITY;
  const float size = std::abs(expected);
  return std::abs(double{actual} - expected) / (double{std::nextafter(size, INFINITY)} - size);
}

void expect_within(double units, const std::string& text, const Tensor& input) {
  const ir::Graph graph = ir::parse_graph(text);
  const Tensor expected = ir::evaluate(graph, {input})[0].converted(DType::float32);
  for (const auto& backend : cpu_backends(1)) {
    const Tensor actual = run_program(*backend, graph, {input})[0].converted(DType::float32);
    for (int64_t i = 0; i < input.size(); ++i) {
      ASSERT_LE(units_in_last_place(actual.data<float>()[i], expected.data<float>()[i]), units)
          << text << "\nat " << element(input, i).real << " on " << backend->fingerprint();
    }
  }
}

TEST(Cpu, VectorFunctionsAreRightToAFewUnitsInTheLastPlace) {
  const Tensor input = floats_of_every_size();
  for (const char* function : {"exp", "erf", "tanh", "sigmoid", "rsqrt"}) {
    expect_within(3, fmt::format("x = input f32[n]\ny = {} x\nreturn y", function), input);
  }
  for (const char* function : {"sqrt", "floor", "ceil", "relu"}) {
    expect_within(0, fmt::format("x = input f32[n]\ny = {} x\nreturn y", function), input);
  }
}

/// The error of an activation is held relative to its operand, as a later sum would feel it.
void expect_activation(const std::string& lines, double (*exact)(double)) {
  const Tensor input = floats_of_every_size();
  const ir::Graph graph = ir::parse_graph(R"(
    x = input f32[n,1]
    w = constant f32[1,16] values=[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]
    p = matmul x w
  )" + lines + "\nreturn y");
  for (const auto& backend : cpu_backends(1)) {
    const Tensor column(DType::float32, {input.size(), 1}, input.data(), {});
    const Tensor actual = run_program(*backend, graph, {column})[0];
    for (int64_t i = 0; i < input.size(); ++i) {
      const double x = input.data<float>()[i];
      const double y = actual.data<float>()[16 * i];
      ASSERT_TRUE(y == exact(x) || (std::isnan(y) && std::isnan(exact(x))) ||
                  std::abs(y - exact(x)) <=
                      3 * FLT_EPSILON * std::min(std::abs(x), std::abs(y) + 1) + FLT_MIN)
          << y << " at " << x << " on " << backend->fingerprint();
    }
  }
}

TEST(Cpu, ActivationsAfterAProductAreRightToRounding) {
  expect_activation("g = sigmoid p\ny = mul p g", [](double x) { return x / (1 + std::exp(-x)); });
  expect_activation(R"(
    root = constant f32[1,1] values=[0.70710678]
    half = constant f32[1,1] values=[0.5]
    a = mul p root
    e = erf a
    h = mul e half
    s = add h half
    y = mul p s)",
                    [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; });
}

TEST(Cpu, SixteenBitConversionsAreExact) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const Tensor all(dtype, {1 << 16});
    for (int i = 0; i < all.size(); ++i)
      all.data<std::uint16_t>()[i] = static_cast<std::uint16_t>(i);
    expect_within(
        0, fmt::format("x = input {}[n]\ny = cast x dtype=f32\nreturn y", short_name(dtype)), all);
    expect_within(0,
                  fmt::format("x = input f32[n]\ny = cast x dtype={}\nreturn y", short_name(dtype)),
                  floats_of_every_size());
  }
}

TEST(Cpu, FormulasAgreeWithDims) {
  constexpr int64_t kPoints = 70;
  const auto variable = [](const std::string& name) {
    return name == "n" ? Dim::symbol(name, 0, 9) : Dim::index(name, 100);
  };
  Shape picks;
  for (int64_t i = 0; i < kPoints; ++i) picks.push_back(i * i % 41);
  for (const char* text : {"7", "3*a-b+n", "a*a*b-(a-2*b)/3", "min(a,b*b)%5*max(a/2,b%3)+a",
                           "a*n+a*(n/2)+a+(a-9)/n+(b-a)%n", "(a-30)/(b%4+1)+(a*n)%(b+1)"}) {
    const Dim dim = parse_dim(text, variable);
    Dims variables{variable("a"), variable("b")};
    const cpu::Formula formula(dim, variables);
    for (const int64_t n : {0, 1, 7}) {
      Shape cells = cpu::size_cells(variables, {{"n", n}});
      std::vector<const int64_t*> series(cells.size());
      series[1] = picks.data();
      cells[0] = 3;
      Shape line(kPoints);
      formula(cells.data(), {kPoints, 0, series.data()}, line.data());
      for (int64_t i = 0; i < kPoints; ++i, ++cells[0]) {
        cells[1] = picks[i];
        const int64_t expected = evaluate(dim, {{"a", cells[0]}, {"b", cells[1]}, {"n", n}});
        ASSERT_EQ(formula(cells.data()), expected) << text;
        ASSERT_EQ(line[i], expected) << text;
      }
    }
  }
}

constexpr const char* kLayer = R"(
  x = input f32[n,96]
  w = constant f32[96,200]
  p = matmul x w
  y = softmax p axis=1
  return y)";

TEST(Cpu, ThreadCountsThatExceedTheWork) {
  for (const int threads : {2, 7, 16}) {
    for (const int rows : {1, 50, 500}) {
      expect_matches_oracle(*cpu::create_backend(threads), ir::parse_graph(kLayer), {{"n", rows}});
    }
  }
}

TEST(Cpu, SeveralCallersShareOneBackend) {
  const auto backend = cpu::create_backend(2);
  const ir::Graph graph = ir::parse_graph(kLayer);
  std::vector<std::future<std::string>> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.push_back(std::async(std::launch::async, [&, caller] {
      const std::vector<Tensor> inputs = random_inputs(graph, {{"n", 60 + caller}}, caller);
      const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
      std::string found;
      for (int run = 0; run < 20; ++run)
        found += difference_from(expected, *backend, graph, inputs, 0);
      return found;
    }));
  }
  for (std::future<std::string>& caller : callers) EXPECT_EQ(caller.get(), "");
}

TEST(Cpu, MeasureRejectsARoutineThatDisagreesWithTheFirst) {
  const auto backend = cpu::create_backend(1);
  backend::CodeCache code;
  const auto problem_of = [&](const char* function) {
    const std::string text = fmt::format("x = input f32[100]\ny = {} x\nreturn y", function);
    return kernel::lower(ir::parse_graph(text), backend->target()).steps.at(0).problem;
  };
  const auto prepare = [&](const kernel::Problem& problem) {
    return backend->prepare(problem, {}, backend->candidates(problem, {}, {}).at(0), code);
  };
  const auto right = prepare(problem_of("exp"));
  const auto wrong = prepare(problem_of("tanh"));
  const std::array routines{right.get(), wrong.get(), right.get()};
  const std::vector<backend::Measurement> measured =
      backend->measure(problem_of("exp"), {}, routines, 1);
  ASSERT_EQ(measured.size(), 3U);
  EXPECT_TRUE(measured[0].microseconds && measured[2].microseconds);
  EXPECT_FALSE(measured[1].microseconds);
  EXPECT_THROW(backend->prepare(problem_of("exp"), {}, "cublaslt", code), Error);
}

}  // namespace
}  // namespace burnish::testing::backend_cpu_cases
