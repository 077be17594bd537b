// The accuracy guard. Layers are ranked and scored on untuned engines, and only finalists are
// tuned.
#include <algorithm>
#include <cmath>

#include "api/access.h"
#include "builder/device_choice.h"
#include "builder/pipeline.h"
#include "builder/samples.h"
#include "burnish/benchmark.h"
#include "burnish/optimize.h"
#include "core/fail.h"
#include "quantize/plan.h"

namespace burnish {
namespace {

using builder::Tensors;
using Numbers = std::vector<size_t>;

/// Ranking needs only the order of the layers' errors.
constexpr size_t kRankingSamples = 4;
constexpr const char* kOverOnceTuned = "it is over the limit once it is tuned";
/// Beyond this the reference's outputs are computed again each time.
constexpr size_t kMostKeptBytes = size_t{1} << 30U;

std::string name_of(const Trial& trial) {
  const std::string precision =
      trial.precision == Precision::model ? "the model's own types" : to_string(trial.precision);
  return trial.quantize == Quantization::none ? precision
                                              : to_string(trial.quantize) + " with " + precision;
}

class Guard {
 public:
  Guard(const Network& network, const Samples& samples, const OptimizeOptions& options)
      : network_(network),
        samples_(samples),
        options_(options),
        base_(options.build),
        reporter_{base_.log, base_.progress} {
    if (!(options.max_drop >= 0)) fail("the largest drop is {}; use 0 or more", options.max_drop);
    if (!(options.held_out > 0 && options.held_out < 1))
      fail("the held-out share is {}; use more than 0 and less than 1", options.held_out);
    const auto backend = builder::open_device(base_.device, base_.threads, reporter_);
    base_.device = to_string(backend->device());
    target_ = backend->target();
    ops::resolve_signature(model(), base_.profiles, base_.io_formats);
    any_size_ = builder::without_limits(model(), base_.profiles, base_.io_formats);
    accepted_ = ops::resolve_signature(model(), any_size_, base_.io_formats);
    split_samples();
  }

  Optimized run() {
    calibrate();
    Trial exact{Precision::fp32};
    reference_ = untuned(exact);
    const bool is_pinned = base_.precision != Precision::model;
    const Precision precision =
        is_pinned || !target_.vector_operands ? base_.precision : Precision::fp16;
    Trial plain{precision};
    if (precision == Precision::fp16) plain.lifted_layers = overflows_;
    finish(exact);
    if (precision != Precision::fp32 && precision != Precision::model) attempt_plain(plain);
    for (const Quantization quantization : quantizations()) {
      Trial trial = plain;
      trial.quantize = quantization;
      attempt_quantized(std::move(trial));
    }
    return {best_.value(), trials_, chosen_, verdict()};
  }

 private:
  const onnx::Model& model() const { return ApiAccess::model(network_); }

  Tensors read(size_t number) const {
    const Sample sample = samples_.read(number);
    return with_location(builder::sample_label(sample.name, number), [&] {
      return builder::checked_sample(builder::views_of(sample.inputs), accepted_);
    });
  }

  /// The two parts take turns, in case the samples are sorted.
  void split_samples() {
    for (size_t i = 0; i < samples_.count; ++i) {
      const auto share = [&](size_t count) {
        return std::floor(static_cast<double>(count) * options_.held_out);
      };
      (share(i + 1) > share(i) ? held_out_ : fitted_).push_back(i);
      all_fit_ &= builder::fits_profiles(read(i), base_.profiles);
    }
    if (samples_.count < 2) {
      fail(
          "the accuracy guard has {} sample(s); give at least two, as some are held out of "
          "calibration",
          samples_.count);
    }
    if (held_out_.empty()) {
      held_out_.push_back(fitted_.back());
      fitted_.pop_back();
    }
  }

  void calibrate() {
    const bool may_overflow = base_.precision == Precision::fp16 ||
                              (base_.precision == Precision::model && target_.vector_operands);
    Calibrator calibrator(network_, base_, may_overflow);
    for (const size_t number : fitted_) calibrator.add(samples_.read(number));
    Calibration measured = calibrator.ranges(options_.calibration);
    if (base_.calibration.empty()) base_.calibration = std::move(measured);
    if (may_overflow) overflows_ = calibrator.overflows();
    for (const Quantization each : quantizations()) layers_[each] = calibrator.layers(each);
  }

