// Anchors round their operands to the wanted type. Every other node stays in the low type only if
// its operands are in it already and its result cannot leave that type's range.
#include <algorithm>
#include <map>

#include "core/fail.h"
#include "core/narrow.h"
#include "core/tensor.h"
#include "core/text.h"
#include "ir/functions.h"
#include "ir/origin.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/constants.h"
#include "passes/passes.h"

namespace burnish::passes {
namespace {

using namespace ir;

/// Above this range lie mask constants, and below it epsilons.
constexpr double kGreatestModest = 256;
constexpr double kLeastModest = 0x1p-12;
constexpr double kLeastNormalHalf = 0x1p-14;
/// A table of more elements costs more to read than its extra bits are worth.
constexpr int64_t kLargeConstant = 4096;

bool is_adjustable(DType dtype) { return compute_type(dtype) == DType::float32; }
bool is_wide_integer(DType dtype) { return !is_float(dtype) && size_of(dtype) >= 4; }
bool is_view(const Node& node) { return node.is<Reshape, Transpose, Broadcast, Slice>(); }

/// The constant that the value is a view of, or null.
const Weight* viewed_weight(Value value) {
  while (is_view(value.node())) value = value.operand(0);
  return value.node().is<Constant>() ? value.node().as<Constant>()->weight.get() : nullptr;
}

/// The Dequantize that the value is a view of, if any.
std::optional<Value> viewed_codes(Value value) {
  while (is_view(value.node())) value = value.operand(0);
  return value.node().is<Dequantize>() ? std::optional(value) : std::nullopt;
}

/// A cast that is folded into the constant or the Dequantize, if the value is a view of one.
Value converted(Value value, DType dtype) {
  if (value.node().is<Dequantize>() && is_adjustable(dtype)) return retyped(value, dtype);
  if (value.dtype() == dtype || !is_view(value.node()) ||
      (viewed_weight(value) == nullptr && !viewed_codes(value))) {
    return cast(value, dtype);
  }
  return value.builder->emit(value.node().op, {converted(value.operand(0), dtype)});
}

bool is_large_table(const Weight& weight) {
  const int64_t count = element_count(weight.shape);
  return count > kLargeConstant && count != std::ranges::max(weight.shape);
}

/// For each source name, the position of the last pattern that matches it, or -1. Lifted layers
/// count on from the patterns.
std::vector<int64_t> match_layers(const Graph& graph, const PrecisionPolicy& policy) {
  const std::vector<std::string>& names = graph.source_names.all();
  std::vector<int64_t> entries(names.size(), -1);
  for (int64_t entry = 0; entry < std::ssize(policy.layers); ++entry) {
    const std::string& pattern = policy.layers[entry].first;
    for (size_t i = 0; i < names.size(); ++i) {
      if (matches_glob(pattern, names[i])) entries[i] = entry;
    }
    if (std::ranges::count(entries, entry) == 0) {
      fail("the layer pattern \"{}\" matches no node; use * for any text, in a name such as {}",
           pattern,
           quoted_list({names.end() - std::min<int64_t>(3, std::ssize(names)), names.end()}));
    }
  }
  for (int64_t lift = 0; lift < std::ssize(policy.lifted); ++lift) {
    const std::string& name = policy.lifted[lift].name;
    if (std::ranges::count(names, name) == 0)
      fail("the lifted layer \"{}\" is not a node of this model", name);
    for (size_t i = 0; i < names.size(); ++i) {
      if (names[i] == name) entries[i] = std::ssize(policy.layers) + lift;
    }
  }
  return entries;
}

/// For each node, whether it is part of the arithmetic that makes an index from floats. FP16 cannot
/// tell pixel 1000.2 from pixel 1000.
std::vector<bool> find_coordinates(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size());
  for (size_t id = found.size(); id-- > 0;) {
    const Node& node = graph.nodes[id];
    const bool makes_index = node.is(Fn::cast) && is_wide_integer(node.type.dtype);
    if (!makes_index && !(found[id] && (node.is<Map, Concat>() || is_view(node)))) continue;
    for (const NodeId operand : node.inputs) {
      if (is_float(graph[operand].type.dtype)) found[operand] = true;
    }
  }
  return found;
}

/// Marks the floats that are 32- or 64-bit integers in disguise, such as positions, ids and
/// raw bits. A 16-bit float holds few of them. A product does not count, as it is how integers are
/// dequantized.
std::vector<bool> find_counts(const Graph& graph) {
  std::vector<bool> counts(graph.nodes.size());
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph[id];
    if (node.type.dtype != DType::float32) continue;
    const auto is_count = [&](NodeId operand) { return counts[operand]; };
    const auto is_count_or_constant = [&](NodeId operand) {
      return counts[operand] || graph[operand].is<Constant>();
    };
    if (node.is(Fn::cast) || node.is(Fn::bit_cast)) {
      counts[id] = is_wide_integer(graph.operand(node, 0).type.dtype);
    } else if (is_view(node) || node.is<Concat, Gather, Pad>()) {
      counts[id] = std::ranges::any_of(node.inputs, is_count);
    } else if (node.is(Fn::add) || node.is(Fn::sub) || node.is(Fn::div)) {
      counts[id] = std::ranges::any_of(node.inputs, is_count) &&
                   std::ranges::all_of(node.inputs, is_count_or_constant);
    }
  }
  return counts;
}

