#include "cpu/bytecode.h"

#include <algorithm>
#include <utility>

namespace burnish::cpu {
namespace {

using kernel::Instr;
using Kind = Instr::Kind;

bool depends_on_any(Dim dim, const Dims& variables) {
  return std::ranges::any_of(variables, [&](Dim variable) { return depends_on(dim, variable); });
}

class Compiler {
 public:
  Compiler(const kernel::Problem& problem, const BlockAxes& axes, const Simd& simd)
      : slots_(problem.slots),
        kernel_(kernel::with_converting_moves(problem.kernel)),
        body_(kernel_.body) {
    code_.simd = &simd;
    code_.axes = axes;
    code_.variables = kernel_.outer;
    for (const Dim axis : {axes.row, axes.column}) {
      if (std::ranges::count(kernel_.inner, axis) == 0) cell_of(axis, code_.variables);
    }
    code_.outer_count = static_cast<int>(code_.variables.size());
    code_.inner_count = static_cast<int>(kernel_.inner.size());
    for (const Dim variable : kernel_.inner) cell_of(variable, code_.variables);
    code_.row_cell = cell_of(axes.row, code_.variables);
    code_.column_cell = cell_of(axes.column, code_.variables);
  }

  Bytecode run() && {
    const std::vector<bool> by_row = kernel::varies_with(kernel_, {code_.axes.row});
    const std::vector<bool> by_column = kernel::varies_with(kernel_, {code_.axes.column});
    for (size_t i = 0; i < body_.size(); ++i) {
      code_.operations.push_back(translate({body_[i], by_row[i], by_column[i]}));
    }
    schedule();
    return std::move(code_);
  }

 private:
  Formula formula(Dim dim) { return {dim, code_.variables}; }

  Index index(Dim dim, const Instr& instr) {
    Dims row_positions;
    Dims column_positions;
    for (const int position : instr.positions) {
      if (code_.operations[position].by_row) row_positions.push_back(body_[position].expr);
      if (code_.operations[position].by_column) column_positions.push_back(body_[position].expr);
    }
    const auto by_row = [&](Dim part) {
      return depends_on(part, code_.axes.row) || depends_on_any(part, row_positions);
    };
    Dim across = 0;
    for (const Term& term : dim.terms()) {
      const Dim part = Dim::from_terms({term}, 0);
      if (depends_on(part, code_.axes.column) || depends_on_any(part, column_positions)) {
        across = across + part;
      }
    }
    const Dim start = dim - across;
    Index result{
        .start = formula(start), .across = formula(across), .across_by_row = by_row(across)};
    if (const auto step = slope(start, code_.axes.row);
        step && !depends_on_any(start, row_positions)) {
      result.row_step = formula(*step);
    }
    if (const auto step = slope(across, code_.axes.column);
        step && !result.across_by_row && !depends_on_any(across, column_positions)) {
      result.column_step = formula(*step);
    }
    return result;
  }

  Simd::Map vector_form(const Instr& instr) const {
    using enum ir::Fn;
    const ir::Fn fn = instr.kind == Kind::reduce ? ir::combiner(instr.reduction) : instr.fn;
    const DType from = body_[instr.operands.back()].dtype;
    if (!held_as_float(from) || !held_as_float(instr.dtype)) return nullptr;
    if (const Instr& last = body_[instr.operands.back()];
        fn == pow && last.kind == Kind::constant && last.value.real == 3) {
      return code_.simd->cube;
    }
    // Arithmetic on booleans, and a cast to them, would leave values other than 0 and 1.
    const bool keeps_booleans =
        ir::info(fn).gives_boolean || fn == select || fn == min || fn == max;
    return instr.dtype != DType::boolean || keeps_booleans ? code_.simd->find_map(fn) : nullptr;
  }

  Operation translate(Operation operation) {
    const Instr& instr = operation.instr;
    if (instr.kind == Kind::constant) {
      operation.constant = static_cast<float>(
          is_float(instr.dtype) ? instr.value.real : static_cast<double>(instr.value.integer));
    } else if (instr.kind == Kind::position) {
      operation.cell = cell_of(instr.expr, code_.variables);
      operation.extent = formula(instr.expr.extent());
    } else if (instr.kind == Kind::map || instr.kind == Kind::reduce) {
      operation.map = vector_form(instr);
    } else if (instr.kind != Kind::accumulator) {
      if (instr.kind == Kind::load || instr.kind == Kind::store)
        operation.stored = slots_[instr.slot].dtype;
      operation.index = index(instr.expr, instr);
      operation.has_runs = operation.index.column_step.has_value();
      for (const Dim guard : instr.guards) {
        operation.guards.push_back(index(guard, instr));
        operation.has_runs &= operation.guards.back().column_step.has_value();
      }
      if (instr.kind == Kind::store) offer_memory(operation);
    }
    return operation;
  }

