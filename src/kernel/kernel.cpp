#include "kernel/kernel.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "core/fail.h"

namespace burnish::kernel {
namespace {

using Kind = Instr::Kind;

/// The kernel with `slow` and `fast` replaced by `joined`, if no formula tells them apart.
std::optional<Kernel> join(Kernel kernel, Dim slow, Dim fast, Dim joined) {
  bool exact = true;
  map_formulas(kernel, [&](Dim formula) {
    if (!exact) return formula;
    const Dim flat = substitute(substitute(formula, slow, 0), fast, joined);
    exact = recombine(substitute(flat, joined, slow * fast.extent() + fast)) == formula;
    return flat;
  });
  return exact ? std::optional(std::move(kernel)) : std::nullopt;
}

Kernel simplify_variables(Kernel kernel, Dims Kernel::* list) {
  for (const Dim variable : kernel.*list) {
    if (variable.extent() != 1) continue;
    map_formulas(kernel, [&](Dim formula) { return substitute(formula, variable, 0); });
  }
  std::erase_if(kernel.*list, [](Dim variable) { return variable.extent() == 1; });
  for (size_t i = (kernel.*list).size(); i-- > 1;) {
    const Dim slow = (kernel.*list)[i - 1];
    const Dim fast = (kernel.*list)[i];
    const Dim joined = Dim::index(slow.name() + fast.name(), slow.extent() * fast.extent());
    if (std::optional<Kernel> simpler = join(kernel, slow, fast, joined)) {
      kernel = *std::move(simpler);
      (kernel.*list)[i - 1] = joined;
      (kernel.*list).erase((kernel.*list).begin() + static_cast<int64_t>(i));
    }
  }
  return kernel;
}

std::string instr_text(const Instr& instr) {
  constexpr std::array kNames{"constant", "index", "position", "accumulator", "load",
                              "choose",   "",      "reduce_",  "store"};
  std::string text = kNames.at(static_cast<size_t>(instr.kind));
  if (instr.kind == Kind::map) text += info(instr.fn).name;
  if (instr.kind == Kind::reduce) text += info(combiner(instr.reduction)).name;
  text += " " + short_name(instr.dtype);
  if (instr.kind == Kind::constant) {
    text += is_float(instr.dtype) ? fmt::format(" {}", instr.value.real)
                                  : fmt::format(" {}", instr.value.integer);
  }
  if (instr.kind == Kind::accumulator && instr.value.integer != 0) text += " second";
  if (instr.slot >= 0) text += fmt::format(" slot{}[{}]", instr.slot, to_string(instr.expr));
  if (instr.kind == Kind::index) text += " " + to_string(instr.expr);
  if (instr.kind == Kind::position) text += " " + instr.expr.key();
  for (const int operand : instr.operands) text += fmt::format(" t{}", operand);
  if (!instr.guards.empty()) text += " if " + to_string(instr.guards);
  return text;
}

}  // namespace

Dims extents(const Dims& variables) {
  Dims result;
  for (const Dim variable : variables) result.push_back(variable.extent());
  return result;
}

std::vector<bool> varies_with(const Kernel& kernel, const Dims& variables) {
  std::vector<bool> varies(kernel.body.size());
  for (const Dim variable : variables) {
    const bool inner = std::ranges::count(kernel.inner, variable) > 0;
    const auto mentions = [&](Dim formula) { return depends_on(formula, variable); };
    std::vector<bool> along(kernel.body.size());
    const auto changes = [&](int operand) -> bool { return along[operand]; };
    for (size_t i = 0; i < along.size(); ++i) {
      const Instr& instr = kernel.body[i];
      if (instr.kind == Kind::reduce && inner) continue;
      along[i] = (instr.kind == Kind::accumulator && !inner) || mentions(instr.expr) ||
                 std::ranges::any_of(instr.guards, mentions) ||
                 std::ranges::any_of(instr.operands, changes) ||
                 std::ranges::any_of(instr.positions, changes);
      if (along[i]) varies[i] = true;
    }
  }
  return varies;
}

std::vector<int> stages(const Kernel& kernel) {
  std::vector<int> result;
  for (const Instr& instr : kernel.body) {
    int stage = 0;
    for (const int operand : instr.operands) stage = std::max(stage, result[operand]);
    for (const int position : instr.positions) stage = std::max(stage, result[position]);
    result.push_back(stage + (instr.kind == Kind::reduce ? 1 : 0));
  }
  return result;
}

void map_formulas(Kernel& kernel, const std::function<Dim(Dim)>& change) {
  for (Instr& instr : kernel.body) {
    instr.expr = change(instr.expr);
    for (Dim& guard : instr.guards) guard = change(guard);
  }
}

Kernel simplify_domain(Kernel kernel) {
  return simplify_variables(simplify_variables(std::move(kernel), &Kernel::outer), &Kernel::inner);
}

Kernel with_converting_moves(Kernel kernel) {
  std::vector<Instr>& body = kernel.body;
  const auto is_map = [](const Instr& instr, ir::Fn fn) {
    return instr.kind == Kind::map && instr.fn == fn;
  };
  std::vector<bool> only_stored(body.size(), true);
  std::vector<bool> only_widened(body.size(), true);
  for (const Instr& reader : body) {
    for (const int operand : reader.operands) {
      if (reader.kind != Kind::store) only_stored[operand] = false;
      if (!is_map(reader, ir::Fn::cast) || reader.dtype != DType::float32)
        only_widened[operand] = false;
    }
  }
  for (size_t i = 0; i < body.size(); ++i) {
    Instr& instr = body[i];
    if (is_map(instr, ir::Fn::saturate) && only_stored[i]) {
      instr.fn = ir::Fn::cast;
      instr.dtype = DType::float32;
    } else if (instr.kind == Kind::load && only_widened[i] &&
               (instr.dtype == DType::int8 || instr.dtype == DType::uint8)) {
      instr.dtype = DType::float32;
    }
  }
  return kernel;
}

std::string to_string(const Kernel& kernel) {
  std::string text =
      fmt::format("for {} in {}", to_string(kernel.outer), to_string(extents(kernel.outer)));
  if (!kernel.inner.empty()) {
    text +=
        fmt::format(" over {} in {}", to_string(kernel.inner), to_string(extents(kernel.inner)));
  }
  for (size_t i = 0; i < kernel.body.size(); ++i) {
    text += fmt::format("\n  t{} = {}", i, instr_text(kernel.body[i]));
  }
  return text + "\n";
}

}  // namespace burnish::kernel
