// Attention.
#include <cmath>

#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

using ir::map;
using Kind = ir::Constraint::Kind;

/// [batch, length, heads * width] as [batch, heads, length, width].
Value split_heads(const OnnxNode& node, size_t index, std::string_view heads) {
  const Value x = node.input(index);
  if (x.rank() == 4) return x;
  if (x.rank() != 3)
    fail("input {} has the shape {}, not rank 3 or 4", index, to_string(x.shape()));
  const int64_t count = node.attribute<int64_t>(heads);
  return transpose(reshape(x, {x.shape()[0], x.shape()[1], count, x.shape()[2] / count}),
                   {0, 2, 1, 3});
}

/// Gives the axes other names, which constraints make true.
Value with_shape(Value x, const Dims& shape) {
  for (size_t i = 0; i < shape.size(); ++i) x.builder->require(Kind::equal, x.shape()[i], shape[i]);
  return reshape(x, shape);
}

Value attention(const OnnxNode& node) {
  if (node.has_input(4) || node.has_input(6) || node.real("softcap", 0) != 0 ||
      node.integer("left_window_size", -1) != -1 || node.integer("right_window_size", -1) != -1) {
    fail<UnsupportedError>(
        "a key-value cache, valid lengths, windows and softcap are not supported");
  }
  const Value q = split_heads(node, 0, "q_num_heads");
  Value k = split_heads(node, 1, "kv_num_heads");
  Value v = split_heads(node, 2, "kv_num_heads");
  k = with_shape(k, {q.shape()[0], k.shape()[1].value(), k.shape()[2], q.shape()[3].value()});
  v = with_shape(v, {q.shape()[0], k.shape()[1], k.shape()[2], v.shape()[3].value()});
  Values operands{q, k, cast(v, q.dtype())};
  const Dims scores{q.shape()[0], q.shape()[1], q.shape()[2], k.shape()[2]};
  Value bias = literal(q, 0);
  const auto keep = [&](Value allowed) { bias = select(allowed, bias, literal(q, -INFINITY)); };
  if (node.has_input(3)) {
    const Value given = node.input(3);
    if (given.dtype() == DType::boolean) {
      keep(given);
    } else {
      bias = cast(given, bias.dtype());
    }
    // A mask with too few keys hides the rest.
    if (Dims after(bias.rank(), 0); bias.rank() > 0 && bias.shape().back() != 1) {
      node.builder().require(Kind::at_most, bias.shape().back(), scores[3]);
      after.back() = scores[3] - bias.shape().back();
      bias =
          node.builder().emit(ir::Pad{Dims(bias.rank(), 0), after}, {bias, literal(q, -INFINITY)});
    }
  }
  if (node.flag("is_causal")) {
    keep(map(Fn::less_equal,
             {iota(node.builder(), scores[3]), along_axis(iota(node.builder(), scores[2]), 0, 2)}));
  }
  if (node.has_input(3) || node.flag("is_causal")) operands.push_back(broadcast(bias, scores));
  const double scale =
      node.has("scale") ? node.real("scale", 1) : 1 / std::sqrt(q.shape()[3].value());
  const Value y = node.builder().emit(ir::Attention{scale, true}, operands);
  if (node.input(0).rank() == 4) return y;
  return reshape(transpose(y, {0, 2, 1, 3}), {scores[0], scores[2], scores[1] * y.shape()[3]});
}

}  // namespace

OperatorTable attention_operators() {
  return {
      {"Attention", attention},
  };
}

}  // namespace burnish::ops
