#include "cuda/launch_list.h"

#include <array>

#include "backend/named_range.h"
#include "core/fail.h"
#include "cuda/capture.h"

namespace burnish::cuda {
namespace {

CUgraphNode last_captured_node(CUstream stream) {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  check(driver().cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count),
        "capturing a graph");
  if (count != 1) fail<DeviceError>("a captured launch left {} graph nodes instead of one", count);
  return nodes[0];
}

}  // namespace

void launch(KernelLaunch& kernel, CUstream stream) {
  CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{kernel.blocks,       1,      1,        kernel.threads,           1, 1,
                              kernel.shared_bytes, stream, &overlap, kernel.overlaps ? 1U : 0U};
  std::array<void*, 1> arguments{kernel.words.data()};
  check(driver().cuLaunchKernelEx(&config, kernel.function, arguments.data(), nullptr),
        "launching a kernel");
}

LaunchList::LaunchList(Gpu gpu, std::span<const backend::Call> calls, const Sizes& sizes,
                       const backend::LinkOptions& options, const Separator& separator)
    : gpu_(std::move(gpu)), replays_(options.replays) {
  for (const backend::Call& call : calls) {
    Launches& launches = layers_.emplace_back(Layer{call.layer, {}}).launches;
    dynamic_cast<const Routine&>(*call.routine).emit(call, sizes, launches);
  }
  std::vector<Footprint> footprints;
  for (Layer& layer : layers_) {
    for (auto& entry : layer.launches) {
      const auto* kernel = std::get_if<KernelLaunch>(&entry);
      footprints.push_back(kernel != nullptr ? kernel->footprint : Footprint{});
    }
  }
  if (footprints.empty() && !separator) layers_.clear();
  // Separators take no part in the plan, so the kernels run as they do without them.
  for (size_t i = 0; separator && i < layers_.size(); ++i) {
    Launches& launches = layers_[i].launches;
    if (i == 0) launches.insert(launches.begin(), separator(0));
    launches.emplace_back(separator(i + 1));
  }
  std::vector<std::uint8_t> manners = plan_manners(footprints, options.side_by_side);
  size_t guided = 0;
  for (size_t i = 0; i < manners.size(); ++i) {
    if (footprints[i].is_guided) manners[guided++] = manners[i];
  }
  guided = 0;
  for (Layer& layer : layers_) {
    for (auto& entry : layer.launches) {
      auto* kernel = std::get_if<KernelLaunch>(&entry);
      if (kernel == nullptr) continue;
      if (!kernel->ports.empty()) portals_.push_back({kernel});
      if (kernel->footprint.is_guided) kernel->words[kernel->manner_word] = manners[guided++];
    }
  }
}

void LaunchList::run(std::span<void* const> ports, backend::Stream stream) {
  if (layers_.empty()) return;
  const ContextScope scope(gpu_.context);
  for (Portal& portal : portals_) {
    for (const auto& [word, port] : portal.kernel->ports) {
      const CUdeviceptr address = device_address(ports[port]);
      portal.stale |= std::exchange(portal.kernel->words[word], address) != address;
    }
  }
  auto* const target = static_cast<CUstream>(stream);
  if (!std::exchange(has_run_, true) || !replays_ || is_capturing(target))
    return launch_all(target, false);
  if (!instance_) capture();
  if (!instance_) return launch_all(target, false);
  replay(target);
}

void LaunchList::launch_all(CUstream stream, bool note_nodes) {
  auto portal = portals_.begin();
  for (Layer& layer : layers_) {
    const backend::NamedRange range(layer.name);
    for (auto& entry : layer.launches) {
      if (auto* kernel = std::get_if<KernelLaunch>(&entry)) {
        launch(*kernel, stream);
        if (note_nodes && !kernel->ports.empty())
          *portal++ = {kernel, last_captured_node(stream), false};
      } else {
        std::get<LibraryLaunch>(entry)(stream);
      }
    }
  }
}

void LaunchList::capture() {
  graph_ = capture_graph(gpu_, [&](CUstream stream) { launch_all(stream, true); });
  if (!graph_) return;
  const Driver& cu = driver();
  CUgraphExec instance = nullptr;
  check(cu.cuGraphInstantiateWithFlags(&instance, graph_.get(), 0), "instantiating a graph");
  instance_ = gpu_.own(instance, cu.cuGraphExecDestroy);
}

void LaunchList::replay(CUstream stream) {
  for (Portal& portal : portals_) {
    if (!portal.stale) continue;
    KernelLaunch& kernel = *portal.kernel;
    std::array<void*, 1> arguments{kernel.words.data()};
    const CUDA_KERNEL_NODE_PARAMS node{
        kernel.function,     kernel.blocks,   1, 1, kernel.threads, 1, 1,
        kernel.shared_bytes, arguments.data()};
    check(driver().cuGraphExecKernelNodeSetParams(instance_.get(), portal.node, &node),
          "moving a graph's buffers");
    portal.stale = false;
  }
  check(driver().cuGraphLaunch(instance_.get(), stream), "launching a graph");
}

}  // namespace burnish::cuda