/// Marks each product of two activations that feeds another such product directly, and that one
/// too. Attention without a softmax has this form, and grows with the cube of its input.
std::vector<bool> find_chained_products(const Graph& graph) {
  std::vector<bool> varies(graph.nodes.size());
  std::vector<bool> chained(graph.nodes.size());
  const auto is_activation = [&](NodeId id) { return varies[id]; };
  const auto has_no_weight = [&](NodeId id) {
    return graph[id].is<MatMul>() && std::ranges::all_of(graph[id].inputs, is_activation);
  };
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    varies[id] = graph[id].is<Input>() || std::ranges::any_of(graph[id].inputs, is_activation);
    if (!has_no_weight(id)) continue;
    for (NodeId source : graph[id].inputs) {
      while (is_view(graph[source])) source = graph[source].inputs[0];
      if (has_no_weight(source)) chained[source] = chained[id] = true;
    }
  }
  return chained;
}

bool adds_up(const Node& node) {
  const auto* reduction = node.as<Reduce>();
  const auto* pool = node.as<Pool>();
  if (pool != nullptr) return pool->kind == Reduction::sum || pool->kind == Reduction::product;
  return reduction != nullptr && reduction->kind != Reduction::min &&
         reduction->kind != Reduction::max;
}

class Assigner {
 public:
  Assigner(const Graph& graph, PrecisionPolicy policy, const Reporter& reporter)
      : policy_(std::move(policy)),
        reporter_(reporter),
        entries_(match_layers(graph, policy_)),
        coordinates_(find_coordinates(graph)),
        counts_(find_counts(graph)),
        chained_(find_chained_products(graph)) {}

