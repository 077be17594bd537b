#include "cuda/installation.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "core/fail.h"
#include "cuda/backend.h"
#include "cuda/card.h"
#include "cuda/compiler.h"

namespace burnish::cuda {
namespace {

namespace fs = std::filesystem;
using Status = Finding::Status;

constexpr const char* kDriverFile = "libcuda.so.1";
/// The oldest driver with every function that Burnish calls.
constexpr int kOldestDriver = 12030;
constexpr const char* kDriverRemedy =
    "install NVIDIA's driver, version 545 or later; in a container, start it with --gpus all";

struct Description {
  const char* name;
  /// The file, and the Python package that has it, for CUDA 12 and for CUDA 13.
  std::array<const char*, 2> sonames;
  std::array<const char*, 2> packages;
  const char* cost;
};

constexpr const char* kWithoutCudnn =
    "cuDNN cannot compete, so FP32 convolutions, and others on cards before Hopper, may be slower";

constexpr std::array kComponents{
    Description{"NVRTC",
                {"libnvrtc.so.12", "libnvrtc.so.13"},
                {"nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"},
                "nothing can be built or tuned for a GPU; only engines tuned for this card load"},
    Description{"cuBLASLt",
                {"libcublasLt.so.12", "libcublasLt.so.13"},
                {"nvidia-cublas-cu12", "nvidia-cublas"},
                "cuBLASLt cannot compete, so FP32 matrix products, and others on cards before "
                "Hopper, may be slower"},
    Description{"CUDA runtime",
                {"libcudart.so.12", "libcudart.so.13"},
                {"nvidia-cuda-runtime-cu12", "nvidia-cuda-runtime"},
                kWithoutCudnn},
    Description{"cuDNN",
                {"libcudnn.so.9", "libcudnn.so.9"},
                {"nvidia-cudnn-cu12", "nvidia-cudnn-cu13"},
                kWithoutCudnn}};

const Description& describe(Component component) {
  return kComponents.at(static_cast<size_t>(component));
}

bool takes_cuda_13(int driver_version) { return driver_version == 0 || driver_version >= 13000; }

std::string install_command(Component component, int driver_version) {
  return fmt::format("pip install {}",
                     describe(component).packages.at(takes_cuda_13(driver_version) ? 1 : 0));
}

std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

template <class Result, class... Arguments>
Result call(const Library& library, const char* name, Arguments... arguments) {
  Result (*function)(Arguments...) = nullptr;
  library.find(name, function);
  return function(arguments...);
}

int version_of_driver(const Library& library) {
  int version = 0;
  call<int>(library, "cuDriverGetVersion", &version);
  return version;
}

/// "580.95.05 (CUDA 13.0)". The file's full name ends in the first number.
std::string driver_text(const Library& library) {
  const std::string file = fs::path(library.path()).filename();
  const std::string cuda = "CUDA " + cuda_version_text(version_of_driver(library));
  const std::string_view stem = "libcuda.so.";
  return file.starts_with(stem) && file != kDriverFile
             ? fmt::format("{} ({})", file.substr(stem.size()), cuda)
             : cuda;
}

std::string version_text(Component component, const Library& library) {
  const auto dotted = [](size_t number) {
    return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
  };
  if (component == Component::cublaslt) return dotted(call<size_t>(library, "cublasLtGetVersion"));
  if (component == Component::cudnn) return dotted(call<size_t>(library, "cudnnGetVersion"));
  int major = 0;
  int minor = 0;
  if (component == Component::nvrtc) {
    call<int>(library, "nvrtcVersion", &major, &minor);
    return fmt::format("{}.{}", major, minor);
  }
  // Without a driver the runtime does not say which it is.
  return call<int>(library, "cudaRuntimeGetVersion", &major) == 0
             ? cuda_version_text(major)
             : library.soname().substr(library.soname().rfind('.') + 1);
}

/// The major version of CUDA that it was built for.
int cuda_generation(Component component, const Library& library) {
  if (component == Component::cudnn)
    return static_cast<int>(call<size_t>(library, "cudnnGetCudartVersion") / 1000);
  return library.soname().ends_with(".13") ? 13 : 12;
}

/// Throws DeviceError unless the component does its simplest job on this GPU.
void try_out(Component component, const Library& library, const Gpu& gpu, int driver_version) {
  const ContextScope scope(gpu.context);
  if (component == Component::nvrtc) {
    const std::string code =
        compile("extern \"C\" __global__ void idle() {}", gpu.architecture, driver_version);
    CUmodule module = nullptr;
    check(driver().cuModuleLoadData(&module, code.data()), "loading a kernel");
    driver().cuModuleUnload(module);
  } else if (component != Component::runtime) {
    const std::string prefix = component == Component::cudnn ? "cudnn" : "cublasLt";
    void* handle = nullptr;
    if (const int status = call<int>(library, (prefix + "Create").c_str(), &handle); status != 0)
      fail<DeviceError>("it does not start: {}Create gave status {}", prefix, status);
    call<int>(library, (prefix + "Destroy").c_str(), handle);
  }
}

/// Whether the machine has an NVIDIA card, whatever the state of its driver.
bool has_card() {
  std::error_code ignored;
  if (fs::exists("/dev/nvidiactl", ignored)) return true;
  for (const auto& entry : fs::directory_iterator("/sys/bus/pci/devices", ignored)) {
    std::string vendor;
    std::string kind;
    std::ifstream(entry.path() / "vendor") >> vendor;
    std::ifstream(entry.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;
  }
  return false;
}

class Examiner {
 public:
  std::vector<Finding> run() {
    findings_.push_back(examine_driver());
    if (findings_.back().status == Status::ok) examine_gpus();
    // A machine that has a driver is meant to use a GPU.
    const bool wants_gpu = driver_version_ != 0 || has_card();
    for (const Component component :
         {Component::nvrtc, Component::cublaslt, Component::runtime, Component::cudnn})
      findings_.push_back(examine(component));
    for (Finding& finding : findings_) finding.is_fault = wants_gpu && finding.status != Status::ok;
    return findings_;
  }

 private:
  Finding examine_driver() {
    Finding finding{"Driver", Status::missing};
    try {
      const Library library({kDriverFile}, kDriverRemedy);
      finding = {"Driver", Status::broken, "", library.path()};
      driver_version_ = version_of_driver(library);
      finding.version = driver_text(library);
      if (driver_version_ >= kOldestDriver) {
        finding.status = Status::ok;
        return finding;
      }
      finding.status = Status::mismatched;
      finding.detail = "Burnish needs one for CUDA " + cuda_version_text(kOldestDriver);
    } catch (const DeviceError& error) {
      finding.detail = finding.path.empty() ? fmt::format("{} was not found", kDriverFile)
                                            : std::string(error.what());
    }
    finding.cost = "no GPU can be used";
    finding.remedy = kDriverRemedy;
    return finding;
  }

  void examine_gpus() {
    const Census census = take_census();
    const auto add_failure = [&](const std::string& name, Status status, const std::string& why) {
      findings_.push_back({.name = name,
                           .status = status,
                           .detail = why,
                           .cost = "it cannot be used",
                           .remedy = "run nvidia-smi; if the driver was just updated, reboot"});
    };
    if (census.devices == 0)
      add_failure("GPU", census.broken ? Status::broken : Status::missing, census.reason);
    for (int index = 0; index < census.devices; ++index) {
      const std::string name = fmt::format("GPU {}", index);
      try {
        const Gpu gpu(index);
        std::vector<std::string> facts;
        for (const auto& [what, value] : describe_card(gpu))
          facts.push_back(what == "Device" ? value : fmt::format("{}: {}", what, value));
        findings_.push_back({.name = name, .detail = fmt::format("{}", fmt::join(facts, ", "))});
        gpus_.push_back(gpu);
      } catch (const Error& error) {
        add_failure(name, Status::broken, error.what());
      }
    }
  }

  Finding examine(Component component) const {
    const Description& description = describe(component);
    Finding finding{description.name, Status::missing};
    finding.remedy = install_command(component, driver_version_);
    try {
      const Library library = open_any(component);
      finding.status = Status::broken;
      finding.path = library.path();
      finding.version = version_text(component, library);
      if (cuda_generation(component, library) >= 13 && !takes_cuda_13(driver_version_)) {
        finding.status = Status::mismatched;
        // The two cuDNN packages hold files of the same names.
        if (component == Component::cudnn)
          finding.remedy.insert(0, fmt::format("pip uninstall {} && ", description.packages[1]));
        fail<DeviceError>("it is for CUDA 13, and the driver has {}",
                          cuda_version_text(driver_version_));
      }
      for (const Gpu& gpu : gpus_) try_out(component, library, gpu, driver_version_);
      return {description.name, Status::ok, finding.version, finding.path};
    } catch (const Error& error) {
      finding.detail = finding.path.empty() ? "it was not found" : error.what();
    }
    if (finding.status == Status::broken) finding.remedy += " --upgrade --force-reinstall";
    finding.cost = description.cost;
    return finding;
  }

  /// The copy that a build would take, or else one that does not suit the driver.
  Library open_any(Component component) const {
    try {
      return open_component(component, driver_version_);
    } catch (const DeviceError&) {
      return open_component(component, 0);
    }
  }

  std::vector<Finding> findings_;
  std::vector<Gpu> gpus_;
  int driver_version_ = 0;
};

}  // namespace

Library open_component(Component component, int driver_version) {
  const auto& [older, newer] = describe(component).sonames;
  std::vector<std::string> sonames{older};
  if (takes_cuda_13(driver_version) && sonames[0] != newer) sonames.insert(sonames.begin(), newer);
  return {sonames, fmt::format("run \"{}\"", install_command(component, driver_version))};
}

Facts loaded_versions() {
  Facts facts;
  if (const auto library = Library::loaded({kDriverFile}))
    facts.emplace_back("Driver", driver_text(*library));
  for (const Component component : {Component::nvrtc, Component::cublaslt, Component::cudnn}) {
    const Description& description = describe(component);
    if (const auto library = Library::loaded({description.sonames[1], description.sonames[0]}))
      facts.emplace_back(description.name, version_text(component, *library));
  }
  return facts;
}

std::vector<Finding> examine_installation() { return Examiner().run(); }

}  // namespace burnish::cuda
