// cuDNN's graph API behind plain structs, so that one file alone compiles its front end.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "burnish/tensor.h"

namespace burnish::cuda::cudnn {

struct Layout {
  Shape shape;
  Shape strides;
};

/// Addresses go in the order x, w, y, bias, residual.
struct Convolution {
  DType dtype = DType::float32;
  bool tf32 = false;
  Layout x, w, y;
  std::optional<Layout> bias, residual;
  bool relu = false;
  Shape before, after, step, dilation;
};

/// Addresses go in the order q, k, v, result.
struct Attention {
  DType dtype = DType::float16;
  Layout q, k, v, result;
  float scale = 1;
};

using Operation = std::variant<Convolution, Attention>;

/// A cuDNN handle. It and its plans are thread-safe, and need its CUDA context to be current.
class Handle;
std::shared_ptr<Handle> create_handle();

/// The engines and knob settings that the heuristic likes best, of those that are exact enough.
std::vector<std::string> suggest(Handle& handle, const Operation& operation, size_t count,
                                 bool may_compile);

/// A plan in the form that `Plan` loads. It holds for this cuDNN version alone.
std::string build_plan(Handle& handle, const Operation& operation, const std::string& choice);
size_t version(Handle& handle);

class Plan {
 public:
  Plan(std::shared_ptr<Handle> handle, const std::string& stored);

  size_t workspace() const;
  /// Null addresses are of tensors that the operation lacks.
  void run(const std::vector<void*>& addresses, void* workspace, void* stream) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace burnish::cuda::cudnn
