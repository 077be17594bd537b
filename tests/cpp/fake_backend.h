// A backend whose tactics do what a test tells them to, and which counts what it is asked.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "core/fail.h"
#include "core/tensor.h"

namespace burnish::engine_test {

struct FakeTactic {
  std::string name;
  double microseconds = 1;
  std::size_t workspace = 0;
  bool wrong = false;
  bool broken = false;
  double microseconds_per_element = 0;
};

struct FakeRoutine : backend::Routine {
  FakeRoutine(FakeTactic described, std::string key)
      : tactic(std::move(described)), code_key(std::move(key)) {}
  std::size_t workspace(const Sizes& /*sizes*/) const override { return tactic.workspace; }
  std::vector<std::string> code_keys() const override { return {code_key}; }

  FakeTactic tactic;
  std::string code_key;
};

struct IdleExecutable : backend::Executable {
  void run(std::span<void* const> /*ports*/, backend::Stream /*stream*/) override {}
};

struct FakeBackend : backend::Backend {
  explicit FakeBackend(std::vector<FakeTactic> offered, std::string name = "fake")
      : tactics(std::move(offered)), hardware(std::move(name)) {}

  Device device() const override { return Device::cpu(); }
  std::string fingerprint() const override { return hardware; }
  kernel::Target target() const override { return wants; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    ++allocations;
    return allocate_host(bytes);
  }
  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override { return allocate_host(bytes); }
  void copy(const TensorView& source, const TensorView& target,
            backend::Stream /*stream*/) override {
    ++copies;
    copy_elements(source, target);
  }
  void synchronize(backend::Stream /*stream*/) override {}
  void switch_stream(backend::Stream /*next*/) override { ++switches; }
  std::shared_ptr<void> create_stream() override { return nullptr; }
  std::unique_ptr<backend::Stopwatch> create_stopwatch(bool /*spins*/) override { return nullptr; }

  std::vector<std::string> candidates(const kernel::Problem& /*problem*/, const Sizes& /*sizes*/,
                                      const backend::SearchOptions& options) override {
    std::vector<std::string> names;
    for (const FakeTactic& tactic : tactics) names.push_back(tactic.name);
    if (options.level == 0) names.resize(1);
    return names;
  }

  std::shared_ptr<const backend::Routine> prepare(const kernel::Problem& problem,
                                                  const Sizes& /*sizes*/, const std::string& name,
                                                  backend::CodeCache& code) override {
    ++preparations;
    const auto tactic = std::ranges::find(tactics, name, &FakeTactic::name);
    if (tactic == tactics.end() || tactic->broken) fail<DeviceError>("{} does not compile", name);
    const std::string key = hardware + name + problem.key();
    if (!code.find(key)) {
      code.count_compilation();
      code.insert(key, "code of " + name);
    }
    return std::make_shared<FakeRoutine>(*tactic, key);
  }

  std::vector<backend::Measurement> measure(const kernel::Problem& problem, const Sizes& sizes,
                                            std::span<const backend::Routine* const> routines,
                                            int streams) override {
    last_streams = streams;
    std::vector<std::string>& race = races.emplace_back();
    std::vector<backend::Measurement> results;
    for (const backend::Routine* routine : routines) {
      const FakeTactic& tactic = static_cast<const FakeRoutine*>(routine)->tactic;
      race.push_back(tactic.name);
      const double time = tactic.microseconds + tactic.microseconds_per_element *
                                                    evaluate(problem.slots[0].elements, sizes);
      results.push_back(tactic.wrong ? backend::Measurement{{}, "its result is wrong"}
                                     : backend::Measurement{time, ""});
    }
    return results;
  }

  std::unique_ptr<backend::Executable> link(std::span<const backend::Call> calls,
                                            const Sizes& /*sizes*/,
                                            const backend::LinkOptions& /*options*/) override {
    ++links;
    last_linked = static_cast<const FakeRoutine*>(calls.back().routine)->tactic.name;
    return std::make_unique<IdleExecutable>();
  }

  std::vector<FakeTactic> tactics;
  std::string hardware;
  int last_streams = 0;
  /// The tactics of each call to `measure`.
  std::vector<std::vector<std::string>> races;
  kernel::Target wants;
  std::string last_linked;
  std::atomic<int> preparations = 0;
  int allocations = 0;
  int copies = 0;
  int switches = 0;
  int links = 0;
};

}  // namespace burnish::engine_test
