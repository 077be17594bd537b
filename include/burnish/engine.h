#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "burnish/export.h"
#include "burnish/network.h"
#include "burnish/options.h"
#include "burnish/tensor.h"

namespace burnish {

struct CompiledModel;
namespace runtime {
class Session;
}

/// "major.minor.patch".
BURNISH_API std::string version();

/// The CPU, then every GPU that the driver shows.
BURNISH_API std::vector<Device> available_devices();

/// Whether the file starts as a Burnish engine does.
BURNISH_API bool is_engine_file(const std::filesystem::path& path);

struct TensorInfo {
  std::string name{};
  DType dtype = DType::float32;
  Shape shape{};                    ///< -1 where the size varies.
  std::vector<std::string> axes{};  ///< Each size as text: "768", "batch", "2*length".
  std::string overwrites{};         ///< Of an in-place output: the input that holds it.
};

struct LayerInfo {
  std::string kind{};                  ///< Such as "conv", "matmul", "reduce" or "pointwise".
  std::string tactic{};                ///< The implementation that was chosen.
  DType dtype = DType::float32;        ///< Of its weights or operands, or else of the result.
  std::vector<std::string> sources{};  ///< The model's nodes that it computes.
  double tuned_microseconds = 0;       ///< What the tuner measured; 0 if it timed nothing.
  std::string name{};                  ///< Made of its sources, and unique in its profile.
  bool is_reformat = false;            ///< Whether it only changes a layout or a type.
  /// The activations that it reads and writes, in the shapes that it sees them in.
  std::vector<TensorInfo> inputs{};
  std::vector<TensorInfo> outputs{};
  std::vector<std::size_t> producers{};  ///< The positions of the layers whose results it reads.
};

/// The work that building or loading took.
struct BuildStats {
  std::size_t tactics_timed = 0;
  std::size_t kernels_compiled = 0;
  std::size_t weight_bytes = 0;  ///< On the device.
  double seconds = 0;
  /// The part of `weight_bytes` that is the caller's own memory.
  std::size_t borrowed_bytes = 0;
};

/// Returns memory on the engine's device for an output that is not bound.
using OutputAllocator = std::function<void*(const std::string& name, DType, const Shape&)>;

/// The bindings and activation memory of one stream of work. Use one context per thread.
class BURNISH_API Context {
 public:
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  /// Binds an input or an output. Dense, 16-byte-aligned memory on the engine's device is used in
  /// place, and anything else is copied on each run. It must stay valid until the run has ended.
  void bind(const std::string& name, const TensorView& tensor);
  void unbind(const std::string& name);
  void set_output_allocator(OutputAllocator allocator);

  /// The shape that an output will have, given the bound inputs. A size that depends on their
  /// values is -1; `output` has it after the run.
  Shape output_shape(const std::string& name);

  /// Starts a run on `stream`, a `cudaStream_t`. On the CPU it returns when the run has ended. It
  /// waits for the stream wherever a size or a condition depends on data.
  void enqueue(void* stream = nullptr);
  /// Waits for the last run.
  void synchronize();

  /// Where the last run put an output. An unbound one is valid until the next run.
  TensorView output(const std::string& name) const;

  /// Bytes of activation memory that this context holds.
  std::size_t activation_bytes() const;
  /// What `set_activation_memory` must be given for the bound inputs. It leaves out the layers
  /// whose sizes depend on data.
  std::size_t activation_bytes_needed();
  /// Makes later runs keep their activations in the caller's memory, which must be on the engine's
  /// device and aligned to 256 bytes. Nothing stays in it between runs, so contexts that run one
  /// after another may share it. A change waits for the work in flight. Null undoes it.
  void set_activation_memory(void* data, std::size_t bytes);

 private:
  friend struct ApiAccess;
  explicit Context(std::unique_ptr<runtime::Session> session);
  std::unique_ptr<runtime::Session> session_;
};

/// A tuned model on one device. Copies and contexts share its weights. It is thread-safe.
class BURNISH_API Engine {
 public:
  static Engine load(const std::filesystem::path& path, const LoadOptions& options = {});
  /// Replaces `path` atomically: it holds the whole engine or is left as it was.
  void save(const std::filesystem::path& path) const;

  Device device() const;
  std::vector<TensorInfo> inputs() const;
  std::vector<TensorInfo> outputs() const;
  /// Every input's range in each profile. A size with no upper limit has INT64_MAX as its max.
  std::vector<Profile> profiles() const;
  std::vector<LayerInfo> layers(std::size_t profile = 0) const;
  BuildStats stats() const;

  /// The options of those names that it was built with.
  Precision precision() const;
  Quantization quantization() const;
  Calibration calibration() const;
  std::vector<LiftedLayer> lifted_layers() const;

  /// An engine for the same model with other weights, under the options that this one was built
  /// with. It takes over this engine's tactics and kernels.
  Engine refit(const Network& network, const RefitOptions& options = {}) const;

  Context create_context() const;

  /// Memory on the engine's device, freed with its last owner.
  std::shared_ptr<void> allocate(std::size_t bytes) const;

  /// Runs once on a context that the engine keeps, and returns the outputs in host memory. An
  /// in-place output is not among them: it is in its input.
  std::map<std::string, Tensor> run(const std::map<std::string, TensorView>& inputs) const;

 private:
  friend struct ApiAccess;
  struct IdleContexts;
  explicit Engine(std::shared_ptr<const CompiledModel> model);
  std::shared_ptr<const CompiledModel> model_;
  std::shared_ptr<IdleContexts> idle_;
};

BURNISH_API Engine build(const Network& network, const BuildOptions& options = {});

}  // namespace burnish
