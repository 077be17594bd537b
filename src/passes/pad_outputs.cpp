// An axis is ragged if its size depends on the symbol being removed. In the new graph it has the
// size that it would have at the symbol's bound. Its leading elements are the true ones, and the
// others are arbitrary, so a node that would let them affect a true element must mask them first.
#include "passes/pad_outputs.h"

#include <algorithm>
#include <limits>

#include "core/fail.h"
#include "core/tensor.h"
#include "core/text.h"
#include "ir/functions.h"
#include "ir/rewrite.h"
#include "ir/scopes.h"

namespace burnish::passes {
namespace {

using namespace ir;

/// Whether the formula provably never falls as the symbol grows.
bool rises_with(Dim formula, Dim symbol) {
  const auto atom_rises = [&](const Atom* atom) {
    if (atom->is_variable() || !depends_on(Dim::from_atom(atom), symbol)) return true;
    if (atom->kind == Atom::Kind::modulo || !rises_with(atom->left, symbol)) return false;
    return atom->kind == Atom::Kind::divide ? !depends_on(atom->right, symbol)
                                            : rises_with(atom->right, symbol);
  };
  return std::ranges::all_of(formula.terms(), [&](const Term& term) {
    if (!depends_on(Dim::from_terms({term}, 0), symbol)) return true;
    return term.coefficient > 0 && std::ranges::all_of(term.factors, [&](const Atom* factor) {
             return atom_rises(factor) && (term.factors.size() == 1 || factor->range.low >= 0);
           });
  });
}

/// Takes one ReadSize out of a graph.
class Padding {
 public:
  Padding(const Graph& graph, const ReadSize& read)
      : graph_(graph), symbol_(read.symbol), bound_(read.bound) {}

  /// What needs the true size, or nothing if `apply` may be called.
  std::optional<std::string> obstacle() const {
    for (const Port& output : graph_.outputs) {
      if (any_ragged(graph_[output.node].type.shape))
        return fmt::format("the output \"{}\" is not padded", output.name);
    }
    for (const Node& node : graph_.nodes) {
      if (is_touched(node) && !can_pad(node))
        return fmt::format("node \"{}\" needs it", graph_.source_names.first_of(node.sources));
    }
    for (const Constraint& each : graph_.constraints) {
      const bool always = each.kind == Constraint::Kind::at_most && !is_ragged(each.right) &&
                          rises_with(each.left, symbol_) &&
                          provably_le(padded(each.left), each.right);
      if (any_ragged({each.left, each.right}) && !always)
        return fmt::format("node \"{}\" must check it", each.origin);
    }
    return std::nullopt;
  }

  Graph apply() {
    return Rewriter::run(
        graph_, [this](Rewriter& rewriter, NodeId id) { return replace(rewriter, id); },
        [this](Dim size) { return padded(size); });
  }

 private:
  bool is_ragged(Dim size) const { return depends_on(size, symbol_); }
  bool any_ragged(const Dims& sizes) const {
    return std::ranges::any_of(sizes, [&](Dim size) { return is_ragged(size); });
  }
  Dim padded(Dim size) const { return substitute(size, symbol_, bound_); }
  const Dims& shape_of(const Node& node, size_t operand) const {
    return graph_.operand(node, operand).type.shape;
  }

  bool is_touched(const Node& node) const {
    return any_ragged(symbols_used(node)) || std::ranges::any_of(node.inputs, [&](NodeId id) {
             return any_ragged(graph_[id].type.shape);
           });
  }

  /// For each ragged axis, how many rows come before it. A reshape that keeps these, and the number
  /// of elements, keeps the true elements leading.
  Dims rows_before_ragged(const Dims& shape) const {
    Dims rows;
    for (auto size = shape.begin(); size != shape.end(); ++size) {
      if (is_ragged(*size)) rows.push_back(product({shape.begin(), size}));
    }
    return rows;
  }

  bool can_pad(const Node& node) const {
    const Dims& shape = node.type.shape;
    if (!std::ranges::all_of(shape, [&](Dim size) { return rises_with(size, symbol_); }))
      return false;
    if (node.is<Iota, DimValue, Map, Quantize, Dequantize, Transpose, Slice, Gather, Scatter,
                Cumulate, Suppress>())
      return true;
    if (const auto* read = node.as<ReadSize>()) return rises_with(read->bound, symbol_);
    if (is_control(node.op) || node.inputs.empty()) return false;
    const Dims& source = shape_of(node, 0);
    const auto ragged_on = [&](const Shape& axes) {
      return std::ranges::any_of(axes, [&](int64_t axis) { return is_ragged(source[axis]); });
    };
    if (node.is<Reshape>()) {
      return rows_before_ragged(source) == rows_before_ragged(shape) &&
             padded(product(source)) == padded(product(shape));
    }
    if (node.is<Broadcast>()) {
      return std::ranges::equal(source, shape, [&](Dim from, Dim to) {
        return from == 1 || from == to || !any_ragged({from, to});
      });
    }
    if (const auto* op = node.as<Pad>()) return !any_ragged(op->before);
    if (const auto* op = node.as<Concat>())
      return !is_ragged(shape[op->axis] - shape_of(node, node.inputs.size() - 1)[op->axis]);
    if (const auto* op = node.as<Reduce>())
      return op->kind != Reduction::mean || !ragged_on(op->axes);
    if (const auto* op = node.as<TopK>())
      return provably_le(padded(op->count), padded(source.back()));
    if (const auto* op = node.as<Softmax>()) return !ragged_on({op->axis});
    if (const auto* op = node.as<Norm>()) return !ragged_on(op->axes);
    if (node.is<MatMul>()) return !is_ragged(source.back());
    const Sliding* sliding = node.is<Conv>()     ? &node.as<Conv>()->sliding
                             : node.is<Pool>()   ? &node.as<Pool>()->sliding
                             : node.is<Window>() ? &node.as<Window>()->sliding
                                                 : nullptr;
    return sliding != nullptr && sliding->rank() < source.size() &&
           !ragged_on(axis_range(1, std::ssize(source))) && !any_ragged(sliding->before) &&
           !any_ragged(sliding->after);
  }

