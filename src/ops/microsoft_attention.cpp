// The attention operators of the com.microsoft domain. Where their schemas leave room, they do as
// ONNX Runtime does on the CPU.
#include <array>
#include <limits>

#include "ops/attend.h"
#include "ops/compose.h"

namespace burnish::ops {
namespace {

using ir::concat;
using ir::map;
using Kind = ir::Constraint::Kind;

/// Here a scale of 0 asks for the default.
std::optional<double> scale_of(const OnnxNode& node) {
  return node.real("scale", 0) == 0 ? std::nullopt : given_scale(node);
}

/// A vector holds each sequence's end. One twice as long holds the starts next, and one of
/// 3 * batch + 2 holds offsets next, which say nothing more about padded sequences.
Value keys_in_range(Value mask, const Attender& attender) {
  ir::Builder& builder = *mask.builder;
  const Dim batch = attender.score_shape()[0];
  const Dim size = mask.shape()[0];
  const Dim misfit = (size - batch) * (size - batch * 2) * (size - batch * 3 - 2);
  if (misfit.is_constant() && misfit != 0) {
    fail("its mask has {} entries, which fits no form for a batch of {}", to_string(size),
         to_string(batch));
  }
  builder.require(Kind::equal, misfit, 0);
  const Value key = attender.key_positions();
  const Value row = along_axis(iota(builder, batch), 0, 4);
  const auto entries = [&](Dim first) {
    return builder.emit(ir::Gather{0}, {mask, row + size_value(row, first)});
  };
  const Value before_end = less(key, entries(0));
  if (size == batch) return before_end;
  const Value has_starts = map(Fn::equal, {size_value(row, size), size_value(row, batch * 2)});
  const Value start = select(has_starts, entries(batch), literal(row, 0));
  return map(Fn::logical_and, {before_end, at_most(start, key)});
}

Value visible_keys(Value given, const Attender& attender, Dim past) {
  const Value mask = cast(given, DType::int64);
  if (mask.rank() == 1) return keys_in_range(mask, attender);
  const Value visible = less(literal(mask, 0), mask);
  const Dims& shape = mask.shape();
  if (mask.rank() == 2) return reshape(visible, {shape[0], 1, 1, shape[1]});
  if (mask.rank() == 3) return reshape(visible, {shape[0], 1, shape[1], shape[2]});
  if (mask.rank() != 4) fail("its mask is {}, but must have rank 1 to 4", to_string(shape));
  const Dims scores = attender.score_shape();
  mask.builder->require(Kind::at_most, past + scores[2], shape[2]);
  mask.builder->require(Kind::at_most, scores[3], shape[3]);
  return slice(slice(visible, 2, past, scores[2]), 3, 0, scores[3]);
}

/// The fills are finite, so a query whose keys are all padding still attends to them.
void apply_masks(const OnnxNode& node, Attender& attender, size_t mask_input, Dim past) {
  constexpr size_t kBiasInput = 5;
  if (node.has_input(mask_input)) {
    attender.keep(visible_keys(node.input(mask_input), attender, past),
                  node.real("mask_filter_value", -10000));
  }
  if (node.flag("unidirectional")) {
    // A lone query sees every key. How more line up with another number of keys is not defined.
    const Dims shape = attender.score_shape();
    const Dim misfit = (shape[2] - 1) * (past + shape[2] - shape[3]);
    if (misfit.is_constant() && misfit != 0)
      fail<UnsupportedError>(
          "\"unidirectional\" needs one query, or as many as there are new keys");
    node.builder().require(Kind::equal, misfit, 0);
    const Dim lone = Dim(1) - min(max(shape[2] - 1, 0), 1);
    const Value query = attender.query_positions(past + lone * shape[3]);
    attender.keep(at_most(attender.key_positions(), query), std::numeric_limits<float>::lowest());
  }
  if (node.has_input(kBiasInput)) attender.add_bias(node.input(kBiasInput));
}

/// One entry of an axis, without that axis.
Value pick(Value x, int64_t axis, int64_t index) {
  Dims shape = x.shape();
  shape.erase(shape.begin() + axis);
  return reshape(slice(x, axis, index, 1), shape);
}

Outputs attention(const OnnxNode& node) {
  accept_only(node,
              {"num_heads", "qkv_hidden_sizes", "unidirectional", "scale", "mask_filter_value",
               "do_rotary", "rotary_embedding_dim", "past_present_share_buffer"},
              6, {"past_sequence_length"});
  refuse_flag(node, "do_rotary");
  refuse_flag(node, "past_present_share_buffer");
  const int64_t heads = head_count(node, "num_heads");
  Value all = matmul(node.input(0), node.input(1));
  if (all.rank() != 3) fail("its projection is {}, not of rank 3", to_string(all.shape()));
  if (node.has_input(2)) all = all + with_shape(node.input(2), {all.shape()[2]}, "the bias");
  const Dims widths = node.has("qkv_hidden_sizes")
                          ? ir::to_dims(node.integers("qkv_hidden_sizes", {}))
                          : Dims(3, all.shape()[2] / 3);
  if (widths.size() != 3) fail("\"qkv_hidden_sizes\" has {} values, not 3", widths.size());
  node.builder().require(Kind::equal, widths[0] + widths[1] + widths[2], all.shape()[2]);
  const Value q = split_heads(slice(all, 2, 0, widths[0]), heads);
  Value k = split_heads(slice(all, 2, widths[0], widths[1]), heads);
  Value v = split_heads(slice(all, 2, widths[0] + widths[1], widths[2]), heads);
  if (node.has_input(4)) {
    const Value past = node.input(4);
    if (past.rank() != 5) fail("its past is {}, not of rank 5", to_string(past.shape()));
    node.builder().require(Kind::equal, past.shape()[0], 2);
    k = after_past(pick(past, 0, 0), k);
    v = after_past(pick(past, 0, 1), v);
  }
  Attender attender(q, k, v, scale_of(node));
  apply_masks(node, attender, 3, k.shape()[2] - q.shape()[2]);
  Values outputs{merge_heads(attender.result())};
  if (node.has_output(1)) outputs.push_back(concat({with_rank(k, 5), with_rank(v, 5)}, 0));
  return outputs;
}

/// One of the `count` parts of [batch, length, heads, count, width].
Value unpack(Value packed, int64_t heads, int64_t count, int64_t index) {
  const Dims& shape = packed.shape();
  if (packed.rank() != 5) fail("{} is not packed, and the next input is missing", to_string(shape));
  const Value whole =
      with_shape(packed, {shape[0], shape[1], heads, count, shape[4]}, "the packed input");
  return transpose(pick(whole, 3, index), {0, 2, 1, 3});
}

/// Queries, keys and values, with their biases. Keys and values of rank 4 have had theirs.
std::array<Value, 3> projections(const OnnxNode& node) {
  const int64_t heads = head_count(node, "num_heads");
  const bool is_cached = node.has_input(2) && node.input(1).rank() == 4;
  std::array<Value, 3> parts;
  for (int64_t i = 0; i < 3; ++i) {
    if (!node.has_input(1)) {
      parts[i] = unpack(node.input(0), heads, 3, i);
    } else if (i > 0 && !node.has_input(2)) {
      parts[i] = unpack(node.input(1), heads, 2, i - 1);
    } else if (i > 0 && is_cached) {
      parts[i] = node.input(i);
      if (parts[i].rank() != 4) fail("its key has rank 4, but its value does not");
    } else {
      parts[i] = split_heads(node.input(i), heads);
    }
  }
  if (!node.has_input(3)) return parts;
  const Dim widths = parts[0].shape()[3] + parts[1].shape()[3] + parts[2].shape()[3];
  const Value bias = with_shape(node.input(3), {widths * heads}, "the bias");
  Dim start = 0;
  for (size_t i = 0; i < (is_cached ? 1 : 3); ++i) {
    // Added before the split, it can join the product that made the input.
    const Dim size = parts[i].shape()[3] * heads;
    parts[i] = split_heads(merge_heads(parts[i]) + slice(bias, 0, start, size), heads);
    start = start + size;
  }
  return parts;
}

Outputs multi_head_attention(const OnnxNode& node) {
  accept_only(node, {"num_heads", "unidirectional", "scale", "mask_filter_value"}, 8,
              {"past_sequence_length", "cache_indirection"});
  if (node.has_input(6) != node.has_input(7)) fail("it needs both past_key and past_value");
  auto [q, k, v] = projections(node);
  const Dim fresh = k.shape()[2];
  if (node.has_input(6)) {
    k = after_past(node.input(6), k);
    v = after_past(node.input(7), v);
  }
  Attender attender(q, k, v, scale_of(node));
  apply_masks(node, attender, 4, k.shape()[2] - fresh);
  Values outputs{merge_heads(attender.result()), k, v};
  if (node.has_output(3)) outputs.push_back(cast(attender.scores(), q.dtype()));
  return outputs;
}

/// `pairs` columns of each table are used.
Value rotate_at(Value x, Value positions, const std::array<Value, 2>& tables, Dim pairs,
                bool interleaved) {
  const auto angles = [&](Value table) {
    const Value rows = look_up(table, positions);
    x.builder->require(Kind::at_most, pairs, table.shape()[1]);
    return slice(with_rank(rows, 3), 2, 0, pairs);
  };
  return rotate(x, angles(tables[0]), angles(tables[1]), interleaved);
}

Dim table_width(Value table) {
  if (table.rank() != 2) fail("its table of angles is {}, not a matrix", to_string(table.shape()));
  return table.shape()[1];
}

Value rotary_embedding(const OnnxNode& node) {
  accept_only(
      node, {"num_heads", "rotary_embedding_dim", "interleaved", "is_packed_batching", "scale"}, 4);
  refuse_flag(node, "is_packed_batching");
  if (node.real("scale", 1) != 1)
    fail<UnsupportedError>("its attribute \"scale\" is not implemented");
  const Value given = node.input(0);
  const int64_t turned = node.integer("rotary_embedding_dim", 0);
  if (turned < 0 || turned % 2 != 0) fail("it cannot turn {} values in pairs", turned);
  const Dim pairs = turned > 0 ? Dim(turned / 2) : table_width(node.input(2));
  Value x = given;
  if (given.rank() != 4) {
    if (given.rank() != 3) fail("its input is {}, not of rank 3 or 4", to_string(given.shape()));
    const bool is_counted = turned > 0 || node.integer("num_heads", 0) != 0;
    x = split_heads(
        given, is_counted ? Dim(head_count(node, "num_heads")) : given.shape()[2] / (pairs * 2));
  }
  Value positions = cast(node.input(1), DType::int64);
  if (positions.rank() < 2)
    positions = reshape(positions, {1}) + iota(node.builder(), x.shape()[2]);
  const Value y =
      rotate_at(x, positions, {node.input(2), node.input(3)}, pairs, node.flag("interleaved"));
  return given.rank() == 4 ? y : reshape(merge_heads(y), given.shape());
}

/// A cache of `capacity` rows. Each sequence keeps its first `kept` rows of the past, the new rows
/// follow them, and the rest are zero.
Value write_cache(std::optional<Value> past, Value fresh, Value kept, Dim capacity) {
  ir::Builder& builder = *fresh.builder;
  const Dims& shape = fresh.shape();
  const Dims rows{shape[0], shape[1], capacity};
  const Value source = along_axis(iota(builder, capacity), 2, 3) - along_axis(kept, 0, 3);
  const auto index = [&](int64_t axis) {
    return broadcast(along_axis(iota(builder, shape[axis]), axis, 3), rows);
  };
  const Value moved =
      builder.emit(ir::Gather{0}, {fresh, index(0), index(1), broadcast(source, rows)});
  const Value row = reshape(source, {shape[0], 1, capacity, 1});
  const Value zero = builder.scalar(0, fresh.dtype());
  const Value later = select(less(row, size_value(row, shape[2])), moved, zero);
  if (!past) return later;
  const Dim length = past->shape()[2];
  const Value old = with_shape(*past, {shape[0], shape[1], length, shape[3]}, "the past");
  return select(less(row, literal(row, 0)),
                pad_with_zeros(old, {0, 0, 0, 0}, {0, 0, capacity - length, 0}), later);
}

std::array<Value, 3> grouped_projections(const OnnxNode& node) {
  const int64_t heads = head_count(node, "num_heads");
  const int64_t groups = head_count(node, "kv_num_heads");
  if (node.has_input(1)) {
    return {split_heads(node.input(0), heads), split_heads(node.input(1), groups),
            split_heads(node.input(2), groups)};
  }
  const Value all = split_heads(node.input(0), Dim(heads) + Dim(groups) * 2);
  return {slice(all, 1, 0, heads), slice(all, 1, heads, groups),
          slice(all, 1, heads + groups, groups)};
}

void check_grouped_options(const OnnxNode& node) {
  accept_only(node,
              {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary",
               "rotary_interleaved", "smooth_softmax", "causal", "qk_output",
               "sliding_window_cache", "k_quant_type", "v_quant_type", "qk_norm_epsilon"},
              12, {"k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"});
  refuse_flag(node, "qk_output");
  refuse_flag(node, "sliding_window_cache");
  for (const std::string_view name : {"k_quant_type", "v_quant_type"}) {
    if (node.text(name, "NONE") != "NONE")
      fail<UnsupportedError>("its attribute \"{}\" is not implemented", name);
  }
  if (node.has_input(3) != node.has_input(4)) fail("it needs both past_key and past_value");
  if (node.has_input(3) && (node.input(3).rank() != 4 || node.input(4).rank() != 4))
    fail("its past keys and values must have rank 4");
}

Outputs group_query_attention(const OnnxNode& node) {
  check_grouped_options(node);
  auto [q, k, v] = grouped_projections(node);
  const Dim batch = q.shape()[0];
  const Dim length = q.shape()[2];
  k = with_shape(k, {batch, k.shape()[1], length, q.shape()[3]}, "the key");
  v = with_shape(v, k.shape(), "the value");
  const Value valid = reshape(cast(node.input(5), DType::int64), {batch}) + 1;
  // A prompt that is padded on the right has fewer valid tokens than queries, and no past.
  const Value kept = map(Fn::relu, {valid - size_value(valid, length)});
  const Value positions = along_axis(kept, 0, 2) + iota(node.builder(), length);
  if (node.flag("do_rotary")) {
    const Value at = node.has_input(9) ? node.input(9) : positions;
    for (Value* x : {&q, &k}) {
      *x = rotate_at(*x, at, {node.input(7), node.input(8)}, table_width(node.input(7)),
                     node.flag("rotary_interleaved"));
    }
  }
  const auto past = [&](size_t index) {
    return node.has_input(index) ? std::optional(node.input(index)) : std::nullopt;
  };
  Dim capacity = max(node.builder().read_size(node.input(6), length), length);
  if (node.has_input(3)) capacity = max(capacity, node.input(3).shape()[2]);
  k = write_cache(past(3), k, kept, capacity);
  v = write_cache(past(4), v, kept, capacity);

  Attender attender(q, k, v, scale_of(node));
  attender.set_softcap(std::max(node.real("softcap", 0), 0.0));
  if (node.has_input(10)) {
    const Value bias = with_rank(node.input(10), 4);
    attender.add_bias(pad_with_zeros(bias, {0, 0, 0, 0}, {0, 0, 0, capacity - bias.shape()[3]}));
  }
  const Value key = attender.key_positions();
  const Value query = reshape(positions, {batch, 1, length, 1});
  attender.keep(less(key, along_axis(valid, 0, 4)));
  if (node.flag("causal", true)) attender.keep(at_most(key, query));
  if (const int64_t window = node.integer("local_window_size", -1); window >= 0)
    attender.keep(less(query - key, size_value(key, window)));
  if (node.has_input(11)) {
    attender.add_sink(node.input(11));
  } else if (node.integer("smooth_softmax", 0) == 1) {
    attender.add_sink(literal(q, 0));
  }
  attender.zero_masked_rows();
  return Values{merge_heads(attender.result()), k, v};
}

}  // namespace

OperatorTable microsoft_attention_operators() {
  return {
      {"com.microsoft.Attention", attention},
      {"com.microsoft.GroupQueryAttention", group_query_attention},
      {"com.microsoft.MultiHeadAttention", multi_head_attention},
      {"com.microsoft.RotaryEmbedding", rotary_embedding},
  };
}

}  // namespace burnish::ops
