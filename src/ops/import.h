#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/error.h"
#include "ir/graph.h"
#include "onnx/model.h"
#include "ops/signature.h"

namespace burnish::ops {

constexpr int64_t kOldestOpset = 1;
constexpr int64_t kNewestOpset = 29;

struct Refusal {
  std::string node;
  std::string op;
  std::string reason;
};

struct UnsupportedNodes : UnsupportedError {
  UnsupportedNodes(const std::string& message, std::vector<Refusal> refused)
      : UnsupportedError(message), refusals(std::move(refused)) {}
  std::vector<Refusal> refusals;
};

/// Lowers the model to primitives. One UnsupportedNodes lists every node that cannot be lowered.
/// An output that is a sequence becomes the outputs "name.0", "name.1" and so on.
ir::Graph import_model(const onnx::Model& model, const Signature& signature);

/// The supported operators that `operator_table` lacks, since they hold graphs or take sequences
/// or optionals.
std::vector<std::string> structural_operators();

/// Why Burnish leaves this operator out on purpose, if it does. The default domain is "".
std::optional<std::string> refusal_reason(std::string_view domain, std::string_view op_type);

}  // namespace burnish::ops
