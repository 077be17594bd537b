#include <fmt/format.h>

#include <algorithm>

#include "commands.h"
#include "engine_description.h"
#include "input_files.h"
#include "source.h"
#include "targets.h"
#include "words.h"

namespace burnish::cli {
namespace {

namespace fs = std::filesystem;

std::map<std::string, double> parse_tolerances(const std::string& flag,
                                               const std::vector<std::string>& entries) {
  std::map<std::string, double> tolerances;
  for (const std::string& entry : entries) {
    const std::size_t colon = entry.rfind(':');
    tolerances[colon == std::string::npos ? "" : entry.substr(0, colon)] =
        parse_number(flag, entry.substr(colon + 1));
  }
  return tolerances;
}

/// "name:[1,2]" or "[1,2]".
std::pair<std::string, std::vector<std::string>> parse_list(const std::string& flag,
                                                            const std::string& entry) {
  const std::size_t open = entry.rfind('[');
  if (open == std::string::npos || !entry.ends_with(']') || (open > 0 && entry[open - 1] != ':'))
    throw InputError(
        fmt::format("{0} {1}: expected a list in brackets, as in {0} 'x:[1,8]'", flag, entry));
  std::string inside = entry.substr(open + 1, entry.size() - open - 2);
  std::erase(inside, ' ');
  return {entry.substr(0, open == 0 ? 0 : open - 1),
          inside.empty() ? std::vector<std::string>() : split(inside, ',')};
}

Arguments with_input_shapes(Arguments arguments) {
  for (const std::string& entry : arguments.compare.input_shapes) {
    const auto [name, sizes] = parse_list("--input-shapes", entry);
    arguments.shapes.push_back(fmt::format(
        "{}={}", name, sizes.empty() ? "scalar" : fmt::format("{}", fmt::join(sizes, "x"))));
  }
  return arguments;
}

RandomInputOptions random_options(const Arguments& arguments) {
  RandomInputOptions options{.shapes = requested_shapes(arguments), .seed = arguments.compare.seed};
  for (const std::string& entry : arguments.compare.ranges) {
    const auto [name, bounds] = parse_list("--val-range", entry);
    if (bounds.size() != 2)
      throw InputError(fmt::format("--val-range {}: give two bounds, as in [0,1]", entry));
    options.ranges[name] = {parse_number("--val-range", bounds[0]),
                            parse_number("--val-range", bounds[1])};
  }
  return options;
}

TensorSets inputs_for(const Arguments& arguments, const Engine& engine, RandomInputOptions random,
                      std::size_t default_runs) {
  const CompareArguments& given = arguments.compare;
  if (!given.loaded_inputs.empty()) {
    TensorSets sets = load_tensor_sets(given.loaded_inputs);
    sets.resize(std::min(sets.size(), given.iterations.value_or(sets.size())));
    return sets;
  }
  const Tensors fixed = read_inputs(arguments, engine);
  for (const auto& [name, tensor] : fixed) random.shapes[name] = tensor.shape();
  random.iterations = given.iterations.value_or(default_runs);
  TensorSets sets = random_inputs(engine, random);
  for (Tensors& set : sets) {
    for (const auto& [name, tensor] : fixed) set[name] = tensor;
  }
  return sets;
}

/// With a description of it.
std::pair<Reference, std::string> reference_for(const Arguments& arguments, const Engine& engine,
                                                bool has_model) {
  const CompareArguments& given = arguments.compare;
  const std::string name = !given.reference.empty()      ? given.reference
                           : given.saved_outputs.empty() ? "cpu"
                                                         : "none";
  const bool is_device = name == "cpu" || name == "cuda" || name.starts_with("cuda:");
  if (!given.reference_precision.empty() &&
      !(is_device && has_model && given.loaded_outputs.empty()))
    throw InputError("--reference-precision needs a device as --reference, and the ONNX model");
  if (!given.loaded_outputs.empty())
    return {load_tensor_sets(given.loaded_outputs), given.loaded_outputs};
  if (name == "none") return {};
  if (name == "onnxruntime" || name == "onnxrt") return {OnnxRuntime{given.python}, "ONNX Runtime"};
  LoadOptions loading = load_options(arguments);
  if (!is_device) {
    if (!is_engine(name))
      throw InputError(fmt::format(
          "--reference {}: it is no engine; use one, or cpu, cuda, cuda:N, onnxruntime or none",
          name));
    return {Engine::load(name, loading), name};
  }
  loading.device = name;
  if (!has_model) return {Engine::load(arguments.source, loading), "the same engine on " + name};
  const bool is_same = given.reference_precision == "same";
  BuildOptions options = is_same ? inspect(engine).options : BuildOptions{};
  if (!is_same)
    options.precision =
        parse_precision(given.reference_precision.empty() ? "fp32" : given.reference_precision);
  options.layer_tactics.clear();
  options.device = name;
  options.threads = arguments.threads;
  options.progress = loading.progress;
  return {options, fmt::format("{} in {}", name, to_string(options.precision))};
}

struct SubgraphFiles {
  explicit SubgraphFiles(const fs::path& path) : model(path) {
    if (path.empty()) return;
    inputs = fs::path(path).replace_extension(".inputs.npz");
    outputs = fs::path(path).replace_extension(".outputs.npz");
    calibration = fs::path(path).replace_extension(".cache");
  }

