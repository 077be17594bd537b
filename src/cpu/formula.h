// Dim formulas as flat integer programs, which inner loops can afford to evaluate.
#pragma once

#include <cstdint>
#include <vector>

#include "core/dim.h"

namespace burnish::cpu {

/// The position of `variable` in `variables`, to which it is added if it is new.
int cell_of(Dim variable, Dims& variables);

/// Whether it holds no index variable, and so has one value throughout a run.
bool is_size(Dim dim);

/// The cells before any index is set: the value of each size, and 0 for the rest.
std::vector<int64_t> size_cells(const Dims& variables, const Sizes& sizes);

/// A line of points, and the cells that change along it.
struct Line {
  int64_t count = 0;
  /// The cell that grows by 1 from each point to the next.
  int counter = 0;
  /// By cell: its value at each point, or null if it does not change.
  const int64_t* const* series = nullptr;
};

class Formula {
 public:
  Formula() = default;
  /// Adds the variables of `dim` to `variables`. Each part that is a size becomes one variable, so
  /// that it is computed once for a shape.
  Formula(Dim dim, Dims& variables);

  /// `cells` holds the value of each of the variables.
  int64_t operator()(const int64_t* cells) const;
  /// The value at each point of a line, whose first point `cells` describes.
  void operator()(const int64_t* cells, const Line& line, int64_t* values) const;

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
    /// A size's cell that stands for `amount`, or -1.
    int amount_cell = -1;

    int64_t amount_in(const int64_t* cells) const {
      return amount_cell < 0 ? amount : cells[amount_cell];
    }
  };

  /// `dim` has no terms that are sizes.
  void add_terms(Dim dim, Dims& variables, int height);
  static Code scaled(Code::Kind kind, Dim amount, Dims& variables);
  void push(Dim dim, Dims& variables, int height);
  void push(const Atom& atom, Dims& variables, int height);

  /// Holds the part that is a size, with which the machine starts.
  Code first_;
  std::vector<Code> code_;
};

}  // namespace burnish::cpu
