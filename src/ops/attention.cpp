// The standard attention operators, and rotary embeddings.
#include "ops/attend.h"
#include "ops/item.h"

namespace burnish::ops {
namespace {

using ir::map;
using Kind = ir::Constraint::Kind;

Value heads_of(const OnnxNode& node, size_t index, std::string_view attribute) {
  const Value x = node.input(index);
  if (x.rank() != 3 && x.rank() != 4)
    fail("input {} has the shape {}, not rank 3 or 4", index, to_string(x.shape()));
  return x.rank() == 4 ? x : split_heads(x, head_count(node, attribute));
}

/// Softmax is never narrower than float32, so only a demand for float64 changes anything.
Value at_softmax_precision(const OnnxNode& node, Value x) {
  const bool is_double = node.has("softmax_precision") &&
                         require_dtype(node.integer("softmax_precision", 0)) == DType::float64;
  return is_double ? cast(x, DType::float64) : x;
}

/// A mask with too few keys hides the rest. Before opset 24, a single column broadcasts instead.
void apply_mask(const OnnxNode& node, Attender& attender) {
  Value mask = node.input(3);
  const bool is_boolean = mask.dtype() == DType::boolean;
  if (!is_boolean && !is_float(mask.dtype())) mask = cast(mask, DType::float32);
  if (mask.rank() > 0 && (node.opset() >= 24 || mask.shape().back().range().low > 1)) {
    const Dim keys = attender.score_shape()[3];
    node.builder().require(Kind::at_most, mask.shape().back(), keys);
    ir::Pad pad{Dims(mask.rank(), 0), Dims(mask.rank(), 0)};
    pad.after.back() = keys - mask.shape().back();
    const Value hidden = node.builder().scalar(is_boolean ? 0 : -INFINITY, mask.dtype());
    mask = node.builder().emit(pad, {mask, hidden});
  }
  if (is_boolean) {
    attender.keep(mask);
  } else {
    attender.add_bias(mask);
  }
  attender.zero_masked_rows();
}

/// Causality, windows and valid lengths.
void apply_positions(const OnnxNode& node, Attender& attender, Dim past) {
  const Value key = attender.key_positions();
  const Dims shape = attender.score_shape();
  const auto causal_counts = [&](Dim first) {
    return reshape(attender.query_positions(first), {1, shape[2]});
  };
  Value query = attender.query_positions(past);
  if (node.has_input(6)) {
    const Value valid =
        cast(with_shape(node.input(6), {shape[0]}, "nonpad_kv_seqlen"), DType::int64);
    query = attender.query_positions(-shape[2]) + along_axis(valid, 0, 4);
    // The queries are the last of the valid keys.
    const Value all = along_axis(valid, 0, 2);
    attender.count_keys(node.flag("is_causal") ? all + causal_counts(1 - shape[2]) : all);
    attender.zero_masked_rows();
  } else if (node.flag("is_causal")) {
    attender.count_keys(causal_counts(past + 1));
  }
  for (const auto& [name, distance] :
       {std::pair{"left_window_size", query - key}, {"right_window_size", key - query}}) {
    const int64_t reach = node.integer(name, -1);
    if (reach < -1) fail("\"{}\" is {}, but must be -1 or more", name, reach);
    if (reach == -1) continue;
    attender.keep(map(Fn::less_equal, {distance, size_value(distance, reach)}));
    attender.zero_masked_rows();
  }
}

Value stage_of(const Attender& attender, int64_t mode) {
  switch (mode) {
    case 0:
      return attender.products();
    case 1:
      return attender.capped();
    case 2:
      return attender.scores();
    case 3:
      return attender.weights();
    default:
      fail("\"qk_matmul_output_mode\" is {}, but must be 0 to 3", mode);
  }
}

Outputs attention(const OnnxNode& node) {
  if (node.has_input(4) != node.has_input(5)) fail("it needs both past_key and past_value");
  if (node.has_input(4) && node.has_input(6)) fail("nonpad_kv_seqlen cannot go with a past");
  const Value q = heads_of(node, 0, "q_num_heads");
  Value k = heads_of(node, 1, "kv_num_heads");
  Value v = heads_of(node, 2, "kv_num_heads");
  const Dim fresh = k.shape()[2];
  if (node.has_input(4)) {
    k = after_past(node.input(4), k);
    v = after_past(node.input(5), v);
  }
  Attender attender(at_softmax_precision(node, q), k, v, given_scale(node));
  attender.set_softcap(std::max(node.real("softcap", 0), 0.0));
  if (node.has_input(3)) apply_mask(node, attender);
  apply_positions(node, attender, k.shape()[2] - fresh);
  const Value y = cast(attender.result(), q.dtype());
  Values outputs{node.input(0).rank() == 4 ? y : merge_heads(y), k, v};
  if (node.has_output(3)) {
    outputs.push_back(
        cast(stage_of(attender, node.integer("qk_matmul_output_mode", 0)), q.dtype()));
  }
  return outputs;
}

/// Passes the tensor through the graph in that attribute, if there is one.
Value modified(const ItemNode& node, std::string_view name, Value x) {
  if (!node.has(name)) return x;
  const onnx::Graph& graph = node.graph(name);
  if (graph.inputs.size() != 1 || graph.outputs.size() != 1)
    fail("\"{}\" must have one input and one output", name);
  const DType declared = node.has("softmax_precision")
                             ? require_dtype(node.integer("softmax_precision", 0))
                             : x.dtype();
  const Value y =
      node.import(graph, node.here(), {Item::of(cast(x, declared))}, {true})[0].tensor();
  return cast(with_shape(y, x.shape(), name), x.dtype());
}

/// Scores that are only shifted or masked are recognized as attention later.
Items flex_attention(const ItemNode& node) {
  const Value q = node.tensor(0);
  const Attender attender(at_softmax_precision(node, q), node.tensor(1), node.tensor(2),
                          given_scale(node));
  if (!node.has("score_mod") && !node.has("prob_mod"))
    return {Item::of(cast(attender.result(), q.dtype()))};
  const Value scores = modified(node, "score_mod", attender.scores());
  const Value weights = modified(node, "prob_mod", node.builder().emit(ir::Softmax{3}, {scores}));
  return {Item::of(cast(attender.weighted_values(weights), q.dtype()))};
}

Value rotary_embedding(const OnnxNode& node) {
  const Value x = heads_of(node, 0, "num_heads");
  const int64_t given = node.integer("rotary_embedding_dim", 0);
  const Dim turned = given == 0 ? x.shape()[3] : Dim(given);
  if (given < 0 || turned % 2 == 1) fail("it cannot turn {} values in pairs", to_string(turned));
  const auto angles = [&](size_t index) {
    const Value all =
        node.has_input(3) ? look_up(node.input(index), node.input(3)) : node.input(index);
    const Value ranked = with_rank(all, 3);
    return with_shape(ranked, {ranked.shape()[0], ranked.shape()[1], turned / 2},
                      "the table of angles");
  };
  const Value y = rotate(x, angles(1), angles(2), node.flag("interleaved"));
  return node.input(0).rank() == 4 ? y : reshape(merge_heads(y), node.input(0).shape());
}

}  // namespace

ItemOperators flex_attention_operators() {
  return {{"ai.onnx.preview.FlexAttention", flex_attention}};
}

OperatorTable attention_operators() {
  return {
      {"Attention", attention},
      {"RotaryEmbedding", rotary_embedding},
  };
}

}  // namespace burnish::ops
