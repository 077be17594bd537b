// A way to watch a session's layers as they run, with the kernels that they always have.
#pragma once

#include <functional>
#include <optional>

#include "runtime/module.h"

namespace burnish::runtime {

/// A segment at one shape.
struct SegmentCalls {
  const Segment& segment;
  const Sizes& sizes;
  std::vector<backend::Call> calls;
  /// For each call, its position among the segment's steps, and the choice that it runs.
  std::vector<std::pair<std::size_t, const Layer*>> steps;
  backend::LinkOptions options;
};

class Probe {
 public:
  /// Takes the place of Backend::link.
  virtual std::unique_ptr<backend::Executable> link(const SegmentCalls& calls) = 0;
  virtual void call_plugin(const CallPlugin& /*plugin*/, backend::Stream /*stream*/,
                           const std::function<void()>& call) {
    call();
  }

 protected:
  ~Probe() = default;
};

struct SessionOptions {
  Probe* probe = nullptr;  ///< It must outlive the session.
  bool replays = true;
  /// The profile to run, in place of the first that fits.
  std::optional<std::size_t> variant{};
};

}  // namespace burnish::runtime
