#include "kernel/program.h"

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "ir/text.h"

namespace burnish::kernel {
namespace {

void append(Dims& all, const Operand& operand) {
  all.insert(all.end(), {operand.slot, operand.offset});
  all.insert(all.end(), operand.strides.begin(), operand.strides.end());
}

void append(Dims& all, const std::vector<WindowAxis>& window) {
  for (const WindowAxis& axis : window) {
    all.insert(all.end(),
               {axis.input, axis.output, axis.size, axis.step, axis.dilation, axis.before});
  }
}

/// Every number that describes the anchor.
Dims anchor_numbers(const Problem& problem) {
  Dims all;
  if (const Product* product = problem.any_product()) {
    all = {product->batch, product->images, product->columns, product->depth,
           product->tf32 ? 1 : 0};
    append(all, product->window);
    append(all, product->a);
    append(all, product->b);
    if (product->second_b) append(all, *product->second_b);
    if (const auto& packed = product->packed)
      all.insert(all.end(), {packed->bits, packed->group, packed->table_slot});
    if (product->shifted) all.emplace_back(1);
  }
  if (const StemProblem* stem = problem.stem()) append(all, stem->pool);
  if (const AttentionProblem* attention = problem.attention()) {
    all = {attention->batch,       attention->heads,
           attention->key_heads,   attention->queries,
           attention->keys,        attention->width,
           attention->value_width, attention->zero_masked_rows ? 1 : 0};
    for (const Operand& operand : {attention->q, attention->k, attention->v, attention->result}) {
      append(all, operand);
    }
    if (attention->bias) append(all, *attention->bias);
    if (attention->key_counts) append(all, *attention->key_counts);
  }
  if (const DirectProblem* direct = problem.direct()) {
    for (size_t i = 0; i < direct->views.size(); ++i) {
      all.insert(all.end(), direct->shapes[i].begin(), direct->shapes[i].end());
      append(all, direct->views[i]);
    }
  }
  return all;
}

}  // namespace

Dim Product::rows() const {
  Dim count = images;
  for (const WindowAxis& axis : window) count = count * axis.output;
  return count;
}

int64_t Product::taps() const {
  int64_t count = 1;
  for (const WindowAxis& axis : window) count *= axis.size;
  return count;
}

bool Problem::is_reformat() const {
  using enum Instr::Kind;
  const auto moves = [](const Instr& instr) {
    return instr.kind == load || instr.kind == store || instr.kind == choose ||
           instr.kind == constant || (instr.kind == map && instr.fn == ir::Fn::cast);
  };
  return std::holds_alternative<std::monostate>(anchor) &&
         std::ranges::all_of(kernel.body, moves) &&
         std::ranges::count(kernel.body, load, &Instr::kind) > 0;
}

std::string Problem::kind() const {
  if (const Product* product = any_product()) return product->window.empty() ? "matmul" : "conv";
  if (attention() != nullptr) return "attention";
  if (direct() != nullptr) return std::string(ir::name_of(direct()->op));
  return std::ranges::count(kernel.body, Instr::Kind::reduce, &Instr::kind) > 0 ? "reduce"
                                                                                : "pointwise";
}

DType Problem::dtype() const {
  if (direct() != nullptr) return slots.front().dtype;
  const Product* product = any_product();
  if (product != nullptr && product->packed)
    return product->packed->bits == 4 ? DType::int4 : DType::int8;
  return product != nullptr ? product->dtype : slots[written_slot()].dtype;
}

int Problem::written_slot() const {
  if (direct() != nullptr) return direct()->views.back().slot;
  return attention() != nullptr ? attention()->result.slot : kernel.body.back().slot;
}

Dims Problem::symbols() const {
  Dims found;
  for (const Dim number : anchor_numbers(*this)) collect_variables(number, found);
  for (const Slot& slot : slots) collect_variables(slot.elements, found);
  for (const Dims& variables : {kernel.outer, kernel.inner}) {
    for (const Dim extent : extents(variables)) collect_variables(extent, found);
  }
  for (const Instr& instr : kernel.body) {
    collect_variables(instr.kind == Instr::Kind::position ? instr.expr.extent() : instr.expr,
                      found);
    for (const Dim guard : instr.guards) collect_variables(guard, found);
  }
  std::erase_if(found, [](Dim variable) { return variable.as_atom()->kind != Atom::Kind::symbol; });
  return found;
}

std::string Problem::key() const {
  constexpr std::array kRoles{"activation", "weight", "input", "output"};
  std::string text =
      fmt::format("{} {} {}", kind(), short_name(dtype()), to_string(anchor_numbers(*this)));
  if (stem() != nullptr) text += " stem";
  if (attention() != nullptr) text += fmt::format(" scale={}", attention()->scale);
  if (direct() != nullptr) {
    for (const auto& [name, value] : ir::attributes_of(direct()->op))
      text += fmt::format(" {}={}", name, value);
  }
  for (const Dim symbol : symbols()) text += " " + symbol.as_atom()->key;
  for (const Slot& slot : slots) {
    text += fmt::format(" {}:{}[{}]", kRoles.at(static_cast<size_t>(slot.role)),
                        short_name(slot.dtype), to_string(slot.elements));
  }
  return text + "\n" + to_string(kernel);
}

std::string to_string(const Program& program) {
  std::string text;
  for (const Step& step : program.steps) {
    text += fmt::format("buffers {}: {}", fmt::join(step.buffers, ","), step.problem.key());
  }
  return text;
}

}  // namespace burnish::kernel
