// build, optimize, run and bench.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <set>

#include "commands.h"
#include "input_files.h"
#include "interruption.h"
#include "report.h"
#include "source.h"
#include "targets.h"

namespace burnish::cli {
namespace {

namespace fs = std::filesystem;

Tensors made_up_inputs(const Arguments& arguments, const Engine& engine) {
  const std::vector<TensorInfo> inputs = engine.inputs();
  const Profile profile = engine.profiles().front();
  std::map<std::string, Shape> shapes = requested_shapes(arguments);
  for (const auto& entry : shapes) check_name("--shape", entry.first, inputs);
  for (const auto& [name, range] : profile) shapes.emplace(name, range.opt);
  Tensors tensors;
  for (const TensorInfo& input : inputs) {
    const auto seed = static_cast<std::uint32_t>(tensors.size());
    tensors[input.name] = random_tensor(input.dtype, shapes.at(input.name), seed);
  }
  if (!inputs.empty()) fmt::print(stderr, "warning: no --input was given, so they are random\n");
  return tensors;
}

/// An output's name may hold slashes, and two names may differ only in those.
std::string unused_file_name(std::string name, std::set<std::string>& used) {
  constexpr std::size_t kLongestName = 200;
  name.resize(std::min(name.size(), kLongestName));
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '.'; }, '_');
  while (!used.insert(name).second) name += '_';
  return name + ".npy";
}

struct Built {
  Engine engine;
  std::optional<Optimized> search;
};

Built build_source(const Arguments& arguments) {
  if (arguments.command != Command::optimize) return {open_engine(arguments, arguments.source)};
  Optimized search = optimize_source(arguments);
  return {search.engine, search};
}

bool is_cache_or_absent(const fs::path& path) {
  constexpr std::string_view kMagic = "BURNISH\x02";
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return !fs::exists(path, ignored);
  std::string head(kMagic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head));
  return head == kMagic || fs::is_empty(path, ignored);
}

/// Without a timing cache of the user's, one beside the engine lasts until a build is not stopped.
Built build_resumably(Arguments arguments) {
  const std::string beside = arguments.engine_path + ".resume";
  const bool is_ours = arguments.timing_cache.empty() && is_cache_or_absent(beside);
  if (is_ours) arguments.timing_cache = beside;
  const auto discard = [&] {
    std::error_code ignored;
    if (is_ours) fs::remove(arguments.timing_cache, ignored);
  };
  try {
    Built built = build_source(arguments);
    discard();
    return built;
  } catch (const Interrupted&) {
    if (std::error_code ignored; fs::exists(arguments.timing_cache, ignored)) {
      fmt::print(stderr, "\nwhat was tuned is in {}; the same command goes on from there\n",
                 arguments.timing_cache);
    }
    throw;
  } catch (...) {
    discard();
    throw;
  }
}

}  // namespace

void build_command(const Arguments& arguments) {
  if (arguments.engine_path.empty()) throw InputError("-o is empty; name the engine file");
  check_targets({arguments.engine_path, arguments.saved_calibration});
  std::error_code ignored;
  if (fs::equivalent(arguments.source, arguments.engine_path, ignored) &&
      !is_engine_file(arguments.source)) {
    throw InputError(fmt::format("{}: the engine would replace the model; choose another -o",
                                 arguments.engine_path));
  }
  const auto [engine, search] = build_resumably(arguments);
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

void run_command(const Arguments& arguments) {
  const fs::path folder = arguments.output_folder;
  if (!folder.empty()) {
    std::error_code ignored;
    fs::create_directories(folder, ignored);
    check_targets({folder / "output.npy"});
  }
  for (const std::string& entry : arguments.outputs) {
    check_targets({entry.substr(entry.find('=') + 1)}, {arguments.source});
  }
  const Engine engine = open_engine(arguments, arguments.source);
  auto files = named_files("--output", arguments.outputs, engine.outputs());
  const auto inputs =
      arguments.inputs.empty() ? made_up_inputs(arguments, engine) : read_inputs(arguments, engine);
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
  const Engine engine = open_engine(arguments, arguments.source);
  const auto inputs = read_inputs(arguments, engine);
  const BenchmarkResult result = benchmark(engine, benchmark_options(arguments, inputs));
  report_bench(arguments, engine, result);
  for (const std::string& warning : result.warnings) fmt::print(stderr, "warning: {}\n", warning);
}

}  // namespace burnish::cli