  void offer_memory(const Operation& store) {
    const int id = static_cast<int>(code_.operations.size());
    const int value = store.instr.operands[0];
    Operation& producer = code_.operations[value];
    if (producer.instr.kind == Kind::map && producer.map != nullptr &&
        store.stored == DType::float32 && store.index.is_affine() &&
        store.instr.positions.empty() && slope(store.instr.expr, code_.axes.column) == Dim(1) &&
        producer.by_column && producer.by_row == store.by_row &&
        repeated_[value] == repeated_[id] && stages_[value] == stages_[id] &&
        !feeds_reduction(value)) {
      producer.direct_store = id;
    }
  }

  /// Such a value is computed more than once.
  bool feeds_reduction(int value) const {
    return repeated_[value] &&
           inner_work([&](int i) { return body_[i].kind == Kind::reduce; })[value];
  }

  std::vector<int> inputs_of(int id) const {
    std::vector<int> inputs = body_[id].operands;
    inputs.insert(inputs.end(), body_[id].positions.begin(), body_[id].positions.end());
    return inputs;
  }

  /// The goals, and all that they need which changes over the inner domain.
  template <class IsGoal>
  std::vector<bool> inner_work(const IsGoal& is_goal) const {
    std::vector<bool> needed(body_.size());
    for (int id = static_cast<int>(body_.size()) - 1; id >= 0; --id) {
      if (!needed[id] && !is_goal(id)) continue;
      needed[id] = true;
      for (const int input : inputs_of(id)) needed[input] = needed[input] || repeated_[input];
    }
    return needed;
  }

  /// A value that changes over the inner domain is computed anew by each stage that reads it.
  void schedule() {
    const int last = stages_.empty() ? 0 : std::ranges::max(stages_);
    for (int stage = 0; stage <= last; ++stage) {
      const auto reduces = [&](int i) { return body_[i].kind == Kind::reduce; };
      add_phase(true, inner_work([&](int i) { return reduces(i) && stages_[i] == stage; }));
      std::vector<bool> once(body_.size());
      for (int i = 0; i < std::ssize(body_); ++i)
        once[i] = !repeated_[i] && !reduces(i) && stages_[i] == stage;
      add_phase(false, once);
    }
    add_phase(true,
              inner_work([&](int i) { return body_[i].kind == Kind::store && repeated_[i]; }));
  }

  void add_phase(bool loops, const std::vector<bool>& members) {
    // A register is free after its last reader, unless later phases or rounds need its value.
    const auto transient = [&](int id) { return loops ? repeated_[id] : has_one_phase(); };
    std::vector<int> last_reader(body_.size(), -1);
    for (int id = 0; id < std::ssize(body_); ++id) {
      if (!members[id]) continue;
      for (const int input : inputs_of(id)) last_reader[input] = id;
    }
    Phase phase{loops, {}};
    std::vector<int> held(body_.size(), -1);
    std::vector<int> spare;
    for (int id = 0; id < std::ssize(body_); ++id) {
      if (!members[id]) continue;
      const auto release = [&](bool in_place_only) {
        for (const int input : inputs_of(id)) {
          if (held[input] >= 0 && last_reader[input] == id && transient(input) &&
              (!in_place_only || can_overwrite(id, input))) {
            spare.push_back(std::exchange(held[input], -1));
          }
        }
      };
      release(true);
      const Kind kind = body_[id].kind;
      if (kind != Kind::constant && kind != Kind::accumulator && kind != Kind::store) {
        if (spare.empty() || kind == Kind::reduce) spare.push_back(code_.registers++);
        held[id] = spare.back();
        spare.pop_back();
      }
      phase.actions.push_back({id, std::max(held[id], 0)});
      release(false);
    }
    if (!phase.actions.empty()) code_.phases.push_back(std::move(phase));
  }

  bool has_one_phase() const {
    return kernel_.inner.empty() &&
           std::ranges::all_of(stages_, [](int stage) { return stage == 0; });
  }

  bool can_overwrite(int id, int input) const {
    const Operation& result = code_.operations[id];
    const Operation& operand = code_.operations[input];
    return result.instr.kind == Kind::map && result.map != nullptr &&
           result.by_row == operand.by_row && result.by_column == operand.by_column;
  }

  const std::vector<kernel::Slot>& slots_;
  const kernel::Kernel kernel_;
  const std::vector<Instr>& body_;
  std::vector<bool> repeated_ = kernel::varies_with(kernel_, kernel_.inner);
  std::vector<int> stages_ = kernel::stages(kernel_);
  Bytecode code_;
};

}  // namespace

std::vector<int64_t> Bytecode::first_cells(const Sizes& sizes) const {
  return size_cells(variables, sizes);
}

Bytecode compile(const kernel::Problem& problem, const BlockAxes& axes, const Simd& simd) {
  return Compiler(problem, axes, simd).run();
}

}  // namespace burnish::cpu
