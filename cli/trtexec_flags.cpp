#include "trtexec_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "burnish/error.h"
#include "words.h"

namespace burnish::cli::trtexec {
namespace {

using Text = const std::string&;

[[noreturn]] void refuse(const std::string& why) { throw InputError(why); }

double amount(Text text) {
  const double value = parse_number("its value", text);
  constexpr double kAbsurd = 1e12;
  if (value < 0 || value > kAbsurd) refuse("it is out of range; give a number of 0 or more");
  return value;
}

std::size_t count(Text text) {
  if (amount(text) != std::floor(amount(text))) refuse("give a whole number");
  return static_cast<std::size_t>(amount(text));
}

/// A bare number is in MiB.
std::size_t bytes(std::string text) {
  if (text.ends_with("iB")) text.resize(text.size() - 2);
  const std::size_t unit =
      text.empty() ? std::string::npos
                   : std::string_view("BKMG").find(static_cast<char>(std::toupper(text.back())));
  if (unit != std::string::npos) text.pop_back();
  constexpr double kPlenty = 0x1p60;
  return static_cast<std::size_t>(
      std::min(amount(text) * std::pow(1024.0, unit == std::string::npos ? 2 : unit), kPlenty));
}

std::string one_of(Text text, const std::vector<std::string>& choices) {
  if (std::ranges::count(choices, text) == 0)
    refuse(fmt::format("use one of {}", fmt::join(choices, ", ")));
  return text;
}

/// "name:value,'a:b':value". A name that is not quoted ends at the last colon.
Named<std::string> named(Text text) {
  Named<std::string> entries;
  for (std::size_t start = 0; start <= text.size();) {
    const bool quoted = start < text.size() && text[start] == '\'';
    const std::size_t close = quoted ? text.find("':", start + 1) : start;
    const std::size_t end = std::min(text.find(',', close), text.size());
    const std::size_t colon = quoted ? close + 1 : text.rfind(':', end);
    if (close == std::string::npos || colon == std::string::npos || colon <= start)
      refuse("each entry is a name, a colon and a value");
    entries.emplace_back(
        quoted ? text.substr(start + 1, close - start - 1) : text.substr(start, colon - start),
        text.substr(colon + 1, end - colon - 1));
    start = end + 1;
  }
  return entries;
}

void add_shapes(Named<Shape>& shapes, Text text) {
  for (const auto& [name, sizes] : named(text))
    shapes.emplace_back(name, sizes.empty() ? Shape() : parse_shape(sizes));
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (std::tolower(c) == std::tolower(b[j - 1]) ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

class Parser {
 public:
  Parser() {
    add_model_flags();
    shapes_engine_ = true;
    add_precision_flags();
    add_build_flags();
    shapes_engine_ = false;
    add_run_flags();
    add_report_flags();
    add_idle_flags();
    add_absent_flags();
  }
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;

  Flags parse(const std::vector<std::string>& words) {
    for (const std::string& word : words) {
      const std::size_t equals = word.find('=');
      const Flag& flag = find(word == "-h" ? "--help" : word.substr(0, equals));
      const std::string value = equals == std::string::npos ? "" : word.substr(equals + 1);
      try {
        if (flag.is_listed && flag.syntax.empty() != value.empty())
          refuse(value.empty()
                     ? fmt::format("it needs a value, as in --{}={}", flag.name, flag.syntax)
                     : "it takes no value");
        flag.act(value);
      } catch (const InputError& error) {
        throw InputError(fmt::format("{}: {}", word, error.what()));
      }
      if (flag.shapes_engine) flags_.build_only.push_back("--" + flag.name);
    }
    return flags_;
  }

  std::string usage() const {
    std::string text =
        "Builds and times a Burnish engine, with trtexec's flags. docs/trtexec.md has the "
        "details.\n\n";
    for (const Flag& flag : table_) {
      if (flag.is_listed)
        text += fmt::format("  --{}{}{}\n", flag.name, flag.syntax.empty() ? "" : "=", flag.syntax);
    }
    return text;
  }

 private:
  struct Flag {
    std::string name;
    std::string syntax;  ///< Empty if it takes no value.
    std::function<void(Text)> act;
    bool shapes_engine = false;
    /// One that does nothing, or is refused, is not, and takes any value.
    bool is_listed = true;
  };

  const Flag& find(Text word) const {
    if (!word.starts_with('-'))
      refuse(fmt::format(
          "\"{}\" is not a flag; a value follows its flag after \"=\", as in --onnx=model.onnx",
          word));
    const auto distance = [&](const Flag& flag) { return edit_distance(word, "--" + flag.name); };
    const Flag& nearest = *std::ranges::min_element(table_, {}, distance);
    if (word != "--" + nearest.name)
      refuse(fmt::format("{} is not a flag; the nearest is --{}", word, nearest.name));
    return nearest;
  }

  void add(const char* name, const char* syntax, std::function<void(Text)> act) {
    table_.push_back({name, syntax, std::move(act), shapes_engine_});
  }
  void add_switch(const char* name, bool& target, bool value = true) {
    add(name, "", [&target, value](Text) { target = value; });
  }
  void add_file(const char* name, std::string& target) {
    add(name, "FILE", [&target](Text text) { target = text; });
  }
  void add_milliseconds(const char* name, double& seconds) {
    add(name, "MS", [&seconds](Text text) { seconds = amount(text) / 1e3; });
  }
  void add_count(const char* name, std::size_t& target) {
    add(name, "N", [&target](Text text) { target = count(text); });
  }

  void add_model_flags() {
    add_switch("help", flags_.help);
    add_file("onnx", flags_.onnx);
    add_file("saveEngine", flags_.saved_engine);
    add_file("loadEngine", flags_.loaded_engine);
    add("device", "N|cpu", [this](Text text) {
      flags_.build.device = text == "cpu" ? text : fmt::format("cuda:{}", count(text));
    });
    add("timingCacheFile", "FILE", [this](Text text) { flags_.build.timing_cache = text; });
    add("burnishPlugin", "LIBRARY", [this](Text text) { flags_.plugins.push_back(text); });
  }

  void add_precision_flags() {
    add_switch("noTF32", flags_.tf32, false);
    add_switch("fp16", flags_.fp16);
    add_switch("bf16", flags_.bf16);
    add_switch("int8", flags_.int8);
    add_switch("fp8", flags_.fp8);
    add("best", "", [this](Text) { flags_.fp16 = flags_.bf16 = flags_.int8 = flags_.fp8 = true; });
    add_file("calib", flags_.calibration);
    add("layerPrecisions", "NAME:fp32,...", [this](Text text) {
      for (const auto& [name, type] : named(text))
        flags_.layer_precisions.emplace_back(
            name, one_of(type, {"fp32", "fp16", "bf16", "int8", "fp8", "int32", "int64"}));
    });
    add("precisionConstraints", "none|prefer|obey", [this](Text text) {
      flags_.precision_constraints = one_of(text, {"none", "prefer", "obey"});
    });
    add("strictTypes", "", [this](Text) { flags_.precision_constraints = "obey"; });
  }

  void add_build_flags() {
    constexpr const char* kShapes = "NAME:1x3x224x224,...";
    add("profile", "N", [this](Text text) { flags_.profiles[profile_ = count(text)]; });
    add("minShapes", kShapes,
        [this](Text text) { add_shapes(flags_.profiles[profile_].min, text); });
    add("optShapes", kShapes,
        [this](Text text) { add_shapes(flags_.profiles[profile_].opt, text); });
    add("maxShapes", kShapes,
        [this](Text text) { add_shapes(flags_.profiles[profile_].max, text); });
    add("inputIOFormats", "fp16:chw,...",
        [this](Text text) { flags_.input_formats = split(text, ','); });
    add("outputIOFormats", "fp16:chw,...",
        [this](Text text) { flags_.output_formats = split(text, ','); });
    add("workspace", "MIB", [this](Text text) { flags_.build.workspace_limit = bytes(text); });
    add("memPoolSize", "workspace:SIZE", [this](Text text) {
      for (const auto& [pool, size] : named(text)) set_pool(pool, bytes(size));
    });
    add("builderOptimizationLevel", "0-5", [this](Text text) {
      flags_.build.optimization_level =
          static_cast<int>(count(one_of(text, {"0", "1", "2", "3", "4", "5"})));
    });
    add("avgTiming", "N", [this](Text text) {
      // One race times each tactic about as often as trtexec does by default.
      constexpr std::size_t kTimings = 8;
      flags_.build.timing_repeats = static_cast<int>(
          std::clamp<std::size_t>((count(text) + kTimings - 1) / kTimings, 1, 1000));
    });
    add("maxAuxStreams", "N",
        [this](Text text) { flags_.build.overlap_layers = text == "-1" || count(text) > 0; });
    add("tacticSources", "+CUDNN,-CUBLAS_LT", [this](Text text) {
      for (const std::string& entry : split(text, ',')) set_source(entry);
    });
  }

  void set_pool(Text pool, std::size_t size) {
    if (pool.starts_with("dla")) refuse("Burnish does not run on the DLA");
    if (one_of(pool, {"workspace", "tacticSharedMem"}) == "workspace") {
      flags_.build.workspace_limit = size;
    } else {
      flags_.notes.emplace_back(
          "the pool tacticSharedMem has no effect: kernels fit the card that they are tuned on");
    }
  }

  void set_source(std::string entry) {
    if (!entry.starts_with('+') && !entry.starts_with('-'))
      refuse("each source starts with + or -");
    std::ranges::transform(entry, entry.begin(),
                           [](unsigned char c) { return static_cast<char>(std::toupper(c)); });
    const std::string source =
        one_of(entry.substr(1),
               {"CUBLAS_LT", "CUDNN", "CUBLAS", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"});
    if (source != "CUBLAS_LT" && source != "CUDNN") {
      flags_.notes.push_back(
          fmt::format("the tactic source {} has no effect: Burnish does not have it", source));
      return;
    }
    const std::string library = source == "CUDNN" ? "cudnn" : "cublaslt";
    std::erase(flags_.build.disabled_libraries, library);
    if (entry.starts_with('-')) flags_.build.disabled_libraries.push_back(library);
  }

  void add_run_flags() {
    BenchmarkOptions& timing = flags_.benchmark;
    add_switch("skipInference", flags_.skip_inference);
    add_switch("buildOnly", flags_.skip_inference);
    add("shapes", "NAME:1x3x224x224,...", [this](Text text) { add_shapes(flags_.shapes, text); });
    add("useProfile", "N", [&timing](Text text) { timing.profile = count(text); });
    add("loadInputs", "NAME:FILE,...", [this](Text text) {
      std::ranges::copy(named(text), std::back_inserter(flags_.input_files));
    });
    add_milliseconds("warmUp", timing.warmup_seconds);
    add("duration", "SECONDS", [&timing](Text text) { timing.seconds = amount(text); });
    add_count("iterations", timing.iterations);
    add_count("streams", timing.streams);
    add_count("infStreams", timing.streams);
    add_switch("threads", timing.thread_per_stream);
    add_milliseconds("sleepTime", timing.delay_seconds);
    add_milliseconds("idleTime", timing.idle_seconds);
    add_switch("useCudaGraph", timing.cuda_graph);
    add_switch("noCudaGraph", timing.cuda_graph, false);
    add_switch("useSpinWait", timing.spin_wait);
    add_switch("noSpinWait", timing.spin_wait, false);
    add_switch("includeDataTransfers", timing.transfers);
    add_switch("noDataTransfers", timing.transfers, false);
  }

  void add_report_flags() {
    add_switch("verbose", flags_.verbose);
    add("avgRuns", "N",
        [this](Text text) { flags_.runs_per_average = std::max<std::size_t>(count(text), 1); });
    add("percentile", "P,...", [this](Text text) {
      flags_.percentiles.clear();
      for (const std::string& part : split(text, ',')) {
        if (flags_.percentiles.emplace_back(amount(part)) > 100)
          refuse("a percentile is at most 100");
      }
    });
    add_switch("dumpProfile", flags_.dump_profile);
    // The layers are always timed in runs of their own.
    add("separateProfileRun", "", [](Text) {});
    add_switch("dumpOutput", flags_.dump_output);
    add_switch("dumpLayerInfo", flags_.dump_layers);
    add("profilingVerbosity", "none|layer_names_only|detailed", [this](Text text) {
      const std::string name = text == "verbose"   ? "detailed"
                               : text == "default" ? "layer_names_only"
                                                   : text;
      flags_.profiling_verbosity = one_of(name, {"none", "layer_names_only", "detailed"});
    });
    add_file("exportTimes", flags_.exported_times);
    add_file("exportProfile", flags_.exported_profile);
    add_file("exportOutput", flags_.exported_output);
    add_file("exportLayerInfo", flags_.exported_layers);
  }

  void add_idle_flags() {
    for (const auto& [names, why] : std::initializer_list<std::pair<const char*, const char*>>{
             {"explicitBatch", "the batch is always part of the shapes"},
             {"stronglyTyped explicitPrecision",
              "the model keeps its own types unless a precision is allowed"},
             {"versionCompatible vc hardwareCompatibilityLevel excludeLeanRuntime runtimePlatform "
              "useRuntime",
              "every engine loads in later releases and on any device"},
             {"minTiming heuristic maxTactics tilingOptimizationLevel",
              "use --builderOptimizationLevel or --avgTiming"},
             {"refit dumpRefit timeRefit", "every engine can be refitted"},
             {"minShapesCalib optShapesCalib maxShapesCalib calibProfile",
              "the ranges come from --calib"},
             {"nvtxMode", "every layer has an NVTX range"},
             {"sparsity directIO preview noBuilderCache noCompilationCache tempdir "
              "tempfileControls exposeDMA useManagedMemory "
              "persistentCacheRatio allocationStrategy timeDeserialize monitorMemory "
              "dumpOptimizationProfile layerOutputTypes "
              "errorOnTimingCacheMiss pluginInstanceNorm",
              "Burnish has no such setting"}}) {
      for (const std::string& name : split(names, ' ')) {
        const std::string note = fmt::format("--{} has no effect: {}", name, why);
        table_.push_back(
            {name, "", [this, note](Text) { flags_.notes.push_back(note); }, false, false});
      }
    }
  }

  void add_absent_flags() {
    for (const auto& [names, why] : std::initializer_list<std::pair<const char*, const char*>>{
             {"useDLACore allowGPUFallback buildDLAStandalone layerDeviceTypes",
              "Burnish does not run on the DLA; leave it out to use the GPU"},
             {"uff uffInput uffNHWC", "Burnish does not read UFF; convert the model to ONNX"},
             {"deploy model output",
              "Burnish does not read Caffe models; convert the model to ONNX"},
             {"plugins staticPlugins dynamicPlugins setPluginsToSerialize ignoreParsedPluginLibs",
              "Burnish cannot load TensorRT plugins; most are not needed, and docs/plugins.md "
              "shows how to write one for --burnishPlugin"},
             {"batch maxBatch", "Burnish has no implicit batch; use --shapes"},
             {"safe consistency restricted", "Burnish has no safety runtime"},
             {"int4", "use \"burnish build --quantize int4-weights\""},
             {"stripWeights stripAllWeights allowWeightStreaming weightStreamingBudget",
              "an engine holds all of its weights, on its device"}}) {
      for (const std::string& name : split(names, ' '))
        table_.push_back({name, "", [reason = why](Text) { refuse(reason); }, false, false});
    }
  }

  Flags flags_;
  std::vector<Flag> table_;
  bool shapes_engine_ = false;
  std::size_t profile_ = 0;
};

}  // namespace

Flags parse_flags(const std::vector<std::string>& words) { return Parser().parse(words); }
std::string usage() { return Parser().usage(); }

}  // namespace burnish::cli::trtexec
