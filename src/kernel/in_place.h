// Outputs that are scatters into the input that they overwrite. Only the updates are written, by a
// fused kernel whose store takes its place from the indices.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"
#include "kernel/program.h"
#include "kernel/step_builder.h"

namespace burnish::kernel {

/// The Scatters, last first, that make the output of the input that it overwrites. It is empty
/// unless every element that they leave alone stays where it is.
std::vector<ir::NodeId> in_place_scatters(const ir::Graph& graph, const ir::Port& output);

/// Where the result of one of those Scatters lies in the input, whose buffer is left unset.
std::optional<View> view_in_input(const ir::Graph& graph, ir::NodeId scatter);

/// One of those Scatters in the form that is stored in place. Its data has no Stage. Each index
/// lies within its axis, or is the axis's size to drop the update, and no two updates meet.
/// `data_is_shared` says that other nodes read the data, so the operands may depend on it.
ir::Value stage_in_place(const ir::Scatter& op, ir::Values operands, bool data_is_shared,
                         const std::vector<ir::Constraint>& constraints);

/// Whether a node of a staged graph has that form.
bool is_in_place_scatter(const ir::Graph& graph, const ir::Node& node);

/// Two buffers that are the same memory, before a step of the program and after it.
struct Overwrite {
  int before = -1;
  int after = -1;
  int output = -1;
};

/// Moves each such step behind the readers of what it destroys. Returns the outputs for which that
/// cannot be done.
std::vector<int> order_overwrites(Program& program, const std::vector<Overwrite>& overwrites);

/// Whether the program leaves the output in the input that it overwrites, and ignores its own port.
bool is_in_place(const Program& program, int output);

}  // namespace burnish::kernel
