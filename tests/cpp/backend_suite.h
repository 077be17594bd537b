// One suite of tests, which runs on every backend that the machine has.
#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "backend_harness.h"
#include "ir/text.h"

namespace burnish::testing {

/// One for each instruction set that the machine has, the best first.
std::vector<std::shared_ptr<backend::Backend>> cpu_backends(int threads);

/// The parameter is "cpu", "cuda" or "emulated_cuda".
class Backends : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  /// The emulator compiles each kernel with the host's compiler, and runs it slowly.
  static bool is_emulated() { return GetParam() == "emulated_cuda"; }

  /// What is wrong on any instruction set or with any tactic, or an empty string.
  std::string difference(const ir::Graph& graph, const std::vector<Tensor>& inputs);

  void check_on(const ir::Graph& graph, const std::vector<Tensor>& inputs);
  void check(const std::string& text, const Sizes& sizes = {});
  /// For a case too large to emulate, or one more variant of code that is emulated already.
  void check_on_hardware(const std::string& text, const Sizes& sizes = {});

 private:
  std::vector<std::shared_ptr<backend::Backend>> backends_;
};

}  // namespace burnish::testing