  std::optional<Value> replace(Rewriter& rewriter, NodeId id) {
    const Graph& graph = rewriter.old();
    const Node& node = graph[id];
    if (is_control(node.op) || node.is_direct() || node.is(Fn::bit_cast)) {
      // These get the very types that the model gave them.
      Values x = rewriter.operands(id);
      for (size_t i = 0; i < x.size(); ++i)
        x[i] = converted(x[i], graph.operand(node, i).type.dtype);
      const bool undoes = node.is(Fn::bit_cast) && x[0].node().is(Fn::bit_cast) &&
                          x[0].operand(0).dtype() == node.type.dtype;
      return undoes ? x[0].operand(0) : rewriter.builder().emit(node.op, x);
    }
    if (node.inputs.empty() || !is_adjustable(node.type.dtype)) return std::nullopt;
    Values x = rewriter.operands(id);
    const Precision precision = precision_of(node);
    const DType wanted = precision == Precision::fp16   ? DType::float16
                         : precision == Precision::bf16 ? DType::bfloat16
                                                        : DType::float32;
    Op op = node.op;
    if (auto* decoding = std::get_if<Dequantize>(&op)) {
      if (precision != Precision::model)
        decoding->dtype = codes_survive(x[0], x[1], wanted) ? wanted : DType::float32;
    } else if (precision == Precision::model || (is_half(wanted) && node.type.dtype == wanted)) {
      if (!node.is<Map>()) convert_operands(node, x, node.type.dtype);
    } else if (node.is_anchor()) {
      const bool exact = reads_counts(node) || (chained_[id] && wanted == DType::float16);
      const bool tf32 = precision == Precision::tf32 && !exact;
      if (auto* product = std::get_if<MatMul>(&op)) product->tf32 = tf32;
      if (auto* conv = std::get_if<Conv>(&op)) conv->tf32 = tf32;
      convert_operands(node, x, exact ? DType::float32 : anchor_type(graph, node, x, wanted));
    } else if (node.is(Fn::cast)) {
      // A cast to the wanted type was kept above. Neither 16-bit float holds all that the other
      // does.
      std::get<Map>(op).dtype = DType::float32;
    } else if (auto* function = std::get_if<Map>(&op)) {
      const bool is_wide = coordinates_[id] || (function->fn == Fn::mul && is_summed(rewriter, id));
      function->dtype = is_wide ? DType::float32 : retype_map(function->fn, x, wanted);
    } else if (!is_view(node)) {
      convert_operands(node, x, follower_type(node, x, wanted));
    }
    return rewriter.builder().emit(op, x);
  }

  /// It applies to the nodes that are replaced from now on.
  void lift(const LiftedLayer& layer, const Graph& graph) {
    policy_.lifted.push_back(layer);
    entries_ = match_layers(graph, policy_);
  }

 private:
  Precision precision_of(const Node& node) const {
    int64_t entry = -1;
    for (const std::uint32_t source : node.sources) entry = std::max(entry, entries_[source]);
    const int64_t lift = entry - std::ssize(policy_.layers);
    if (lift >= 0) return policy_.lifted[lift].precision;
    return entry < 0 ? policy_.precision : policy_.layers[entry].second;
  }

  /// An attention's bias holds mask constants, and may have any float type.
  static size_t typed_operands(const Node& node) {
    return node.is<Attention>() ? 3 : node.is<Gather>() ? 1 : node.inputs.size();
  }

  bool reads_counts(const Node& node) const {
    return std::ranges::any_of(std::span(node.inputs).first(typed_operands(node)),
                               [&](NodeId operand) { return counts_[operand]; });
  }

  /// The terms of a dot product can overflow where the result, or its root, does not.
  static bool is_summed(const Rewriter& rewriter, NodeId id) {
    const Uses& uses = rewriter.uses();
    return std::ranges::all_of(uses.consumers(id),
                               [&](NodeId reader) { return adds_up(rewriter.old()[reader]); });
  }

  static void convert_operands(const Node& node, Values& x, DType dtype) {
    for (size_t i = 0; i < typed_operands(node); ++i) x[i] = converted(x[i], dtype);
  }

  double magnitude(const Weight& weight) {
    const auto [entry, fresh] = magnitudes_.try_emplace(&weight);
    if (fresh) entry->second = largest_magnitude(load_unordered(weight));
    return entry->second;
  }

  bool is_modest(const Weight& weight) {
    const double largest = magnitude(weight);
    return largest <= kGreatestModest && !(element_count(weight.shape) == 1 && is_tiny(weight));
  }

  bool is_tiny(const Weight& weight) {
    return magnitude(weight) > 0 && magnitude(weight) < kLeastModest;
  }

