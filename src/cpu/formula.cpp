#include "cpu/formula.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/fail.h"

namespace burnish::cpu {
namespace {

constexpr int kStackSize = 128;
constexpr int64_t kChunk = 64;

using Chunk = std::array<int64_t, kChunk>;

bool is_size(const Atom* atom) {
  if (atom->is_variable()) return atom->kind == Atom::Kind::symbol;
  return cpu::is_size(atom->left) && cpu::is_size(atom->right);
}

bool is_size(const Term& term) {
  return std::ranges::all_of(term.factors, [](const Atom* atom) { return is_size(atom); });
}

Dim size_part(Dim dim) {
  std::vector<Term> terms = dim.terms();
  std::erase_if(terms, [](const Term& term) { return !is_size(term); });
  return Dim::from_terms(std::move(terms), dim.constant_term());
}

/// left = apply(kind, left, right) at each point.
void apply_along(Atom::Kind kind, Chunk& left, const Chunk& right, int64_t count) {
  if (kind == Atom::Kind::min || kind == Atom::Kind::max) {
    for (int64_t i = 0; i < count; ++i)
      left[i] = kind == Atom::Kind::min ? std::min(left[i], right[i]) : std::max(left[i], right[i]);
    return;
  }
  // Neighbours mostly share a quotient, and testing the last one costs less than dividing.
  int64_t quotient = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i > 0 && right[i] != right[i - 1]) quotient = 0;
    int64_t rest = left[i] - quotient * right[i];
    if (rest < 0 || rest >= right[i]) {
      quotient = apply(Atom::Kind::divide, left[i], right[i]);
      rest = right[i] > 0 ? left[i] - quotient * right[i] : 0;
    }
    left[i] = kind == Atom::Kind::divide ? quotient : rest;
  }
}

}  // namespace

int cell_of(Dim variable, Dims& variables) {
  const auto cell = static_cast<int>(std::ranges::find(variables, variable) - variables.begin());
  if (cell == std::ssize(variables)) variables.push_back(variable);
  return cell;
}

bool is_size(Dim dim) {
  return std::ranges::all_of(dim.terms(), [](const Term& term) { return is_size(term); });
}

std::vector<int64_t> size_cells(const Dims& variables, const Sizes& sizes) {
  std::vector<int64_t> cells;
  for (const Dim variable : variables)
    cells.push_back(is_size(variable) ? evaluate(variable, sizes) : 0);
  return cells;
}

Formula::Formula(Dim dim, Dims& variables) {
  const Dim size = size_part(dim);
  first_ = scaled(Code::Kind::push_constant, size, variables);
  add_terms(dim - size, variables, 0);
}

Formula::Code Formula::scaled(Code::Kind kind, Dim amount, Dims& variables) {
  if (amount.is_constant()) return {.kind = kind, .amount = amount.value()};
  return {.kind = kind, .amount_cell = cell_of(amount, variables)};
}

void Formula::add_terms(Dim dim, Dims& variables, int height) {
  // Terms that differ only in their sizes are one product, whose amount is a size.
  std::vector<std::pair<std::vector<const Atom*>, Dim>> products;
  for (const Term& term : dim.terms()) {
    Term amount{term.coefficient, {}};
    std::vector<const Atom*> factors;
    for (const Atom* atom : term.factors)
      (is_size(atom) ? amount.factors : factors).push_back(atom);
    auto product = std::ranges::find_if(products, [&](auto& one) { return one.first == factors; });
    if (product == products.end()) product = products.emplace(product, std::move(factors), 0);
    product->second = product->second + (amount.factors.empty() ? Dim(amount.coefficient)
                                                                : Dim::from_terms({amount}, 0));
  }
  for (const auto& [factors, amount] : products) {
    if (factors.size() == 1 && factors[0]->is_variable()) {
      code_.push_back(scaled(Code::Kind::add_cell, amount, variables));
      code_.back().cell = cell_of(Dim::from_atom(factors[0]), variables);
      continue;
    }
    push(*factors[0], variables, height + 1);
    for (size_t i = 1; i < factors.size(); ++i) {
      push(*factors[i], variables, height + 2);
      code_.push_back({.kind = Code::Kind::multiply});
    }
    code_.push_back(scaled(Code::Kind::add, amount, variables));
  }
}

void Formula::push(Dim dim, Dims& variables, int height) {
  const Dim size = size_part(dim);
  code_.push_back(scaled(Code::Kind::push_constant, size, variables));
  add_terms(dim - size, variables, height);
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
  int64_t top = first_.amount_in(cells);
  for (const Code& code : code_) {
    switch (code.kind) {
      case Code::Kind::push_constant:
        stack[height++] = top;
        top = code.amount_in(cells);
        break;
      case Code::Kind::push_cell:
        stack[height++] = top;
        top = cells[code.cell];
        break;
      case Code::Kind::add_cell:
        top += code.amount_in(cells) * cells[code.cell];
        break;
      case Code::Kind::add:
        top = stack[--height] + code.amount_in(cells) * top;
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

void Formula::operator()(const int64_t* cells, const Line& line, int64_t* values) const {
  std::array<Chunk, kStackSize + 1> stack;
  for (int64_t first = 0; first < line.count; first += kChunk) {
    const int64_t count = std::min(kChunk, line.count - first);
    Chunk* top = stack.data();
    const auto add_cell = [&](int cell, int64_t amount) {
      Chunk& sums = *top;
      if (const int64_t* series = line.series[cell]) {
        for (int64_t i = 0; i < count; ++i) sums[i] += amount * series[first + i];
        return;
      }
      const int64_t step = cell == line.counter ? amount : 0;
      const int64_t start = amount * cells[cell] + first * step;
      for (int64_t i = 0; i < count; ++i) sums[i] += start + i * step;
    };
    std::fill_n(top->begin(), count, first_.amount_in(cells));
    for (const Code& code : code_) {
      const int64_t amount = code.amount_in(cells);
      switch (code.kind) {
        case Code::Kind::push_constant:
          std::fill_n((++top)->begin(), count, amount);
          break;
        case Code::Kind::push_cell:
          std::fill_n((++top)->begin(), count, 0);
          add_cell(code.cell, 1);
          break;
        case Code::Kind::add_cell:
          add_cell(code.cell, amount);
          break;
        case Code::Kind::add:
          --top;
          for (int64_t i = 0; i < count; ++i) top[0][i] += amount * top[1][i];
          break;
        case Code::Kind::multiply:
          --top;
          for (int64_t i = 0; i < count; ++i) top[0][i] *= top[1][i];
          break;
        case Code::Kind::compound:
          --top;
          apply_along(code.compound, top[0], top[1], count);
          break;
      }
    }
    std::copy_n(top->begin(), count, values + first);
  }
}

}  // namespace burnish::cpu
