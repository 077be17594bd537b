#include "runtime/runner.h"

#include <algorithm>

#include "backend/named_range.h"
#include "core/fail.h"
#include "core/tensor.h"

namespace burnish::runtime {
namespace {

constexpr size_t kTripStride = 16;

size_t bytes_of(DType dtype, const Shape& shape) { return element_count(shape) * size_of(dtype); }

}  // namespace

Runner::Runner(const Module& module, size_t expected_arena_bytes, const SessionOptions& options)
    : module_(module),
      backend_(*module.backend),
      device_(backend_.device()),
      probe_(options.probe),
      pool_(backend_),
      linker_(module, expected_arena_bytes, options) {}

void Runner::run(const Variant& variant, const Sizes& sizes, std::span<void* const> addresses,
                 std::span<const Shape> shapes, backend::Stream stream) {
  const Sequence& sequence = variant.plan.sequence;
  variant_ = &variant;
  stream_ = stream;
  for (const auto& [name, size] : sizes) sizes_[name] = size;
  pool_.release_all();
  if (held_.size() < variant.plan.register_count) held_.resize(variant.plan.register_count);
  for (Held& held : held_) held.buffer = BufferPool::kNone;
  targets_.assign(held_.size(), nullptr);

  size_t port = 0;
  for (const Register input : sequence.inputs) {
    held_[input].data = addresses[port];
    held_[input].shape = shapes[port++];
  }
  for (const Register output : sequence.outputs) targets_[output] = addresses[port++];
  perform(sequence);
}

void Runner::perform(const Sequence& sequence) {
  for (const Action& action : sequence.actions) {
    std::visit([this](const auto& held) { perform(held); }, action);
  }
}

void* Runner::create(Register target, DType dtype, const Shape& shape) {
  release(target);
  Held& held = held_[target];
  held.shape = shape;
  held.data = targets_[target];
  if (held.data == nullptr) {
    held.buffer = pool_.take(bytes_of(dtype, shape));
    held.data = pool_.address(held.buffer);
  }
  return held.data;
}

void Runner::assign(Register target, Register source) {
  pool_.add_users(held_[source].buffer, 1);
  pool_.add_users(held_[target].buffer, -1);
  held_[target] = held_[source];
}

void Runner::release(Register target) {
  pool_.add_users(std::exchange(held_[target].buffer, BufferPool::kNone), -1);
}

void Runner::perform(const Release& release) {
  for (const Register each : release.registers) this->release(each);
}

void Runner::copy(const void* source, Device from, void* target, Device to, size_t bytes) {
  if (bytes == 0) return;
  const Shape shape{static_cast<int64_t>(bytes)};
  backend_.copy({const_cast<void*>(source), DType::uint8, shape, {}, from},
                {target, DType::uint8, shape, {}, to}, stream_);
}

void Runner::perform(const Launch& launch) {
  const Segment& segment = variant_->segments[launch.segment];
  const Linker::Linked& linked = linker_.link(segment, sizes_);
  ports_.clear();
  for (const Register input : launch.inputs) ports_.push_back(held_[input].data);
  for (size_t i = 0; i < launch.outputs.size(); ++i) {
    if (launch.in_place[i] >= 0) targets_[launch.outputs[i]] = ports_[launch.in_place[i]];
    ports_.push_back(create(launch.outputs[i], segment.outputs[i].dtype, linked.output_shapes[i]));
  }
  linked.executable->run(ports_, stream_);
}

const int64_t* Runner::fetch(std::span<const Register> registers, size_t bytes) {
  const size_t room = registers.size() * sizeof(int64_t);
  if (!fetched_.holds(room)) fetched_ = {backend_.allocate_pinned(2 * room), 2 * room};
  auto* const values = static_cast<int64_t*>(fetched_.data.get());
  for (size_t i = 0; i < registers.size(); ++i) {
    values[i] = 0;
    copy(held_[registers[i]].data, device_, values + i, Device::cpu(), bytes);
  }
  backend_.synchronize(stream_);
  return values;
}

void Runner::perform(const Read& read) {
  const int64_t* values = fetch(read.scalars, sizeof(int64_t));
  for (const NamedSize& size : read.sizes) set_size(size, *values++, sizes_);
}

void Runner::perform(const Compute& compute) {
  Shape operands = evaluate(compute.symbols, sizes_);
  auto last = computed_.find(&compute);
  if (last == computed_.end() || last->second.first != operands) {
    const int64_t value = compute_size(compute, sizes_);
    last = computed_.insert_or_assign(&compute, std::pair(std::move(operands), value)).first;
  }
  set_size(compute.size, last->second.second, sizes_);
}

void Runner::perform(const Draw& draw) {
  const int64_t nonce = (*module_.nonces)++;
  copy(&nonce, Device::cpu(), create(draw.output, DType::int64, {}), device_, sizeof(nonce));
}

/// Sets the open symbols from `shape`, and makes sure that it is what the kernels will assume.
void Runner::adopt_shape(const Shape& shape, const Dims& sizes, const Dims& open,
                         const std::string& origin) {
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (std::ranges::count(open, sizes[axis]) > 0) {
      set_size({sizes[axis], origin}, shape[axis], sizes_);
    }
  }
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (evaluate(sizes[axis], sizes_) == shape[axis]) continue;
    fail("node \"{}\" has a value of shape {} where it needs {}; check the inputs", origin,
         to_string(shape), to_string(evaluate(sizes, sizes_)));
  }
}

