// What a plan is on the GPU: a list of launches, which a CUDA graph only caches.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <variant>
#include <vector>

#include "backend/backend.h"
#include "cuda/driver.h"
#include "cuda/overlap.h"

namespace burnish::cuda {

struct KernelLaunch {
  CUfunction function = nullptr;
  unsigned blocks = 0;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  /// Whether it may start before the previous kernel ends. It must then wait for it itself.
  bool overlaps = false;
  /// The kernel's one struct argument.
  std::vector<std::uint64_t> words;
  /// Each is a position in `words`, and the port whose address belongs there.
  std::vector<std::pair<size_t, int>> ports;
  Footprint footprint{};
  size_t manner_word = 0;  ///< A position in `words`, if it is guided.
};

void launch(KernelLaunch& kernel, CUstream stream);

/// A library call. It never touches a port.
using LibraryLaunch = std::function<void(CUstream)>;
using Launches = std::vector<std::variant<KernelLaunch, LibraryLaunch>>;

/// Every routine of this backend.
class Routine : public backend::Routine {
 public:
  virtual void emit(const backend::Call& call, const Sizes& sizes, Launches& launches) const = 0;
};

/// The first run launches directly. If there is a second, it captures the list and replays it. A
/// run whose capture is broken launches directly, and the next tries again.
class LaunchList final : public backend::Executable {
 public:
  /// Gives a launch to put before the call at this position, or after the last.
  using Separator = std::function<KernelLaunch(size_t)>;

  LaunchList(Gpu gpu, std::span<const backend::Call> calls, const Sizes& sizes,
             const backend::LinkOptions& options, const Separator& separator = nullptr);
  void run(std::span<void* const> ports, backend::Stream stream) override;

 private:
  /// A launch that reads or writes the caller's memory.
  struct Portal {
    KernelLaunch* kernel = nullptr;
    CUgraphNode node = nullptr;
    bool stale = false;  // Whether the graph holds other addresses than `kernel` does.
  };

  /// The launches of one call.
  struct Layer {
    const char* name;
    Launches launches;
  };

  void launch_all(CUstream stream, bool note_nodes);
  void capture();
  void replay(CUstream stream);

  Gpu gpu_;
  std::vector<Layer> layers_;
  bool replays_;
  std::vector<Portal> portals_;
  bool has_run_ = false;
  Shared<CUgraph> graph_;
  Shared<CUgraphExec> instance_;
};

}  // namespace burnish::cuda
