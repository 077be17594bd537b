// Block shapes for the attention kernels, and the struct that specializes them.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/printer.h"
#include "cuda/schedules.h"

namespace burnish::cuda {
namespace {

using kernel::AttentionProblem;
using kernel::Problem;

/// Beyond this many, queries must share the keys that they load.
constexpr int64_t kFewQueries = 8;

/// Each has a file in kernels/.
enum class Family : std::uint8_t { tiles, rows, decode };

struct Blocking {
  Family family = Family::tiles;
  int warps = 4;
  int key_tile = 32;
  int warp_queries = 16;
  /// Blocks of one cluster that share the keys.
  int split = 1;

  int queries() const { return family == Family::decode ? 1 : warps * warp_queries; }
  Dim blocks(const AttentionProblem& a) const {
    return a.batch * a.heads * ceil_div(a.queries, Dim(queries())) * split;
  }

  std::string name() const {
    if (family == Family::decode) return fmt::format("decode:w{}s{}", warps, split);
    return fmt::format("{}:{}x{}", family == Family::tiles ? "mma" : "fma", queries(), key_tile);
  }

  int shared_bytes(const AttentionProblem& a) const {
    if (family == Family::rows) return 0;
    if (family == Family::decode) return warps * static_cast<int>(4 * (2 + a.value_width));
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

/// The lanes that share a row of keys or values when decoding.
int team_size(const AttentionProblem& a) {
  const size_t vectors = std::max(a.width, a.value_width) * size_of(a.dtype) / 16;
  return static_cast<int>(std::min<size_t>(std::bit_ceil(vectors), 32));
}

KernelSource write(const Problem& problem, const Blocking& blocking) {
  const AttentionProblem& a = *problem.attention();
  const FormulaPrinter f(problem);
  std::string text = fmt::format(
      "struct Problem {{\nusing Element = {};\nusing Bias = {};\nusing Index = ::Index;\n"
      "static constexpr int kThreads = {}, kKeyTile = {}, kWarpQueries = {}, kWidth = {}, "
      "kValueWidth = {}, kTeam = {}, kSplit = {};\n"
      "static constexpr bool kHasBias = {}, kHasCounts = {}, kZeroMaskedRows = {}, kVectorLoads = "
      "{}, "
      "kWholeKeyTiles = {};\n"
      "static INLINE float scale() {{ return {}; }}\n",
      short_name(a.dtype), short_name(a.bias ? problem.slots[a.bias->slot].dtype : a.dtype),
      32 * blocking.warps, blocking.key_tile, blocking.warp_queries, a.width, a.value_width,
      team_size(a), blocking.split, a.bias.has_value(), a.key_counts.has_value(),
      a.zero_masked_rows, has_vector_loads(a),
      !a.key_counts && blocking.family != Family::decode &&
          provably_multiple(a.keys, blocking.key_tile),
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
  if (const auto& counts = a.key_counts) {
    add_view("counts", "i64",
             {counts->slot, counts->offset, {counts->strides[0], 0, counts->strides[1]}});
  }

  constexpr std::array kHeaders{"attention_tiles.cuh", "attention_rows.cuh",
                                "attention_decode.cuh"};
  std::string attributes = fmt::format("__launch_bounds__({})", 32 * blocking.warps);
  if (blocking.split > 1) attributes += fmt::format(" __cluster_dims__({}, 1, 1)", blocking.split);
  KernelSource source = f.kernel(kHeaders.at(static_cast<size_t>(blocking.family)), text + "};\n",
                                 attributes, "attention<Problem>(p);\n");
  source.blocks = blocking.blocks(a);
  source.threads = 32 * blocking.warps;
  source.shared_bytes = blocking.shared_bytes(a);
  return source;
}

double estimate(const AttentionProblem& a, const Blocking& b, const Hardware& hardware,
                const Sizes& sizes) {
  const double waves =
      std::ceil(static_cast<double>(evaluate(b.blocks(a), sizes)) / hardware.multiprocessors);
  const auto tiles = static_cast<double>(ceil_div(evaluate(a.keys, sizes), b.key_tile));
  if (b.family == Family::rows) return 8 * tiles * std::max(waves, 4.0) * (b.warp_queries + 8);
  if (b.family == Family::decode) {
    if (evaluate(a.queries, sizes) > kFewQueries) return INFINITY;
    // A multiprocessor needs about 16 warps to keep its memory busy.
    const double keys = tiles * b.key_tile / b.split;
    return keys * std::max(waves, 16.0 / b.warps) + waves * b.warps * (4 + b.split);
  }
  return tiles * (waves * b.key_tile * (std::max(b.warps, 4) + 2) + 100);
}

}  // namespace

std::vector<Schedule> attention_schedules(const Problem& problem, const Hardware& hardware) {
  const AttentionProblem& a = *problem.attention();
  std::vector<Schedule> schedules;
  const auto add = [&](const Blocking& blocking) {
    schedules.push_back({blocking.name(),
                         [&a, blocking, hardware](const Sizes& sizes) {
                           return estimate(a, blocking, hardware, sizes);
                         },
                         [&problem, blocking] { return write(problem, blocking); }});
  };
  const bool tensor_cores = hardware.capability >= 80 && is_half(a.dtype) && has_vector_loads(a);
  for (const int warps : {4, 8, 2, 1}) {
    for (const int key_tile : {64, 32, 128}) {
      const Blocking blocking{Family::tiles, warps, key_tile};
      // The scores and the sums must both fit in registers.
      if (tensor_cores && key_tile + a.value_width <= 288 &&
          blocking.shared_bytes(a) <= hardware.shared_bytes) {
        add(blocking);
      }
    }
  }
  if (schedules.empty()) {
    for (const int count : {1, 2, 4, 8}) add({.family = Family::rows, .warp_queries = count});
  }
  if (!has_vector_loads(a) || a.queries.range().low > kFewQueries) return schedules;
  for (const auto& [warps, split] :
       {std::pair{16, 1}, {8, 1}, {4, 1}, {16, 2}, {8, 2}, {8, 4}, {4, 4}, {4, 8}}) {
    if (split == 1 || hardware.capability == 90)
      add({.family = Family::decode, .warps = warps, .split = split});
  }
  return schedules;
}

}  // namespace burnish::cuda
