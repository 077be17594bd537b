// The inputs of the engine to be built: the model's own, narrowed by profiles and formats.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "burnish/options.h"
#include "ir/op.h"
#include "onnx/model.h"

namespace burnish::ops {

/// How the caller holds an input or output, where that differs from the model.
struct IoFormat {
  std::optional<DType> dtype;
  bool channels_last = false;
};

/// The permutations between [n, c, spatial] and [n, spatial, c].
Shape to_channels_last(size_t rank);
Shape to_channels_first(size_t rank);

/// One profile, by symbol.
struct SizeProfile {
  Sizes min;
  Sizes opt;
  Sizes max;
};

struct Signature {
  struct Input {
    std::string name;
    ir::Type type;  // As the caller holds it.
    DType model_dtype = DType::float32;
  };
  std::vector<Input> inputs;
  std::map<std::string, IoFormat> formats;
  std::vector<SizeProfile> profiles;  // At least one.
  /// The symbols that no profile covers, which are tuned at a default size.
  std::vector<std::string> defaulted;
};

Signature resolve_signature(const onnx::Model& model, const std::vector<Profile>& profiles,
                            const std::map<std::string, std::string>& io_formats);

}  // namespace burnish::ops
