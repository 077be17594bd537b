#include "kernel/work.h"

#include <algorithm>

namespace burnish::kernel {
namespace {

using Kind = Instr::Kind;

class Counter {
 public:
  Counter(const Problem& problem, const Sizes& sizes)
      : problem_(problem), sizes_(sizes), touched_(problem.slots.size()) {}

  Work count() {
    if (const Product* product = problem_.any_product()) add(*product);
    if (const AttentionProblem* attention = problem_.attention()) add(*attention);
    if (problem_.direct() != nullptr) std::ranges::fill(touched_, INFINITY);
    add(problem_.kernel);
    Work work{flops_};
    for (size_t slot = 0; slot < touched_.size(); ++slot) {
      const Slot& held = problem_.slots[slot];
      work.bytes +=
          std::min(touched_[slot], at(held.elements)) * static_cast<double>(size_of(held.dtype));
    }
    return work;
  }

 private:
  double at(Dim size) const { return static_cast<double>(evaluate(size, sizes_)); }

  void add(const Product& product) {
    const double batch = at(product.batch);
    const double weights =
        at(product.columns) * at(product.depth) * static_cast<double>(product.taps());
    flops_ += 2 * batch * at(product.rows()) * weights * (product.second_b ? 2 : 1);
    double pixels = at(product.images);
    for (const WindowAxis& axis : product.window)
      pixels *= std::min(at(axis.input), at(axis.output) * static_cast<double>(axis.size));
    touched_[product.a.slot] += batch * pixels * at(product.depth);
    touched_[product.b.slot] += batch * weights;
    if (product.second_b) touched_[product.second_b->slot] += batch * weights;
    if (product.packed && product.packed->table_slot >= 0)
      touched_[product.packed->table_slot] = INFINITY;
  }

  void add(const AttentionProblem& attention) {
    const double queries = at(attention.batch) * at(attention.heads) * at(attention.queries);
    const double keys = at(attention.batch) * at(attention.key_heads) * at(attention.keys);
    const auto width = static_cast<double>(attention.width);
    const auto value_width = static_cast<double>(attention.value_width);
    flops_ += 2 * queries * at(attention.keys) * (width + value_width);
    touched_[attention.q.slot] += queries * width;
    touched_[attention.k.slot] += keys * width;
    touched_[attention.v.slot] += keys * value_width;
    touched_[attention.result.slot] += queries * value_width;
    if (attention.bias) touched_[attention.bias->slot] += queries * at(attention.keys);
  }

  void add(const Kernel& kernel) {
    // For each instruction, the number of different values that it takes.
    std::vector<double> values(kernel.body.size(), 1);
    for (const Dims* variables : {&kernel.outer, &kernel.inner}) {
      for (const Dim variable : *variables) {
        const std::vector<bool> varies = varies_with(kernel, {variable});
        for (size_t i = 0; i < values.size(); ++i)
          values[i] *= varies[i] ? at(variable.extent()) : 1;
      }
    }
    for (size_t i = 0; i < values.size(); ++i) {
      const Instr& instr = kernel.body[i];
      if (instr.slot >= 0) touched_[instr.slot] += values[i];
      if (instr.kind == Kind::map && instr.fn != ir::Fn::cast) flops_ += values[i];
      if (instr.kind == Kind::reduce) flops_ += values[instr.operands[0]];
    }
  }

  const Problem& problem_;
  const Sizes& sizes_;
  std::vector<double> touched_;
  double flops_ = 0;
};

}  // namespace

Work work_of(const Problem& problem, const Sizes& sizes) { return Counter(problem, sizes).count(); }

}  // namespace burnish::kernel
