// What lies behind a Context: the caller's tensors, and what follows from each recent shape.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "burnish/engine.h"
#include "runtime/module.h"
#include "runtime/reservation.h"
#include "runtime/runner.h"
#include "runtime/shape_binding.h"

namespace burnish::runtime {

/// Whether a shape from `Session::output_shape` has a size that only the run will show.
bool depends_on_data(const Shape& shape);

/// Without control flow, a run at the shapes of the one before allocates nothing, even if the
/// addresses have changed.
class Session {
 public:
  /// The number of shapes whose launch lists are kept.
  static constexpr std::size_t kMostShapes = Linker::kMostShapes;

  explicit Session(std::shared_ptr<const Module> module, const SessionOptions& options = {});

  void bind(const std::string& name, const TensorView& tensor);
  /// As `bind`, but each looks for the name on its own side only.
  void bind_input(const std::string& name, const TensorView& tensor);
  void bind_output(const std::string& name, const TensorView& tensor);
  void unbind(const std::string& name);
  void unbind_all();
  void set_output_allocator(OutputAllocator allocator) { allocator_ = std::move(allocator); }

  const Shape& output_shape(const std::string& name);
  /// The profile that the bound inputs will run.
  std::size_t variant() { return current_instance().bound.variant; }
  void enqueue(backend::Stream stream);
  void synchronize();
  const TensorView& output(const std::string& name) const;
  std::size_t activation_bytes() const;
  std::size_t arena_bytes_needed();
  void lend_arena(std::span<std::byte> memory);

 private:
  struct Binding {
    bool bound = false;
    /// The caller's memory. For an output that is not bound, that which the allocator gave.
    TensorView view;
    /// Whether this run copies between `view` and `staged`.
    bool copied = false;
    /// The memory that this run may write for an output.
    const void* written = nullptr;
    std::size_t written_bytes = 0;
    Memory staging;
    TensorView staged;
    /// Of an output: where the last run put it.
    TensorView result;
  };

  /// All that follows from one set of input shapes.
  struct Instance {
    std::vector<Shape> shapes;  ///< By port, with -1 for each size that data sets.
    BoundSizes bound;
  };

  bool is_input(std::size_t port) const { return port < module_->inputs.size(); }
  /// Whether it is an output that overwrites an input.
  bool is_state(std::size_t port) const { return port_at(port).overwrites >= 0; }
  const Port& port_at(std::size_t port) const;
  std::size_t find_port(const std::string& name) const;
  std::size_t find_output(const std::string& name) const;
  void bind_port(std::size_t port, const TensorView& tensor);

  Instance& current_instance();
  Instance make_instance() const;
  std::size_t bytes_of(std::size_t port, const Shape& shape) const;
  void* stage(std::size_t port, const Shape& shape);
  void place_output(std::size_t port, const Shape& shape);
  void defer_output(std::size_t port);
  void place_state(std::size_t port, const Shape& shape);
  void place_input(std::size_t port, const Shape& shape);
  void deliver_output(std::size_t port, backend::Stream stream);
  void deliver_states(backend::Stream stream);
  /// The first output before `end`, other than one that overwrites `input`, that this run writes
  /// inside that range, or `end`.
  std::size_t overlapping_output(const void* data, std::size_t bytes, std::size_t end,
                                 std::optional<std::size_t> input = {}) const;
  void require_own_memory(std::size_t port) const;

  std::shared_ptr<const Module> module_;
  Device device_;
  std::optional<std::size_t> variant_;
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
  Reservation reservation_;
  Runner runner_;
};

}  // namespace burnish::runtime
