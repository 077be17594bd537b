#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <set>

#include "arguments.h"
#include "burnish/burnish.h"
#include "report.h"
#include "source.h"

namespace burnish::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kBadInput = 2;
constexpr int kOtherFailure = 3;

/// Finds out before a long build that its result could not be kept.
void check_writable(const fs::path& path) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  std::error_code ignored;
  if (!path.has_filename() || fs::is_directory(path, ignored)) {
    throw InputError(
        fmt::format("{}: cannot write it: it is a folder; name a file", path.string()));
  }
  if (access((folder / ".").c_str(), W_OK | X_OK) != 0) {
    const char* reason = std::strerror(errno);
    throw InputError(
        fmt::format("{}: cannot write it: {}; check that its folder exists and is writable",
                    path.string(), reason));
  }
}

void build_command(const Arguments& arguments) {
  check_writable(arguments.engine_path);
  std::error_code ignored;
  if (fs::equivalent(arguments.source, arguments.engine_path, ignored) &&
      !is_engine_file(arguments.source)) {
    throw InputError(fmt::format("{}: the engine would replace the model; choose another -o",
                                 arguments.engine_path));
  }
  if (!arguments.saved_calibration.empty()) check_writable(arguments.saved_calibration);
  std::optional<Optimized> search;
  if (arguments.command == Command::optimize) search = optimize_source(arguments);
  const Engine engine = search ? search->engine : open_engine(arguments);
  engine.save(arguments.engine_path);
  if (!arguments.saved_calibration.empty()) {
    if (engine.calibration().empty()) {
      fmt::print(stderr, "warning: the engine has no ranges, so {} is not written\n",
                 arguments.saved_calibration);
    } else {
      save_calibration(arguments.saved_calibration, engine.calibration());
    }
  }
  report_build(arguments, engine, search);
}

std::map<std::string, Tensor> read_inputs(const Arguments& arguments, const Engine& engine) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, file] : named_files("--input", arguments.inputs, engine.inputs())) {
    tensors[name] = load_tensor(file);
  }
  return tensors;
}

std::map<std::string, Tensor> random_inputs(const Arguments& arguments, const Engine& engine) {
  const std::vector<TensorInfo> inputs = engine.inputs();
  const Profile profile = engine.profiles().front();
  std::map<std::string, Shape> shapes = requested_shapes(arguments);
  for (const auto& entry : shapes) check_name("--shape", entry.first, inputs);
  for (const auto& [name, range] : profile) shapes.emplace(name, range.opt);
  std::map<std::string, Tensor> tensors;
  for (const TensorInfo& input : inputs) {
    const auto seed = static_cast<std::uint32_t>(tensors.size());
    tensors[input.name] = random_tensor(input.dtype, shapes.at(input.name), seed);
  }
  if (!inputs.empty()) fmt::print(stderr, "warning: no --input was given, so they are random\n");
  return tensors;
}

std::map<std::string, TensorView> views_of(const std::map<std::string, Tensor>& tensors) {
  std::map<std::string, TensorView> views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

/// An output's name may hold slashes, and two names may differ only in those.
std::string unused_file_name(std::string name, std::set<std::string>& used) {
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '.'; }, '_');
  while (!used.insert(name).second) name += '_';
  return name + ".npy";
}

void run_command(const Arguments& arguments) {
  const fs::path folder = arguments.output_folder;
  if (!folder.empty()) {
    std::error_code ignored;
    fs::create_directories(folder, ignored);
    check_writable(folder / "output.npy");
  }
  for (const std::string& entry : arguments.outputs) {
    check_writable(entry.substr(entry.find('=') + 1));
  }
  const Engine engine = open_engine(arguments);
  auto files = named_files("--output", arguments.outputs, engine.outputs());
  const auto inputs =
      arguments.inputs.empty() ? random_inputs(arguments, engine) : read_inputs(arguments, engine);
  const auto results = engine.run(views_of(inputs));

  std::vector<RunOutput> outputs;
  std::set<std::string> used;
  for (const TensorInfo& info : engine.outputs()) {
    RunOutput output{info.name,
                     info.overwrites.empty() ? results.at(info.name) : inputs.at(info.overwrites),
                     files[info.name]};
    if (output.file.empty() && !folder.empty()) {
      output.file = folder / unused_file_name(info.name, used);
    }
    if (!output.file.empty()) save_tensor(output.file, output.tensor);
    outputs.push_back(std::move(output));
  }
  report_run(arguments, engine, outputs);
}

void bench_command(const Arguments& arguments) {
  const Engine engine = open_engine(arguments);
  const auto inputs = read_inputs(arguments, engine);
  BenchmarkOptions options = arguments.benchmark;
  options.inputs = views_of(inputs);
  options.shapes = requested_shapes(arguments);
  for (const auto& entry : inputs) options.shapes.erase(entry.first);
  report_bench(arguments, engine, benchmark(engine, options));
}

void dispatch(const Arguments& arguments) {
  switch (arguments.command) {
    case Command::build:
    case Command::optimize:
      return build_command(arguments);
    case Command::run:
      return run_command(arguments);
    case Command::bench:
      return bench_command(arguments);
  }
}

int failure(const std::exception& error, int status) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return status;
}

}  // namespace
}  // namespace burnish::cli

int main(int argc, char** argv) {
  namespace cli = burnish::cli;
  try {
    if (const auto arguments = cli::parse_arguments(argc, argv)) cli::dispatch(*arguments);
    if (std::fflush(stdout) != 0) throw burnish::Error("cannot write to standard output");
    return 0;
  } catch (const burnish::InputError& error) {
    return cli::failure(error, cli::kBadInput);
  } catch (const std::exception& error) {
    return cli::failure(error, cli::kOtherFailure);
  }
}
