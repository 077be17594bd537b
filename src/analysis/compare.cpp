#include "burnish/compare.h"

#include <algorithm>
#include <array>

#include "analysis/fault_search.h"
#include "analysis/witness.h"
#include "api/access.h"
#include "core/fail.h"
#include "core/text.h"

namespace burnish {
namespace {

using analysis::Tensors;
using Source = TensorComparison::Source;

void check_request(const CompiledModel& subject, const Reference& reference,
                   const TensorSets& inputs, const CompareOptions& options) {
  if (inputs.empty()) fail("there is nothing to run; give at least one set of inputs");
  const auto* saved = std::get_if<TensorSets>(&reference);
  if (saved != nullptr && saved->size() < inputs.size())
    fail("the saved outputs are of {} runs, but there are {}; ask for as many iterations",
         saved->size(), inputs.size());
  std::vector<std::string> names = runtime::names_of(subject.module.outputs);
  const std::vector<std::string>& inner = subject.portable.graph.source_names.tensors();
  for (const auto* tolerances : {&options.atol, &options.rtol}) {
    for (const auto& [name, value] : *tolerances) {
      if (!(value >= 0)) fail("a tolerance is {}; give one of 0 or more", value);
      if (!name.empty() && std::ranges::count(names, name) + std::ranges::count(inner, name) == 0)
        fail("a tolerance names \"{}\", which is no tensor; the outputs are {}", name,
             quoted_list(names));
    }
  }
}

/// One tensor, as the engine has it.
struct Seen {
  std::string name;
  Tensor value;
  Source source;
};

class Comparer {
 public:
  Comparer(const Engine& engine, const Reference& reference, const CompareOptions& options)
      : engine_(engine),
        subject_(ApiAccess::model(engine)),
        has_reference_(!std::holds_alternative<std::monostate>(reference)),
        options_(options),
        witness_(engine, reference, options) {}

  void add(size_t iteration, const Tensors& inputs) {
    const std::vector<Seen> seen = observe(inputs);
    const Tensors expected = witness_.results(iteration, inputs, options_.all_tensors);
    if (options_.keep_results) {
      Tensors& kept = result.results.emplace_back();
      for (const Seen& each : seen) kept[each.name] = each.value;
    }
    std::optional<std::pair<TensorComparison, Tensor>> worst;
    size_t unknown = 0;
    for (const Seen& each : seen) {
      const auto other = expected.find(each.name);
      if (other == expected.end() && has_reference_ && each.source != Source::output) {
        ++unknown;
        continue;
      }
      const TensorComparison& found = result.tensors.emplace_back(
          check(each, iteration, other == expected.end() ? nullptr : &other->second));
      if (found.failure.empty()) continue;
      result.passed = false;
      if (!worst || gravity(found) > gravity(worst->first)) worst.emplace(found, each.value);
      if (options_.fail_fast) break;
    }
    if (unknown > 0 && iteration == 0)
      result.notes.push_back(fmt::format(
          "{} tensors were not compared, since the reference does not have them", unknown));
    if (worst && !result.fault &&
        (expected.contains(worst->first.name) || worst->first.not_finite > 0))
      explain(worst->first, worst->second, inputs);
  }

  Comparison result;

 private:
  /// An output is a better start for the search than a tensor that may do no harm.
  static int gravity(const TensorComparison& found) {
    return (found.source == Source::output ? 2 : 0) + (found.not_finite > 0 ? 1 : 0);
  }

  std::vector<Seen> observe(const Tensors& inputs) {
    const Tensors outputs = analysis::run_on_copies(engine_, inputs);
    std::vector<Seen> seen;
    if (options_.all_tensors) {
      Tensors stored;
      for (analysis::StoredTensor& each : analysis::watch_run(subject_, inputs).tensors)
        stored[each.name] = each.value;
      if (options_.model && !twin_)
        twin_.emplace(ApiAccess::model(*options_.model), *subject_,
                      analysis::options_of(*subject_));
      const Tensors inside = twin_ ? twin_->run(witness_.for_model(inputs)) : Tensors();
      for (const std::string& name : subject_->portable.graph.source_names.tensors()) {
        const auto own = stored.find(name);
        const auto other = inside.find(name);
        if (outputs.contains(name)) continue;
        if (own != stored.end()) {
          const bool reshapes = other != inside.end() && other->second.size() == own->second.size();
          seen.push_back(
              {name,
               reshapes
                   ? own->second.reshaped(other->second.shape()).converted(other->second.dtype())
                   : own->second,
               Source::stored});
        } else if (other != inside.end()) {
          seen.push_back({name, other->second, Source::inside});
        }
      }
    }
    for (const runtime::Port& port : subject_->module.outputs)
      seen.push_back({port.name, outputs.at(port.name), Source::output});
    return seen;
  }

