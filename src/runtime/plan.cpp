#include "runtime/plan.h"

#include "core/fail.h"
#include "core/tensor.h"
#include "ir/evaluate.h"
#include "ir/size_faults.h"

namespace burnish::runtime {
namespace {

bool holds(const ir::Constraint& constraint, const Sizes& sizes) {
  try {
    return constraint.holds(sizes);
  } catch (const InputError& error) {
    fail("node \"{}\": {}; check the inputs that its sizes come from", constraint.origin,
         error.what());
  }
}

}  // namespace

void set_size(const NamedSize& size, int64_t value, Sizes& sizes) {
  if (value == ir::kInvalidAxes) {
    fail(
        "node \"{}\" got an axis that is out of range or listed twice; check the inputs that its "
        "axes come from",
        size.origin);
  }
  if (value == ir::kZeroStep)
    fail("node \"{}\" got a step of 0; check the inputs that it comes from", size.origin);
  const Interval range = size.symbol.range();
  if (value < range.low || value > range.high) {
    fail("node \"{}\" got {} for a size that must be {}; check the inputs that it comes from",
         size.origin, value,
         value < range.low ? fmt::format("at least {}", range.low)
                           : fmt::format("at most {}", range.high));
  }
  sizes[size.symbol.name()] = value;
}

int64_t compute_size(const Compute& compute, const Sizes& sizes) {
  std::vector<Tensor> values;
  for (const ir::Node& node : compute.nodes) {
    std::vector<Tensor> operands;
    for (const ir::NodeId operand : node.inputs) operands.push_back(values[operand]);
    values.push_back(ir::evaluate(node.op, node.type, operands, sizes));
  }
  return element(values.back(), 0).integer;
}

void check_sizes(const Check& check, const Sizes& sizes) {
  using Kind = ir::Constraint::Kind;
  for (const ir::Constraint& constraint : check.constraints) {
    if (holds(constraint, sizes)) continue;
    fail(
        "node \"{}\" does not accept the sizes that these inputs give: it has {} where it needs "
        "{}{}; check the inputs that they come from",
        constraint.origin, evaluate(constraint.left, sizes),
        constraint.kind == Kind::at_most         ? "at most "
        : constraint.kind == Kind::broadcasts_to ? "1 or "
                                                 : "",
        evaluate(constraint.right, sizes));
  }
}

}  // namespace burnish::runtime
