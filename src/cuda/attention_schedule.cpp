// Block shapes for the attention kernels, and the struct that specializes them.
#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/printer.h"
#include "cuda/schedules.h"

namespace burnish::cuda {
namespace {

using kernel::AttentionProblem;
using kernel::Problem;

struct Blocking {
  int warps = 4;
  int key_tile = 0;  // 0 for the kernel without tensor cores.

  int warp_queries = 16;

  int queries() const { return warps * warp_queries; }
  Dim blocks(const AttentionProblem& a) const {
    return a.batch * a.heads * ceil_div(a.queries, Dim(queries()));
  }

  int shared_bytes(const AttentionProblem& a) const {
    if (key_tile == 0) return 0;
    const auto pitch = [](int64_t width) { return static_cast<int>(round_up(width, 16) * 2 + 16); };
    const int stages = a.keys.range().high <= key_tile ? 1 : 2;
    return queries() * pitch(std::max(a.width, a.value_width)) +
           stages * key_tile * (pitch(a.width) + pitch(a.value_width));
  }
};

bool has_vector_loads(const AttentionProblem& a) {
  const auto aligned = [&](const kernel::Operand& operand) {
    return is_aligned(operand, a.dtype) && std::ranges::count(operand.strides, 1) == 0;
  };
  const auto run = static_cast<int64_t>(16 / size_of(a.dtype));
  return a.width % run == 0 && a.value_width % run == 0 &&
         std::ranges::all_of(std::array{a.q, a.k, a.v, a.result}, aligned);
}

KernelSource write(const Problem& problem, const Blocking& blocking) {
  const AttentionProblem& a = *problem.attention();
  const FormulaPrinter f(problem);
  std::string text = fmt::format(
      "struct Problem {{\nusing Element = {};\nusing Bias = {};\nusing Index = ::Index;\n"
      "static constexpr int kThreads = {}, kKeyTile = {}, kWarpQueries = {}, kWidth = {}, "
      "kValueWidth = {};\n"
      "static constexpr bool kHasBias = {}, kZeroMaskedRows = {}, kVectorLoads = {}, "
      "kWholeKeyTiles = {};\n"
      "static INLINE float scale() {{ return {}; }}\n",
      short_name(a.dtype), short_name(a.bias ? problem.slots[a.bias->slot].dtype : a.dtype),
      32 * blocking.warps, blocking.key_tile, blocking.warp_queries, a.width, a.value_width,
      a.bias.has_value(), a.zero_masked_rows, has_vector_loads(a),
      provably_multiple(a.keys, std::max(blocking.key_tile, 32)),
      literal(DType::float32, {.real = a.scale}));
  for (const auto& [name, size] : {std::pair{"heads", a.heads},
                                   {"key_heads", a.key_heads},
                                   {"queries", a.queries},
                                   {"keys", a.keys}}) {
    text +=
        fmt::format("static INLINE Index {}(const Params& p) {{ return {}; }}\n", name, f(size));
  }
  const auto add_view = [&](const char* name, const char* type, const kernel::Operand& operand) {
    text += fmt::format("static INLINE HeadView<{}, Index> {}(const Params& p) {{ return {{{} + {}",
                        type, name, f.pointer(operand.slot), f(operand.offset));
    for (const Dim stride : operand.strides) text += ", " + f(stride);
    text += "}; }\n";
  };
  for (const auto& [name, operand] :
       {std::pair{"q", a.q}, {"k", a.k}, {"v", a.v}, {"result", a.result}})
    add_view(name, "Element", operand);
  if (a.bias) add_view("bias", "Bias", *a.bias);

  KernelSource source = f.kernel(
      blocking.key_tile == 0 ? "attention_rows.cuh" : "attention_tiles.cuh", text + "};\n",
      fmt::format("__launch_bounds__({})", 32 * blocking.warps), "attention<Problem>(p);\n");
  source.blocks = blocking.blocks(a);
  source.threads = 32 * blocking.warps;
  source.shared_bytes = blocking.shared_bytes(a);
  return source;
}

double estimate(const AttentionProblem& a, const Blocking& b, const Hardware& hardware,
                const Sizes& sizes) {
  const double waves =
      std::ceil(static_cast<double>(evaluate(b.blocks(a), sizes)) / hardware.multiprocessors);
  if (b.key_tile == 0) return std::max(waves, 4.0) * (b.warp_queries + 8);
  const auto tiles = static_cast<double>(ceil_div(evaluate(a.keys, sizes), b.key_tile));
  return tiles * (waves * b.key_tile * (std::max(b.warps, 4) + 2) + 100);
}

}  // namespace

std::vector<Schedule> attention_schedules(const Problem& problem, const Hardware& hardware) {
  const AttentionProblem& a = *problem.attention();
  std::vector<Schedule> schedules;
  const auto add = [&](const char* family, const Blocking& blocking) {
    schedules.push_back(
        {fmt::format("{}:{}x{}", family, blocking.queries(), std::max(blocking.key_tile, 32)),
         [&a, blocking, hardware](const Sizes& sizes) {
           return estimate(a, blocking, hardware, sizes);
         },
         [&problem, blocking] { return write(problem, blocking); }});
  };
  const bool tensor_cores = hardware.capability >= 80 && is_half(a.dtype) && has_vector_loads(a);
  for (const int warps : {4, 8, 2, 1}) {
    for (const int key_tile : {64, 32, 128}) {
      const Blocking blocking{warps, key_tile};
      // The scores and the sums must both fit in registers.
      if (tensor_cores && key_tile + a.value_width <= 288 &&
          blocking.shared_bytes(a) <= hardware.shared_bytes) {
        add("mma", blocking);
      }
    }
  }
  if (!schedules.empty()) return schedules;
  for (const int warp_queries : {1, 2, 4, 8}) add("fma", {.warp_queries = warp_queries});
  return schedules;
}

}  // namespace burnish::cuda