void Runner::take_results(const Invocation& invocation, const Registers& results) {
  for (const auto& [result, output] : invocation.yields) {
    assign(output, results[result.index]);
    adopt_shape(held_[output].shape, result.type.shape, result.binds, invocation.origin);
  }
  for (const Register each : results) release(each);
}

void Runner::perform(const Branch& branch) {
  const Sequence& body = *branch.bodies[evaluate(branch.condition, sizes_) != 0 ? 0 : 1];
  for (size_t i = 0; i < body.inputs.size(); ++i) assign(body.inputs[i], branch.operands[i]);
  perform(body);
  take_results(branch, body.outputs);
}

void Runner::start_trip(const Repeat& repeat, int64_t trip) {
  if (!trip_numbers_.holds((trip + 1) * kTripStride)) {
    if (backend_.is_capturing(stream_)) {
      fail(
          "node \"{}\" has not yet looped this often in this context; run once at these shapes "
          "before capturing",
          repeat.origin);
    }
    constexpr int64_t kFewest = 256;
    const int64_t count = std::max(2 * trip, kFewest);
    std::vector<int64_t> numbers(count * kTripStride / sizeof(int64_t));
    for (int64_t i = 0; i < count; ++i) numbers[i * kTripStride / sizeof(int64_t)] = i;
    old_trip_numbers_.push_back(std::exchange(trip_numbers_, {}));
    trip_numbers_.grow(backend_, count * kTripStride);
    copy(numbers.data(), Device::cpu(), trip_numbers_.data.get(), device_, count * kTripStride);
  }
  const Registers& inputs = repeat.body->inputs;
  held_[inputs[0]] = {static_cast<char*>(trip_numbers_.data.get()) + trip * kTripStride};
  for (size_t i = 0; i < repeat.carried; ++i) {
    assign(inputs[i + 1], repeat.results[i]);
    release(repeat.results[i]);
    adopt_shape(held_[inputs[i + 1]].shape, repeat.carried_types[i].shape, repeat.open,
                repeat.origin);
  }
  for (size_t i = repeat.carried; i < repeat.operands.size(); ++i) {
    assign(inputs[i + 1], repeat.operands[i]);
  }
}

