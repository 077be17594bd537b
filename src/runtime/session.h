// What lies behind a Context: bindings, the arena, and a launch list for each recent shape.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "burnish/engine.h"
#include "runtime/module.h"
#include "runtime/shape_binding.h"

namespace burnish::runtime {

/// A run at the shapes of the one before allocates nothing, even if the addresses have changed.
class Session {
 public:
  /// The number of shapes whose launch lists are kept.
  static constexpr std::size_t kMostShapes = 64;

  explicit Session(std::shared_ptr<const Module> module);

  void bind(const std::string& name, const TensorView& tensor);
  /// As `bind`, but each looks for the name on its own side only.
  void bind_input(const std::string& name, const TensorView& tensor);
  void bind_output(const std::string& name, const TensorView& tensor);
  void unbind(const std::string& name);
  void unbind_all();
  void set_output_allocator(OutputAllocator allocator) { allocator_ = std::move(allocator); }

  const Shape& output_shape(const std::string& name);
  void enqueue(backend::Stream stream);
  void synchronize();
  const TensorView& output(const std::string& name) const;
  std::size_t activation_bytes() const;

 private:
  struct Memory {
    std::shared_ptr<void> data;
    std::size_t bytes = 0;
  };

  struct Binding {
    bool bound = false;
    /// The caller's memory. For an output that is not bound, that which the allocator gave.
    TensorView view;
    /// Whether this run copies between `view` and `staged`.
    bool copied = false;
    Memory staging;
    TensorView staged;
    /// Of an output: where the last run put it.
    TensorView result;
  };

  /// All that follows from one set of input shapes.
  struct Instance {
    std::vector<Shape> shapes;  ///< By port.
    std::vector<std::size_t> bytes;
    BoundSizes bound;
    std::unique_ptr<backend::Executable> executable;
  };

  bool is_input(std::size_t port) const { return port < module_->inputs.size(); }
  const Port& port_at(std::size_t port) const;
  std::size_t find_port(const std::string& name) const;
  std::size_t find_output(const std::string& name) const;
  void bind_port(std::size_t port, const TensorView& tensor);

  Instance& current_instance();
  Instance make_instance() const;
  void link(Instance& instance);
  void grow(Memory& memory, std::size_t bytes);
  void* stage(std::size_t port, const Instance& instance);
  void place_output(std::size_t port, const Instance& instance);
  void place_input(std::size_t port, const Instance& instance);
  /// The first output before `end` that this run writes inside that range, or `end`.
  std::size_t overlapping_output(const void* data, std::size_t bytes, std::size_t end,
                                 const Instance& instance) const;

  std::shared_ptr<const Module> module_;
  Device device_;
  /// The inputs, then the outputs. Where an output has an input's name, the name binds the input.
  std::vector<Binding> bindings_;
  std::unordered_map<std::string, std::size_t> ports_by_name_;
  std::vector<void*> addresses_;
  OutputAllocator allocator_;
  std::list<Instance> instances_;  ///< The most recently used first.
  bool shapes_changed_ = true;
  std::optional<backend::Stream> last_stream_;
  bool has_results_ = false;
  /// Outgrown staging memory, which this run may still read as an input.
  std::vector<std::shared_ptr<void>> retired_;
  /// Freeing it waits for the work in flight, so it goes before the launch lists do.
  Memory arena_;
};

}  // namespace burnish::runtime
