#include "burnish/engine.h"

#include <algorithm>
#include <mutex>

#include "analysis/benchmark.h"
#include "analysis/layers.h"
#include "api/access.h"
#include "builder/engine_file.h"
#include "builder/pipeline.h"
#include "core/fail.h"
#include "core/file_kind.h"
#include "cuda/backend.h"
#include "runtime/session.h"

namespace burnish {
namespace {

std::vector<TensorInfo> describe(const runtime::Module& module,
                                 const std::vector<runtime::Port>& ports) {
  std::vector<TensorInfo> infos;
  for (const runtime::Port& port : ports) {
    infos.push_back(analysis::describe_tensor(port.name, port.type.dtype, port.type.shape));
    if (port.overwrites >= 0) infos.back().overwrites = module.inputs[port.overwrites].name;
  }
  return infos;
}

}  // namespace

std::string version() { return BURNISH_VERSION; }

std::vector<Device> available_devices() {
  std::vector<Device> devices{Device::cpu()};
  const int gpus = cuda::take_census().devices;
  for (int index = 0; index < gpus; ++index) devices.push_back(Device::cuda(index));
  return devices;
}

bool is_engine_file(const std::filesystem::path& path) {
  try {
    return MappedFile(path).bytes().starts_with(kEngineMagic);
  } catch (const InputError&) {
    return false;
  }
}

/// The sessions of `run`, one for each thread that has been inside it at the same time.
struct Engine::IdleContexts {
  using Lease = std::unique_ptr<runtime::Session, std::function<void(runtime::Session*)>>;

  Lease lease(const std::shared_ptr<const CompiledModel>& model) {
    const std::scoped_lock lock(mutex);
    if (idle.empty()) {
      all.push_back(std::make_unique<runtime::Session>(builder::module_of(model)));
      // With room for all, giving one back cannot throw.
      idle.reserve(all.size());
      idle.push_back(all.back().get());
    }
    Lease session(idle.back(), [this](runtime::Session* returned) {
      returned->unbind_all();
      const std::scoped_lock relock(mutex);
      idle.push_back(returned);
    });
    idle.pop_back();
    return session;
  }

  std::mutex mutex;
  std::vector<std::unique_ptr<runtime::Session>> all;
  std::vector<runtime::Session*> idle;
};

Engine::Engine(std::shared_ptr<const CompiledModel> model)
    : model_(std::move(model)), idle_(std::make_shared<IdleContexts>()) {}

Engine build(const Network& network, const BuildOptions& options) {
  return ApiAccess::engine(builder::build(ApiAccess::model(network), options));
}

Engine Engine::load(const std::filesystem::path& path, const LoadOptions& options) {
  return Engine(builder::load(path, options));
}

void Engine::save(const std::filesystem::path& path) const {
  builder::write_engine_file(path, model_->portable, model_->tuning);
}

Engine Engine::refit(const Network& network, const RefitOptions& options) const {
  return Engine(builder::refit(*model_, ApiAccess::model(network), options));
}

Device Engine::device() const { return model_->module.backend->device(); }
std::vector<TensorInfo> Engine::inputs() const {
  return describe(model_->module, model_->module.inputs);
}
std::vector<TensorInfo> Engine::outputs() const {
  return describe(model_->module, model_->module.outputs);
}
BuildStats Engine::stats() const { return model_->stats; }
Precision Engine::precision() const { return model_->portable.options.precision; }
Quantization Engine::quantization() const { return model_->portable.options.quantize; }
Calibration Engine::calibration() const { return model_->portable.options.calibration; }
std::vector<LiftedLayer> Engine::lifted_layers() const {
  return model_->portable.options.lifted_layers;
}

std::vector<Profile> Engine::profiles() const {
  std::vector<Profile> profiles;
  for (const runtime::Variant& variant : model_->module.variants) {
    Profile& profile = profiles.emplace_back();
    for (const runtime::Port& input : model_->module.inputs) {
      const Dims& shape = input.type.shape;
      profile[input.name] = {evaluate(shape, variant.sizes.min), evaluate(shape, variant.sizes.opt),
                             evaluate(shape, variant.sizes.max)};
    }
  }
  return profiles;
}

std::vector<LayerInfo> Engine::layers(std::size_t profile) const {
  std::vector<LayerInfo> layers;
  for (analysis::PlannedLayer& layer : analysis::list_layers(*model_, profile))
    layers.push_back(std::move(layer.info));
  return layers;
}

Context Engine::create_context() const {
  return ApiAccess::context(std::make_unique<runtime::Session>(builder::module_of(model_)));
}

std::shared_ptr<void> Engine::allocate(std::size_t bytes) const {
  // The memory may outlive the engine, but not the backend that frees it.
  struct Allocation {
    std::shared_ptr<backend::Backend> backend;
    std::shared_ptr<void> memory;
  };
  const std::shared_ptr<backend::Backend>& backend = model_->module.backend;
  const auto owner = std::make_shared<Allocation>(
      Allocation{backend, backend->allocate(std::max<std::size_t>(bytes, 1))});
  return {owner, owner->memory.get()};
}

std::map<std::string, Tensor> Engine::run(const std::map<std::string, TensorView>& inputs) const {
  const IdleContexts::Lease session = idle_->lease(model_);
  for (const auto& [name, view] : inputs) session->bind_input(name, view);
  std::map<std::string, Tensor> outputs;
  for (const runtime::Port& port : model_->module.outputs) {
    const Shape& shape = session->output_shape(port.name);
    if (port.overwrites >= 0 || runtime::depends_on_data(shape)) continue;
    const Tensor output(port.type.dtype, shape);
    session->bind_output(port.name, output.view());
    outputs.emplace(port.name, output);
  }
  session->enqueue(nullptr);
  for (const runtime::Port& port : model_->module.outputs) {
    if (port.overwrites >= 0 || outputs.contains(port.name)) continue;
    const TensorView& result = session->output(port.name);
    const Tensor& output = outputs[port.name] = Tensor(result.dtype, result.shape);
    if (output.size() > 0) model_->module.backend->copy(result, output.view(), nullptr);
  }
  session->synchronize();
  return outputs;
}

BenchmarkResult benchmark(const Engine& engine, const BenchmarkOptions& options) {
  return analysis::benchmark(builder::module_of(ApiAccess::model(engine)), options);
}

}  // namespace burnish
