#include "burnish/options.h"

#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>

#include "core/fail.h"

namespace burnish {
namespace {

constexpr std::array kPrecisionNames{"model", "fp32", "tf32", "fp16", "bf16"};
constexpr std::array kWeightPolicyNames{"auto", "copy", "borrow"};
constexpr std::array kQuantizationNames{"none", "int8", "fp8", "int8-weights", "int4-weights"};

class ConsoleProgress {
 public:
  void operator()(const Progress& progress) {
    const Clock::time_point now = Clock::now();
    const bool finishing = progress.done == progress.total && progress.phase == open_phase_;
    if (now < next_ && !finishing) return;
    // A terminal line is redrawn often. A log gets a new line now and then.
    next_ = now + std::chrono::milliseconds(terminal_ ? 100 : 900);
    open_phase_ = progress.done == progress.total ? "" : progress.phase;
    const std::string line =
        fmt::format("{} {}/{} ({:.0f} s)", progress.phase, progress.done, progress.total,
                    std::chrono::duration<double>(now - start_).count());
    fmt::print(stderr, "{}{}{}", terminal_ ? "\r\x1b[K" : "", line,
               terminal_ && !open_phase_.empty() ? "" : "\n");
  }

 private:
  using Clock = std::chrono::steady_clock;
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_ = start_ + std::chrono::seconds(1);
  std::string open_phase_;
};

}  // namespace

std::string to_string(Precision precision) {
  return kPrecisionNames.at(static_cast<std::size_t>(precision));
}

Precision parse_precision(std::string_view name) {
  for (std::size_t i = 0; i < kPrecisionNames.size(); ++i) {
    if (name == kPrecisionNames[i]) return static_cast<Precision>(i);
  }
  const bool quantizes = name == "int8" || name == "fp8";
  fail("\"{}\" is not a precision; use one of {}{}", name, fmt::join(kPrecisionNames, ", "),
       quantizes ? fmt::format(", and ask for {} with the quantize option", name) : "");
}

std::string to_string(Quantization quantization) {
  return kQuantizationNames.at(static_cast<std::size_t>(quantization));
}

Quantization parse_quantization(std::string_view name) {
  for (std::size_t i = 0; i < kQuantizationNames.size(); ++i) {
    if (name == kQuantizationNames[i]) return static_cast<Quantization>(i);
  }
  fail("\"{}\" is not a quantization; use one of {}", name, fmt::join(kQuantizationNames, ", "));
}

TunePolicy parse_tune_policy(std::string_view name) {
  if (name == "missing") return TunePolicy::missing;
  if (name == "never") return TunePolicy::never;
  if (name == "error") return TunePolicy::error;
  fail("\"{}\" is not a tuning policy; use missing, never or error", name);
}

std::string to_string(WeightPolicy policy) {
  return kWeightPolicyNames.at(static_cast<std::size_t>(policy));
}

WeightPolicy parse_weight_policy(std::string_view name) {
  for (std::size_t i = 0; i < kWeightPolicyNames.size(); ++i) {
    if (name == kWeightPolicyNames[i]) return static_cast<WeightPolicy>(i);
  }
  fail("\"{}\" is not a policy for weights; use one of {}", name,
       fmt::join(kWeightPolicyNames, ", "));
}

ProgressCallback console_progress() { return ConsoleProgress{}; }

}  // namespace burnish