  /// The formula's true value, computed on the device.
  Value value_of(Dim formula) const {
    if (!is_ragged(formula)) return size_value(count_, formula);
    Value sum = size_value(count_, formula.constant_term());
    for (const Term& term : formula.terms()) {
      Value part = size_value(count_, term.coefficient);
      for (const Atom* factor : term.factors) part = part * value_of(*factor);
      sum = sum + part;
    }
    return sum;
  }

  Value value_of(const Atom& atom) const {
    const Dim whole = Dim::from_atom(&atom);
    if (whole == symbol_) return count_;
    if (!is_ragged(whole)) return value_of(whole);
    const Values x{value_of(atom.left), value_of(atom.right)};
    if (atom.kind == Atom::Kind::divide) return (x[0] - map(Fn::mod, x)) / x[1];
    if (atom.kind == Atom::Kind::modulo) return map(Fn::mod, x);
    return map(atom.kind == Atom::Kind::min ? Fn::min : Fn::max, x);
  }

  /// Puts `fill` beyond the true size of each of the axes.
  Value masked(Value x, const Dims& shape, const Shape& axes, Value fill) const {
    for (const int64_t axis : axes) {
      if (!is_ragged(shape[axis])) continue;
      const Value at = along_axis(iota(*x.builder, x.shape()[axis]), axis, x.rank());
      x = select(less(at, value_of(shape[axis])), x, fill);
    }
    return x;
  }

  Value constant(DType dtype, Scalar value) const {
    return count_.builder->constant(filled(dtype, {}, value));
  }

  /// Indices into an axis of this true size, with the negative ones counted from its true end.
  Value from_start(Value indices, Dim size) const {
    indices = cast(indices, DType::int64);
    return select(less(indices, literal(indices, 0)), indices + value_of(size), indices);
  }

  Value padded_slice(const Slice& op, Value x, const Dims& source) const {
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const Dim start = op.start[axis];
      const Dim size = padded(op.shape[axis]);
      const int64_t step = op.step[axis];
      const bool inside = step > 0 && provably_le(0, start) &&
                          provably_le(start + (size - 1) * step + 1, x.shape()[axis]);
      if (!is_ragged(start) && (inside || !any_ragged({source[axis], op.shape[axis]}))) {
        x = slice(x, axis, start, size, step);
      } else {
        const Value at = iota(*x.builder, size) * value_of(step) + value_of(start);
        x = x.builder->emit(Gather{axis}, {x, at});
      }
    }
    return x;
  }

  void guard_gather(const Node& node, Values& x) const {
    for (size_t i = 1; i < x.size(); ++i) {
      const Dim size = shape_of(node, 0)[node.as<Gather>()->axis + i - 1];
      if (is_ragged(size))
        x[i] = map(Fn::relu, {map(Fn::min, {from_start(x[i], size), value_of(size - 1)})});
    }
  }

  void guard_scatter(const Node& node, Values& x) const {
    const Value nowhere = constant(DType::int64, highest_value(DType::int64));
    for (size_t i = 1; i + 1 < x.size(); ++i) {
      const Dim size = shape_of(node, 0)[node.as<Scatter>()->axis + i - 1];
      if (!is_ragged(size)) continue;
      const Value index = from_start(x[i], size);
      x[i] = select(less(index, literal(index, 0)), nowhere, index);
    }
    x[1] = masked(cast(x[1], DType::int64), shape_of(node, 1), axis_range(0, x[1].rank()), nowhere);
  }