  fs::path model;
  fs::path inputs;
  fs::path outputs;
  fs::path calibration;
};

/// Returns the command that shows the fault on the files.
std::string save_subgraph(const Fault& fault, const SubgraphFiles& files,
                          const Arguments& arguments, const CompareOptions& options,
                          const std::string& failed) {
  const Subgraph& subgraph = *fault.subgraph;
  subgraph.network.save(files.model);
  save_tensors(files.inputs, subgraph.inputs);
  save_tensors(files.outputs, subgraph.expected);
  std::vector<std::string> words{"burnish", "compare", files.model,
                                 "--device=" + subgraph.options.device};
  for (const std::string& flag : to_flags(subgraph.options)) words.push_back(flag);
  if (!subgraph.options.calibration.empty()) {
    save_calibration(files.calibration, subgraph.options.calibration);
    words.push_back("--calibration=" + files.calibration.string());
  }
  for (const std::string& plugin : arguments.plugins) words.push_back("--plugin=" + plugin);
  words.insert(words.end(), {"--load-inputs=" + files.inputs.string(),
                             "--load-outputs=" + files.outputs.string()});
  for (const auto& [flag, tolerances] :
       {std::pair{"--atol", &options.atol}, {"--rtol", &options.rtol}}) {
    const auto found = tolerances->find(tolerances->contains(failed) ? failed : "");
    if (found != tolerances->end()) words.push_back(fmt::format("{}={}", flag, found->second));
  }
  if (options.statistic != ErrorStatistic::elemwise)
    words.push_back("--check-error-stat=" + arguments.compare.statistic);
  if (options.validate) words.emplace_back("--validate");
  return shell_words(words);
}

Json comparison_json(const Comparison& result, const std::string& reference,
                     const std::string& command) {
  Json json = {{"passed", result.passed},
               {"reference", reference},
               {"fault", nullptr},
               {"notes", result.notes},
               {"tensors", Json::array()}};
  for (const TensorComparison& each : result.tensors) {
    json["tensors"].push_back({{"name", each.name},
                               {"iteration", each.iteration},
                               {"source", to_string(each.source)},
                               {"passed", each.failure.empty()},
                               {"failure", each.failure},
                               {"elements", each.elements},
                               {"mismatches", each.mismatches},
                               {"not_finite", each.not_finite},
                               {"max_absolute", each.max_absolute},
                               {"max_relative", each.max_relative},
                               {"relative_l2", each.relative_l2}});
  }
  if (const auto& fault = result.fault) {
    json["fault"] = {{"iteration", fault->iteration},
                     {"layer", fault->layer},
                     {"tactic", fault->tactic},
                     {"tensor", fault->tensor},
                     {"symptom", fault->symptom},
                     {"is_not_finite", fault->is_not_finite},
                     {"node", fault->node},
                     {"op", fault->op},
                     {"subgraph", fault->subgraph ? Json(fault->subgraph->nodes) : Json()},
                     {"command", command}};
  }
  return json;
}

void print_fault(const Fault& fault, const std::string& command) {
  fmt::print("\nthe first layer that {}{}\n",
             fault.is_not_finite ? "turns NaN or infinite" : "diverges",
             fault.iteration > 0 ? fmt::format(", in run {}", fault.iteration) : "");
  if (!fault.layer.empty())
    fmt::print("  layer     {}\n  tactic    {}\n", printable(fault.layer), fault.tactic);
  fmt::print("  tensor    {}: {}\n", printable(fault.tensor), fault.symptom);
  if (!fault.subgraph) return;
  fmt::print("  node      {} ({})\n", printable(fault.node), printable(fault.op));
  fmt::print("  subgraph  {}\n",
             printable(fmt::format("{}", fmt::join(fault.subgraph->nodes, ", ")), 400));
  fmt::print("  {}\n", command.empty() ? "--save-subgraph FILE writes it, with its inputs"
                                       : "rerun     " + printable(command));
}

void print_comparison(const Comparison& result, const Arguments& arguments,
                      const std::string& reference, const std::string& command) {
  constexpr std::size_t kMostFailures = 20;
  const bool has_runs = result.tensors.back().iteration > 0;
  std::size_t failed = 0;
  std::size_t inside = 0;
  fmt::print("{:<5} {:<7} {:>9} {:>9} {:>9}  tensor\n", "", "", "max abs", "max rel", "rel L2");
  for (const TensorComparison& each : result.tensors) {
    const bool fails = !each.failure.empty();
    failed += fails ? 1 : 0;
    inside += each.source == TensorComparison::Source::inside ? 1 : 0;
    if (!arguments.verbose && each.source != TensorComparison::Source::output &&
        (!fails || failed > kMostFailures))
      continue;
    fmt::print("{:<5} {:<7} {:>9.2e} {:>9.2e} {:>9.2e}  {}{}{}\n", fails ? "FAIL" : "ok",
               to_string(each.source), each.max_absolute, each.max_relative, each.relative_l2,
               printable(each.name), has_runs ? fmt::format(" in run {}", each.iteration) : "",
               fails ? ": " + each.failure : "");
  }
  if (result.fault) print_fault(*result.fault, command);
  fmt::print("\n");
  if (inside > 0)
    fmt::print(
        "note: {} tensors never leave their fused layers, and are from a second build that stores "
        "them\n",
        inside);
  for (const std::string& note : result.notes) fmt::print("note: {}\n", printable(note));
  fmt::print("{}: {} of {} tensors {}\n", result.passed ? "PASSED" : "FAILED",
             result.tensors.size() - failed, result.tensors.size(),
             reference.empty() ? "pass, with no reference" : "match " + reference);
}

}  // namespace

bool compare_command(const Arguments& given_arguments) {
  const Arguments arguments = with_input_shapes(given_arguments);
  const CompareArguments& given = arguments.compare;
  const SubgraphFiles files(given.subgraph);
  check_targets(
      {arguments.engine_path, given.saved_inputs, given.saved_outputs, files.model, files.inputs,
       files.outputs},
      {arguments.source, given.model, given.reference, given.loaded_inputs, given.loaded_outputs});
  CompareOptions options{.atol = parse_tolerances("--atol", given.atol),
                         .rtol = parse_tolerances("--rtol", given.rtol),
                         .statistic = parse_error_statistic(given.statistic),
                         .all_tensors = given.all_tensors,
                         .validate = given.validate,
                         .fail_fast = given.fail_fast,
                         .keep_results = !given.saved_outputs.empty(),
                         .progress = load_options(arguments).progress};
  const RandomInputOptions random = random_options(arguments);
  const std::string model = is_engine(arguments.source) ? given.model : arguments.source;
  if (!given.model.empty() && model != given.model)
    throw InputError("--model serves only an engine; leave it out");
  if (!model.empty()) options.model = Network::from_onnx(model);

  const Engine engine = open_engine(arguments, arguments.source);
  if (!arguments.engine_path.empty()) engine.save(arguments.engine_path);
  const auto [reference, description] = reference_for(arguments, engine, options.model.has_value());
  const auto* saved = std::get_if<TensorSets>(&reference);
  const TensorSets inputs =
      inputs_for(arguments, engine, random, saved != nullptr ? saved->size() : 1);
  if (!given.saved_inputs.empty()) save_tensor_sets(given.saved_inputs, inputs);

  Comparison result = compare(engine, reference, inputs, options);
  if (!given.saved_outputs.empty()) save_tensor_sets(given.saved_outputs, result.results);
  std::string command;
  if (!files.model.empty() && result.fault && result.fault->subgraph) {
    command = save_subgraph(*result.fault, files, arguments, options, result.fault->failed_tensor);
  } else if (!files.model.empty()) {
    result.notes.push_back(
        fmt::format("{} is not written, as no failing subgraph was found", given.subgraph));
  }
  arguments.json ? print_json(comparison_json(result, description, command))
                 : print_comparison(result, arguments, description, command);
  return result.passed;
}

}  // namespace burnish::cli
