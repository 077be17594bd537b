// The fused-kernel IR: a straight-line body over an iteration domain. It has no loops or threads.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/dim.h"
#include "ir/scalar_function.h"

namespace burnish::kernel {

/// One value of the body. A 16-bit float is held as a float32: only `cast` and `store` round it.
/// Integer results wrap to `dtype`.
struct Instr {
  enum class Kind : std::uint8_t {
    constant,     ///< `value`.
    index,        ///< The value of `expr`.
    position,     ///< Sets the index variable `expr` from operand 0: a negative value counts from
                  ///< the end of the variable's extent, and the result is clamped into it.
    accumulator,  ///< The float32 result of the step's Product at this point of the domain.
    load,         ///< slot[expr] where the guards hold. Elsewhere it is 0, and memory is not read.
    choose,       ///< Operand 0 where the guards hold, and else operand 1.
    map,          ///< `fn` of the operands.
    reduce,       ///< `reduction` (never a mean) of operand 0 over the whole inner domain.
    store,        ///< slot[expr] = operand 0.
  };

  Kind kind = Kind::constant;
  DType dtype = DType::float32;
  std::vector<int> operands;
  /// The `position` instructions whose variables occur in `expr` or `guards`.
  std::vector<int> positions;
  ir::Fn fn = ir::Fn::cast;
  ir::Reduction reduction = ir::Reduction::sum;
  Scalar value;
  int slot = -1;
  /// A formula over symbols, the domain's variables and positions. Offsets count elements.
  Dim expr;
  /// Each holds where it is at least 0.
  Dims guards;
};

/// The body runs at each point of `outer`. Within that, a value may vary over `inner`: such a value
/// is reduced, or stored at each inner point. Both lists hold index variables, fastest in memory
/// last.
struct Kernel {
  Dims outer;
  Dims inner;
  std::vector<Instr> body;
};

Dims extents(const Dims& variables);

/// For each instruction, whether its value changes along any of `variables`. The result of a
/// reduction does not change along inner ones, and an accumulator changes along every outer one.
std::vector<bool> varies_with(const Kernel& kernel, const Dims& variables);

/// For each instruction, the number of reductions that must end, one after another, before its
/// value is known. A `reduce` of stage s reads values of stages below s.
std::vector<int> stages(const Kernel& kernel);

/// Passes every `expr` and guard through `change`.
void map_formulas(Kernel& kernel, const std::function<Dim(Dim)>& change);

/// Drops variables that take one value, and joins neighbours that every formula reads as one.
Kernel simplify_domain(Kernel kernel);

/// The same kernel for a backend that converts codes as it moves them. A load of int8 or uint8 that
/// is only cast to float32 gives that, and a store of a float32 into codes saturates it. Every
/// instruction keeps its position.
Kernel with_converting_moves(Kernel kernel);

std::string to_string(const Kernel& kernel);

}  // namespace burnish::kernel
