// The launch lists of a session's segments at their recent sizes, and the arena that all share.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/device_memory.h"
#include "runtime/probe.h"

namespace burnish::runtime {

class Linker {
 public:
  /// The number of launch lists that are kept for each segment.
  static constexpr std::size_t kMostShapes = 64;

  struct Linked {
    Shape sizes;  ///< By symbol of the segment.
    std::vector<Shape> output_shapes;
    std::unique_ptr<backend::Executable> executable;
  };

  Linker(const Module& module, std::size_t expected_bytes, const SessionOptions& options)
      : backend_(*module.backend),
        expected_bytes_(expected_bytes),
        options_{.replays = options.replays, .side_by_side = module.overlaps_layers},
        probe_(options.probe) {}

  /// The result is valid until the next call. It allocates nothing at sizes that it has kept.
  const Linked& link(const Segment& segment, const Sizes& sizes);
  std::size_t bytes() const { return arena_.bytes; }

  /// Takes the caller's memory as the arena, or with null its own again. No work may be in flight.
  void lend(std::span<std::byte> memory);
  std::span<std::byte> lent() const { return lent_; }

 private:
  backend::Backend& backend_;
  std::size_t expected_bytes_;
  backend::LinkOptions options_;
  Probe* probe_;
  /// The most recently used first.
  std::unordered_map<const Segment*, std::list<Linked>> kept_;
  Shape wanted_;
  std::span<std::byte> lent_;
  /// Freeing it waits for the work in flight, so it goes before the launch lists do.
  Memory arena_;
};

}  // namespace burnish::runtime
