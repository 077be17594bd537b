// The parts that the attention operators of every domain are made of. Queries, keys and values are
// [batch, heads, length, width].
#pragma once

#include <cmath>
#include <optional>

#include "ops/onnx_node.h"

namespace burnish::ops {

/// Gives the axes other names, which constraints make true. `what` names the tensor in errors.
Value with_shape(Value x, const Dims& shape, std::string_view what);
/// An attribute that counts heads, and so must be positive.
int64_t head_count(const OnnxNode& node, std::string_view name);
/// [batch, length, heads * width] as [batch, heads, length, width].
Value split_heads(Value x, Dim heads);
Value merge_heads(Value x);
/// Repeats each head in place until there are that many.
Value repeat_heads(Value x, Dim heads);
/// The cached keys or values, then the new ones.
Value after_past(Value past, Value x);
/// The rows of a table at int32 or int64 positions.
Value look_up(Value table, Value positions);

/// Turns the leading pairs of each head. `cos` and `sin` are [batch or 1, length, pairs].
Value rotate(Value x, Value cos, Value sin, bool interleaved);

class Attender {
 public:
  /// Without a scale, it is one over the root of the width.
  Attender(Value q, Value k, Value v, std::optional<double> scale);

  /// [batch, heads, queries, keys].
  Dims score_shape() const;
  /// Positions that broadcast against the scores, as int64.
  Value key_positions() const;
  Value query_positions(Dim first) const;

  void add_bias(Value bias);
  /// Sets the bias to `fill` wherever `allowed` is false.
  void keep(Value allowed, double fill = -INFINITY);
  /// Each query sees only the first so many keys: int64, which broadcasts to [batch, queries].
  /// It takes no mask, and `result` does not read the keys that no query sees.
  void count_keys(Value counts) { counts_ = with_rank(counts, 2); }
  /// Scores become cap * tanh(score / cap) before the bias is added, unless `cap` is 0.
  void set_softcap(double cap) { softcap_ = cap; }
  /// A query that sees no key then gives zeros. So does one with a NaN score.
  void zero_masked_rows() { zero_masked_rows_ = true; }
  /// Adds a key with no value, whose score for each head is given.
  void add_sink(Value scores);

  // The stages, in at least float32. `result` stores none of them unless there is a softcap.
  Value products() const;
  Value capped() const;
  Value scores() const;
  Value weights() const;
  Value weighted_values(Value weights) const;
  Value result() const;

 private:
  Value q_;
  Value k_;
  Value v_;
  Dim heads_;
  DType dtype_;
  double scale_;
  double softcap_ = 0;
  bool zero_masked_rows_ = false;
  std::optional<Value> bias_;
  std::optional<Value> counts_;
};

std::optional<double> given_scale(const OnnxNode& node);

}  // namespace burnish::ops