  TensorComparison check(const Seen& seen, size_t iteration, const Tensor* expected) const {
    const bool is_output = seen.source == Source::output;
    TensorComparison found{.elements = static_cast<size_t>(seen.value.size())};
    if (expected != nullptr) {
      found = analysis::check_tensor(seen.value, *expected,
                                     analysis::tolerance_for(seen.name, options_));
      if (is_output && seen.value.shape() != expected->shape())
        found.failure = fmt::format("it is {}, and the reference is {}",
                                    to_string(seen.value.shape()), to_string(expected->shape()));
    } else if (has_reference_) {
      found.failure = "the reference does not have it";
    }
    // Inside a model, an infinity is often a mask.
    const analysis::Magnitudes sizes =
        options_.validate ? analysis::magnitudes_of(seen.value) : analysis::Magnitudes{};
    if (const size_t count = sizes.nans + (is_output ? sizes.infinities : 0); count > 0) {
      found.not_finite = count;
      found.failure = fmt::format("{} of {} elements are NaN or infinite", count, found.elements);
    }
    found.name = seen.name;
    found.iteration = iteration;
    found.source = seen.source;
    return found;
  }

  void explain(const TensorComparison& failed, const Tensor& value, const Tensors& inputs) {
    bool is_whole = witness_.knows_every_tensor();
    Tensors truth = is_whole ? witness_.model_tensors(failed.iteration, inputs)
                             : witness_.results(failed.iteration, inputs, true);
    if (!is_whole && options_.model) {
      const Reference plain = BuildOptions{.device = "cpu", .precision = Precision::fp32};
      analysis::Witness second(engine_, plain, options_);
      Tensors tensors = second.model_tensors(failed.iteration, inputs);
      const Tensors given = second.as_subject_gives(tensors);
      is_whole = !truth.contains(failed.name) ||
                 (given.contains(failed.name) &&
                  analysis::check_tensor(given.at(failed.name), truth.at(failed.name),
                                         analysis::tolerance_for(failed.name, options_))
                      .failure.empty());
      if (is_whole) truth = std::move(tensors);
      result.notes.emplace_back(
          is_whole ? "the inner tensors were held against the model in fp32 on the CPU"
                   : "the model in fp32 on the CPU differs from the reference too, so check that "
                     "both had the "
                     "same model and inputs; outputs saved with --all-tensors would show where "
                     "they part");
    }
    if (options_.model) {
      truth.merge(witness_.for_model(inputs));
    } else {
      result.notes.emplace_back("to look inside the layer, name the ONNX model with --model");
    }
    const analysis::WatchedRun run = analysis::watch_run(subject_, inputs);
    result.fault = analysis::find_fault({*subject_, options_, failed, value, run, truth, is_whole},
                                        result.notes);
  }

  const Engine& engine_;
  std::shared_ptr<const CompiledModel> subject_;
  bool has_reference_;
  const CompareOptions& options_;
  analysis::Witness witness_;
  std::optional<analysis::Unfused> twin_;
};

/// A file that NumPy wrote holds the types that it lacks as wider ones.
Tensors in_engines_types(Tensors inputs, const runtime::Module& module) {
  for (const runtime::Port& port : module.inputs) {
    const auto given = inputs.find(port.name);
    if (given != inputs.end() && (port.type.dtype == DType::bfloat16 || is_narrow(port.type.dtype)))
      given->second = given->second.converted(port.type.dtype);
  }
  return inputs;
}

}  // namespace

std::string to_string(TensorComparison::Source source) {
  constexpr std::array kNames{"output", "stored", "inside"};
  return kNames.at(static_cast<size_t>(source));
}

Comparison compare(const Engine& engine, const Reference& reference, const TensorSets& inputs,
                   const CompareOptions& options) {
  const CompiledModel& subject = *ApiAccess::model(engine);
  check_request(subject, reference, inputs, options);
  Comparer comparer(engine, reference, options);
  const Reporter reporter{{}, options.progress};
  for (size_t run = 0; run < inputs.size() && (comparer.result.passed || !options.fail_fast);
       ++run) {
    comparer.add(run, in_engines_types(inputs[run], subject.module));
    reporter.progress("comparing", run + 1, inputs.size());
  }
  return std::move(comparer.result);
}

}  // namespace burnish
