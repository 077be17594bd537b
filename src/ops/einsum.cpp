// Einsum, as a chain of matrix products, and GroupedMatMul.
#include <algorithm>
#include <iterator>

#include "ops/onnx_node.h"

namespace burnish::ops {
namespace {

/// A letter's code, or for the axes under an ellipsis ..., -2, -1.
using Labels = std::vector<int64_t>;

struct Factor {
  Value value;
  Labels labels;
};

bool contains(const Labels& labels, int64_t label) { return std::ranges::count(labels, label) > 0; }

template <class Test>
Labels those(const Labels& labels, const Test& test) {
  Labels found;
  std::ranges::copy_if(labels, std::back_inserter(found), test);
  return found;
}

Labels joined(std::initializer_list<Labels> parts) {
  Labels all;
  for (const Labels& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

/// An ellipsis in the term stands for `spread` axes.
Labels parse_term(std::string_view term, int64_t spread) {
  Labels labels;
  const size_t ellipsis = term.find("...");
  for (size_t i = 0; i < term.size(); ++i) {
    const char letter = term[i];
    if (i == ellipsis) {
      for (int64_t label = -spread; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else if ((letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z')) {
      labels.push_back(letter);
    } else {
      fail("the term \"{}\" may hold only letters and one ellipsis", term);
    }
  }
  return labels;
}

std::vector<Factor> parse_operands(std::string_view terms, const Values& operands) {
  const size_t count = std::ranges::count(terms, ',') + 1;
  if (count != operands.size())
    fail("its equation has {} terms for {} inputs", count, operands.size());
  std::vector<Factor> factors;
  for (const Value operand : operands) {
    const std::string_view term = terms.substr(0, terms.find(','));
    terms.remove_prefix(std::min(term.size() + 1, terms.size()));
    Labels labels = parse_term(term, operand.rank() - std::ssize(parse_term(term, 0)));
    if (std::ssize(labels) != operand.rank())
      fail("the term \"{}\" does not fit the shape {}", term, to_string(operand.shape()));
    factors.push_back({operand, std::move(labels)});
  }
  return factors;
}

Labels labels_of(const std::vector<Factor>& factors) {
  Labels all;
  for (const Factor& factor : factors)
    all.insert(all.end(), factor.labels.begin(), factor.labels.end());
  return all;
}

/// Without a term, it has the ellipsis and then the letters that occur once, in order.
Labels parse_result(std::optional<std::string_view> term, Labels all) {
  std::ranges::sort(all);
  const int64_t spread = all.empty() ? 0 : std::max<int64_t>(-all.front(), 0);
  if (!term) {
    return joined({parse_term("...", spread), those(all, [&](int64_t label) {
                     return label > 0 && std::ranges::count(all, label) == 1;
                   })});
  }
  Labels labels = parse_term(*term, spread);
  for (const int64_t label : labels) {
    if (!contains(all, label) || std::ranges::count(labels, label) > 1)
      fail("the result \"{}\" repeats a letter, or has one that no input has", *term);
  }
  return labels;
}

int64_t axis_of(const Factor& factor, int64_t label) {
  return std::ranges::find(factor.labels, label) - factor.labels.begin();
}

Dims sizes_of(const Factor& factor, const Labels& labels) {
  Dims sizes;
  for (const int64_t label : labels)
    sizes.push_back(contains(factor.labels, label) ? factor.value.shape()[axis_of(factor, label)]
                                                   : 1);
  return sizes;
}

/// The factor with its axes in this order, and size 1 for the labels that it lacks.
Value arranged(const Factor& factor, const Labels& labels) {
  Shape perm;
  for (const int64_t label : labels) {
    if (contains(factor.labels, label)) perm.push_back(axis_of(factor, label));
  }
  return reshape(transpose(factor.value, perm), sizes_of(factor, labels));
}

/// A repeated letter picks a diagonal.
Factor without_repeats(Factor factor) {
  for (int64_t axis = 0; axis < std::ssize(factor.labels); ++axis) {
    const int64_t first = axis_of(factor, factor.labels[axis]);
    if (first == axis) continue;
    const Value x = factor.value;
    Shape perm = ir::axis_range(0, x.rank());
    std::rotate(perm.begin() + first + 1, perm.begin() + axis, perm.begin() + axis + 1);
    x.builder->require(ir::Constraint::Kind::equal, x.shape()[first], x.shape()[axis]);
    const Value steps = iota(*x.builder, x.shape()[first]);
    factor.value = x.builder->emit(ir::Gather{first}, {transpose(x, perm), steps, steps});
    factor.labels.erase(factor.labels.begin() + axis--);
  }
  return factor;
}

Factor summed_except(const Factor& factor, const Labels& needed) {
  const Labels kept = those(factor.labels, [&](int64_t label) { return contains(needed, label); });
  Shape axes;
  for (const int64_t label : factor.labels) {
    if (!contains(kept, label)) axes.push_back(axis_of(factor, label));
  }
  if (axes.empty()) return factor;
  const Value wide = cast(factor.value, compute_type(factor.value.dtype()));
  return {reshape(reduce(Reduction::sum, wide, axes), sizes_of(factor, kept)), kept};
}

/// The product of two factors, summed over the labels that are not needed later.
Factor contract(Factor a, Factor b, const Labels& needed) {
  a = summed_except(a, joined({needed, b.labels}));
  b = summed_except(b, joined({needed, a.labels}));
  if (a.value.dtype() != b.value.dtype()) {
    for (Factor* x : {&a, &b}) x->value = cast(x->value, compute_type(x->value.dtype()));
  }
  const Labels shared = those(a.labels, [&](int64_t label) { return contains(b.labels, label); });
  const Labels batch = those(shared, [&](int64_t label) { return contains(needed, label); });
  const Labels inner = those(shared, [&](int64_t label) { return !contains(needed, label); });
  const Labels rows = those(a.labels, [&](int64_t label) { return !contains(shared, label); });
  const Labels columns = those(b.labels, [&](int64_t label) { return !contains(shared, label); });
  const Labels labels = joined({batch, rows, columns});
  if (inner.empty()) return {arranged(a, labels) * arranged(b, labels), labels};

  const Dims depth = broadcast_shapes(*a.value.builder, sizes_of(a, inner), sizes_of(b, inner));
  const auto matrices = [&](const Factor& x, const Labels& outer, bool is_left) {
    const Labels order = is_left ? joined({batch, outer, inner}) : joined({batch, inner, outer});
    Dims sizes = sizes_of(x, order);
    std::ranges::copy(depth, sizes.end() - std::ssize(inner) - (is_left ? 0 : std::ssize(outer)));
    Dims flat = sizes_of(x, batch);
    flat.push_back(product(is_left ? sizes_of(x, outer) : depth));
    flat.push_back(product(is_left ? depth : sizes_of(x, outer)));
    return reshape(broadcast(arranged(x, order), sizes), flat);
  };
  const Value y = matmul(matrices(a, rows, true), matrices(b, columns, false));
  Dims shape(y.shape().begin(), y.shape().end() - 2);
  for (const Dims& part : {sizes_of(a, rows), sizes_of(b, columns)})
    shape.insert(shape.end(), part.begin(), part.end());
  return {reshape(y, shape), labels};
}

Value einsum(const OnnxNode& node) {
  std::string text = node.attribute<std::string>("equation");
  std::erase(text, ' ');
  const std::string_view equation = text;
  const size_t arrow = equation.find("->");
  std::vector<Factor> rest = parse_operands(equation.substr(0, arrow), node.inputs());
  const Labels result = parse_result(
      arrow == std::string_view::npos ? std::nullopt : std::optional(equation.substr(arrow + 2)),
      labels_of(rest));
  for (Factor& factor : rest) {
    // A partial product can overflow a 16-bit float where the whole does not.
    if (rest.size() > 2) factor.value = cast(factor.value, compute_type(factor.value.dtype()));
    factor = without_repeats(factor);
  }
  Factor total = rest.front();
  rest.erase(rest.begin());
  while (!rest.empty()) {
    // Taking a factor that shares a label first avoids an outer product.
    auto next = std::ranges::find_if(rest, [&](const Factor& factor) {
      return std::ranges::find_first_of(factor.labels, total.labels) != factor.labels.end();
    });
    if (next == rest.end()) next = rest.begin();
    const Factor factor = *next;
    rest.erase(next);
    total = contract(total, factor, joined({result, labels_of(rest)}));
  }
  return cast(arranged(summed_except(total, result), result), node.input(0).dtype());
}

/// A few rows each read their own group's weights. More are multiplied by every group, which
/// wastes arithmetic but reads each weight once.
Value grouped_matmul(const OnnxNode& node) {
  ir::Builder& builder = node.builder();
  const Value x = node.input(0);
  const Value chosen = node.input(2);
  if (x.rank() != 2 || node.input(1).rank() != 3 || chosen.rank() != 2) {
    fail("its inputs are {}, {} and {}, but must have ranks 2, 3 and 2", to_string(x.shape()),
         to_string(node.input(1).shape()), to_string(chosen.shape()));
  }
  const Value w = node.flag("transB") ? swap_last_axes(node.input(1)) : node.input(1);
  const Dims pairs{x.shape()[0], chosen.shape()[1]};
  const Dims shape{pairs[0], pairs[1], w.shape()[2]};
  builder.require(ir::Constraint::Kind::equal, x.shape()[1], w.shape()[1]);
  builder.require(ir::Constraint::Kind::equal, chosen.shape()[0], pairs[0]);
  if (product(shape) == 0) return broadcast(builder.scalar(0, x.dtype()), shape);
  const Value groups = reshape(chosen, pairs);
  Value y;
  if (provably_le(product(pairs), w.shape()[0])) {
    const Value own = builder.emit(ir::Gather{0}, {w, groups});
    const Value terms = ir::map(Fn::mul, compute_type(x.dtype()),
                                {reshape(x, {pairs[0], 1, w.shape()[1], 1}), own});
    y = reshape(reduce(Reduction::sum, terms, {2}), shape);
  } else {
    const Value rows = broadcast(along_axis(iota(builder, pairs[0]), 0, 2), pairs);
    y = builder.emit(ir::Gather{0}, {matmul(x, w), cast(groups, DType::int64), rows});
  }
  if (node.has_input(3))
    y = y +
        builder.emit(ir::Gather{0}, {broadcast(node.input(3), {w.shape()[0], shape[2]}), groups});
  return cast(y, x.dtype());
}

}  // namespace

OperatorTable einsum_operators() {
  return {
      {"Einsum", einsum},
      {"GroupedMatMul", grouped_matmul},
  };
}

}  // namespace burnish::ops
