// Dim formulas as flat integer programs, which inner loops can afford to evaluate.
#pragma once

#include <cstdint>
#include <vector>

#include "core/dim.h"

namespace burnish::cpu {

/// The position of `variable` in `variables`, to which it is added if it is new.
int cell_of(Dim variable, Dims& variables);

class Formula {
 public:
  Formula() = default;
  /// Adds the variables of `dim` to `variables`.
  Formula(Dim dim, Dims& variables);

  /// `cells` holds the value of each of the variables.
  int64_t operator()(const int64_t* cells) const;

 private:
  /// An instruction for a machine with a stack.
  struct Code {
    enum class Kind : std::uint8_t {
      push_constant,
      push_cell,
      add_cell,  ///< top += amount * cell.
      add,       ///< Pops x, then top += amount * x.
      multiply,
      compound,
    };
    Kind kind = Kind::push_constant;
    Atom::Kind compound = Atom::Kind::divide;
    int cell = 0;
    int64_t amount = 0;
  };

  void add_terms(Dim dim, Dims& variables, int height);
  void push(Dim dim, Dims& variables, int height);
  void push(const Atom& atom, Dims& variables, int height);

  int64_t constant_ = 0;
  std::vector<Code> code_;
};

}  // namespace burnish::cpu