/// Appends the body's output to its stack, which doubles when the number of trips is not known.
void Runner::stack(const Repeat& repeat, size_t index, int64_t trip, int64_t trips) {
  const Held& item = held_[repeat.body->outputs[index]];
  const DType dtype = repeat.stacked_types[index - repeat.carried];
  const size_t bytes = bytes_of(dtype, item.shape);
  Held& pile = held_[repeat.results[index]];
  if (trip == 0) {
    pile.shape = item.shape;
    pile.shape.insert(pile.shape.begin(), 0);
  } else if (!std::equal(item.shape.begin(), item.shape.end(), pile.shape.begin() + 1)) {
    fail("node \"{}\" stacks a value of shape {} on ones of {}; its trips must agree in shape",
         repeat.origin, to_string(item.shape),
         to_string(Shape(pile.shape.begin() + 1, pile.shape.end())));
  }
  if (trip == 0 || (trip + 1) * bytes > pool_.capacity(pile.buffer)) {
    const int larger = pool_.take(
        element_count({repeat.conditional ? trip + 1 : trips, static_cast<int64_t>(bytes)}));
    copy(pile.data, device_, pool_.address(larger), device_, trip * bytes);
    pool_.add_users(std::exchange(pile.buffer, larger), -1);
    pile.data = pool_.address(larger);
  }
  copy(item.data, device_, static_cast<char*>(pile.data) + trip * bytes, device_, bytes);
  ++pile.shape[0];
}

/// With no trip to show them, the sizes that only the body knows are 0.
void Runner::give_empty_stacks(const Repeat& repeat) {
  for (const auto& [result, output] : repeat.yields) {
    if (std::cmp_less(result.index, repeat.carried)) continue;
    for (const Dim symbol : result.binds) sizes_[symbol.name()] = 0;
    Shape shape = evaluate(result.type.shape, sizes_);
    shape[0] = 0;
    create(repeat.results[result.index], result.type.dtype, shape);
  }
}

void Runner::perform(const Repeat& repeat) {
  const Sequence& body = *repeat.body;
  const int64_t trips = evaluate(repeat.trips, sizes_);
  for (size_t i = 0; i < repeat.carried; ++i) assign(repeat.results[i], repeat.operands[i]);
  if (trips <= 0) give_empty_stacks(repeat);
  bool going = true;
  for (int64_t trip = 0; trip < trips && going; ++trip) {
    start_trip(repeat, trip);
    perform(body);
    for (size_t i = 0; i < repeat.carried; ++i) assign(repeat.results[i], body.outputs[i]);
    for (size_t i = repeat.carried; i < repeat.results.size(); ++i) stack(repeat, i, trip, trips);
    if (repeat.conditional) going = *fetch({&body.outputs.back(), 1}, sizeof(bool)) != 0;
    for (const Register output : body.outputs) release(output);
  }
  take_results(repeat, repeat.results);
}

void Runner::perform(const CallPlugin& call) {
  std::vector<TensorView> views;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const Held& held = held_[call.operands[i]];
    views.push_back({held.data, call.operand_types[i], held.shape, {}, device_});
  }
  for (size_t i = 0; i < call.results.size(); ++i) {
    const DType dtype = call.result_types[i].dtype;
    const Shape shape = evaluate(call.result_types[i].shape, sizes_);
    views.push_back({create(call.results[i], dtype, shape), dtype, shape, {}, device_});
  }
  if (probe_ == nullptr) {
    invoke_plugin(call, views);
  } else {
    probe_->call_plugin(call, stream_, [&] { invoke_plugin(call, views); });
  }
  take_results(call, call.results);
}

void Runner::invoke_plugin(const CallPlugin& call, const std::vector<TensorView>& views) {
  const backend::NamedRange range(call.origin.c_str());
  const size_t inputs = call.operands.size();
  const auto invoke = [&](std::span<const TensorView> all, void* stream) {
    with_location(fmt::format("node \"{}\"", call.origin),
                  [&] { call.implementation.run(all.first(inputs), all.subspan(inputs), stream); });
  };
  if (device_.kind == Device::Kind::cpu) {
    invoke(views, nullptr);
  } else if (!call.implementation.on_host) {
    backend_.with_device([&] { invoke(views, stream_); });
  } else {
    std::vector<Tensor> tensors;
    std::vector<TensorView> mirrors;
    for (const TensorView& view : views) {
      mirrors.push_back(tensors.emplace_back(view.dtype, view.shape).view());
    }
    for (size_t i = 0; i < inputs; ++i) backend_.copy(views[i], mirrors[i], stream_);
    backend_.synchronize(stream_);
    invoke(mirrors, nullptr);
    for (size_t i = inputs; i < views.size(); ++i) backend_.copy(mirrors[i], views[i], stream_);
  }
}

}  // namespace burnish::runtime
