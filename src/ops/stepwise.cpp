// Operators that are loops inside: linear attention and the determinant.
#include "ir/bodies.h"
#include "ops/attend.h"

namespace burnish::ops {
namespace {

using ir::element_at;
using ir::map;

Value sum(Value x, int64_t axis) { return reduce(Reduction::sum, x, {axis}); }

/// The inputs of LinearAttention as [batch, heads, length, width], with a head for each state.
/// Queries may have several for each.
struct Tokens {
  Value q;
  Value k;
  Value v;
  std::optional<Value> decay;  ///< As a factor.
  std::optional<Value> beta;
};

Tokens read_tokens(const OnnxNode& node) {
  const std::string rule = node.text("update_rule", "gated_delta");
  const bool gated = rule == "gated" || rule == "gated_delta";
  const bool delta = rule == "delta" || rule == "gated_delta";
  if (!gated && !delta && rule != "linear")
    fail("\"update_rule\" is \"{}\", but must be linear, gated, delta or gated_delta", rule);
  if (gated != node.has_input(4) || delta != node.has_input(5)) {
    fail("the rule \"{}\" takes {} decay and {} beta", rule, gated ? "a" : "no",
         delta ? "a" : "no");
  }
  const int64_t query_heads = head_count(node, "q_num_heads");
  const int64_t key_heads = head_count(node, "kv_num_heads");
  const bool has_own = node.integer("v_num_heads", 0) != 0;
  const int64_t states = has_own ? head_count(node, "v_num_heads") : key_heads;
  if (has_own ? query_heads != key_heads || states % key_heads != 0
              : query_heads % key_heads != 0) {
    fail("{} query heads, {} key heads and {} value heads do not fit together", query_heads,
         key_heads, states);
  }
  const Value q = split_heads(widen(node.input(0)), query_heads);
  const auto per_token = [&](Value x) {
    const Dims shape{q.shape()[0], q.shape()[2], x.rank() == 3 ? x.shape()[2] : 1};
    return with_shape(widen(x), shape, "an input");
  };
  const Value k = with_shape(split_heads(widen(node.input(1)), key_heads),
                             {q.shape()[0], key_heads, q.shape()[2], q.shape()[3]}, "the key");
  Tokens tokens{has_own ? repeat_heads(q, states) : q,
                repeat_heads(k, states),
                split_heads(per_token(node.input(2)), states),
                {},
                {}};
  if (gated) {
    const Value decay = split_heads(per_token(node.input(4)), states);
    tokens.decay = map(Fn::exp, {broadcast(decay, tokens.k.shape())});
  }
  if (delta) {
    const Value rates = broadcast(per_token(node.input(5)), {q.shape()[0], q.shape()[2], states});
    tokens.beta = split_heads(rates, states);
  }
  return tokens;
}

/// The state is [batch, heads, key width, value width]. Its products with one token are sums, so
/// they fuse with the update and stay in float32.
ir::TripResult take_token(const Tokens& tokens, const ir::Trip& trip, bool keep_states) {
  Value state = trip.carried[0];
  const Dims shape = state.shape();
  const auto now = [&](Value all) { return element_at(trip.capture(all), trip.number, 2); };
  const auto column = [&](Value all) {
    return reshape(now(all), {shape[0], shape[1], all.shape()[3], 1});
  };
  const Value key = column(tokens.k);
  Value update = swap_last_axes(column(tokens.v));
  if (tokens.decay) state = state * column(*tokens.decay);
  if (tokens.beta) update = (update - sum(state * key, 2)) * column(*tokens.beta);
  state = state + key * update;

  const Dim heads = tokens.q.shape()[1];
  const Value queries = reshape(now(tokens.q), {shape[0], shape[1], heads / shape[1], shape[2], 1});
  const Value read = sum(queries * reshape(state, {shape[0], shape[1], 1, shape[2], shape[3]}), 3);
  Values stacked{reshape(read, {shape[0], heads * shape[3]})};
  if (keep_states) stacked.push_back(state);
  return {{state}, stacked, {}};
}

Outputs linear_attention(const OnnxNode& node) {
  const Tokens tokens = read_tokens(node);
  const Dims& keys = tokens.k.shape();
  const Dims shape{keys[0], keys[1], keys[3], tokens.v.shape()[3]};
  const Value initial = node.has_input(3) ? with_shape(widen(node.input(3)), shape, "past_state")
                                          : broadcast(literal(tokens.q, 0), shape);
  const Values results = build_loop(node.builder(), keys[2], {initial}, [&](const ir::Trip& trip) {
    return take_token(tokens, trip, node.has_output(2));
  });
  const Value read = transpose(results[1], {1, 0, 2});
  const double scale = node.real("scale", 0);
  const Value y = scale != 0 ? read * scale : read * map(Fn::rsqrt, {size_value(read, keys[3])});
  const DType state_type = node.input(node.has_input(3) ? 3 : 0).dtype();
  Values outputs{cast(y, node.input(0).dtype()), cast(results[0], state_type)};
  if (node.has_output(2))
    outputs.push_back(cast(transpose(results[2], {1, 0, 2, 3, 4}), state_type));
  return outputs;
}

/// One column of Gaussian elimination with partial pivoting, on [count, n, n]. Rows stay where they
/// are until they are swapped, and those above the trip's are no longer read.
ir::TripResult eliminate(const ir::Trip& trip) {
  const Value a = trip.carried[0];
  const Dim count = a.shape()[0];
  const Dim size = a.shape()[1];
  const Value row = along_axis(iota(trip.builder, size), 1, 3);
  const auto column_of = [&](Value x) {
    return reshape(element_at(x, trip.number, 2), {count, x.shape()[1], 1});
  };
  const Value height = select(less(row, trip.number), literal(a, -1), map(Fn::abs, {column_of(a)}));
  const Value is_lower = less(height, reduce(Reduction::max, height, {1}));
  const Value rank = select(is_lower, size_value(row, size), map(Fn::max, {row, trip.number}));
  const Value chosen = reduce(Reduction::min, rank, {1});

  const Value pivot_row = reshape(
      trip.builder.emit(ir::Gather{0}, {a, iota(trip.builder, count), reshape(chosen, {count})}),
      {count, 1, size});
  const Value own_row = reshape(element_at(a, trip.number, 1), {count, 1, size});
  const Value swapped = select(map(Fn::equal, {row, chosen}), own_row, a);
  const Value pivot = column_of(pivot_row);
  const Value divisor = select(map(Fn::equal, {pivot, literal(a, 0)}), literal(a, 1), pivot);
  const Value factor = select(map(Fn::equal, {chosen, trip.number}), pivot, map(Fn::neg, {pivot}));
  return {{swapped - column_of(swapped) / divisor * pivot_row,
           trip.carried[1] * cast(factor, DType::float64)},
          {},
          {}};
}

Value determinant(const OnnxNode& node) {
  constexpr int64_t kLargestUnrolled = 4;
  const Value x = node.input(0);
  if (x.rank() < 2) fail("its input is {}, not a matrix", to_string(x.shape()));
  const Dims batch(x.shape().begin(), x.shape().end() - 2);
  const Dim size = x.shape().back();
  Dims square = batch;
  square.insert(square.end(), 2, size);
  const Value a = reshape(with_shape(widen(x), square, "its input"), {product(batch), size, size});
  // The product is float64, since its early factors can overflow where the whole does not.
  const Value one = broadcast(node.builder().scalar(1, DType::float64), {product(batch), 1, 1});
  if (product(a.shape()) == 0) return cast(reshape(one, batch), x.dtype());
  const Values results = build_loop(node.builder(), size, {a, one}, eliminate, kLargestUnrolled);
  return cast(reshape(results[1], batch), x.dtype());
}

}  // namespace

OperatorTable stepwise_operators() {
  return {
      {"Det", determinant},
      {"LinearAttention", linear_attention},
  };
}

}  // namespace burnish::ops
