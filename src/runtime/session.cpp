#include "runtime/session.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"
#include "runtime/memory_plan.h"
#include "runtime/schedule.h"

namespace burnish::runtime {
namespace {

constexpr std::uintptr_t kPortAlignment = 16;

std::uintptr_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

/// Whether kernels on `device` can work on the view where it lies.
bool usable_in_place(const TensorView& view, Device device) {
  return view.device.kind == device.kind && address_of(view.data) % kPortAlignment == 0 &&
         is_dense(view);
}

}  // namespace

bool depends_on_data(const Shape& shape) { return std::ranges::count(shape, -1) > 0; }

Session::Session(std::shared_ptr<const Module> module, const SessionOptions& options)
    : module_(std::move(module)),
      device_(module_->backend->device()),
      variant_(options.variant),
      bindings_(module_->inputs.size() + module_->outputs.size()),
      addresses_(bindings_.size()),
      reservation_(reserve_for_profiles(*module_)),
      runner_(*module_, reservation_.arena, options) {
  for (size_t port = 0; port < bindings_.size(); ++port) {
    ports_by_name_.emplace(port_at(port).name, port);
    bindings_[port].staged = {.dtype = port_at(port).type.dtype, .device = device_};
  }
}

const Port& Session::port_at(size_t port) const {
  return is_input(port) ? module_->inputs[port] : module_->outputs[port - module_->inputs.size()];
}

size_t Session::find_port(const std::string& name) const {
  const auto found = ports_by_name_.find(name);
  if (found == ports_by_name_.end()) {
    fail("the engine has no input or output \"{}\"; its inputs are {}, and its outputs are {}",
         name, quoted_list(names_of(module_->inputs)), quoted_list(names_of(module_->outputs)));
  }
  return found->second;
}

size_t Session::find_output(const std::string& name) const {
  const auto found = std::ranges::find(module_->outputs, name, &Port::name);
  if (found == module_->outputs.end()) {
    fail("the engine has no output \"{}\"; its outputs are {}", name,
         quoted_list(names_of(module_->outputs)));
  }
  return module_->inputs.size() + (found - module_->outputs.begin());
}

void Session::bind(const std::string& name, const TensorView& tensor) {
  bind_port(find_port(name), tensor);
}

void Session::bind_input(const std::string& name, const TensorView& tensor) {
  const auto found = ports_by_name_.find(name);
  if (found == ports_by_name_.end() || !is_input(found->second)) {
    fail("the engine has no input \"{}\"; its inputs are {}", name,
         quoted_list(names_of(module_->inputs)));
  }
  bind_port(found->second, tensor);
}

void Session::bind_output(const std::string& name, const TensorView& tensor) {
  bind_port(find_output(name), tensor);
}

void Session::bind_port(size_t port, const TensorView& tensor) {
  check_view(port_at(port), is_input(port), tensor, device_);
  Binding& binding = bindings_[port];
  if (is_input(port) && binding.view.shape != tensor.shape) shapes_changed_ = true;
  binding.view = tensor;
  binding.bound = true;
}

void Session::unbind(const std::string& name) {
  const size_t port = find_port(name);
  bindings_[port].bound = false;
  if (is_input(port)) shapes_changed_ = true;
}

void Session::unbind_all() {
  for (Binding& binding : bindings_) binding.bound = false;
  shapes_changed_ = true;
}

const Shape& Session::output_shape(const std::string& name) {
  const size_t port = find_output(name);
  return current_instance().shapes[port];
}

Session::Instance& Session::current_instance() {
  if (!shapes_changed_) return instances_.front();
  const size_t inputs = module_->inputs.size();
  std::vector<std::string> missing;
  for (size_t port = 0; port < inputs; ++port) {
    if (!bindings_[port].bound) missing.push_back(port_at(port).name);
  }
  if (!missing.empty()) {
    fail("input{} {} {} missing; the engine needs {}", missing.size() == 1 ? "" : "s",
         quoted_list(missing), missing.size() == 1 ? "is" : "are",
         quoted_list(names_of(module_->inputs)));
  }
  const auto known = std::ranges::find_if(instances_, [&](const Instance& instance) {
    for (size_t port = 0; port < inputs; ++port) {
      if (instance.shapes[port] != bindings_[port].view.shape) return false;
    }
    return true;
  });
  if (known != instances_.end()) {
    instances_.splice(instances_.begin(), instances_, known);
  } else {
    instances_.push_front(make_instance());
    if (instances_.size() > kMostShapes) instances_.pop_back();
  }
  shapes_changed_ = false;
  return instances_.front();
}

Session::Instance Session::make_instance() const {
  Instance instance;
  for (size_t port = 0; is_input(port); ++port) {
    instance.shapes.push_back(bindings_[port].view.shape);
  }
  instance.bound = bind_sizes(*module_, instance.shapes, variant_);
  const Sizes& sizes = instance.bound.sizes;
  for (const Port& output : module_->outputs) {
    Shape& shape = instance.shapes.emplace_back();
    for (const Dim size : output.type.shape) {
      Dims symbols;
      collect_variables(size, symbols);
      const bool known =
          std::ranges::all_of(symbols, [&](Dim symbol) { return sizes.contains(symbol.name()); });
      shape.push_back(known ? evaluate(size, sizes) : -1);
    }
  }
  return instance;
}

size_t Session::bytes_of(size_t port, const Shape& shape) const {
  return element_count(shape) * size_of(port_at(port).type.dtype);
}

void* Session::stage(size_t port, const Shape& shape) {
  Binding& binding = bindings_[port];
  if (!binding.staging.holds(bytes_of(port, shape))) {
    if (binding.staging.data && !is_input(port)) retired_.push_back(binding.staging.data);
    binding.staging.grow(*module_->backend, bytes_of(port, shape), reservation_.staging[port]);
  }
  binding.staged.data = binding.staging.data.get();
  binding.staged.shape = shape;
  return binding.staged.data;
}

size_t Session::overlapping_output(const void* data, size_t bytes, size_t end,
                                   std::optional<size_t> input) const {
  const std::uintptr_t start = address_of(data);
  for (size_t port = module_->inputs.size(); port < end; ++port) {
    const std::uintptr_t other = address_of(bindings_[port].written);
    if (start < other + bindings_[port].written_bytes && other < start + bytes &&
        !(input && std::cmp_equal(port_at(port).overwrites, *input))) {
      return port;
    }
  }
  return end;
}

void Session::require_own_memory(size_t port) const {
  const Binding& binding = bindings_[port];
  const size_t other = overlapping_output(binding.written, binding.written_bytes, port);
  if (other == port) return;
  fail("outputs \"{}\" and \"{}\" overlap in memory; give each its own", port_at(other).name,
       port_at(port).name);
}

void Session::place_output(size_t port, const Shape& shape) {
  Binding& binding = bindings_[port];
  const Port& output = port_at(port);
  const size_t bytes = bytes_of(port, shape);
  if (binding.bound && binding.view.shape != shape) {
    fail("output \"{}\" is bound as {}, but these inputs give {}; bind a tensor of that shape",
         output.name, to_string(binding.view.shape), to_string(shape));
  }
  if (!binding.bound && allocator_) {
    binding.view.data = allocator_(output.name, output.type.dtype, shape);
    binding.view.dtype = output.type.dtype;
    binding.view.shape = shape;
    binding.view.strides.clear();
    binding.view.device = device_;
    if (binding.view.data == nullptr && bytes > 0) {
      fail<OutOfMemoryError>("the output allocator gave no memory for \"{}\", of {} bytes",
                             output.name, bytes);
    }
  }
  const bool callers = binding.bound || allocator_;
  const bool in_place = callers && bytes > 0 && usable_in_place(binding.view, device_);
  binding.copied = callers && bytes > 0 && !in_place;
  addresses_[port] = in_place ? binding.view.data : stage(port, shape);
  binding.result = callers ? binding.view : binding.staged;
  binding.written = addresses_[port];
  binding.written_bytes = bytes;
  require_own_memory(port);
}

/// The run either leaves such an output in its input, or computes it in memory of its own.
void Session::place_state(size_t port, const Shape& shape) {
  Binding& binding = bindings_[port];
  const Port& output = port_at(port);
  const std::string& name = port_at(output.overwrites).name;
  const TensorView& state = bindings_[output.overwrites].view;
  if (binding.bound && binding.view.data != state.data) {
    fail("output \"{}\" overwrites input \"{}\", but is bound to other memory; unbind it",
         output.name, name);
  }
  const size_t bytes = bytes_of(port, shape);
  for (size_t axis = 0; bytes > 0 && axis < state.strides.size(); ++axis) {
    if (state.strides[axis] != 0 || shape[axis] == 1) continue;
    fail("input \"{}\" is updated in place, but has stride 0 on axis {}; pass a dense tensor", name,
         axis);
  }
  addresses_[port] = nullptr;
  binding.result = state;
  binding.written = state.data;
  // Of a strided tensor only the first element is known to be its own.
  binding.written_bytes = is_dense(state) ? bytes : std::min(bytes, size_of(state.dtype));
  require_own_memory(port);
}

/// An output whose shape depends on data is placed once the run has shown it.
void Session::defer_output(size_t port) {
  Binding& binding = bindings_[port];
  const bool in_place = binding.bound && usable_in_place(binding.view, device_);
  addresses_[port] = nullptr;
  binding.written = in_place ? binding.view.data : binding.staging.data.get();
  binding.written_bytes = in_place ? bytes_of(port, binding.view.shape) : binding.staging.bytes;
}

void Session::place_input(size_t port, const Shape& shape) {
  Binding& binding = bindings_[port];
  const size_t bytes = bytes_of(port, shape);
  const size_t end = bindings_.size();
  const bool in_place = bytes > 0 && usable_in_place(binding.view, device_) &&
                        overlapping_output(binding.view.data, bytes, end, port) == end;
  binding.copied = bytes > 0 && !in_place;
  addresses_[port] = in_place ? binding.view.data : stage(port, shape);
}

void Session::deliver_output(size_t port, backend::Stream stream) {
  const Runner::Held& value = runner_.output(port - module_->inputs.size());
  if (addresses_[port] == nullptr) place_output(port, value.shape);
  Binding& binding = bindings_[port];
  backend::Backend& backend = *module_->backend;
  if (value.data == addresses_[port]) {
    if (binding.copied) backend.copy(binding.staged, binding.view, stream);
  } else if (binding.written_bytes > 0) {
    TensorView& source = binding.staged;
    source.data = value.data;
    source.shape = value.shape;
    backend.copy(source, binding.result, stream);
  }
}

void Session::deliver_states(backend::Stream stream) {
  const size_t inputs = module_->inputs.size();
  backend::Backend& backend = *module_->backend;
  for (size_t port = inputs; port < bindings_.size(); ++port) {
    if (!is_state(port)) continue;
    Binding& binding = bindings_[port];
    const size_t input = port_at(port).overwrites;
    void* const value = runner_.output(port - inputs).data;
    const bool moves = value != addresses_[input];
    binding.copied = binding.written_bytes > 0 && (moves || bindings_[input].copied);
    if (!binding.copied) continue;
    binding.staged.data = value;
    binding.staged.shape = binding.result.shape;
    // The value may be another input, which is about to be overwritten too.
    if (moves && std::ranges::count(std::span(addresses_).first(inputs), value) > 0) {
      const TensorView source = binding.staged;
      stage(port, source.shape);
      backend.copy(source, binding.staged, stream);
    }
  }
  for (size_t port = inputs; port < bindings_.size(); ++port) {
    const Binding& binding = bindings_[port];
    if (is_state(port) && binding.copied) backend.copy(binding.staged, binding.result, stream);
  }
}

void Session::enqueue(backend::Stream stream) {
  const Instance& instance = current_instance();
  const Variant& variant = module_->variants[instance.bound.variant];
  backend::Backend& backend = *module_->backend;
  if (variant.plan.host_step && backend.is_capturing(stream)) {
    fail(
        "the run cannot be captured in a CUDA graph, because node \"{}\" needs the host in the "
        "middle of it; enqueue outside the capture, or pad the outputs whose size depends on data",
        *variant.plan.host_step);
  }
  has_results_ = false;
  const size_t inputs = module_->inputs.size();
  for (size_t port = inputs; port < bindings_.size(); ++port) {
    if (is_state(port)) {
      place_state(port, instance.shapes[port]);
    } else if (depends_on_data(instance.shapes[port])) {
      defer_output(port);
    } else {
      place_output(port, instance.shapes[port]);
    }
  }
  for (size_t port = 0; port < inputs; ++port) place_input(port, instance.shapes[port]);

  // The run before may still be using the arena.
  if (last_stream_ && *last_stream_ != stream) backend.switch_stream(stream);
  last_stream_ = stream;
  for (size_t port = 0; port < inputs; ++port) {
    const Binding& binding = bindings_[port];
    if (binding.copied) backend.copy(binding.view, binding.staged, stream);
  }
  runner_.run(variant, instance.bound.sizes, addresses_, instance.shapes, stream);
  for (size_t port = inputs; port < bindings_.size(); ++port) {
    if (!is_state(port)) deliver_output(port, stream);
  }
  deliver_states(stream);
  retired_.clear();
  has_results_ = true;
}

void Session::synchronize() {
  if (last_stream_) module_->backend->synchronize(*last_stream_);
}

const TensorView& Session::output(const std::string& name) const {
  const size_t port = find_output(name);
  if (!has_results_) fail("output \"{}\" has no value yet; call enqueue first", name);
  return bindings_[port].result;
}

size_t Session::activation_bytes() const {
  size_t bytes = runner_.bytes();
  for (const Binding& binding : bindings_) bytes += binding.staging.bytes;
  return bytes;
}

size_t Session::arena_bytes_needed() {
  const BoundSizes& bound = current_instance().bound;
  const auto is_known = [&](Dim symbol) { return bound.sizes.contains(symbol.name()); };
  const auto holds = [&](const ir::Constraint& each) { return each.holds(bound.sizes); };
  size_t bytes = 0;
  for (const Segment& segment : module_->variants[bound.variant].segments) {
    // A branch that these sizes do not take may have no plan at them.
    if (std::ranges::all_of(segment.symbols, is_known) &&
        std::ranges::all_of(segment.assumptions, holds))
      bytes = std::max(bytes, Schedule(segment, bound.sizes).arena_bytes());
  }
  return bytes;
}

void Session::lend_arena(std::span<std::byte> memory) {
  if (address_of(memory.data()) % kArenaAlignment != 0) {
    fail("the activation memory is not aligned to {} bytes; allocate it so", kArenaAlignment);
  }
  Linker& linker = runner_.linker();
  if (memory.data() == linker.lent().data() && memory.size() == linker.lent().size()) return;
  if (last_stream_) module_->backend->switch_stream(nullptr);
  linker.lend(memory);
}

}  // namespace burnish::runtime
