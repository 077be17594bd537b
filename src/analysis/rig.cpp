#include "analysis/rig.h"

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"

namespace burnish::analysis {
namespace {

void check_options(const runtime::Module& module, const BenchmarkOptions& options) {
  for (const double seconds :
       {options.seconds, options.warmup_seconds, options.delay_seconds, options.idle_seconds}) {
    if (!std::isfinite(seconds) || seconds < 0) {
      fail("a benchmark cannot last {} seconds; give a duration of 0 or more", seconds);
    }
  }
  constexpr size_t kMostStreams = 256;
  if (options.streams < 1 || options.streams > kMostStreams)
    fail("a benchmark cannot have {} streams; use 1 to {}", options.streams, kMostStreams);
  if (options.profile && *options.profile >= module.variants.size()) {
    fail("the engine has no profile {}; it has {}, numbered from 0", *options.profile,
         module.variants.size());
  }
  const std::vector<std::string> names = runtime::names_of(module.inputs);
  const auto require_input = [&](const std::string& name) {
    if (std::ranges::count(names, name) > 0) return;
    fail("the engine has no input \"{}\"; its inputs are {}", name, quoted_list(names));
  };
  for (const auto& entry : options.inputs) require_input(entry.first);
  for (const auto& entry : options.shapes) require_input(entry.first);
}

}  // namespace

std::map<std::string, Shape> input_shapes(const runtime::Module& module,
                                          const BenchmarkOptions& options) {
  check_options(module, options);
  std::map<std::string, Shape> shapes = options.shapes;
  for (const auto& [name, view] : options.inputs) shapes[name] = view.shape;
  Sizes sizes;
  for (const runtime::Port& port : module.inputs) {
    const auto given = shapes.find(port.name);
    if (given == shapes.end() || given->second.size() != port.type.shape.size()) continue;
    for (size_t axis = 0; axis < port.type.shape.size(); ++axis) {
      const Dim size = port.type.shape[axis];
      if (!size.is_constant()) sizes.emplace(size.name(), given->second[axis]);
    }
  }
  const auto fitting = std::ranges::find_if(
      module.variants, [&](const auto& variant) { return runtime::fits(variant.sizes, sizes); });
  const size_t first = fitting == module.variants.end() ? 0 : fitting - module.variants.begin();
  const Sizes& opt = module.variants[options.profile.value_or(first)].sizes.opt;
  sizes.insert(opt.begin(), opt.end());
  for (const runtime::Port& port : module.inputs) {
    shapes.try_emplace(port.name, evaluate(port.type.shape, sizes));
  }
  return shapes;
}

Rig::Rig(const std::shared_ptr<const runtime::Module>& module, const BenchmarkOptions& options,
         runtime::Probe* probe)
    : backend_(*module->backend),
      transfers_(options.transfers && backend_.device().kind != Device::Kind::cpu),
      spins_(options.spin_wait),
      stream_(backend_.create_stream()),
      session_(module, {probe, options.cuda_graph, options.profile}) {
  const std::map<std::string, Shape> shapes = input_shapes(*module, options);
  // A shape that the engine refuses should say so, and not first run out of memory.
  char placeholder = 0;
  for (const runtime::Port& port : module->inputs) {
    const auto given = options.inputs.find(port.name);
    session_.bind(port.name, given != options.inputs.end()
                                 ? given->second
                                 : TensorView{&placeholder, port.type.dtype, shapes.at(port.name)});
  }
  for (const runtime::Port& port : module->outputs) {
    const Shape& shape = session_.output_shape(port.name);
    if (port.overwrites >= 0) continue;
    if (runtime::depends_on_data(shape)) {
      unsized_outputs_.push_back({port.name});
      continue;
    }
    outputs_.push_back(mirror(port.type.dtype, shape));
    session_.bind_output(port.name, outputs_.back().device);
  }
  for (const runtime::Port& port : module->inputs) add_input(port, shapes.at(port.name), options);
  for (const runtime::Port& port : module->outputs) {
    if (port.overwrites >= 0) inputs_[port.overwrites].is_state = true;
  }
  set_clock(Clock::now());
}

void Rig::set_clock(Clock::time_point origin) {
  origin_ = origin;
  stopwatch_ = backend_.create_stopwatch(spins_);
  stopwatch_->mark(stream_.get());
  backend_.synchronize(stream_.get());
  oldest_mark_ = now();
}

void Rig::enqueue() {
  void* const stream = stream_.get();
  stopwatch_->mark(stream);
  if (transfers_) {
    for (const Mirror& input : inputs_) {
      if (!input.is_state) copy(input.host, input.device);
    }
    stopwatch_->mark(stream);
  }
  const double start = now();
  session_.enqueue(stream);
  const double end = now();
  stopwatch_->mark(stream);
  if (transfers_) {
    copy_outputs();
    stopwatch_->mark(stream);
  }
  queued_.push_back({start, end});
}

void Rig::collect(std::vector<RunTimes>& runs, size_t left) {
  for (; queued_.size() > left; queued_.pop_front()) {
    const std::vector<double> laps = stopwatch_->laps(transfers_ ? 4 : 2);
    auto lap = laps.begin();
    RunTimes& run = runs.emplace_back(queued_.front());
    run.start = oldest_mark_ + *lap++;
    run.compute_start = run.start + (transfers_ ? *lap++ : 0);
    run.compute_end = run.compute_start + *lap++;
    run.end = oldest_mark_ = run.compute_end + (transfers_ ? *lap : 0);
  }
}

Rig::Mirror Rig::mirror(DType dtype, const Shape& shape) {
  const size_t bytes = std::max<size_t>(element_count(shape) * size_of(dtype), 1);
  Mirror made{{nullptr, dtype, shape}, {nullptr, dtype, shape, {}, backend_.device()}};
  made.device.data = memory_.emplace_back(backend_.allocate(bytes)).get();
  if (transfers_) made.host.data = memory_.emplace_back(backend_.allocate_pinned(bytes)).get();
  return made;
}

void Rig::add_input(const runtime::Port& port, const Shape& shape,
                    const BenchmarkOptions& options) {
  const auto seed = static_cast<std::uint32_t>(inputs_.size());
  const Mirror& input = inputs_.emplace_back(mirror(port.type.dtype, shape));
  const auto given = options.inputs.find(port.name);
  const bool random = given == options.inputs.end();
  const Tensor values = random ? random_tensor(port.type.dtype, shape, seed) : Tensor();
  copy(random ? values.view() : given->second, input.device);
  if (transfers_) copy(input.device, input.host);
  backend_.synchronize(stream_.get());
  session_.bind(port.name, input.device);
}

void Rig::copy(const TensorView& source, const TensorView& target) {
  if (element_count(source.shape) > 0) backend_.copy(source, target, stream_.get());
}

void Rig::copy_outputs() {
  for (const Mirror& output : outputs_) copy(output.device, output.host);
  for (auto& [name, host] : unsized_outputs_) {
    const TensorView& result = session_.output(name);
    const size_t bytes = std::max<size_t>(element_count(result.shape) * size_of(result.dtype), 1);
    if (!host.holds(bytes)) host = {memory_.emplace_back(backend_.allocate_pinned(bytes)), bytes};
    copy(result, {host.data.get(), result.dtype, result.shape});
  }
}

}  // namespace burnish::analysis
