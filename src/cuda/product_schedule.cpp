// Tile shapes for kernels/product.cuh, and the struct that specializes it.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.h"
#include "core/tensor.h"
#include "cuda/product_text.h"
#include "cuda/schedules.h"

namespace burnish::cuda {
namespace {

using kernel::Problem;
using kernel::Product;

enum class Math : std::uint8_t { fma, mma, wgmma };
constexpr std::array kMathNames{"fma", "mma", "wgmma"};

struct Tiling {
  Math math = Math::mma;
  int rows = 0;
  /// Of all accumulators together.
  int columns = 0;
  int warps_down = 0;
  int warps_across = 0;
  int stages = 2;
  /// Blocks of one cluster that share the depth.
  int split = 1;

  int threads() const { return 32 * warps_down * warps_across; }
  /// A warp with 64x64 sums reads a third less of shared memory than one with 64x32.
  bool has_wide_warps() const { return math == Math::mma && rows * columns >= 128 * threads(); }
  int stage_bytes() const { return (rows + columns) * kLineBytes; }
  int shared_bytes() const { return std::max(stages * stage_bytes(), rows * (columns + 8) * 4); }
  Dim blocks(const Product& p) const {
    return p.batch * ceil_div(p.rows(), Dim(rows)) *
           ceil_div(p.columns * std::ssize(right_operands(p)), Dim(columns)) * split;
  }
};

constexpr std::array<Tiling, 20> kTilings{{
    {Math::fma, 16, 32, 1, 2},     {Math::fma, 32, 32, 2, 2},     {Math::fma, 64, 64, 2, 2},
    {Math::fma, 128, 64, 4, 2},    {Math::mma, 16, 32, 1, 2},     {Math::mma, 16, 64, 1, 4},
    {Math::mma, 32, 32, 2, 2},     {Math::mma, 32, 64, 2, 2},     {Math::mma, 64, 32, 2, 2},
    {Math::mma, 64, 64, 2, 2},     {Math::mma, 128, 64, 2, 2},    {Math::mma, 128, 128, 2, 4},
    {Math::mma, 128, 128, 2, 2},   {Math::wgmma, 64, 16, 4, 1},   {Math::wgmma, 64, 32, 4, 1},
    {Math::wgmma, 64, 64, 4, 1},   {Math::wgmma, 64, 128, 4, 1},  {Math::wgmma, 128, 64, 8, 1},
    {Math::wgmma, 128, 128, 8, 1}, {Math::wgmma, 128, 256, 8, 1},
}};

Dim depth_steps(const Product& p) {
  return ceil_div(p.depth * p.taps(), Dim(static_cast<int64_t>(kLineBytes / size_of(p.dtype))));
}

/// Cycles, from what one multiprocessor can fetch and multiply, and the fixed costs of a block.
double estimate(const Product& p, const Tiling& t, const Hardware& hardware, const Sizes& sizes) {
  const auto blocks = static_cast<double>(evaluate(t.blocks(p), sizes));
  const double steps = std::ceil(static_cast<double>(evaluate(depth_steps(p), sizes)) / t.split);
  const double area = t.rows * t.columns;
  const double mma = t.has_wide_warps() ? 0.05 : 0.06;
  const double math = area * (t.math == Math::wgmma ? 0.034 : t.math == Math::mma ? mma : 0.4);
  const double per_step = std::max(t.stage_bytes() / 44.0, math) + 0.2 * math;
  const double waves = std::ceil(blocks / hardware.multiprocessors);
  const double resident =
      std::clamp(std::floor(hardware.shared_bytes / static_cast<double>(t.shared_bytes())), 1.0,
                 std::min(std::max(waves, 1.0), 6.0));
  const double latency =
      900 + steps * std::max(90.0, 700.0 / (t.stages - 1)) + (t.split > 1 ? 700 : 0);
  return waves * (steps * per_step + area * (t.split > 1 ? 0.25 : 0.08)) +
         std::ceil(waves / resident) * latency;
}

KernelSource write(const Problem& problem, const Tiling& t, const Hardware& hardware) {
  const Product& p = *problem.product();
  FormulaPrinter formulas(problem);
  const int width = widest_run(p.columns, 8);
  std::string text = fmt::format(
      "struct Problem {{\nusing Element = {};\nusing Index = ::Index;\nstatic constexpr Math kMath "
      "= Math::{};\n"
      "static constexpr int kTileRows = {}, kTileColumns = {}, kWarpsDown = {}, kThreads = {}, "
      "kStages = {}, kSplit = {}, kRank = {}, kWidth = {}, kBand = {};\n"
      "static constexpr bool kVectorLoads = {}, kOneTap = {}, kBIsWeight = {};\n",
      element_type(p.dtype), kMathNames.at(static_cast<size_t>(t.math)), t.rows, t.columns,
      t.warps_down, t.threads(), t.stages, t.split, p.window.size(), width, t.rows < 128 ? 1 : 8,
      has_vector_loads(p), p.taps() == 1, problem.slots[p.b.slot].role == kernel::Role::weight);
  text += geometry_functions(p, formulas) + epilogue_functions(problem, formulas, width);
  if (t.math == Math::wgmma) text += wgmma_function(t.columns, p.dtype);
  // Where shared memory has room for two blocks, registers must not be what keeps the second out.
  const int resident = 2 * (t.shared_bytes() + 1024) <= hardware.shared_bytes + 1024 ? 2 : 1;
  std::string attributes = fmt::format("__launch_bounds__({}, {})", t.threads(), resident);
  if (t.split > 1) attributes += fmt::format(" __cluster_dims__({}, 1, 1)", t.split);

  KernelSource source =
      formulas.kernel("product.cuh", text + "};\n", attributes, "product<Problem>(p);\n");
  source.blocks = t.blocks(p);
  if (has_vector_loads(p)) source.early_slots = activation_operands(problem);
  source.threads = t.threads();
  source.shared_bytes = t.shared_bytes();
  return source;
}

bool supports(const Hardware& hardware, const Product& p, Math math) {
  const bool narrow = p.dtype != DType::float32;
  const bool tensor_cores = hardware.capability >= 80 && (narrow || p.tf32);
  if (math == Math::wgmma) return hardware.capability == 90 && narrow && has_vector_loads(p);
  return tensor_cores == (math == Math::mma);
}

}  // namespace

std::vector<Schedule> product_schedules(const Problem& problem, const Hardware& hardware) {
  const Product& p = *problem.product();
  const int64_t steps = depth_steps(p).range().high;
  const int most_split = hardware.capability == 90 ? 8 : 1;
  std::vector<Schedule> schedules;
  for (Tiling t : kTilings) {
    // Loads of single elements need the registers that wide warps give to their sums.
    if (!supports(hardware, p, t.math) || (t.has_wide_warps() && !has_vector_loads(p))) continue;
    for (t.split = 1; t.split <= most_split && (t.split == 1 || steps / t.split >= 2);
         t.split *= 2) {
      // A short pipeline leaves room for more blocks. A deep one is for when there are few.
      const int useful = static_cast<int>(std::min<int64_t>((steps - 1) / t.split, 8)) + 2;
      const int deep = std::clamp(std::max(96 * 1024 / t.stage_bytes(), 4), 2, useful);
      int previous = 0;
      for (const int stages : {std::min(3, useful), deep}) {
        t.stages = stages;
        if (std::exchange(previous, stages) == stages || t.shared_bytes() > hardware.shared_bytes)
          continue;
        schedules.push_back(
            {fmt::format("{}:{}x{}{}/k{}s{}", kMathNames.at(static_cast<size_t>(t.math)), t.rows,
                         t.columns, t.has_wide_warps() ? "w" : "", t.split, t.stages),
             [&p, t, hardware](const Sizes& sizes) { return estimate(p, t, hardware, sizes); },
             [&problem, t, hardware] { return write(problem, t, hardware); }});
      }
    }
  }
  return schedules;
}

}  // namespace burnish::cuda
