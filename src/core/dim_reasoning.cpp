// Proofs about Dims, and rewriting inside them.
#include <algorithm>

#include "core/dim.h"

namespace burnish {
namespace {

using Kind = Atom::Kind;

/// dim = slope * atom + rest, looking only at the top level.
struct Linear {
  Dim slope;
  Dim rest;
};

std::optional<Linear> isolate(Dim dim, const Atom* atom) {
  std::vector<Term> with;
  std::vector<Term> without;
  for (Term term : dim.terms()) {
    const size_t power = std::erase(term.factors, atom);
    if (power > 1) return std::nullopt;
    (power == 1 ? with : without).push_back(std::move(term));
  }
  return Linear{Dim::from_terms(std::move(with), 0),
                Dim::from_terms(std::move(without), dim.constant_term())};
}

/// Whether each term varies on its own, which makes the interval of the sum exact.
bool has_exact_range(Dim dim) {
  return std::ranges::all_of(dim.terms(), [](const Term& term) {
    const Atom* atom = term.factors.front();
    return term.factors.size() == 1 && atom->is_variable() && atom->left.is_constant();
  });
}

/// Replaces atoms by their bounds, outermost first, until intervals decide.
class Prover {
 public:
  bool nonnegative(Dim dim) {
    const Interval range = dim.range();
    if (range.low >= 0) return true;
    if (range.high < 0 || has_exact_range(dim) || --steps_ < 0) return false;
    const Atom* atom = outermost_atom(dim);
    if (atom == nullptr) return nonnegative_over_symbols(dim);
    const std::optional<Linear> linear = isolate(dim, atom);
    if (!linear) return false;
    if (nonnegative(linear->slope)) return holds_at_bound(*linear, *atom, true);
    return nonnegative(-linear->slope) && holds_at_bound(*linear, *atom, false);
  }

 private:
  static const Atom* outermost_atom(Dim dim) {
    const Atom* best = nullptr;
    for (const Term& term : dim.terms()) {
      for (const Atom* atom : term.factors) {
        if (atom->kind != Kind::symbol &&
            (best == nullptr || atom->key.size() > best->key.size())) {
          best = atom;
        }
      }
    }
    return best;
  }

  /// Counting each symbol from its least value cancels terms, as in b*n - n.
  static bool nonnegative_over_symbols(Dim dim) {
    const Dim shifted = substitute(dim, [](Dim symbol) {
      const Interval range = symbol.range();
      const int64_t width = range.high == kUnbounded ? kUnbounded : range.high - range.low;
      return Dim::symbol(symbol.key(), 0, width) + range.low;
    });
    return shifted.range().low >= 0;
  }

  bool holds_at_bound(const Linear& linear, const Atom& atom, bool lower) {
    const auto at = [&](Dim bound) { return nonnegative(linear.slope * bound + linear.rest); };
    switch (atom.kind) {
      case Kind::index:
        return at(lower ? Dim(0) : atom.left - 1);
      case Kind::modulo:
        return lower ? at(0) : at(atom.right - 1) || (nonnegative(atom.left) && at(atom.left));
      case Kind::divide: {
        // Multiplied through by the divisor. An integer above -1 is at least 0.
        const Dim numerator = lower ? atom.left - atom.right + 1 : atom.left;
        return (lower && atom.range.low >= 0 && at(atom.range.low)) ||
               nonnegative(linear.slope * numerator + (linear.rest + 1) * atom.right - 1);
      }
      default:
        return (atom.kind == Kind::max) == lower ? at(atom.left) || at(atom.right)
                                                 : at(atom.left) && at(atom.right);
    }
  }

  int steps_ = 48;
};

/// Rebuilds the polynomial with each atom passed through `change`.
template <class Change>
Dim map_atoms(Dim dim, const Change& change) {
  Dim sum = dim.constant_term();
  for (const Term& term : dim.terms()) {
    Dim value = term.coefficient;
    for (const Atom* atom : term.factors) value = value * change(atom);
    sum = sum + value;
  }
  return sum;
}

template <class Change>
Dim map_operands(const Atom* atom, const Change& change) {
  const Dim left = change(atom->left);
  const Dim right = change(atom->right);
  return left == atom->left && right == atom->right ? Dim::from_atom(atom)
                                                    : apply(atom->kind, left, right);
}

std::optional<Dim> recombine_once(Dim dim) {
  for (const Term& term : dim.terms()) {
    for (const Atom* atom : term.factors) {
      if (atom->kind != Kind::modulo) continue;
      const std::optional<Linear> linear = isolate(dim, atom);
      if (!linear) continue;
      const Dim quotient = atom->left / atom->right;
      const Dim expanded = linear->rest + linear->slope * (atom->left - atom->right * quotient);
      if (expanded.key().size() < dim.key().size()) return expanded;
    }
  }
  return std::nullopt;
}

}  // namespace

bool provably_le(Dim a, Dim b) {
  if (a.is_constant() && b.is_constant()) return a.value() <= b.value();
  return a == b || Prover().nonnegative(b - a);
}

Dim substitute(Dim dim, const std::function<Dim(Dim)>& replacement) {
  return map_atoms(dim, [&](const Atom* atom) {
    if (atom->is_variable()) return replacement(Dim::from_atom(atom));
    return map_operands(atom, [&](Dim operand) { return substitute(operand, replacement); });
  });
}

Dim substitute(Dim dim, Dim variable, Dim value) {
  if (!depends_on(dim, variable)) return dim;
  return substitute(dim, [&](Dim found) { return found == variable ? value : found; });
}

Dim recombine(Dim dim) {
  dim = map_atoms(dim, [](const Atom* atom) {
    return atom->is_variable() ? Dim::from_atom(atom) : map_operands(atom, recombine);
  });
  while (const std::optional<Dim> simpler = recombine_once(dim)) dim = *simpler;
  return dim;
}

void collect_variables(Dim dim, Dims& found) {
  for (const Term& term : dim.terms()) {
    for (const Atom* atom : term.factors) {
      if (!atom->is_variable()) {
        collect_variables(atom->left, found);
        collect_variables(atom->right, found);
      } else if (std::ranges::count(found, atom, &Dim::as_atom) == 0) {
        found.push_back(Dim::from_atom(atom));
      }
    }
  }
}

bool depends_on(Dim dim, Dim variable) {
  return std::ranges::any_of(dim.terms(), [&](const Term& term) {
    return std::ranges::any_of(term.factors, [&](const Atom* atom) {
      return atom->is_variable()
                 ? atom == variable.as_atom()
                 : depends_on(atom->left, variable) || depends_on(atom->right, variable);
    });
  });
}

std::optional<Dim> slope(Dim dim, Dim variable) {
  const std::optional<Linear> linear = isolate(dim, variable.as_atom());
  if (!linear || depends_on(linear->slope, variable) || depends_on(linear->rest, variable)) {
    return std::nullopt;
  }
  return linear->slope;
}

}  // namespace burnish
