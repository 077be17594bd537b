// Which layers are quantized, and which tensors are then kept as codes.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "burnish/options.h"
#include "ir/graph.h"

namespace burnish::quantize {

constexpr bool codes_activations(Quantization quantization) {
  return quantization == Quantization::int8 || quantization == Quantization::fp8;
}

struct CodedTensor {
  /// Those that multiply it, perhaps behind reshapes.
  std::vector<ir::NodeId> layers{};
  /// The other nodes that read the codes and not the value.
  std::set<ir::NodeId> sharers{};
  /// The tensor whose range it takes.
  ir::NodeId measured = 0;
};

struct Plan {
  std::set<ir::NodeId> layers;
  std::map<ir::NodeId, CodedTensor> tensors;
};

/// What narrows a plan. The default leaves nothing out.
struct Limits {
  std::function<bool(ir::NodeId layer)> is_lifted = [](ir::NodeId) { return false; };
  std::function<bool(ir::NodeId tensor)> has_range = [](ir::NodeId) { return true; };
};

Plan make_plan(const ir::Graph& graph, Quantization quantization, const Limits& limits = {});

/// The layer's first operand. For a matrix product it is traced back through reshapes of its rows.
ir::NodeId input_of(const ir::Graph& graph, ir::NodeId layer);

/// The parts of the concat that the tensor is a view of, if it is one.
std::vector<ir::NodeId> joined_parts(const ir::Graph& graph, ir::NodeId tensor);

/// The axis that the tensor's layers take for its channels, if they agree.
std::optional<int64_t> channel_axis(const ir::Graph& graph, ir::NodeId id,
                                    const CodedTensor& tensor);

/// Whether matrix products alone read the codes.
bool feeds_only_matrices(const ir::Graph& graph, const CodedTensor& tensor);

}  // namespace burnish::quantize