  std::vector<Quantization> quantizations() const {
    if (base_.quantize != Quantization::none) return {base_.quantize};
    return builder::fast_quantizations(target_);
  }

  BuildOptions options_for(const Trial& trial) const {
    BuildOptions options = base_;
    options.precision = trial.precision;
    options.quantize = trial.quantize;
    if (!quantize::codes_activations(trial.quantize)) options.calibration.clear();
    options.lifted_layers.insert(options.lifted_layers.end(), trial.lifted_layers.begin(),
                                 trial.lifted_layers.end());
    return options;
  }

  Engine untuned(const Trial& trial) {
    BuildOptions options = options_for(trial);
    if (!all_fit_) options.profiles = any_size_;
    options.optimization_level = 0;
    options.in_place_outputs.clear();
    options.timing_cache.clear();
    options.log = nullptr;
    options.progress = nullptr;
    reporter_.progress("trying " + name_of(trial), built_, built_ + 1);
    ++built_;
    const auto compiled = builder::build(model(), options, {.code = code_});
    code_.insert(compiled->tuning.code.begin(), compiled->tuning.code.end());
    return ApiAccess::engine(compiled);
  }

  double mean(const Engine& engine, const Metric& metric, const Numbers& numbers) {
    double total = 0;
    for (const size_t number : numbers) {
      const Tensors inputs = read(number);
      const auto kept = expected_.find(number);
      const Tensors expected = kept != expected_.end()
                                   ? kept->second
                                   : reference_.value().run(builder::views_of(inputs));
      if (kept == expected_.end() && kept_bytes_ < kMostKeptBytes) {
        for (const auto& entry : expected_[number] = expected) kept_bytes_ += entry.second.bytes();
      }
      total += metric(engine.run(builder::views_of(inputs)), expected);
    }
    return std::isnan(total) ? INFINITY : total / static_cast<double>(numbers.size());
  }

  double time(const Engine& engine) const {
    const Tensors inputs = all_fit_ ? read(fitted_[0]) : Tensors{};
    return benchmark(engine, {.inputs = builder::views_of(inputs),
                              .warmup_seconds = 0.05,
                              .seconds = 0.3,
                              .iterations = 3,
                              .transfers = false})
        .compute.median;
  }

  Engine tuned(const Trial& trial) {
    const auto compiled = builder::build(model(), options_for(trial), tuning_);
    tuning_.merge(compiled->tuning);
    return ApiAccess::engine(compiled);
  }

  void give_up(Trial trial, std::string obstacle) {
    trial.obstacle = std::move(obstacle);
    trials_.push_back(std::move(trial));
  }

  void attempt_plain(Trial trial) {
    trial.drop = mean(untuned(trial), options_.metric, held_out_);
    if (trial.drop > options_.max_drop) return give_up(trial, "it is over the limit");
    if (!finish(trial)) give_up(trial, kOverOnceTuned);
  }

