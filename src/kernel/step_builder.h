// Builds one step by pulling elements through the graph, from the value it stores back to memory.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "kernel/program.h"

namespace burnish::kernel {

/// Where a stored value lies.
struct View {
  int buffer = -1;
  Dim offset;
  Dims strides;

  Dim address(const Dims& index) const;
};

/// The view that has this address at `variables`, one for each axis, if it has fixed strides.
std::optional<View> strided_view(int buffer, Dim address, const Dims& variables);

class StepBuilder {
 public:
  /// Gives the view of a value that is in memory, and nothing for one that must be computed.
  using Locate = std::function<std::optional<View>(ir::NodeId)>;

  /// `anchored` is from `sources_of_anchors`.
  StepBuilder(const ir::Graph& graph, const Program& program, const std::vector<bool>& anchored,
              Locate locate)
      : graph_(graph), program_(program), anchored_(anchored), locate_(std::move(locate)) {}

  Problem& problem() { return step_.problem; }
  void add_sources(ir::NodeId id) { ir::merge_sources(step_.sources, graph_[id].sources); }

  /// A view as an anchor's operand. An exclusive one gets a slot of its own.
  Operand operand(const View& view, bool exclusive = false);
  /// The indices that the reduced axes take, by axis of the reductions' operands.
  void set_reduced_index(Dims index) { reduced_index_ = std::move(index); }
  /// Fixes the index at which a move of an epilogue reads its operand.
  void set_move_source(ir::NodeId move, Dims index) { move_sources_[move] = std::move(index); }
  /// Makes this anchor the one that the second accumulator holds.
  void set_second_anchor(ir::NodeId id) { second_anchor_ = id; }

  /// Emits the node's own work, even if it is in memory. Returns the instruction that holds it.
  int compute(ir::NodeId id, const Dims& index, const Dims& guards = {});
  /// Loads the element if it is in memory, and else computes it.
  int read(ir::NodeId id, const Dims& index, const Dims& guards = {});
  void store(const View& view, const Dims& index, int value, const Dims& guards = {});
  /// Stores one update of a Scatter that works in place, at the place that its indices give.
  void store_update(ir::NodeId scatter, const View& view, const Dims& index);

  Step finish();

 private:
  int slot_for(int buffer, bool exclusive);
  int emit(Instr instr);
  int constant(DType dtype, Scalar value);
  Dim position(int pick, Dim extent);
  int choose(DType dtype, const Dims& guards, int inside, int outside);
  int compute_view(ir::NodeId id, const Dims& index, const Dims& guards);
  int compute_concat(const ir::Node& node, const Dims& index, const Dims& guards);
  int compute_gather(const ir::Node& node, const Dims& index, Dims guards);
  int compute_reduce(const ir::Node& node, Dims index);
  int compute_dim_value(const ir::DimValue& op, const Dims& index);

  const ir::Graph& graph_;
  const Program& program_;
  const std::vector<bool>& anchored_;
  Locate locate_;
  Step step_;
  /// The sources of anchors for which it only moves or converts an operand.
  ir::Sources served_;
  std::map<int, int> shared_slots_;
  std::map<std::string, int> known_;
  std::map<ir::NodeId, Dims> move_sources_;
  std::vector<int> positions_;
  Dims reduced_index_;
  std::optional<ir::NodeId> second_anchor_;
};

/// For each source name, whether an anchor has it.
std::vector<bool> sources_of_anchors(const ir::Graph& graph);

}  // namespace burnish::kernel
