// What a target offers: memory, streams, timing, tactics and the launch list.
#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/code_cache.h"
#include "burnish/options.h"
#include "kernel/lower.h"

namespace burnish::backend {

/// A CUstream. The CPU ignores it.
using Stream = void*;

/// One tactic, made ready for one problem. It serves every shape, and any number of threads.
class Routine {
 public:
  Routine() = default;
  Routine(const Routine&) = delete;
  Routine& operator=(const Routine&) = delete;
  virtual ~Routine() = default;

  /// Scratch bytes that a call needs for itself alone.
  virtual std::size_t workspace(const Sizes& /*sizes*/) const { return 0; }
  /// Names the form in which it reads a weight slot. Empty means as the weight is.
  virtual std::string packing(int /*slot*/) const { return {}; }
  /// The bytes to put on the device for a weight slot that has a packing.
  virtual Tensor pack(int /*slot*/, const Tensor& weight) const { return weight; }
  /// The CodeCache entries from which it can be prepared again without compiling.
  virtual std::vector<std::string> code_keys() const { return {}; }
};

/// A routine with its memory, at one shape.
struct Call {
  const Routine* routine = nullptr;
  /// By slot. Null for an input or output, whose address comes with each run.
  std::vector<void*> pointers;
  /// By slot: a position in the addresses given to Executable::run, or -1.
  std::vector<int> ports;
  void* workspace = nullptr;
  const char* layer = "";  ///< Its name in a profiler's timeline.
};

struct LinkOptions {
  bool replays = true;       ///< Whether the launches are cached in a graph.
  bool side_by_side = true;  ///< Whether independent calls may overlap.
  bool timed = false;        ///< Whether it notes when each call ends.
};

/// A launch list. One thread uses it at a time.
class Executable {
 public:
  Executable() = default;
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  /// `ports` are dense, 16-byte-aligned memory on the device. They may differ from run to run.
  virtual void run(std::span<void* const> ports, Stream stream) = 0;
  /// If it is timed: waits, and gives the milliseconds of each call in each run since the last
  /// time.
  virtual std::vector<double> take_times() { return {}; }
};

/// Marks points in a stream.
class Stopwatch {
 public:
  Stopwatch() = default;
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  virtual ~Stopwatch() = default;

  virtual void mark(Stream stream) = 0;
  /// Waits for the oldest `count` stretches between neighbouring marks, and gives the milliseconds
  /// of each. The mark that ends them is then the oldest.
  virtual std::vector<double> laps(std::size_t count) = 0;
};

struct SearchOptions {
  static constexpr int kHighestLevel = 5;
  static constexpr int kMostStreams = 32;

  int level = 3;
  std::size_t workspace_limit = 0;
  std::vector<std::string> disabled_libraries;
  int streams = 1;
};

struct Measurement {
  std::optional<double> microseconds;  ///< Absent if the routine failed or was wrong.
  std::string failure;
};

/// Every member is thread-safe.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Device device() const = 0;
  /// The hardware that tuning records hold for, such as "NVIDIA H100 80GB HBM3 sm_90".
  virtual std::string fingerprint() const = 0;
  virtual kernel::Target target() const = 0;
  virtual Facts hardware() const { return {{"Device", fingerprint()}}; }
  /// The versions of the driver, and of the libraries that this process has loaded.
  virtual Facts software() const { return {}; }
  virtual Ceilings ceilings() { return {}; }

  /// Device memory, aligned to at least 64 bytes. Freeing it waits for the work that uses it.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  /// The bytes that could be allocated now.
  virtual std::size_t free_memory() { return std::numeric_limits<std::size_t>::max(); }
  /// Host memory that the device copies to and from fastest.
  virtual std::shared_ptr<void> allocate_pinned(std::size_t bytes) = 0;
  /// Copies elements in stream order between views of one type and shape, each of which is on the
  /// host or on this device, with any strides and alignment. Host memory that is not pinned is done
  /// with on return.
  virtual void copy(const TensorView& source, const TensorView& target, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;
  /// Orders `next` after all the work given to other streams so far, unless it is being captured.
  virtual void switch_stream(Stream next) = 0;
  /// Whether work given to the stream is recorded into the caller's graph and not run.
  virtual bool is_capturing(Stream /*stream*/) { return false; }
  /// Runs a plugin's code with this device current.
  virtual void with_device(const std::function<void()>& work) { work(); }
  virtual std::shared_ptr<void> create_stream() = 0;
  /// Unless it `spins`, it sleeps while it waits.
  virtual std::unique_ptr<Stopwatch> create_stopwatch(bool spins) = 0;

  /// Tactic names, the likeliest first, and exactly one at level 0. The first is a kernel of our
  /// own that cannot fail.
  virtual std::vector<std::string> candidates(const kernel::Problem& problem, const Sizes& sizes,
                                              const SearchOptions& options) = 0;
  /// Compiles what `code` lacks, and adds it. `sizes` are those that it is tuned at. Throws Error
  /// if the tactic is unknown or does not serve the problem here.
  virtual std::shared_ptr<const Routine> prepare(const kernel::Problem& problem, const Sizes& sizes,
                                                 const std::string& tactic, CodeCache& code) = 0;
  /// Times each routine on random data, and checks its result against the first one's. A GPU
  /// runs it on all the `streams` at once.
  virtual std::vector<Measurement> measure(const kernel::Problem& problem, const Sizes& sizes,
                                           std::span<const Routine* const> routines,
                                           int streams) = 0;
  /// Frees what `measure` keeps between problems.
  virtual void end_tuning() {}

  /// The routines must outlive the result. It never compiles or times.
  virtual std::unique_ptr<Executable> link(std::span<const Call> calls, const Sizes& sizes,
                                           const LinkOptions& options) = 0;
};

}  // namespace burnish::backend
