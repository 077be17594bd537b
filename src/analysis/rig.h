// Running a model again and again, and noting how long each part of each run takes.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "burnish/benchmark.h"
#include "runtime/session.h"

namespace burnish::analysis {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Checks the options, and gives the shapes that they give. The other inputs agree with those, and
/// are else at a profile's `opt`.
std::map<std::string, Shape> input_shapes(const runtime::Module& module,
                                          const BenchmarkOptions& options);

/// A session on a stream of its own, with every port in device memory and mirrored in pinned
/// memory.
class Rig {
 public:
  Rig(const std::shared_ptr<const runtime::Module>& module, const BenchmarkOptions& options,
      runtime::Probe* probe = nullptr);

  std::size_t variant() { return session_.variant(); }
  /// Times are counted from `origin` from now on. Nothing may be queued.
  void set_clock(Clock::time_point origin);
  void enqueue();
  /// Waits until at most `left` runs are queued, and adds the others to `runs`.
  void collect(std::vector<RunTimes>& runs, std::size_t left = 0);

 private:
  struct Mirror {
    TensorView host;
    TensorView device;
    bool is_state = false;  ///< Then it stays on the device from run to run.
  };

  /// An output whose size depends on data, and the pinned memory that it is copied to.
  struct Unsized {
    std::string name;
    runtime::Memory host;
  };

  Mirror mirror(DType dtype, const Shape& shape);
  void add_input(const runtime::Port& port, const Shape& shape, const BenchmarkOptions& options);
  void copy(const TensorView& source, const TensorView& target);
  void copy_outputs();
  double now() const { return 1e3 * seconds_since(origin_); }

  backend::Backend& backend_;
  bool transfers_;
  bool spins_;
  std::shared_ptr<void> stream_;
  std::unique_ptr<backend::Stopwatch> stopwatch_;
  Clock::time_point origin_;
  double oldest_mark_ = 0;
  std::deque<RunTimes> queued_;
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<Mirror> inputs_;
  std::vector<Mirror> outputs_;
  std::vector<Unsized> unsized_outputs_;
  runtime::Session session_;
};

}  // namespace burnish::analysis
