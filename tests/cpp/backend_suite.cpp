#include "backend_suite.h"

#include <hwy/targets.h>

#include <algorithm>
#include <set>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda_emulator.h"
#include "ir/evaluate.h"
#include "kernel/lower.h"

namespace burnish::testing {
namespace {

/// Candidate numbers that between them reach each family of tactics of each step. A family is the
/// part of a name before its parameters.
std::set<int> telling_candidates(backend::Backend& backend, const ir::Graph& graph,
                                 const Sizes& sizes, bool with_unlikeliest) {
  std::set<int> numbers{0};
  for (const kernel::Step& step : kernel::lower(graph, backend.target()).steps) {
    const std::vector<std::string>& tactics = every_tactic(backend, step.problem, sizes);
    std::set<std::string> families;
    for (int i = 0; i < std::ssize(tactics); ++i) {
      if (families.insert(tactics[i].substr(0, tactics[i].find(':'))).second) numbers.insert(i);
    }
    if (with_unlikeliest) numbers.insert(static_cast<int>(tactics.size()) - 1);
  }
  return numbers;
}

}  // namespace

std::vector<std::shared_ptr<backend::Backend>> cpu_backends(int threads) {
  std::vector<std::shared_ptr<backend::Backend>> backends;
  std::set<const cpu::Simd*> seen;
  // The lowest bit is the best instruction set.
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    for (const cpu::Simd& simd : cpu::best_simds()) {
      if (seen.insert(&simd).second) backends.push_back(cpu::create_backend(threads, simd));
    }
  }
  hwy::SetSupportedTargetsForTest(0);
  return backends;
}

void Backends::SetUp() {
  if (GetParam() == "cpu") {
    backends_ = cpu_backends(1);
    backends_.push_back(cpu::create_backend(3));
  } else if (is_emulated()) {
    backends_ = {create_emulated_cuda()};
  } else if (const cuda::Census census = cuda::take_census(); census.devices == 0) {
    ASSERT_FALSE(census.broken) << census.reason;
    GTEST_SKIP() << census.reason;
  } else {
    backends_ = {cuda::create_backend(0)};
  }
}

std::string Backends::difference(const ir::Graph& graph, const std::vector<Tensor>& inputs) {
  const std::vector<Tensor> expected = ir::evaluate(graph, inputs);
  std::string found;
  for (const std::shared_ptr<backend::Backend>& backend : backends_) {
    for (const int candidate :
         telling_candidates(*backend, graph, sizes_of(graph, inputs), !is_emulated())) {
      if (found.empty()) found = difference_from(expected, *backend, graph, inputs, candidate);
    }
  }
  return found;
}

void Backends::check_on(const ir::Graph& graph, const std::vector<Tensor>& inputs) {
  const std::string found = difference(graph, inputs);
  EXPECT_TRUE(found.empty()) << found;
}

void Backends::check(const std::string& text, const Sizes& sizes) {
  const ir::Graph graph = ir::parse_graph(text);
  check_on(graph, random_inputs(graph, sizes));
}

void Backends::check_on_hardware(const std::string& text, const Sizes& sizes) {
  if (!is_emulated()) check(text, sizes);
}

INSTANTIATE_TEST_SUITE_P(Every, Backends, ::testing::Values("cpu", "cuda", "emulated_cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace burnish::testing
