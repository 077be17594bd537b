#include "trtexec_build.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "trtexec_log.h"
#include "words.h"

namespace burnish::cli::trtexec {
namespace {

using Formats = std::map<std::string, std::string>;

bool matches(const std::string& pattern, const std::string& name) {
  const std::size_t star = pattern.find('*');
  if (star == std::string::npos) return pattern == name;
  return name.size() + 1 >= pattern.size() && name.starts_with(pattern.substr(0, star)) &&
         name.ends_with(pattern.substr(star + 1));
}

/// By tensor name. A whole name wins over a pattern, and else the later entry.
template <class Value>
std::map<std::string, Value> resolve(const char* flag, const Named<Value>& entries,
                                     const std::vector<TensorInfo>& tensors) {
  std::map<std::string, Value> values;
  for (const bool patterns : {true, false}) {
    for (const auto& [name, value] : entries) {
      if ((name.find('*') != std::string::npos) != patterns) continue;
      bool found = false;
      for (const TensorInfo& tensor : tensors) {
        if (!matches(name, tensor.name)) continue;
        values[tensor.name] = value;
        found = true;
      }
      if (!found) check_name(flag, name, tensors);
    }
  }
  return values;
}

/// trtexec's shapes always have the channels second.
std::map<std::string, Shape> shapes_of(const char* flag, const Named<Shape>& entries,
                                       const std::vector<TensorInfo>& inputs,
                                       const Formats& formats) {
  std::map<std::string, Shape> shapes = resolve(flag, entries, inputs);
  for (auto& [name, shape] : shapes) {
    if (formats.contains(name) && formats.at(name).ends_with("hwc") && shape.size() > 2)
      std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  }
  return shapes;
}

bool is_real(DType dtype) { return dtype <= DType::float64; }

/// Of "fp16:hwc8+hwc", the first layout that Burnish has. Empty if it changes nothing.
std::string format_for(const char* flag, const std::string& entry, const TensorInfo& tensor,
                       bool is_for_all) {
  const std::size_t colon = entry.find(':');
  DType dtype = colon == std::string::npos ? tensor.dtype : parse_dtype(entry.substr(0, colon));
  if (is_for_all && is_real(dtype) && !is_real(tensor.dtype)) {
    log_warning(fmt::format("{}: \"{}\" stays {}, since a float cannot hold every integer", flag,
                            tensor.name, to_string(tensor.dtype)));
    dtype = tensor.dtype;
  }
  if (dtype == DType::int8 && is_real(tensor.dtype))
    throw InputError(
        fmt::format("{}: Burnish has no inputs or outputs that are int8 with a scale; use fp16, or "
                    "uint8 for pixels",
                    flag));
  for (const std::string& layout : split(entry.substr(colon + 1), '+')) {
    if (layout == "chw") return dtype == tensor.dtype ? "" : to_string(dtype);
    if (layout == "hwc" || layout == "dhwc") return to_string(dtype) + ":hwc";
  }
  throw InputError(
      fmt::format("{}: Burnish does not have the format {}; use chw, hwc or dhwc", flag, entry));
}

void add_formats(const char* flag, const std::vector<std::string>& entries,
                 const std::vector<TensorInfo>& tensors, Formats& formats) {
  if (entries.size() > 1 && entries.size() != tensors.size())
    throw InputError(
        fmt::format("{} has {} formats for {} tensors; give one for each, or one for all", flag,
                    entries.size(), tensors.size()));
  for (std::size_t i = 0; !entries.empty() && i < tensors.size(); ++i) {
    const bool is_for_all = entries.size() < tensors.size();
    const std::string format =
        format_for(flag, entries[is_for_all ? 0 : i], tensors[i], is_for_all);
    if (!format.empty()) formats[tensors[i].name] = format;
  }
}

std::vector<Profile> profiles_of(const Flags& flags, const ModelInfo& model,
                                 const Formats& formats) {
  std::map<std::size_t, ShapeFlags> given = flags.profiles;
  if (given.empty() && !flags.shapes.empty()) given[0].opt = flags.shapes;
  std::vector<Profile> profiles;
  for (const auto& [number, shapes] : given) {
    if (number != profiles.size())
      throw InputError(fmt::format("--profile={} has no profile {} before it; number them from 0",
                                   number, profiles.size()));
    auto min = shapes_of("--minShapes", shapes.min, model.inputs, formats);
    auto max = shapes_of("--maxShapes", shapes.max, model.inputs, formats);
    Profile& profile = profiles.emplace_back();
    for (const auto& [name, opt] : shapes_of(flags.profiles.empty() ? "--shapes" : "--optShapes",
                                             shapes.opt, model.inputs, formats)) {
      const auto low = min.extract(name);
      const auto high = max.extract(name);
      profile[name] = {low ? low.mapped() : opt, opt, high ? high.mapped() : opt};
    }
    min.merge(max);
    if (!min.empty())
      throw InputError(
          fmt::format("\"{}\" has --minShapes or --maxShapes, but no --optShapes; give all three",
                      min.begin()->first));
  }
  return profiles;
}

void add_layer_precisions(const Flags& flags, const ModelInfo& model, BuildOptions& options) {
  if (flags.precision_constraints == "none") {
    if (!flags.layer_precisions.empty())
      log_warning("--layerPrecisions has no effect with --precisionConstraints=none");
    return;
  }
  // A type that is no float hands the node back to the policy, which no pattern of Burnish's does.
  std::map<std::string, std::string> types;
  for (const auto& [pattern, type] : flags.layer_precisions) {
    bool found = false;
    for (const NodeInfo& node : model.nodes) {
      if (!matches(pattern, node.name)) continue;
      types[node.name] = type;
      found = true;
    }
    const std::string message = fmt::format(
        "--layerPrecisions: \"{}\" matches no node; \"burnish inspect --layers\" lists them",
        pattern);
    if (!found && flags.precision_constraints == "obey") throw InputError(message);
    if (!found) log_warning(message);
  }
  for (const auto& [name, type] : types) {
    if (type == "fp32" || type.ends_with("16"))
      options.lifted_layers.push_back({name, parse_precision(type), "--layerPrecisions"});
  }
}

/// Keeps the fastest of the engines that it builds.
class Contest {
 public:
  Contest(const Flags& flags, Network network) : flags_(flags), network_(std::move(network)) {}

