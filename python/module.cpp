// The C++ API as burnish._core. The package around it gives the API its Python form.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string_view>
#include <tuple>
#include <utility>

#include "array.h"
#include "burnish/burnish.h"
#include "network.h"
#include "quantization.h"
#include "torch_call.h"

namespace burnish::python {
namespace {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using RangeTuples = std::map<std::string, std::tuple<Shape, Shape, Shape>>;

/// Text from a damaged file need not be UTF-8.
nb::str lossy_text(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

void set_error(const char* type, const Error& error) {
  const nb::object cls = nb::module_::import_("burnish._errors").attr(type);
  PyErr_SetObject(cls.ptr(), lossy_text(error.what()).ptr());
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const UnsupportedError& error) {
    set_error("UnsupportedError", error);
  } catch (const InputError& error) {
    set_error("InputError", error);
  } catch (const OutOfMemoryError& error) {
    set_error("OutOfMemoryError", error);
  } catch (const DeviceError& error) {
    set_error("DeviceError", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

void log_to_python(LogLevel level, const std::string& message) {
  const nb::gil_scoped_acquire gil;
  const char* method = level == LogLevel::debug ? "debug" : "info";
  if (level == LogLevel::warning) method = "warning";
  nb::module_::import_("logging").attr("getLogger")("burnish").attr(method)(lossy_text(message));
}

/// `report` is a bool or a callable, and must outlive the result. Ctrl-C is noticed here.
ProgressCallback progress_from(nb::handle report) {
  const ProgressCallback console = report.is(Py_True) ? console_progress() : nullptr;
  return [report, console](const Progress& progress) {
    if (console) console(progress);
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (PyCallable_Check(report.ptr()) != 0) report(progress.phase, progress.done, progress.total);
  };
}

/// The result refers to `progress`.
BuildOptions make_options(const std::string& device, const std::string& precision,
                          const std::vector<std::pair<std::string, std::string>>& layer_precisions,
                          const std::map<std::string, std::string>& io_formats,
                          const std::vector<std::string>& padded_outputs,
                          const std::vector<RangeTuples>& profiles, int threads,
                          int optimization_level, std::size_t workspace_limit,
                          const std::filesystem::path& timing_cache,
                          const std::vector<std::string>& disabled_libraries, nb::handle progress,
                          const std::string& weights, std::size_t memory_budget,
                          const std::map<std::string, std::string>& in_place_outputs,
                          const std::string& quantize, const RangeRows& calibration,
                          const LiftRows& lifted_layers, const std::filesystem::path& reuse,
                          bool retune, const Facts& layer_tactics, int tune_streams) {
  BuildOptions options{.device = device,
                       .precision = parse_precision(precision),
                       .io_formats = io_formats,
                       .padded_outputs = padded_outputs,
                       .threads = threads,
                       .optimization_level = optimization_level,
                       .workspace_limit = workspace_limit,
                       .timing_cache = timing_cache,
                       .disabled_libraries = disabled_libraries,
                       .log = log_to_python,
                       .progress = progress_from(progress),
                       .weights = parse_weight_policy(weights),
                       .memory_budget = memory_budget,
                       .in_place_outputs = in_place_outputs,
                       .quantize = parse_quantization(quantize),
                       .calibration = from_rows(calibration),
                       .lifted_layers = from_rows(lifted_layers),
                       .reuse = reuse,
                       .retune = retune,
                       .layer_tactics = layer_tactics,
                       .tune_streams = tune_streams};
  for (const auto& [pattern, name] : layer_precisions) {
    options.layer_precisions.emplace_back(pattern, parse_precision(name));
  }
  for (const RangeTuples& ranges : profiles) {
    Profile& profile = options.profiles.emplace_back();
    for (const auto& [name, range] : ranges) {
      profile[name] = {std::get<0>(range), std::get<1>(range), std::get<2>(range)};
    }
  }
  return options;
}

Engine load_engine(const std::filesystem::path& path, const std::string& device,
                   const std::string& tune, int threads, const std::filesystem::path& timing_cache,
                   nb::handle progress, std::size_t memory_budget, bool allow_timing_only) {
  const LoadOptions options{.device = device,
                            .tune = parse_tune_policy(tune),
                            .threads = threads,
                            .timing_cache = timing_cache,
                            .log = log_to_python,
                            .progress = progress_from(progress),
                            .memory_budget = memory_budget,
                            .allow_timing_only = allow_timing_only};
  const nb::gil_scoped_release released;
  return Engine::load(path, options);
}

Engine refit_engine(const Engine& engine, const Network& network, const std::string& weights,
                    std::size_t memory_budget, nb::handle progress) {
  const RefitOptions options{.weights = parse_weight_policy(weights),
                             .memory_budget = memory_budget,
                             .log = log_to_python,
                             .progress = progress_from(progress)};
  const nb::gil_scoped_release released;
  return engine.refit(network, options);
}

nb::list describe(const std::vector<TensorInfo>& tensors) {
  nb::list rows;
  for (const TensorInfo& tensor : tensors) {
    rows.append(nb::make_tuple(tensor.name, to_string(tensor.dtype), tensor.shape, tensor.axes,
                               tensor.overwrites));
  }
  return rows;
}

std::vector<RangeTuples> describe_profiles(const Engine& engine) {
  std::vector<RangeTuples> profiles;
  for (const Profile& profile : engine.profiles()) {
    RangeTuples& ranges = profiles.emplace_back();
    for (const auto& [name, range] : profile) ranges[name] = {range.min, range.opt, range.max};
  }
  return profiles;
}

nb::list describe_layers(const Engine& engine, std::size_t profile) {
  nb::list rows;
  for (const LayerInfo& layer : engine.layers(profile)) {
    rows.append(nb::make_tuple(layer.kind, layer.tactic, to_string(layer.dtype), layer.sources,
                               layer.tuned_microseconds, layer.name));
  }
  return rows;
}

nb::tuple run_benchmark(const Engine& engine, const HeldArrays& inputs,
                        const std::map<std::string, Shape>& shapes, double warmup_seconds,
                        double seconds, std::size_t iterations, bool transfers,
                        std::size_t streams) {
  const BenchmarkOptions options{.inputs = views_of(inputs),
                                 .shapes = shapes,
                                 .warmup_seconds = warmup_seconds,
                                 .seconds = seconds,
                                 .iterations = iterations,
                                 .transfers = transfers,
                                 .progress = progress_from(Py_False),
                                 .streams = streams};
  const BenchmarkResult result = [&] {
    const nb::gil_scoped_release released;
    return benchmark(engine, options);
  }();
  nb::list phases;
  for (const Distribution& ms : {result.latency, result.enqueue, result.host_to_device,
                                 result.compute, result.device_to_host}) {
    phases.append(nb::make_tuple(ms.min, ms.mean, ms.median, ms.p90, ms.p95, ms.p99, ms.max));
  }
  return nb::make_tuple(result.iterations, result.throughput, result.shapes, phases,
                        result.warnings);
}

Array allocate_array(const Engine& engine, const std::string& type, const Shape& shape) {
  const DType dtype = parse_dtype(type);
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t size : shape) bytes *= static_cast<std::size_t>(size);
  const std::shared_ptr<void> memory = engine.allocate(bytes);
  return {{memory.get(), dtype, shape, {}, engine.device()}, memory};
}

Arrays run_to_host(const Engine& engine, const HeldArrays& inputs) {
  Arrays outputs;
  for (const auto& [name, tensor] : engine.run(views_of(inputs))) {
    outputs[name] = {tensor.view(), std::make_shared<Tensor>(tensor)};
  }
  return outputs;
}

/// `allocate(name, dtype, shape)` returns an address. It serves this run only.
void enqueue(Context& context, std::uintptr_t stream, nb::handle allocate) {
  context.set_output_allocator(
      [allocate](const std::string& name, DType dtype, const Shape& shape) {
        const nb::gil_scoped_acquire gil;
        return reinterpret_cast<void*>(
            nb::cast<std::uintptr_t>(allocate(name, to_string(dtype), shape)));
      });
  const nb::gil_scoped_release released;
  context.enqueue(reinterpret_cast<void*>(stream));
}

void define_context(nb::module_& module) {
  nb::class_<Context>(module, "Context")
      .def("bind", [](Context& self, const std::string& name,
                      const Array& array) { self.bind(name, array.view); })
      .def("unbind", &Context::unbind)
      .def("output_shape", &Context::output_shape)
      .def("enqueue", &enqueue)
      .def("synchronize", &Context::synchronize, WithoutGil())
      .def("activation_bytes", &Context::activation_bytes)
      .def("activation_bytes_needed", &Context::activation_bytes_needed)
      .def(
          "set_activation_memory",
          [](Context& self, std::uintptr_t address, std::size_t bytes) {
            self.set_activation_memory(reinterpret_cast<void*>(address), bytes);
          },
          WithoutGil());
}

void define_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def("save", &Engine::save, WithoutGil())
      .def("device", [](const Engine& self) { return to_string(self.device()); })
      .def("inputs", [](const Engine& self) { return describe(self.inputs()); })
      .def("outputs", [](const Engine& self) { return describe(self.outputs()); })
      .def("profiles", &describe_profiles)
      .def("layers", &describe_layers)
      .def("stats",
           [](const Engine& self) {
             const BuildStats stats = self.stats();
             return nb::make_tuple(stats.tactics_timed, stats.kernels_compiled, stats.weight_bytes,
                                   stats.seconds, stats.borrowed_bytes);
           })
      .def("precision", [](const Engine& self) { return to_string(self.precision()); })
      .def("quantization", [](const Engine& self) { return to_string(self.quantization()); })
      .def("calibration", [](const Engine& self) { return to_rows(self.calibration()); })
      .def("lifted_layers", [](const Engine& self) { return to_rows(self.lifted_layers()); })
      .def("refit", &refit_engine)
      .def("create_context", &Engine::create_context, WithoutGil())
      .def("allocate", &allocate_array)
      .def("run", &run_to_host, WithoutGil())
      .def("benchmark", &run_benchmark);
}

void define_module(nb::module_& module) {
  // Engines held by daemon threads or by module globals are alive at exit, and are not leaks.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(&translate);
  define_array(module);
  define_network(module);
  define_context(module);
  define_engine(module);
  define_torch_call(module);
  define_quantization(module);
  nb::class_<BuildOptions>(module, "BuildOptions")
      .def_static("of", &make_options, nb::keep_alive<0, 12>());
  module.def("build", &build, WithoutGil());
  module.def("load", &load_engine);
  module.def("version", &version);
  module.def(
      "available_devices",
      [] {
        std::vector<std::string> names;
        for (const Device device : available_devices()) names.push_back(to_string(device));
        return names;
      },
      WithoutGil(), "\"cpu\", then \"cuda:N\" for each GPU that the driver shows.");
}

}  // namespace
}  // namespace burnish::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  burnish::python::define_module(module);
}
