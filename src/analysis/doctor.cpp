#include "burnish/doctor.h"

#include <array>

#include "analysis/onnx_runtime.h"
#include "builder/device_choice.h"
#include "burnish/engine.h"
#include "core/fail.h"
#include "cuda/installation.h"

namespace burnish {

std::string to_string(Finding::Status status) {
  constexpr std::array kNames{"ok", "missing", "mismatched", "broken"};
  return kNames.at(static_cast<size_t>(status));
}

std::vector<Finding> diagnose() {
  const Facts processor = describe_device("cpu").facts;
  std::vector<Finding> findings{
      {.name = "Burnish", .version = version(), .path = analysis::library_path()},
      {.name = "CPU",
       .detail = fmt::format("{}, {}, {} threads", processor[0].second, processor[1].second,
                             processor[2].second)}};
  for (Finding& finding : cuda::examine_installation()) findings.push_back(std::move(finding));
  findings.push_back(analysis::examine_onnx_runtime());
  return findings;
}

DeviceInfo describe_device(const std::string& device) {
  const auto backend = builder::open_device(device, 0, {});
  DeviceInfo info{backend->device(), backend->hardware(),
                  builder::fast_quantizations(backend->target())};
  for (auto& fact : backend->software()) info.facts.push_back(std::move(fact));
  return info;
}

}  // namespace burnish