  void enter(const BuildOptions& options) {
    const std::string name = precision_text(options.precision, options.quantize);
    log_info(fmt::format("Building in {}", name));
    std::optional<Engine> engine;
    try {
      engine = build(network_, options);
    } catch (const Error& error) {
      if (!best) throw;
      return log_warning(fmt::format("{} is left out: {}", name, error.what()));
    }
    const auto is_coded = [](const LayerInfo& layer) {
      return size_of(layer.dtype) == 1 && (layer.kind == "conv" || layer.kind == "matmul");
    };
    if (options.quantize != Quantization::none && std::ranges::none_of(engine->layers(), is_coded))
      return log_info(fmt::format("{} is left out, as no layer takes it", name));
    if (!best) {
      best = engine;
      return;
    }
    // A lower precision has to be clearly faster.
    constexpr double kMargin = 0.98;
    if (!best_time_) best_time_ = time(*best);
    if (const double milliseconds = time(*engine); milliseconds < kMargin * *best_time_) {
      best = engine;
      best_time_ = milliseconds;
    }
  }

  std::optional<Engine> best;

 private:
  double time(const Engine& engine) const {
    const Tensors inputs = make_inputs(flags_, engine);
    const double median = benchmark(engine, {.inputs = views_of(inputs),
                                             .warmup_seconds = 0.1,
                                             .seconds = 0.3,
                                             .iterations = 3,
                                             .transfers = false,
                                             .profile = flags_.benchmark.profile})
                              .compute.median;
    log_info(fmt::format("{} takes {:g} ms",
                         precision_text(engine.precision(), engine.quantization()), median));
    return median;
  }

  const Flags& flags_;
  Network network_;
  std::optional<double> best_time_;
};

}  // namespace

std::string precision_text(Precision precision, Quantization quantization) {
  std::string text = precision == Precision::model ? "fp32" : to_string(precision);
  if (quantization != Quantization::none) text += "+" + to_string(quantization);
  std::ranges::transform(text, text.begin(),
                         [](unsigned char c) { return static_cast<char>(std::toupper(c)); });
  return text;
}

Engine build_fastest(const Flags& flags, const DeviceInfo& device) {
  const Network network = Network::from_onnx(flags.onnx);
  const ModelInfo model = inspect(network);
  BuildOptions options = flags.build;
  options.device = to_string(device.device);
  add_formats("--inputIOFormats", flags.input_formats, model.inputs, options.io_formats);
  add_formats("--outputIOFormats", flags.output_formats, model.outputs, options.io_formats);
  options.profiles = profiles_of(flags, model, options.io_formats);
  add_layer_precisions(flags, model, options);
  const Calibration calibration =
      flags.calibration.empty() ? Calibration() : load_calibration(flags.calibration);

  Contest contest(flags, network);
  const auto is_op = [&](const char* op) {
    return std::ranges::count(model.nodes, op, &NodeInfo::op) > 0;
  };
  // TF32 would widen a model that is in 16 bits already.
  const bool takes_tf32 = flags.tf32 && device.device != Device::cpu() &&
                          model.half_weight_bytes <= model.weight_bytes / 2;
  for (const auto& [allowed, precision] :
       {std::pair{true, takes_tf32 ? Precision::tf32 : Precision::model},
        {flags.fp16, Precision::fp16},
        {flags.bf16, Precision::bf16}}) {
    options.precision = precision;
    if (allowed) contest.enter(options);
  }
  options.precision = contest.best->precision();
  options.calibration = calibration;
  options.timing_only = calibration.empty();
  for (const auto& [allowed, codes] :
       {std::pair{flags.int8, Quantization::int8}, {flags.fp8, Quantization::fp8}}) {
    options.quantize = codes;
    if (!allowed || is_op("DequantizeLinear")) continue;
    if (std::ranges::count(device.quantizations, codes) > 0) {
      contest.enter(options);
    } else {
      log_info(
          fmt::format("{} is left out, as this device has no kernels for it", to_string(codes)));
    }
  }
  return *contest.best;
}

Tensors make_inputs(const Flags& flags, const Engine& engine) {
  const std::map<std::string, std::string> files =
      resolve("--loadInputs", flags.input_files, engine.inputs());
  const auto given =
      shapes_of("--shapes", flags.shapes, engine.inputs(), inspect(engine).options.io_formats);
  const std::map<std::string, Shape> shapes =
      input_shapes(engine, {.shapes = given, .profile = flags.benchmark.profile});
  Tensors tensors;
  for (const TensorInfo& input : engine.inputs()) {
    const Shape& shape = shapes.at(input.name);
    const auto seed = static_cast<std::uint32_t>(tensors.size());
    tensors[input.name] = files.contains(input.name)
                              ? load_raw_tensor(files.at(input.name), input.dtype, shape)
                              : random_tensor(input.dtype, shape, seed);
  }
  return tensors;
}

}  // namespace burnish::cli::trtexec
