// Reading a tensor between its elements.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ops/onnx_node.h"

namespace burnish::ops {

/// The elements of one axis that each sample reads. The first axis of these tensors counts the
/// elements, and the rest broadcast to the samples' shape.
struct Taps {
  Value index;
  std::optional<Value> weight;
  /// Where it is false, the element counts as zero.
  std::optional<Value> inside;
};

/// An element's weight as a function of its distance from the sample.
struct Filter {
  /// 1 for a straight line, and 2 for a cubic.
  int64_t radius = 1;
  /// The cubic's slope at distance 1.
  double slope = 0;

  Value weight(Value distance) const;
};

inline Filter linear_filter() { return {1, 0}; }
inline Filter cubic_filter(double slope) { return {2, slope}; }

/// What lies beyond the ends of an axis.
enum class Outside : std::uint8_t { zeros, edge, mirror_at_edge, mirror_at_center };

/// At least float32.
Value as_coordinate(Value x);
/// The 2 * `reach` whole numbers nearest to each coordinate, along a new first axis.
Value neighbors(Value coordinate, Dim reach);
/// Taps without weights at `places`, which are whole numbers held as floats.
Taps taps_at(Value places, Dim size, Outside outside);
Taps taps_around(Value coordinate, Dim size, const Filter& filter, Outside outside);
Taps single_tap(Value index);

/// Replaces one axis of `x` for each of `taps`, from `axis` on, by the axes `samples`. The weighted
/// elements are combined by `join`.
Value sample(Value x, int64_t axis, const Dims& samples, const std::vector<Taps>& taps,
             Fn join = Fn::add);

/// Gives `x` that shape, and makes it a constraint that it had it already.
Value with_sizes(Value x, const Dims& shape, std::string_view name);

}  // namespace burnish::ops
