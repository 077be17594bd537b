// Lists of axes and sizes that may be known only during the run.
#pragma once

#include "ir/sizes.h"
#include "ops/onnx_node.h"

namespace burnish::ops {

/// The elements of a list that was an attribute in older opsets, as int64 scalars. A list whose
/// length varies is required to have `length`, and is refused without one.
std::optional<Values> scalars(const OnnxNode& node, size_t index, std::string_view attribute,
                              std::optional<int64_t> length = std::nullopt);
/// Their values, if they are all constants.
std::optional<Shape> numbers_of(const Values& scalars);

/// Axes of a tensor of some rank. Where they are constants, all that follows from them folds.
class AxisList {
 public:
  enum class Repeats : std::uint8_t { refused, allowed };
  AxisList(ir::Builder& builder, const Values& axes, int64_t rank,
           Repeats repeats = Repeats::refused);

  /// A boolean scalar.
  Value contains(int64_t axis) const;
  /// Of one entry for each listed axis, the one for `axis`, or `otherwise` if it is not listed.
  Value entry_for(int64_t axis, const Values& entries, Value otherwise) const;

  /// `shape` without the listed axes.
  Dims remove_from(const Dims& shape) const;
  /// `shape` with a 1 at each listed axis.
  Dims insert_into(const Dims& shape) const;

  /// Reads a size that follows from the axes. The run fails there if they are not valid.
  Dim read_size(Value size, Dim typical, Dim bound = -1) const;

 private:
  /// For each axis, its position among those that are not listed, or -1.
  Values positions_of_the_rest() const;
  Dims read_sizes(const Values& sizes, const Dims& typical) const;

  ir::Builder& builder_;
  Values axes_;
  int64_t rank_;
  Value valid_;
};

}  // namespace burnish::ops
