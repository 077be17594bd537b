#include "cpu/epilogue.h"

#include <algorithm>
#include <cmath>

#include "core/narrow.h"

namespace burnish::cpu {
namespace {

using kernel::Instr;
using Kind = Instr::Kind;

/// An epilogue's outer variables.
enum : std::uint8_t { kBatchCell, kRowCell, kColumnCell };

kernel::Kernel with_joined_groups(kernel::Kernel kernel) {
  const Dim group = kernel.outer[kBatchCell];
  const Dim column = kernel.outer[kColumnCell];
  const Dim width = column.extent();
  const Dim channel = Dim::index("channel", group.extent() * width);
  kernel::map_formulas(kernel, [&](Dim formula) {
    return recombine(
        substitute(substitute(formula, group, channel / width), column, channel % width));
  });
  kernel.outer[kBatchCell] = Dim::index("all_groups", 1);
  kernel.outer[kColumnCell] = channel;
  return kernel;
}

/// The one instruction that reads `value`, and does so once, or -1.
int only_reader(const std::vector<Instr>& body, int value) {
  int reader = -1;
  int64_t reads = 0;
  for (int id = 0; id < std::ssize(body); ++id) {
    const int64_t count = std::ranges::count(body[id].operands, value);
    reads += count;
    if (count > 0) reader = id;
  }
  return reads == 1 ? reader : -1;
}

/// A value as x^power · (gain · fn(slope · x) + shift), where x is the accumulator.
struct Form {
  int power = 0;
  double gain = 0;
  double shift = 0;
  ir::Fn fn = ir::Fn::cast;
  double slope = 0;
};

std::optional<Form> form_of(const Instr& instr, const std::vector<std::optional<Form>>& forms) {
  using enum ir::Fn;
  if (instr.kind == Kind::accumulator) return Form{.power = 1, .shift = 1};
  if (compute_type(instr.dtype) != DType::float32) return std::nullopt;
  if (instr.kind == Kind::constant) return Form{.shift = instr.value.real};
  if (instr.kind != Kind::map) return std::nullopt;
  const std::optional<Form> first = forms[instr.operands.front()];
  const std::optional<Form> last = forms[instr.operands.back()];
  if (!first || !last) return std::nullopt;
  // The second has no function in it, if either has none.
  const auto [a, b] = last->gain == 0 ? std::pair(*first, *last) : std::pair(*last, *first);
  if (b.gain != 0) return std::nullopt;
  if ((instr.fn == erf || instr.fn == sigmoid) && a.power == 1)
    return Form{0, 1, 0, instr.fn, a.shift};
  if (instr.fn == mul)
    return Form{a.power + b.power, a.gain * b.shift, a.shift * b.shift, a.fn, a.slope};
  if (instr.fn == add && a.power == b.power)
    return Form{a.power, a.gain, a.shift + b.shift, a.fn, a.slope};
  return std::nullopt;
}

Activation activation_of(const Form& form) {
  const auto is = [&](ir::Fn fn, double gain, double shift, double slope) {
    constexpr double kRounding = 1e-7;
    return form.power == 1 && form.fn == fn && form.gain == gain && form.shift == shift &&
           std::abs(form.slope - slope) < kRounding;
  };
  if (is(ir::Fn::sigmoid, 1, 0, 1)) return Activation::silu;
  return is(ir::Fn::erf, 0.5, 0.5, std::sqrt(0.5)) ? Activation::gelu : Activation::none;
}

/// Puts constants in the place of what no store needs. Every instruction keeps its position.
void blank_unused(kernel::Kernel& kernel) {
  std::vector<bool> used(kernel.body.size());
  for (size_t id = used.size(); id-- > 0;) {
    Instr& instr = kernel.body[id];
    if (!used[id] && instr.kind != Kind::store) instr = {};
    for (const int operand : instr.operands) used[operand] = true;
    for (const int position : instr.positions) used[position] = true;
  }
}

/// If the accumulator goes through an activation and nowhere else, it takes that one's place.
Activation absorb_activation(kernel::Kernel& kernel, int& value) {
  std::vector<std::optional<Form>> forms;
  for (const Instr& instr : kernel.body) {
    const std::optional<Form>& form = forms.emplace_back(form_of(instr, forms));
    const Activation found = form ? activation_of(*form) : Activation::none;
    if (found == Activation::none) continue;
    kernel::Kernel shorter = kernel;
    shorter.body[forms.size() - 1] = kernel.body[value];
    blank_unused(shorter);
    if (std::ranges::count(shorter.body, Kind::accumulator, &Instr::kind) != 1) break;
    kernel = std::move(shorter);
    value = static_cast<int>(forms.size()) - 1;
    return found;
  }
  return Activation::none;
}

}  // namespace

Epilogue::Epilogue(const kernel::Problem& problem, bool joins_groups, const Simd& simd) {
  kernel::Problem rest = problem;
  if (joins_groups) rest.kernel = with_joined_groups(rest.kernel);
  std::vector<Instr>& body = rest.kernel.body;
  const Dims outer = rest.kernel.outer;
  const Dim columns = outer[kColumnCell].extent();
  if (columns.is_constant() && columns.value() % simd.lanes == 0 &&
      std::ranges::count(body, Kind::accumulator, &Instr::kind) == 1) {
    auto value =
        static_cast<int>(std::ranges::find(body, Kind::accumulator, &Instr::kind) - body.begin());
    int reader = only_reader(body, value);
    for (int next = kScale; reader >= 0 && absorb(rest, reader, value, next);
         reader = only_reader(body, value)) {
      body[reader] = body[value];
      value = reader;
    }
    blank_unused(rest.kernel);
    tail_.activation = absorb_activation(rest.kernel, value);
    reader = only_reader(body, value);
    DType stored = DType::float32;
    if (reader >= 0 && body[reader].kind == Kind::map && body[reader].fn == ir::Fn::saturate &&
        is_code(body[reader].dtype)) {
      stored = body[reader].dtype;
      reader = only_reader(body, reader);
    }
    if (reader >= 0 && body[reader].kind == Kind::store &&
        std::ranges::count(body, Kind::store, &Instr::kind) == 1) {
      places_[kTarget] = place_of(rest, reader, stored).value_or(Place<Dim>());
      tail_.codes_type = stored;
      // Saturating does a ReLU's work.
      if (is_direct() && stored == DType::uint8 && tail_.activation == Activation::none &&
          tail_.low <= 0 && tail_.high >= std::numeric_limits<std::uint8_t>::max())
        tail_.clamps = false;
    }
  }
  rest_ = compile(rest, {outer[kRowCell], outer[kColumnCell]}, simd);
}

std::optional<Epilogue::Place<Dim>> Epilogue::place_of(const kernel::Problem& problem, int id,
                                                       DType dtype) {
  const Instr& instr = problem.kernel.body[id];
  if ((instr.kind != Kind::load && instr.kind != Kind::store) || !instr.guards.empty() ||
      !instr.positions.empty() || problem.slots[instr.slot].dtype != dtype) {
    return std::nullopt;
  }
  Dim offset = instr.expr;
  Dims steps;
  for (const Dim variable : problem.kernel.outer) {
    const std::optional<Dim> step = slope(instr.expr, variable);
    if (!step || !is_size(*step)) return std::nullopt;
    steps.push_back(*step);
    offset = offset - *step * variable;
  }
  if (steps[kColumnCell] != 1 || !is_size(offset)) return std::nullopt;
  return Place<Dim>{instr.slot, offset, steps[kBatchCell], steps[kRowCell]};
}

bool Epilogue::absorb_addend(const kernel::Problem& problem, int addend) {
  if (const std::optional<Place<Dim>> floats = place_of(problem, addend)) {
    places_[kAddend] = *floats;
    return true;
  }
  const std::vector<Instr>& body = problem.kernel.body;
  const auto is = [&](int id, ir::Fn fn) {
    return body[id].kind == Kind::map && body[id].fn == fn;
  };
  if (!is(addend, ir::Fn::mul) || !is(body[addend].operands[0], ir::Fn::cast)) return false;
  const int load = body[body[addend].operands[0]].operands[0];
  const auto codes = place_of(problem, load, body[load].dtype);
  const auto scale = place_of(problem, body[addend].operands[1]);
  if (!is_code(body[load].dtype) || !codes || !scale || scale->row_stride != 0) return false;
  places_[kAddend] = *codes;
  places_[kAddendScale] = *scale;
  tail_.addend_type = body[load].dtype;
  return true;
}

bool Epilogue::absorb(const kernel::Problem& problem, int id, int value, int& next) {
  const std::vector<Instr>& body = problem.kernel.body;
  const Instr& instr = body[id];
  if (instr.kind != Kind::map || compute_type(instr.dtype) != DType::float32) return false;
  const int other =
      instr.operands.front() == value ? instr.operands.back() : instr.operands.front();
  const auto take = [&](Part part, bool fits) {
    if (!fits || next > part) return false;
    next = part + 1;
    return true;
  };
  if (instr.fn == ir::Fn::mul || instr.fn == ir::Fn::add) {
    const std::optional<Place<Dim>> place = place_of(problem, other);
    const Part part = instr.fn == ir::Fn::mul ? kScale : kBias;
    if (place && take(part, place->row_stride == 0)) {
      places_[part] = *place;
      return true;
    }
    return take(kAddend, part == kBias && next <= kAddend && absorb_addend(problem, other));
  }
  const bool is_relu = instr.fn == ir::Fn::relu;
  const auto bound = static_cast<float>(is_relu ? 0 : body[other].value.real);
  if (!is_relu && (body[other].kind != Kind::constant || std::isnan(bound))) return false;
  if (take(kLow, is_relu || instr.fn == ir::Fn::max)) {
    tail_.low = bound;
  } else if (take(kHigh, instr.fn == ir::Fn::min && bound >= tail_.low)) {
    tail_.high = bound;
  } else {
    return false;
  }
  tail_.clamps = true;
  return true;
}

Epilogue::Bound::Bound(const Epilogue& epilogue, const Sizes& sizes)
    : epilogue(&epilogue), cells(epilogue.rest_.first_cells(sizes)) {
  std::ranges::transform(epilogue.places_, places.begin(), [&](const Place<Dim>& place) {
    return Place<int64_t>{place.slot, evaluate(place.offset, sizes),
                          evaluate(place.batch_stride, sizes), evaluate(place.row_stride, sizes)};
  });
}

Finisher::Finisher(const Epilogue::Bound& bound, int64_t batch, std::span<void* const> slots,
                   std::byte* scratch)
    : rest_(bound.epilogue->rest_), tail_(bound.epilogue->tail_) {
  const auto address = [&](Epilogue::Part part, DType dtype = DType::float32) -> void* {
    const auto& place = bound.places[part];
    if (place.slot < 0) return nullptr;
    return static_cast<char*>(slots[place.slot]) +
           (place.offset + batch * place.batch_stride) * static_cast<int64_t>(size_of(dtype));
  };
  tail_.scale = static_cast<float*>(address(Epilogue::kScale));
  tail_.bias = static_cast<float*>(address(Epilogue::kBias));
  tail_.addend = address(Epilogue::kAddend, tail_.addend_type);
  tail_.addend_stride = bound.places[Epilogue::kAddend].row_stride;
  tail_.addend_scale = static_cast<float*>(address(Epilogue::kAddendScale));
  target_stride_ = tail_.codes_stride = bound.places[Epilogue::kTarget].row_stride;
  if (tail_.codes_type == DType::float32) {
    target_ = static_cast<float*>(address(Epilogue::kTarget));
  } else {
    tail_.codes = address(Epilogue::kTarget, tail_.codes_type);
  }
  if (bound.epilogue->is_direct()) return;
  machine_.emplace(rest_, bound.cells, slots, scratch).cell(kBatchCell) = batch;
}

void Finisher::complete(int64_t row, int64_t column, const Rows& block) {
  if (!machine_) return;
  for (int64_t left = 0; left < block.columns; left += kBlockPoints) {
    const int64_t columns = std::min(kBlockPoints, block.columns - left);
    const int64_t rows = kBlockPoints / columns;
    for (int64_t top = 0; top < block.rows; top += rows) {
      machine_->cell(kRowCell) = row + top;
      machine_->cell(kColumnCell) = column + left;
      machine_->shape() = {std::min(rows, block.rows - top), columns};
      machine_->set_accumulator({block.data + top * block.stride + left, block.stride, 1});
      for (const Phase& phase : rest_.phases) machine_->run(phase);
    }
  }
}

void Finisher::finish(int64_t row, int64_t column, const Rows& sums) {
  if (!machine_ || tail_.clamps || tail_.activation != Activation::none || tail_.scale != nullptr ||
      tail_.bias != nullptr || tail_.addend != nullptr) {
    rest_.simd->finish({sums.data, sums.stride, 1}, ending(row, column),
                       destination(row, column, sums));
  }
  complete(row, column, sums);
}

}  // namespace burnish::cpu