  void attempt_quantized(Trial trial) {
    LiftSearch lifts{.layers = layers_.at(trial.quantize),
                     .max_drop = options_.max_drop,
                     .precision = trial.precision};
    std::erase_if(lifts.layers, [&](const std::string& name) {
      return std::ranges::count(trial.lifted_layers, name, &LiftedLayer::name) > 0;
    });
    if (lifts.layers.empty()) return give_up(trial, "the model has no layer that it applies to");

    const auto score = [&](const LiftSearch::Names& names, const Metric& metric,
                           const Numbers& numbers) {
      Trial lifted = trial;
      for (const std::string& name : names) lifted.lifted_layers.push_back({name, trial.precision});
      return mean(untuned(lifted), metric, numbers);
    };
    trial.drop = score({}, options_.metric, held_out_);
    // Lifting layers only makes it slower.
    if (trial.drop > options_.max_drop && base_.quantize == Quantization::none &&
        time(tuned(trial)) >= trials_[chosen_].milliseconds.value()) {
      return give_up(trial, "it is over the limit, and no faster even with no layer lifted");
    }

    Numbers ranked = fitted_;
    ranked.resize(std::min(ranked.size(), kRankingSamples));
    lifts.error = [&](const auto& names) {
      return score(names, named_metric("relative_error"), ranked);
    };
    lifts.drop = [&](const auto& names) {
      return names.empty() ? trial.drop : score(names, options_.metric, held_out_);
    };
    std::optional<Trial> last;
    lifts.tuned_drop = [&](const std::vector<LiftedLayer>& found) {
      Trial& lifted = last.emplace(trial);
      lifted.lifted_layers.insert(lifted.lifted_layers.end(), found.begin(), found.end());
      finish(lifted);
      return lifted.drop;
    };
    if (fewest_lifts(lifts)) return;
    give_up(last.value_or(trial),
            last ? kOverOnceTuned : "no choice of layers to lift meets the limit");
  }

  /// How many of the caller's two wishes the trial meets.
  int wishes_met(const Trial& trial) const {
    return (trial.precision == base_.precision && base_.precision != Precision::model ? 1 : 0) +
           (trial.quantize == base_.quantize && base_.quantize != Quantization::none ? 1 : 0);
  }

  /// Tunes the trial's engine and scores it again. If it passes, it is listed, and kept if it is
  /// the best. The first trial is the reference, and always passes.
  bool finish(Trial& trial) {
    const Engine engine = tuned(trial);
    if (!trials_.empty()) {
      const bool takes_samples = all_fit_ && base_.in_place_outputs.empty();
      trial.drop = mean(takes_samples ? engine : untuned(trial), options_.metric, held_out_);
      if (trial.drop > options_.max_drop) return false;
    }
    trial.milliseconds = time(engine);
    const auto rank = [&](const Trial& each) {
      return std::pair{-wishes_met(each), each.milliseconds};
    };
    if (!best_ || rank(trial) < rank(trials_[chosen_])) {
      best_ = engine;
      chosen_ = trials_.size();
    }
    trials_.push_back(trial);
    return true;
  }

  std::string verdict() const {
    const Trial& chosen = trials_[chosen_];
    const auto is_quantized = [](const Trial& each) {
      return each.quantize != Quantization::none && each.milliseconds;
    };
    const std::string drop =
        fmt::format("its drop is {:.3g} on {} held-out sample(s), and the limit {:g}", chosen.drop,
                    held_out_.size(), options_.max_drop);
    if (is_quantized(chosen)) {
      return fmt::format("The engine is {}, with {} layer(s) lifted: {}.", name_of(chosen),
                         chosen.lifted_layers.size(), drop);
    }
    return fmt::format(
        "The engine is unquantized, in {}, because no quantized one {}: {}.", name_of(chosen),
        std::ranges::any_of(trials_, is_quantized) ? "is faster" : "meets the limit", drop);
  }

  const Network& network_;
  const Samples& samples_;
  const OptimizeOptions& options_;
  BuildOptions base_;
  Reporter reporter_;
  kernel::Target target_;
  std::vector<Profile> any_size_;
  ops::Signature accepted_;
  Numbers fitted_;
  Numbers held_out_;
  /// Whether the final engine takes every sample.
  bool all_fit_ = true;
  std::vector<LiftedLayer> overflows_;
  std::map<Quantization, std::vector<std::string>> layers_;
  std::optional<Engine> reference_;
  std::map<size_t, Tensors> expected_;
  size_t kept_bytes_ = 0;
  /// What the untuned and the tuned builds pass on.
  std::map<std::string, backend::CodeCache::Code> code_;
  builder::Tuning tuning_;
  size_t built_ = 0;
  std::vector<Trial> trials_;
  std::optional<Engine> best_;
  size_t chosen_ = 0;
};

}  // namespace

Optimized optimize(const Network& network, const Samples& samples, const OptimizeOptions& options) {
  return Guard(network, samples, options).run();
}

}  // namespace burnish
