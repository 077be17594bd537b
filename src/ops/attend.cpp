#include "ops/attend.h"

#include "ir/key_counts.h"

namespace burnish::ops {
namespace {

using ir::concat;
using ir::map;
using Kind = ir::Constraint::Kind;

/// Of two names for one size, a number is the more useful.
Dim plainer(Dim a, Dim b) { return b.is_constant() && !a.is_constant() ? b : a; }

/// Each element takes in its partner, which is the same view with the pair reversed.
Value turn_pairs(Value x, Value cos, Value sin, bool interleaved) {
  const Dims& shape = x.shape();
  const Dim pairs = cos.shape()[2];
  const int64_t side = interleaved ? 4 : 3;
  Dims paired{shape[0], shape[1], shape[2], pairs};
  paired.insert(paired.begin() + side, 2);
  const auto per_pair = [&](Value angles) {
    Dims sizes{angles.shape()[0], 1, shape[2], pairs};
    sizes.insert(sizes.begin() + side, 1);
    return widen(reshape(angles, sizes));
  };
  const Value own = widen(reshape(x, paired));
  const Value signs = along_axis(cast(iota(*x.builder, 2), own.dtype()) * 2 - 1, side, 5);
  const Value turned = own * per_pair(cos) + slice(own, side, 1, 2, -1) * signs * per_pair(sin);
  return reshape(cast(turned, x.dtype()), shape);
}

}  // namespace

Value with_shape(Value x, const Dims& shape, std::string_view what) {
  bool fits = x.shape().size() == shape.size();
  for (size_t i = 0; fits && i < shape.size(); ++i) {
    const Dim surplus = x.shape()[i] - shape[i];
    fits = !surplus.is_constant() || surplus == 0;
  }
  if (!fits) fail("{} is {}, but must be {}", what, to_string(x.shape()), to_string(shape));
  for (size_t i = 0; i < shape.size(); ++i) x.builder->require(Kind::equal, x.shape()[i], shape[i]);
  return x.builder->emit(ir::Reshape{shape}, {x});
}

int64_t head_count(const OnnxNode& node, std::string_view name) {
  const int64_t count = node.attribute<int64_t>(name);
  if (count < 1) fail("\"{}\" is {}, but must be positive", name, count);
  return count;
}

Value split_heads(Value x, Dim heads) {
  const Dims& shape = x.shape();
  if (x.rank() != 3 || (shape[2] % heads).range().low > 0) {
    fail("{} is not [batch, length, {} heads * width]", to_string(shape), to_string(heads));
  }
  return transpose(reshape(x, {shape[0], shape[1], heads, shape[2] / heads}), {0, 2, 1, 3});
}

Value merge_heads(Value x) {
  const Dims& shape = x.shape();
  return reshape(transpose(x, {0, 2, 1, 3}), {shape[0], shape[2], shape[1] * shape[3]});
}

Value repeat_heads(Value x, Dim heads) {
  const Dims& from = x.shape();
  if (from[1] == heads) return x;
  const Value apart = reshape(x, {from[0], from[1], 1, from[2], from[3]});
  return reshape(broadcast(apart, {from[0], from[1], heads / from[1], from[2], from[3]}),
                 {from[0], heads, from[2], from[3]});
}

Value after_past(Value past, Value x) {
  Dims shape = x.shape();
  if (past.rank() == 4) shape[2] = past.shape()[2];
  return concat({with_shape(past, shape, "the past"), x}, 2);
}

Value look_up(Value table, Value positions) {
  if (table.rank() != 2) fail("a table is {}, but must be a matrix", to_string(table.shape()));
  return table.builder->emit(ir::Gather{0}, {table, positions});
}

Value rotate(Value x, Value cos, Value sin, bool interleaved) {
  const Dim width = x.shape()[3];
  const Dim turned = cos.shape()[2] * 2;
  x.builder->require(Kind::at_most, turned, width);
  const Dims angles{cos.shape()[0] == 1 ? Dim(1) : x.shape()[0], x.shape()[2], cos.shape()[2]};
  const Value front = turn_pairs(slice(x, 3, 0, turned), broadcast(cos, angles),
                                 broadcast(sin, angles), interleaved);
  return concat({front, slice(x, 3, turned, width - turned)}, 3);
}

std::optional<double> given_scale(const OnnxNode& node) {
  return node.has("scale") ? std::optional(node.real("scale", 1)) : std::nullopt;
}

Attender::Attender(Value q, Value k, Value v, std::optional<double> scale)
    : dtype_(q.dtype()), scale_(scale.value_or(1)) {
  if (q.rank() != 4 || k.rank() != 4 || v.rank() != 4) {
    fail("its queries, keys and values are {}, {} and {}, but must have rank 4",
         to_string(q.shape()), to_string(k.shape()), to_string(v.shape()));
  }
  heads_ = q.shape()[1];
  const Dim batch = q.shape()[0];
  const Dim groups = plainer(k.shape()[1], v.shape()[1]);
  const Dim width = plainer(q.shape()[3], k.shape()[3]);
  if (groups == 0 || (heads_ % groups).range().low > 0) {
    fail("its {} query heads are not a multiple of its {} key heads", to_string(heads_),
         to_string(groups));
  }
  q_ = with_shape(q, {batch, heads_, q.shape()[2], width}, "the query");
  k_ = with_shape(k, {batch, groups, k.shape()[2], width}, "the key");
  v_ = with_shape(v, {batch, groups, k.shape()[2], v.shape()[3]}, "the value");
  if (heads_ % groups != 0) {
    k_ = repeat_heads(k_, heads_);
    v_ = repeat_heads(v_, heads_);
  }
  if (!scale && width.is_constant()) {
    scale_ = 1 / std::sqrt(std::max<int64_t>(width.value(), 1));
  } else if (!scale) {
    q_ = widen(q_) * map(Fn::rsqrt, {size_value(q_, width)});
  }
  if (q_.dtype() != k_.dtype() || q_.dtype() != v_.dtype()) {
    const bool is_double = q_.dtype() == DType::float64 || v_.dtype() == DType::float64;
    for (Value* x : {&q_, &k_, &v_}) *x = cast(*x, is_double ? DType::float64 : DType::float32);
  }
}

Dims Attender::score_shape() const { return {q_.shape()[0], heads_, q_.shape()[2], k_.shape()[2]}; }

Value Attender::key_positions() const { return iota(*k_.builder, k_.shape()[2]); }

Value Attender::query_positions(Dim first) const {
  const Value own = iota(*q_.builder, q_.shape()[2]);
  return along_axis(own + size_value(own, first), 0, 2);
}

void Attender::add_bias(Value bias) {
  Dims shape = score_shape();
  bias = with_rank(bias, 4);
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = bias.shape()[i] == 1 ? Dim(1) : shape[i];
  if (!is_float(bias.dtype())) bias = cast(bias, compute_type(q_.dtype()));
  bias = broadcast(bias, shape);
  bias_ = bias_ ? map(Fn::add, compute_type(q_.dtype()), {*bias_, bias}) : bias;
}

void Attender::keep(Value allowed, double fill) {
  Dims shape = score_shape();
  allowed = with_rank(allowed, 4);
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = allowed.shape()[i] == 1 ? Dim(1) : shape[i];
  bias_ = map(Fn::select, compute_type(q_.dtype()),
              {broadcast(allowed, shape), bias_.value_or(literal(q_, 0)), literal(q_, fill)});
}

void Attender::add_sink(Value scores) {
  const Dims shape = score_shape();
  const DType dtype = compute_type(q_.dtype());
  const Value given = cast(with_rank(bias_.value_or(literal(q_, 0)), 4), dtype);
  const Dims rows{given.shape()[0], heads_, given.shape()[2], 1};
  const Value sink = broadcast(along_axis(cast(scores, dtype), 1, 4), rows);
  bias_ = concat({broadcast(given, {rows[0], heads_, rows[2], shape[3]}), sink}, 3);
  for (Value* x : {&k_, &v_}) *x = pad_with_zeros(*x, {0, 0, 0, 0}, {0, 0, 1, 0});
}

Value Attender::products() const {
  // The queries take the scale, since unscaled products can overflow a 16-bit float.
  return matmul(widen(q_) * scale_, swap_last_axes(repeat_heads(widen(k_), heads_)));
}

Value Attender::capped() const {
  return softcap_ == 0 ? products() : map(Fn::tanh, {products() * (1 / softcap_)}) * softcap_;
}

Value Attender::scores() const {
  const Value all = bias_ ? capped() + *bias_ : capped();
  return counts_ ? mask_scores(all, *counts_, -INFINITY) : all;
}

Value Attender::weights() const {
  const Value all = q_.builder->emit(ir::Softmax{3}, {scores()});
  return zero_masked_rows_ ? select(map(Fn::is_nan, {all}), literal(all, 0), all) : all;
}

Value Attender::weighted_values(Value weights) const {
  const Value values = counts_ ? mask_values(v_, *counts_) : v_;
  return cast(matmul(weights, repeat_heads(cast(values, weights.dtype()), heads_)), dtype_);
}

Value Attender::result() const {
  if (softcap_ != 0) return weighted_values(weights());
  Values operands{q_, k_, v_};
  if (bias_) operands.push_back(*bias_);
  if (counts_) operands.push_back(*counts_);
  const ir::Attention op{scale_, zero_masked_rows_, counts_.has_value()};
  return cast(q_.builder->emit(op, operands), dtype_);
}

}  // namespace burnish::ops