  bool survives(const Weight& weight, DType dtype) {
    if (weight.dtype == dtype || weight.dtype == DType::float16 || !is_half(dtype)) return true;
    const double largest = magnitude(weight);
    const bool vanishes = dtype == DType::float16 && largest > 0 && largest < kLeastNormalHalf;
    return fits(largest, dtype) && !vanishes;
  }

  /// Whether `dtype` holds all that these codes can stand for.
  bool codes_survive(Value codes, Value scale, DType dtype) {
    const Weight* scales = viewed_weight(scale);
    if (dtype != DType::float16 || scales == nullptr) return dtype != DType::float16;
    const auto [low, high] = finite_range(codes.dtype());
    const double largest =
        magnitude(*scales) * (is_narrow_float(codes.dtype()) ? high : high - low);
    return fits(largest, dtype) && largest >= kLeastNormalHalf;
  }

  /// Whether some float operand varies, all that do are `low`, and the constants are modest.
  bool operands_allow(const Values& x, DType low) {
    bool varies = false;
    for (const Value operand : x) {
      if (!is_float(operand.dtype()) || viewed_weight(operand) != nullptr) continue;
      if (operand.dtype() != low) return false;
      varies = true;
    }
    return varies && std::ranges::all_of(x, [&](Value operand) {
             const Weight* weight = viewed_weight(operand);
             return weight == nullptr || !is_float(weight->dtype) || is_modest(*weight);
           });
  }

  DType anchor_type(const Graph& graph, const Node& node, const Values& x, DType wanted) {
    for (size_t i = 0; i < typed_operands(node); ++i) {
      const std::optional<Value> coded = viewed_codes(x[i]);
      if (coded && !codes_survive(coded->operand(0), coded->operand(1), wanted))
        return DType::float32;
      const Weight* weight = viewed_weight(x[i]);
      if (weight == nullptr || survives(*weight, wanted)) continue;
      const std::string name = graph.source_names.first_of(node.sources);
      reporter_.log(LogLevel::warning,
                    fmt::format("\"{}\" stays in fp32: its largest weight, {:g}, is outside the "
                                "range of {}",
                                name, magnitude(*weight), to_string(wanted)));
      return DType::float32;
    }
    return wanted;
  }

  /// The type of a node that moves, picks, reduces or normalizes its operands.
  DType follower_type(const Node& node, const Values& x, DType wanted) {
    if (node.is<Gather>()) {
      const Weight* table = viewed_weight(x[0]);
      // A table of larger numbers may hold ids, which must stay exact.
      const bool narrows =
          table != nullptr && is_half(wanted) && is_modest(*table) && survives(*table, wanted);
      return narrows ? wanted : x[0].dtype();
    }
    // A mean cannot overflow, but mean(x²) - mean(x)² needs all of its digits.
    return is_half(wanted) && !adds_up(node) && operands_allow(x, wanted) ? wanted : DType::float32;
  }

  bool may_leave_range(Fn fn, const Values& x) {
    switch (fn) {
      case Fn::exp:
      case Fn::expm1:
      case Fn::pow:
      case Fn::sinh:
      case Fn::cosh:
      case Fn::tan:
        return true;
      case Fn::mul:
        return x[0] == x[1] || std::ranges::any_of(x, [&](Value operand) {
                 const Weight* weight = viewed_weight(operand);
                 return weight != nullptr && is_tiny(*weight);
               });
      case Fn::div:
        return std::abs(uniform_real(x[1].node()).value_or(0)) < 1 / kGreatestModest;
      default:
        return false;
    }
  }

  /// Libraries take a layer's bias only in the layer's own type.
  bool narrow_bias(Value layer, Value& bias, DType low) {
    if (!layer.node().is<Conv, MatMul>() || layer.dtype() != low ||
        viewed_weight(layer.operand(1)) == nullptr || !is_per_channel(bias.node(), layer.node()) ||
        product(bias.shape()) != layer.shape()[channel_axes(layer.node()).result] ||
        !fits(magnitude(*viewed_weight(bias)), low)) {
      return false;
    }
    bias = cast(bias, low);
    return true;
  }