  std::optional<Value> replace(Rewriter& rewriter, NodeId id) {
    const Node& node = graph_[id];
    Builder& builder = rewriter.builder();
    if (const auto* read = node.as<ReadSize>(); read != nullptr && read->symbol == symbol_) {
      const Value given = map(Fn::relu, rewriter.operands(id));
      count_ = map(Fn::min, {given, size_value(given, bound_)});
      return count_;
    }
    if (!is_touched(node) || node.is<Iota>()) return std::nullopt;
    if (const auto* op = node.as<DimValue>()) {
      Values parts;
      for (const Dim value : op->values) parts.push_back(with_rank(value_of(value), 1));
      return cast(reshape(concat(parts, 0), node.type.shape), node.type.dtype);
    }
    Values x = rewriter.operands(id);
    const Dims& source = shape_of(node, 0);
    const DType dtype = x[0].dtype();
    if (const auto* op = node.as<Slice>()) return padded_slice(*op, x[0], source);
    if (node.is<Gather>()) guard_gather(node, x);
    if (node.is<Scatter>()) guard_scatter(node, x);
    if (const auto* op = node.as<Pad>()) {
      Shape axes = axis_range(0, x[0].rank());
      std::erase_if(axes, [&](int64_t axis) { return op->after[axis] == 0; });
      x[0] = masked(x[0], source, axes, x[1]);
    }
    if (const auto* op = node.as<Reduce>())
      x[0] = masked(x[0], source, op->axes, constant(dtype, identity(op->kind, dtype)));
    if (const auto* op = node.as<TopK>()) {
      // The padding sorts last, and loses every tie by coming later.
      Scalar last = op->largest ? lowest_value(dtype) : highest_value(dtype);
      if (!op->largest) last.real = std::numeric_limits<double>::quiet_NaN();
      x[0] = masked(x[0], source, {x[0].rank() - 1}, constant(dtype, last));
    }
    return builder.emit(map_dims(node.op, [this](Dim size) { return padded(size); }), x);
  }

  const Graph& graph_;
  Dim symbol_;
  Dim bound_;
  Value count_;
};

/// The last one first, as its bound may mention the others.
std::vector<ReadSize> bounded_reads(const Graph& graph) {
  std::vector<ReadSize> reads;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto* read = node->as<ReadSize>();
    if (read != nullptr && read->bound != -1) reads.push_back(*read);
  }
  return reads;
}

bool depends_on_any(Dim size, const Dims& symbols) {
  return std::ranges::any_of(symbols, [&](Dim symbol) { return depends_on(size, symbol); });
}

void pad_output(Graph& graph, const std::string& name) {
  const auto port = std::ranges::find(graph.outputs, name, &Port::name);
  const Node node = graph[port->node];
  const Dims symbols = data_symbols(graph);
  Pad pad{Dims(node.type.rank(), 0), {}};
  Dims counts;
  for (const Dim size : node.type.shape) {
    Dim bound = size;
    for (const ReadSize& read : bounded_reads(graph)) {
      if (rises_with(bound, read.symbol)) bound = substitute(bound, read.symbol, read.bound);
    }
    if (depends_on_any(bound, symbols)) bound = bound.range().high;
    if (bound == kUnbounded)
      fail("axis {} has no bound to pad to; leave it out of the padded outputs", pad.after.size());
    if (bound != size) counts.push_back(size);
    pad.after.push_back(bound - size);
  }
  if (counts.empty()) {
    fail("its shape, {}, does not depend on data; leave it out of the padded outputs",
         to_string(node.type.shape));
  }
  const NodeId zero = graph.add(Constant{resident_weight(filled(node.type.dtype, {}, {}))}, {});
  port->node = graph.add(pad, {port->node, zero}, node.sources);
  const std::string count_name = name + "_count";
  if (std::ranges::count(graph.outputs, count_name, &Port::name) > 0 ||
      std::ranges::count(graph.inputs, count_name, &Port::name) > 0) {
    fail("its count would be \"{}\", but the model has that name already; rename it", count_name);
  }
  const DimValue count{{DType::int64, {std::ssize(counts)}}, counts};
  graph.outputs.push_back({count_name, graph.add(count, {}, node.sources)});
}

}  // namespace

Graph pad_outputs(Graph graph, const std::vector<std::string>& names, const Reporter& reporter) {
  if (names.empty()) return graph;
  std::vector<std::string> known;
  for (const Port& output : graph.outputs) known.push_back(output.name);
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) == 0)
      fail("\"{}\" cannot be padded: the outputs are {}", name, quoted_list(known));
  }
  for (const std::string& name : known) {
    if (std::ranges::count(names, name) > 0)
      with_location(fmt::format("output \"{}\"", name), [&] { pad_output(graph, name); });
  }
  std::string reason;
  for (const ReadSize& stale : bounded_reads(graph)) {
    const auto node = std::ranges::find_if(graph.nodes, [&](const Node& each) {
      return each.is<ReadSize>() && each.as<ReadSize>()->symbol == stale.symbol;
    });
    if (node == graph.nodes.end()) continue;
    Padding padding(graph, *node->as<ReadSize>());
    if (const std::optional<std::string> obstacle = padding.obstacle()) {
      reason = fmt::format("the size from node \"{}\", as {}",
                           graph.source_names.first_of(node->sources), *obstacle);
    } else {
      graph = padding.apply();
    }
  }
  for (const Node& node : graph.nodes) {
    if (reason.empty() && node.is<ReadSize>()) {
      reason = fmt::format("a size for node \"{}\", which has no bound",
                           graph.source_names.first_of(node.sources));
    }
  }
  if (!reason.empty())
    reporter.log(LogLevel::warning, "the outputs are padded, but each run still reads " + reason);
  return graph;
}

}  // namespace burnish::passes
