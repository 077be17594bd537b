#include "cuda/card.h"

#include "core/fail.h"

namespace burnish::cuda {
namespace {

/// Operations of one multiprocessor in one cycle. The tensor cores of GeForce cards do half as many
/// when they accumulate in FP32.
Ceilings per_cycle(int capability, bool is_geforce) {
  const double plain = capability == 60 || (capability >= 70 && capability <= 80) ? 128 : 256;
  if (capability < 70) return {.fp32 = plain, .tf32 = plain, .fp16 = plain, .int8 = 4 * plain};
  const double tensor = capability / 10 == 10                  ? 8192
                        : capability == 90                     ? 4096
                        : capability == 80 || capability == 87 ? 2048
                                                               : 1024;
  const double halves = is_geforce ? tensor / 2 : tensor;
  return {.fp32 = plain,
          .tf32 = capability < 80 ? plain : halves / 2,
          .fp16 = halves,
          .int8 = 2 * tensor};
}

}  // namespace

Facts describe_card(const Gpu& gpu) {
  const ContextScope scope(gpu.context);
  size_t free = 0;
  size_t total = 0;
  check(driver().cuMemGetInfo(&free, &total), "asking how much memory there is");
  const auto clock = [&](CUdevice_attribute which) {
    return fmt::format("{:g} GHz", gpu.attribute(which) / 1e6);
  };
  Facts facts{
      {"Device", gpu.name},
      {"Compute Capability", fmt::format("{}.{}", gpu.architecture / 10, gpu.architecture % 10)},
      {"SMs", std::to_string(gpu.hardware.multiprocessors)},
      {"Device Global Memory", fmt::format("{} MiB", total >> 20U)},
      {"Compute Clock Rate", clock(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)},
      {"Memory Clock Rate", clock(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)}};
  if (gpu.is_limited) {
    facts.emplace_back("Limited to", fmt::format("sm_{} with {} KB", gpu.hardware.capability,
                                                 gpu.hardware.shared_bytes / 1024));
  }
  return facts;
}

Ceilings ceilings_of(const Gpu& gpu) {
  const double cycles =
      1e3 * gpu.attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * gpu.hardware.multiprocessors;
  // The bus moves data on both edges of its clock.
  const double transfers = 2e3 * gpu.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  const Ceilings each = per_cycle(gpu.architecture, gpu.name.find("GeForce") != std::string::npos);
  return {.bytes = transfers * gpu.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8,
          .fp32 = cycles * each.fp32,
          .tf32 = cycles * each.tf32,
          .fp16 = cycles * each.fp16,
          .int8 = cycles * each.int8};
}

}  // namespace burnish::cuda
