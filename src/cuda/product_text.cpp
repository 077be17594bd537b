#include "cuda/product_text.h"

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/schedules.h"

namespace burnish::cuda {

using kernel::Problem;
using kernel::Product;

namespace {

bool sums_integers(DType operand) { return operand == DType::int8 || operand == DType::uint8; }

/// What follows the rows and columns in the name of a wgmma.
std::string depth_and_types(DType dtype) {
  if (sums_integers(dtype)) return dtype == DType::int8 ? "k32.s32.s8.s8" : "k32.s32.u8.s8";
  return fmt::format("k{0}.f32.{1}.{1}", 32 / size_of(dtype), element_type(dtype));
}

}  // namespace

std::vector<kernel::Operand> right_operands(const Product& p) {
  return p.second_b ? std::vector{p.b, *p.second_b} : std::vector{p.b};
}

bool has_vector_loads(const Product& p) {
  const Dims& b = p.b.strides;
  if (p.second_b && !is_aligned(*p.second_b, p.dtype)) return false;
  return provably_multiple(p.depth, static_cast<int64_t>(16 / size_of(p.dtype))) &&
         is_aligned(p.a, p.dtype) && is_aligned(p.b, p.dtype) && b[2] == 1 &&
         (p.taps() == 1 || b[3] == p.depth);
}

std::vector<int> activation_operands(const Problem& problem) {
  const Product& p = *problem.product();
  std::vector<int> slots{p.a.slot};
  for (const kernel::Operand& b : right_operands(p)) {
    if (problem.slots[b.slot].role != kernel::Role::weight) slots.push_back(b.slot);
  }
  return slots;
}

std::optional<Dim> matrix_row_stride(const Product& p) {
  if (p.window.empty()) return p.a.strides[1];
  Dim expected = p.a.strides.back();
  for (size_t i = p.window.size(); i-- > 0;) {
    const kernel::WindowAxis& axis = p.window[i];
    if (axis.size != 1 || axis.step != 1 || axis.before != 0 || axis.input != axis.output ||
        p.a.strides[3 + i] != expected)
      return std::nullopt;
    expected = expected * axis.input;
  }
  if (p.batch != 1 || (p.images != 1 && p.a.strides[1] != expected)) return std::nullopt;
  return p.a.strides.back();
}

std::string wgmma_function(const char* name, int64_t columns, DType dtype, WgmmaForm form) {
  const int64_t count = columns / 2;
  std::vector<std::string> registers;
  std::vector<std::string> sums;
  for (int64_t i = 0; i < count; ++i) {
    registers.push_back(fmt::format("%{}", i));
    sums.push_back(
        fmt::format("\"+{}\"(c[{}][{}])", sums_integers(dtype) ? 'r' : 'f', i / 4, i % 4));
  }
  const bool shared = form == WgmmaForm::shared;
  // Only floats can be negated, and only 16-bit ones transposed.
  const char* options = sums_integers(dtype) ? "" : is_half(dtype) ? ", 1, 1, 0, 0" : ", 1, 1";
  const std::string operands =
      shared ? fmt::format("%{}, %{}, adds{}", count + 2, count, options)
             : fmt::format("{{%{},%{},%{},%{}}}, %{}, adds, 1, 1, {:d}", count + 2, count + 3,
                           count + 4, count + 5, count, form == WgmmaForm::transposed_b);
  return fmt::format(
      "static INLINE void {0}({10} (&c)[{1}][4], {2}, u64 b, int adds = 1) {{\n"
      "asm volatile(\"{{ .reg .pred adds; setp.ne.b32 adds, %{9}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{3}{4} {{{5}}}, {6}; }}\" : {7} : "
      "\"l\"(b), \"r\"(adds), {8});\n}}\n",
      name, columns / 8, shared ? "u64 a" : "const u32 (&a)[4]", columns, depth_and_types(dtype),
      fmt::join(registers, ","), operands, fmt::join(sums, ","),
      shared ? R"("l"(a))" : R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))", count + 1,
      sums_integers(dtype) ? "i32" : "f32");
}

std::string wgmma_function(int columns, DType dtype) {
  return wgmma_function("wgmma", columns, dtype, WgmmaForm::shared);
}

std::string geometry_functions(const Product& p, const FormulaPrinter& f) {
  std::vector<std::string> axes;
  for (size_t i = 0; i < p.window.size(); ++i) {
    const kernel::WindowAxis& axis = p.window[i];
    const Dim last = (axis.output - 1) * axis.step + (axis.size - 1) * axis.dilation - axis.before;
    axes.push_back(fmt::format("{{{}, {}, {}, {}, {}, {}, {}, {}}}", f(axis.input), f(axis.output),
                               f(p.a.strides[3 + i]), f(axis.before), axis.size, axis.step,
                               axis.dilation,
                               axis.before != 0 || !provably_le(last + 1, axis.input)));
  }
  std::string text = "static INLINE Geometry<Index, kRank> geometry(const Params& p) {\nreturn {";
  for (const Dim number :
       {p.rows(), p.columns, p.depth, Dim(p.taps()), p.a.strides[0], p.a.strides[1], p.b.strides[0],
        p.b.strides[1], p.b.strides[2], p.b.strides[3]}) {
    text += f(number) + ", ";
  }
  text += fmt::format("{{{}}}}};\n}}\n", fmt::join(axes, ", "));
  text += fmt::format("static constexpr int kAccumulators = {};\n", right_operands(p).size());
  for (const auto& [name, operand] :
       {std::pair{"a", p.a}, {"b", p.b}, {"second_b", p.second_b.value_or(p.b)}}) {
    text += fmt::format(
        "static INLINE const Element* {}(const Params& p) {{ return "
        "static_cast<const Element*>(p.slot[{}]) + {}; }}\n",
        name, operand.slot, f(operand.offset));
  }
  return text;
}

std::string epilogue_functions(const Problem& problem, FormulaPrinter& formulas, int width) {
  const BodyPrinter body(problem, formulas, problem.kernel.outer.back(), width);
  const int store = static_cast<int>(problem.kernel.body.size()) - 1;
  const int result = problem.kernel.body[store].operands[0];
  const bool gated = problem.product() != nullptr && problem.product()->second_b;
  std::string values;
  std::string prefetches;
  for (int i = 0; i < store; ++i) {
    values += body.declare(i) + body.compute(i);
    if (body.is_weight_load(i)) prefetches += body.prefetch(i);
  }
  return fmt::format(
      "using Result = {1};\nusing Sum = {7};\n"
      "static INLINE void prefetch_weights({0}) {{\n{2}}}\n"
      "static INLINE void finish({0}, const Sum (&sums)[{6}kWidth], Result (&result)[kWidth]) "
      "{{\n{3}{4}}}\n"
      "static INLINE void store({0}, const Result (&result)[kWidth]) {{\n{5}}}\n",
      "const Params& p, Index batch, Index row, Index column",
      value_type(body.kernel().body[result].dtype), prefetches, values,
      body.for_lanes(fmt::format("result[lane] = {};\n", body.value(result))),
      body.store(store, "result"), gated ? "2 * " : "",
      problem.product() != nullptr && sums_integers(problem.product()->dtype) ? "i32" : "f32");
}

}  // namespace burnish::cuda
