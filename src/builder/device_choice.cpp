#include "builder/device_choice.h"

#include <charconv>
#include <string_view>

#include "core/fail.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace burnish::builder {
namespace {

int gpu_index(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (name == "cuda") return 0;
  if (name.starts_with(kPrefix)) {
    int index = -1;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + kPrefix.size(), end, index).ptr == end && index >= 0) {
      return index;
    }
  }
  fail("\"{}\" is not a device; use auto, cpu, cuda or cuda:N", name);
}

}  // namespace

std::shared_ptr<backend::Backend> open_device(const std::string& name, int threads,
                                              const Reporter& reporter, size_t memory_budget) {
  constexpr int kMostThreads = 1024;
  if (threads < 0 || threads > kMostThreads) {
    fail("the thread count is {}; use 1 to {}, or 0 for every core", threads, kMostThreads);
  }
  if (name == "cpu") return cpu::create_backend(threads);
  if (name != "auto") return cuda::create_backend(gpu_index(name), memory_budget);

  const cuda::Census census = cuda::take_census();
  if (census.broken) {
    fail<DeviceError>(
        "this machine's GPU cannot be used: {}\n  to run without it, ask for the device \"cpu\"",
        census.reason);
  }
  auto backend =
      census.devices > 0 ? cuda::create_backend(0, memory_budget) : cpu::create_backend(threads);
  reporter.log(LogLevel::info,
               fmt::format("device \"auto\" is {} ({}){}", to_string(backend->device()),
                           backend->fingerprint(), census.devices > 0 ? "" : ": no GPU was found"));
  return backend;
}

std::vector<Quantization> fast_quantizations(const kernel::Target& target) {
  using enum Quantization;
  std::vector<Quantization> all;
  if (target.multiplies_fp8) all.push_back(fp8);
  if (target.multiplies_int8) all.push_back(int8);
  if (target.unpacks_weights) all.insert(all.end(), {int8_weights, int4_weights});
  return all;
}

}  // namespace burnish::builder