  /// The Map's result type. It narrows the constants that should be narrow too.
  DType retype_map(Fn fn, Values& x, DType wanted) {
    if (!is_half(wanted)) return DType::float32;
    if (fn == Fn::add && (narrow_bias(x[0], x[1], wanted) || narrow_bias(x[1], x[0], wanted))) {
      return wanted;
    }
    if (may_leave_range(fn, x) || !operands_allow(x, wanted)) return DType::float32;
    for (Value& operand : x) {
      const Weight* weight = viewed_weight(operand);
      if (weight != nullptr && is_float(weight->dtype) && is_large_table(*weight)) {
        operand = converted(operand, wanted);
      }
    }
    return wanted;
  }

  PrecisionPolicy policy_;
  const Reporter& reporter_;
  std::vector<int64_t> entries_;
  std::vector<bool> coordinates_;
  std::vector<bool> counts_;
  std::vector<bool> chained_;
  std::map<const Weight*, double> magnitudes_;
};

}  // namespace

Graph assign_precision(Graph graph, const PrecisionPolicy& policy, const Reporter& reporter) {
  if (policy.precision == Precision::model && policy.layers.empty() && policy.lifted.empty() &&
      std::ranges::none_of(graph.nodes, [](const Node& node) { return node.is(Fn::bit_cast); })) {
    return graph;
  }
  Assigner assigner(graph, policy, reporter);
  // Each output gets a cast to its own type, which vanishes where the type did not change.
  const size_t count = graph.nodes.size();
  for (Port& output : graph.outputs) {
    const Node& node = graph[output.node];
    output.node = graph.add(Map{Fn::cast, node.type.dtype}, {output.node}, node.sources);
  }
  return Rewriter::run(graph, [&](Rewriter& rewriter, NodeId id) {
    return id < count ? assigner.replace(rewriter, id) : std::nullopt;
  });
}

std::vector<bool> named_sources(const Graph& graph, const PrecisionPolicy& policy) {
  std::vector<bool> named;
  for (const int64_t entry : match_layers(graph, policy)) named.push_back(entry >= 0);
  return named;
}

std::vector<LiftedLayer> find_overflows(const Graph& graph, const PrecisionPolicy& policy,
                                        const std::vector<double>& magnitudes) {
  // Other inputs may give somewhat more than the samples did.
  constexpr double kLargestSafe = 65504.0 / 2;
  const Reporter silent;
  Assigner assigner(graph, policy, silent);
  std::vector<LiftedLayer> lifts;
  Rewriter::run(graph, [&](Rewriter& rewriter, NodeId id) {
    const Node& node = graph[id];
    const std::optional<Value> value = assigner.replace(rewriter, id);
    if (!value || value->dtype() != DType::float16 || node.sources.empty()) return value;
    double input = 0;
    if (node.is_anchor()) {
      for (const NodeId operand : std::span(node.inputs).first(node.is<Attention>() ? 3 : 2))
        input = std::max(input, magnitudes[operand]);
    }
    if (std::max(input, magnitudes[id]) <= kLargestSafe || is_view(node)) return value;
    const std::string& name = graph.source_names[node.sources.front()];
    if (std::ranges::count(lifts, name, &LiftedLayer::name) > 0) return value;
    lifts.push_back({name, Precision::fp32,
                     fmt::format("its {} reaches {:.3g}, and fp16 ends at 65504",
                                 input > kLargestSafe ? "input" : "result",
                                 input > kLargestSafe ? input : magnitudes[id])});
    assigner.lift(lifts.back(), graph);
    return assigner.replace(rewriter, id);
  });
  return lifts;
}

}  // namespace burnish::passes
