#include "cuda_emulator.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "core/fail.h"
#include "core/hash.h"
#include "core/tensor.h"
#include "cuda/compiler.h"
#include "cuda/source.h"

namespace burnish::testing {
namespace {

namespace fs = std::filesystem;

constexpr cuda::Hardware kHardware{86, 4, 99 * 1024};

using Launcher = void (*)(const void* params, unsigned blocks, unsigned threads,
                          unsigned shared_bytes);

/// The device headers with the host's ptx.cuh, in a folder that lasts as long as the process.
class Workshop {
 public:
  Workshop() : folder_(fs::temp_directory_path() / fmt::format("burnish-emulator-{}", getpid())) {
    fs::create_directories(folder_);
    for (const cuda::DeviceHeader& header : cuda::device_headers())
      std::ofstream(folder_ / header.name) << header.text;
    fs::copy_file(BURNISH_SOURCE_DIR "/tests/cpp/host_ptx.cuh", folder_ / "ptx.cuh",
                  fs::copy_options::overwrite_existing);
  }
  Workshop(const Workshop&) = delete;
  Workshop& operator=(const Workshop&) = delete;
  ~Workshop() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  Launcher compile(const cuda::KernelSource& source) const {
    // Different problems may share their source, and so its files.
    const std::scoped_lock lock(mutex_);
    const std::string stem = (folder_ / digest(source.text)).string();
    if (!fs::exists(stem + ".so")) {
      std::ofstream(stem + ".cpp") << source.text << "EXPORT_LAUNCHER(" << source.name << ")\n";
      const std::string command = fmt::format(
          "g++ -std=c++17 -w -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -nodefaultlibs "
          "-o '{0}.so' '{0}.cpp' -lm -lc -lgcc",
          stem);
      // NOLINTNEXTLINE(bugprone-command-processor): the command holds only our own scratch path.
      if (std::system(command.c_str()) != 0)
        fail<Error>("this kernel does not compile:\n{}", source.text);
    }
    void* library = dlopen((stem + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) fail<Error>("{}", dlerror());
    return reinterpret_cast<Launcher>(dlsym(library, "launch"));
  }

 private:
  fs::path folder_;
  mutable std::mutex mutex_;
};

struct EmulatedRoutine final : backend::Routine {
  explicit EmulatedRoutine(cuda::KernelSource generated) : source(std::move(generated)) {
    static const Workshop workshop;
    launcher = workshop.compile(source);
  }

  size_t workspace(const Sizes& sizes) const override { return passes_of(source, sizes).workspace; }

  cuda::KernelSource source;
  Launcher launcher;
};

class EmulatedList final : public backend::Executable {
 public:
  EmulatedList(std::span<const backend::Call> calls, Sizes sizes)
      : calls_(calls.begin(), calls.end()), sizes_(std::move(sizes)) {}

  void run(std::span<void* const> ports, backend::Stream /*stream*/) override {
    for (const backend::Call& call : calls_) {
      const auto& routine = dynamic_cast<const EmulatedRoutine&>(*call.routine);
      std::vector<int64_t> words;
      for (size_t slot = 0; slot < call.pointers.size(); ++slot) {
        words.push_back(reinterpret_cast<int64_t>(call.ports[slot] < 0 ? call.pointers[slot]
                                                                       : ports[call.ports[slot]]));
      }
      if (routine.source.passes) words.push_back(reinterpret_cast<int64_t>(call.workspace));
      for (auto& [blocks, arguments] : passes_of(routine.source, sizes_).launches) {
        arguments.insert(arguments.begin(), words.begin(), words.end());
        routine.launcher(arguments.data(), blocks, routine.source.threads,
                         routine.source.shared_bytes);
      }
    }
  }

 private:
  std::vector<backend::Call> calls_;
  Sizes sizes_;
};

class EmulatedCuda final : public backend::Backend {
 public:
  Device device() const override { return Device::cpu(); }
  std::string fingerprint() const override { return "emulated sm_86"; }
  kernel::Target target() const override {
    kernel::Target target = cuda::target_of(kHardware);
    target.tunes_across_ranges = false;
    // The host's stand-in for mma takes these on any card.
    target.multiplies_fp8 = true;
    return target;
  }
  std::shared_ptr<void> allocate(size_t bytes) override { return allocate_host(bytes); }
  std::shared_ptr<void> allocate_pinned(size_t bytes) override { return allocate_host(bytes); }
  void copy(const TensorView& source, const TensorView& target,
            backend::Stream /*stream*/) override {
    copy_elements(source, target);
  }
  void synchronize(backend::Stream /*stream*/) override {}
  void switch_stream(backend::Stream /*next*/) override {}
  std::shared_ptr<void> create_stream() override { return nullptr; }
  std::unique_ptr<backend::Stopwatch> create_stopwatch(bool /*spins*/) override {
    fail<Error>("the emulator keeps no time");
  }

  std::vector<std::string> candidates(const kernel::Problem& problem, const Sizes& sizes,
                                      const backend::SearchOptions& options) override {
    return cuda::own_tactics(problem, sizes, kHardware, options.level == 0 ? 1 : 64);
  }

  std::shared_ptr<const backend::Routine> prepare(const kernel::Problem& problem,
                                                  const Sizes& /*sizes*/, const std::string& tactic,
                                                  backend::CodeCache& /*code*/) override {
    return std::make_shared<EmulatedRoutine>(cuda::generate(problem, tactic, kHardware));
  }

  std::vector<backend::Measurement> measure(const kernel::Problem& /*problem*/,
                                            const Sizes& /*sizes*/,
                                            std::span<const backend::Routine* const> /*routines*/,
                                            int /*streams*/) override {
    fail<Error>("the emulator keeps no time");
  }

  std::unique_ptr<backend::Executable> link(std::span<const backend::Call> calls,
                                            const Sizes& sizes,
                                            const backend::LinkOptions& /*options*/) override {
    return std::make_unique<EmulatedList>(calls, sizes);
  }
};

}  // namespace

std::shared_ptr<backend::Backend> create_emulated_cuda() {
  return std::make_shared<EmulatedCuda>();
}

}  // namespace burnish::testing
