#include "cpu/formula.h"

#include <algorithm>
#include <array>

#include "core/fail.h"

namespace burnish::cpu {
namespace {

constexpr int kStackSize = 128;

}  // namespace

int cell_of(Dim variable, Dims& variables) {
  const auto cell = static_cast<int>(std::ranges::find(variables, variable) - variables.begin());
  if (cell == std::ssize(variables)) variables.push_back(variable);
  return cell;
}

Formula::Formula(Dim dim, Dims& variables) : constant_(dim.constant_term()) {
  add_terms(dim, variables, 0);
}

void Formula::add_terms(Dim dim, Dims& variables, int height) {
  for (const Term& term : dim.terms()) {
    if (term.factors.size() == 1 && term.factors[0]->is_variable()) {
      code_.push_back({.kind = Code::Kind::add_cell,
                       .cell = cell_of(Dim::from_atom(term.factors[0]), variables),
                       .amount = term.coefficient});
      continue;
    }
    push(*term.factors[0], variables, height + 1);
    for (size_t i = 1; i < term.factors.size(); ++i) {
      push(*term.factors[i], variables, height + 2);
      code_.push_back({.kind = Code::Kind::multiply});
    }
    code_.push_back({.kind = Code::Kind::add, .amount = term.coefficient});
  }
}

void Formula::push(Dim dim, Dims& variables, int height) {
  code_.push_back({.kind = Code::Kind::push_constant, .amount = dim.constant_term()});
  add_terms(dim, variables, height);
}

void Formula::push(const Atom& atom, Dims& variables, int height) {
  if (height >= kStackSize) {
    fail<UnsupportedError>("an index formula is too deep; fix the input shapes with --shape");
  }
  if (atom.is_variable()) {
    code_.push_back(
        {.kind = Code::Kind::push_cell, .cell = cell_of(Dim::from_atom(&atom), variables)});
    return;
  }
  push(atom.left, variables, height);
  push(atom.right, variables, height + 1);
  code_.push_back({.kind = Code::Kind::compound, .compound = atom.kind});
}

int64_t Formula::operator()(const int64_t* cells) const {
  std::array<int64_t, kStackSize> stack;
  int height = 0;
  int64_t top = constant_;
  for (const Code& code : code_) {
    switch (code.kind) {
      case Code::Kind::push_constant:
        stack[height++] = top;
        top = code.amount;
        break;
      case Code::Kind::push_cell:
        stack[height++] = top;
        top = cells[code.cell];
        break;
      case Code::Kind::add_cell:
        top += code.amount * cells[code.cell];
        break;
      case Code::Kind::add:
        top = stack[--height] + code.amount * top;
        break;
      case Code::Kind::multiply:
        top *= stack[--height];
        break;
      case Code::Kind::compound:
        top = apply(code.compound, stack[--height], top);
        break;
    }
  }
  return top;
}

}  // namespace burnish::cpu
