// Views as index arithmetic.
#pragma once

#include "ir/graph.h"

namespace burnish::kernel {

/// Axes [from_begin, from_end) of one shape hold the same elements as [to_begin, to_end) of
/// another.
struct AxisGroup {
  size_t from_begin = 0;
  size_t from_end = 0;
  size_t to_begin = 0;
  size_t to_end = 0;
};

/// The finest groups that can be proved. The shapes must have the same number of elements.
std::vector<AxisGroup> match_axes(const Dims& from, const Dims& to);

/// One index variable for each axis that has more than one position.
Dims axis_variables(const char* prefix, const Dims& shape);

/// The row-major position `flat` as an index into `shape`.
Dims unflatten(Dim flat, const Dims& shape);

/// The index into `to` of the element that `index` names in `from`.
Dims reshape_index(const Dims& index, const Dims& from, const Dims& to);

/// The index into an operand of shape `source` that broadcasts to `shape`.
Dims broadcast_index(const Dims& index, const Dims& shape, const Dims& source);

/// Whether the node only moves the elements of its first operand, or pads them.
bool is_view(const ir::Node& node);

/// The element of its operand that a view reads. Where it may read padding, guards are appended.
Dims source_index(const ir::Node& view, const Dims& source, const Dims& index, Dims& guards);

/// Appends `value >= 0`, unless it is known.
void add_guard(Dims& guards, Dim value);

}  // namespace burnish::kernel
