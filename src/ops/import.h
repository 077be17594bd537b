#pragma once

#include "ir/graph.h"
#include "onnx/model.h"
#include "ops/signature.h"

namespace burnish::ops {

constexpr int64_t kOldestOpset = 7;
constexpr int64_t kNewestOpset = 29;

/// Lowers the model to primitives. One UnsupportedError lists every node that cannot be lowered.
ir::Graph import_model(const onnx::Model& model, const Signature& signature);

}  // namespace burnish::ops
