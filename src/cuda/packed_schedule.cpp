// Tile shapes for kernels/product_packed.cuh, and the struct that specializes it.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/product_text.h"
#include "cuda/schedules.h"
#include "kernel/packed_weights.h"

namespace burnish::cuda {
namespace {

using kernel::kPackedColumns;
using kernel::kPackedDepth;
using kernel::Problem;
using kernel::Product;

struct Tiling {
  int rows = 0;
  int columns = 0;
  /// Warps that share the depth,
  int deep = 1;
  /// and that lie side by side.
  int across = 1;
  int stages = 2;

  int threads() const { return 32 * deep * across; }
  int weight_bytes(const kernel::PackedWeights& packed) const {
    const int64_t table = packed.group == 0 ? 0 : kPackedDepth / packed.group * 4;
    return static_cast<int>((kPackedDepth * packed.bits / 8 + table) * columns * deep);
  }
  int stage_bytes(const kernel::PackedWeights& packed) const {
    return weight_bytes(packed) + rows * (deep * static_cast<int>(kPackedDepth) * 2 + 64);
  }
  int shared_bytes(const kernel::PackedWeights& packed) const {
    return std::max(stages * stage_bytes(packed), deep * rows * (columns + 8) * 4);
  }
  int64_t steps(const Product& p) const { return ceil_div(p.depth.value(), kPackedDepth * deep); }
  Dim blocks(const Product& p) const {
    return ceil_div(p.rows(), Dim(rows)) * ceil_div(p.columns, Dim(columns));
  }
};

constexpr std::array<Tiling, 20> kTilings{{
    {1, 16, 8, 1},  {1, 16, 4, 1},   {1, 32, 4, 2},  {1, 32, 4, 1},   {1, 32, 8, 1},
    {1, 64, 2, 4},  {1, 64, 4, 2},   {4, 16, 4, 1},  {4, 32, 4, 2},   {4, 64, 2, 4},
    {8, 32, 4, 2},  {8, 64, 2, 4},   {16, 32, 2, 2}, {16, 64, 2, 2},  {32, 32, 2, 1},
    {32, 64, 2, 2}, {32, 128, 1, 4}, {64, 64, 1, 4}, {64, 128, 1, 4}, {64, 256, 1, 8},
}};

/// Cycles. Memory is shared by the whole card, while the rest is the busiest multiprocessor's work.
double estimate(const Product& p, const Tiling& t, const Hardware& hardware, const Sizes& sizes) {
  const kernel::PackedWeights& packed = p.packed.value();
  const auto blocks = static_cast<double>(evaluate(t.blocks(p), sizes));
  const auto steps = static_cast<double>(t.steps(p));
  const double waves = std::ceil(blocks / hardware.multiprocessors);
  const double memory = static_cast<double>(p.columns.value() * p.depth.value() * packed.bits) / 8 /
                        (13.0 * hardware.multiprocessors);
  const double eights = std::ceil(t.rows / 8.0);
  const double work =
      static_cast<double>(t.columns * t.deep) / kPackedColumns * (35 + 10 * eights) +
      t.deep * t.across * 16 * eights + t.stage_bytes(packed) / 64.0;
  const double resident =
      std::clamp(std::floor(hardware.shared_bytes / (t.shared_bytes(packed) + 1024.0)), 1.0, waves);
  const double waiting = std::ceil(waves / resident) * (1500 + steps * 1000 / (t.stages - 1));
  const double busy = waves * steps * work;
  return std::max({memory, busy, waiting}) + 0.1 * (busy + waiting);
}

KernelSource write(const Problem& problem, const Tiling& t) {
  const Product& p = *problem.product();
  const kernel::PackedWeights& packed = p.packed.value();
  FormulaPrinter formulas(problem);
  // With one row, narrow stores spread the epilogue over more threads.
  const int width = widest_run(p.columns, t.rows == 1 ? 2 : 8);
  std::string text = fmt::format(
      "struct Problem {{\nusing Element = {};\nusing Index = ::Index;\n"
      "static constexpr int kTileRows = {}, kTileColumns = {}, kDeep = {}, kThreads = {}, "
      "kStages = {}, kBits = {}, kGroup = {}, kWidth = {}, kSplit = 1, kRank = 0;\n",
      short_name(p.dtype), t.rows, t.columns, t.deep, t.threads(), t.stages, packed.bits,
      packed.group, width);
  if (packed.group != 0) {
    text += fmt::format(
        "static INLINE const char* table(const Params& p) {{ return "
        "static_cast<const char*>(p.slot[{}]); }}\n",
        packed.table_slot);
  }
  text += geometry_functions(p, formulas) + epilogue_functions(problem, formulas, width);
  KernelSource source =
      formulas.kernel("product_packed.cuh", text + "};\n",
                      fmt::format("__launch_bounds__({})", t.threads()), "product<Problem>(p);\n");
  source.blocks = t.blocks(p);
  source.threads = t.threads();
  source.shared_bytes = t.shared_bytes(packed);
  source.early_slots = {p.a.slot};
  return source;
}

}  // namespace

std::vector<Schedule> packed_schedules(const Problem& problem, const Hardware& hardware) {
  const Product& p = *problem.product();
  const kernel::PackedWeights& packed = p.packed.value();
  std::vector<Schedule> schedules;
  for (Tiling t : kTilings) {
    // A small ring leaves room for the next kernel to start fetching. A large one is for few
    // blocks.
    int previous = 0;
    for (const int ring : {32 * 1024, 64 * 1024}) {
      t.stages = static_cast<int>(
          std::min<int64_t>(std::clamp(ring / t.stage_bytes(packed), 3, 12), t.steps(p) + 1));
      if (std::exchange(previous, t.stages) == t.stages ||
          t.shared_bytes(packed) > hardware.shared_bytes)
        continue;
      schedules.push_back(
          {fmt::format("packed:{}x{}d{}a{}/s{}", t.rows, t.columns, t.deep, t.across, t.stages),
           [&p, t, hardware](const Sizes& sizes) { return estimate(p, t, hardware, sizes); },
           [&problem, t] { return write(problem, t); }});
    }
  }
  return schedules;
}

}  // namespace burnish::cuda
