// Tile shapes for kernels/product_tma.cuh, its tensor maps, and the struct that specializes it.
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

constexpr int kBarrierBytes = 256;
constexpr int kMostStages = 14;
/// Smaller weights may still be in L2 at the next run.
constexpr int64_t kStreamedElements = int64_t{1} << 22U;

/// How a block's warpgroups multiply.
enum class Crew : std::uint8_t {
  halves,  ///< Two take half of each tile.
  turns,   ///< Two take whole tiles in turn.
  thirds,  ///< Three take a third of each.
  lone,    ///< There is one, which leaves half the multiprocessor to another block or kernel.
};

struct Tiling {
  int rows = 0;
  /// Those of both accumulators, if there are two.
  int columns = 0;
  Crew crew = Crew::halves;
  /// Blocks of a cluster that lie below each other and share their loads of `b`,
  int sharers = 1;
  /// or that share the depth of one tile.
  int split = 1;
  /// The rows of a tile that may exist, in eights.
  int a_lines = 0;
  int stages = 0;
  /// Whether `b` is a large weight, of which each line is read once.
  bool streams = false;

  int groups() const { return crew == Crew::lone ? 1 : crew == Crew::thirds ? 3 : 2; }
  int threads() const { return crew == Crew::lone ? 192 : 128 * (groups() + 1); }
  int resident() const { return crew == Crew::lone ? 2 : 1; }
  /// Memory serves two steps at a time 3% faster, but only a long ring can spare the room.
  int burst() const { return streams && stages >= 8 ? 2 : 1; }
  int cluster() const { return sharers * split; }
  int stage_bytes() const { return (a_lines + columns) * kLineBytes; }
  /// Besides the stages it covers what wgmma reads past the last, and the parts of a split tile.
  int ring_bytes() const {
    const int overrun = std::max(rows - a_lines - columns, 0) * kLineBytes;
    const int parts = split == 1 ? 0 : a_lines * columns * 4 + (split - 1) * 2048;
    return std::max(stages * stage_bytes() + overrun, parts);
  }
  /// The tiles that a cluster takes together count as one.
  Dim tiles(const Product& p) const {
    return p.batch * ceil_div(p.rows(), Dim(rows) * sharers) *
           ceil_div(p.columns, Dim(columns / (p.second_b ? 2 : 1)));
  }
  Dim blocks(const Product& p, const Hardware& hardware) const {
    if (split > 1) return tiles(p) * split;
    return min(tiles(p), Dim(hardware.multiprocessors * resident() / sharers)) * sharers;
  }
  std::string name() const {
    constexpr std::array kCrews{"", "a", "", "l"};
    return fmt::format("{}:{}x{}{}/{}{}", split > 1 ? "tma_split" : "tma", rows, columns,
                       kCrews.at(static_cast<size_t>(crew)), split > 1 ? "k" : "c", cluster());
  }
};

using enum Crew;
constexpr std::array<Tiling, 29> kTilings{{
    {64, 32, turns},   {64, 64, turns},  {64, 128, turns},   {64, 192, turns},   {64, 256, turns},
    {128, 32, turns},  {128, 64, turns}, {128, 96, turns},   {128, 128, turns},  {128, 160, turns},
    {128, 192, turns}, {256, 64, turns}, {128, 64},          {128, 96},          {128, 128},
    {128, 160},        {128, 192},       {128, 256},         {256, 128},         {256, 160},
    {64, 32, lone},    {64, 64, lone},   {64, 96, lone},     {64, 128, lone},    {64, 192, lone},
    {128, 64, lone},   {128, 96, lone},  {192, 128, thirds}, {192, 192, thirds},
}};

int element_bytes(const Product& p) { return static_cast<int>(size_of(p.dtype)); }
int line_elements(const Product& p) { return kLineBytes / element_bytes(p); }

Dim depth_steps(const Product& p) { return ceil_div(p.depth, Dim(line_elements(p))) * p.taps(); }

bool b_has_batches(const Product& p) { return p.batch != 1 && p.b.strides[0] != 0; }
bool a_has_batches(const Product& p) { return p.batch != 1 && p.a.strides[0] != 0; }

/// With few channels, a row of the window is one run of memory. Reading it as depth fills the
/// lines.
Product with_rows_as_depth(Product p) {
  if (p.window.empty() || provably_multiple(p.depth, line_elements(p))) return p;
  kernel::WindowAxis& axis = p.window.back();
  const Dim last = (axis.output - 1) * axis.step + axis.size - 1;
  if (axis.dilation != 1 || axis.before != 0 || p.a.strides.back() != p.depth ||
      !provably_le(last + 1, axis.input))
    return p;
  p.depth = p.depth * axis.size;
  p.b.strides[3] = p.depth;
  axis.input = axis.input - axis.size + 1;
  axis.size = 1;
  return p;
}

TensorMap map_of_a(const Product& p, const Tiling& t) {
  TensorMap map{p.a.slot, p.a.offset, {{p.depth, 1, line_elements(p)}}};
  map.element_bytes = element_bytes(p);
  if (const std::optional<Dim> stride = matrix_row_stride(p)) {
    map.axes.push_back({p.rows(), *stride, t.a_lines});
    map.axes.push_back({a_has_batches(p) ? p.batch : 1, p.a.strides[0]});
    return map;
  }
  for (size_t i = p.window.size(); i-- > 0;) {
    const kernel::WindowAxis& axis = p.window[i];
    map.axes.push_back({axis.input, p.a.strides[3 + i]});
    map.sweeps.push_back({-axis.before,
                          (axis.output - 1) * axis.step + 1 - axis.before - axis.input,
                          static_cast<int>(axis.step)});
  }
  map.axes.push_back({p.images, p.a.strides[1]});
  map.pixels = t.a_lines;
  return map;
}

/// wgmma gives a thread two of every eight columns. This map deals the columns out so that those
/// are `width` neighbours in each run of four times as many, which the epilogue handles as one
/// vector.
TensorMap map_of_b(const Product& p, const kernel::Operand& b, int width) {
  const Dim stride = p.b.strides[1];
  return {.slot = b.slot,
          .offset = b.offset,
          .axes = {{p.depth * p.taps(), 1, line_elements(p)},
                   {2, stride, 2},
                   {p.columns / width, stride * width, 4},
                   {width / 2, stride * 2, width / 2},
                   {b_has_batches(p) ? p.batch : 1, p.b.strides[0]}},
          .element_bytes = element_bytes(p)};
}

/// The columns that a thread finishes together. Codes take twice as many to fill a 16-byte store.
int width_of(const Problem& problem, const Tiling& t) {
  const Product& p = *problem.product();
  const bool wide = size_of(problem.slots[problem.written_slot()].dtype) == 1 && !p.second_b &&
                    t.split == 1 && t.columns % 64 == 0 && provably_multiple(p.columns, 16);
  return wide ? 16 : 8;
}

/// The limits are those of cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col.
bool can_encode(const TensorMap& map) {
  const auto is_whole = [&](const TensorMap::Axis& axis) {
    return axis.size == 1 ||
           (provably_le(1, axis.stride) && provably_multiple(axis.stride, 16 / map.element_bytes));
  };
  constexpr std::array<int64_t, 4> kReach{0, 32768, 128, 16};
  const auto is_near = [&](const TensorMap::Sweep& sweep) {
    const int64_t reach = kReach.at(map.sweeps.size());
    return sweep.step <= 8 && std::ranges::all_of(std::array{sweep.low, sweep.high}, [&](Dim at) {
             return provably_le(-reach, at) && provably_le(at, reach - 1);
           });
  };
  return map.sweeps.size() < kReach.size() && std::ranges::all_of(map.sweeps, is_near) &&
         std::all_of(map.axes.begin() + 1, map.axes.end(), is_whole);
}

bool serves(const Product& p, const Hardware& hardware) {
  const auto usable = [&](const kernel::WindowAxis& axis) {
    // A tap's offset has 16, 8 or 5 bits.
    return provably_le(1, axis.input) &&
           (axis.size - 1) * axis.dilation < int64_t{1} << 16 / p.window.size();
  };
  return hardware.capability == 90 && p.dtype != DType::float32 && provably_le(1, p.depth) &&
         provably_multiple(p.columns, 8) && (p.window.empty() || p.batch == 1) &&
         std::ranges::all_of(p.window, usable) && can_encode(map_of_a(p, {})) &&
         can_encode(map_of_b(p, p.b, 8));
}

/// The multiprocessors that clusters of this size can fill, as the card's groups of them are
/// uneven.
double usable_multiprocessors(const Hardware& hardware, int cluster) {
  const double share = cluster <= 2 ? 1 : cluster % 4 == 0 ? 0.91 : cluster == 3 ? 0.85 : 0.8;
  return share * hardware.multiprocessors;
}

/// Cycles, fitted to an H100's timings.
double estimate(const Problem& problem, const Tiling& t, const Hardware& hardware,
                const Sizes& sizes) {
  const Product p = with_rows_as_depth(*problem.product());
  const auto at = [&](Dim size) { return static_cast<double>(evaluate(size, sizes)); };
  const double steps = std::ceil(at(depth_steps(p)) / t.split);
  const double waves =
      std::ceil(at(t.tiles(p)) * t.cluster() / usable_multiprocessors(hardware, t.cluster()));
  if (t.split > 1 && waves > t.resident()) return INFINITY;

  // Shared memory moves a line each cycle, and for most tiles that limits more than the arithmetic.
  const double lines = t.a_lines + t.columns;
  const double moved = t.rows * (64 + t.columns) / 64.0 + lines;
  const double latency =
      steps > t.stages ? 1430 / (t.stages - 1.0) / std::min<double>(waves, t.resident()) : 0;
  const double loop =
      steps *
      (std::max({1.12 * std::max(t.rows * t.columns / 32.0, moved), 2.2 * lines, latency}) + 9);
  const double area = t.a_lines * t.columns;
  const double instructions =
      static_cast<double>(problem.kernel.body.size()) / (p.second_b ? 2 : 1);
  const double epilogue =
      210 + area * (0.05 + 0.0114 * instructions) / t.split +
      (t.split > 1 ? (t.crew == lone ? 700 : 1300) + 0.16 * area + 30 * t.split : 0);
  const double busy =
      t.crew == turns || t.crew == lone
          ? waves * std::max(loop + 0.3 * epilogue, loop / 2 + 0.75 * epilogue) + 1.2 * epilogue
          : waves * (loop + epilogue);

  // Of two close kin only the likelier is worth a trial. Sharing `b` saves power on large matrices,
  // and a block with one tile should leave room for the next kernel.
  const bool should_share = waves > 1 && p.taps() == 1;
  const bool is_unlikely = (t.sharers > 1) != should_share || (t.crew == turns && waves == 1);
  // The other products' estimates leave out much, and come to about half their true cycles.
  constexpr double kToCommonUnits = 0.55;
  return (1900 + busy) * kToCommonUnits * (is_unlikely ? 1.1 : 1);
}

/// Asks for what the epilogue reads that changes from row to row, such as a residual.
std::string prefetch_function(const Problem& problem, FormulaPrinter& formulas, int width) {
  const BodyPrinter body(problem, formulas, problem.kernel.outer.back(), width);
  std::string text;
  for (int i = 0; i < std::ssize(problem.kernel.body); ++i) {
    const kernel::Instr& instr = problem.kernel.body[i];
    if (instr.kind == kernel::Instr::Kind::load && instr.positions.empty() && body.has_lanes(i) &&
        depends_on(instr.expr, problem.kernel.outer[1]))
      text += body.prefetch(i);
  }
  return fmt::format(
      "static INLINE void prefetch_activations(const Params& p, Index batch, Index row, Index "
      "column) {{\n{}}}\n",
      text);
}

KernelSource write(const Problem& problem, const Tiling& t, const Hardware& hardware) {
  const Product p = with_rows_as_depth(*problem.product());
  FormulaPrinter formulas(problem);
  const int width = width_of(problem, t);
  std::vector<TensorMap> maps{map_of_a(p, t)};
  for (const kernel::Operand& b : right_operands(p)) maps.push_back(map_of_b(p, b, width));
  // The last step of each tap may have less than a whole line of depth.
  const int64_t rest = p.depth.is_constant() && t.split == 1
                           ? (p.depth.value() - 1) % line_elements(p) + 1
                           : line_elements(p);
  const std::vector<int> activations = activation_operands(problem);
  std::string text = fmt::format(
      "struct Problem {{\nusing Element = {};\nusing Index = ::Index;\n"
      "static constexpr int kTileRows = {}, kALines = {}, kTileColumns = {}, "
      "kGroups = {}, kSharers = {}, kSplit = {}, kStages = {}, kRingBytes = {}, kBurst = {}, "
      "kRank = {}, kWidth = {}, kLastSlices = {};\n"
      "static constexpr bool kAlternate = {}, kGathers = {}, kAHasBatches = {}, kBHasBatches = {}, "
      "kBIsWeight = {}, kStreams = {};\n"
      "static INLINE Index batches(const Params& p) {{ return {}; }}\n",
      element_type(p.dtype), t.rows, t.a_lines, t.columns, t.groups(), t.sharers, t.split, t.stages,
      t.ring_bytes(), t.burst(), p.window.size(), width,
      ceil_div(rest * element_bytes(p), int64_t{32}), t.crew == turns, !maps[0].sweeps.empty(),
      a_has_batches(p), b_has_batches(p), activations.size() == 1, t.streams, formulas(p.batch));
  text += geometry_functions(p, formulas) + epilogue_functions(problem, formulas, width) +
          prefetch_function(problem, formulas, width) + wgmma_function(t.columns, p.dtype);
  std::string attributes = fmt::format("__launch_bounds__({}, {})", t.threads(), t.resident());
  if (t.cluster() > 1) attributes += fmt::format(" __cluster_dims__({}, 1, 1)", t.cluster());

  KernelSource source = formulas.kernel("product_tma.cuh", text + "};\n", attributes,
                                        "product<Problem>(p);\n", std::move(maps));
  source.blocks = t.blocks(p, hardware);
  source.threads = t.threads();
  source.shared_bytes = t.ring_bytes() + kBarrierBytes;
  source.early_slots = activations;
  return source;
}

/// Gives the tiling as many stages as fit and can be of use. Returns whether they are enough.
bool fit_stages(Tiling& t, const Problem& problem, const Hardware& hardware) {
  const Product p = with_rows_as_depth(*problem.product());
  // Each block on a multiprocessor costs 1 KB more.
  const int room = (hardware.shared_bytes + 1024) / t.resident() - 1024 - kBarrierBytes;
  t.a_lines = t.rows;
  if (p.rows().range().high < t.rows)
    t.a_lines = static_cast<int>(round_up(p.rows().range().high, 8));
  t.stages = kMostStages;
  while (t.stages >= 3 && t.ring_bytes() > room) --t.stages;
  if (t.stages < 3) return false;
  if (t.split > 1 || provably_le(t.tiles(p) * t.cluster(), hardware.multiprocessors)) {
    const int64_t steps = ceil_div(depth_steps(p), Dim(t.split)).range().high;
    t.stages = static_cast<int>(std::clamp<int64_t>(steps, 2, t.stages));
  }
  const kernel::Slot& b = problem.slots[p.b.slot];
  t.streams = b.role == kernel::Role::weight && p.batch == 1 && provably_le(p.rows(), t.rows) &&
              provably_le(kStreamedElements, b.elements);
  t.stages -= t.stages % t.burst();
  return true;
}

}  // namespace

std::vector<Schedule> tma_schedules(const Problem& problem, const Hardware& hardware) {
  const Product p = with_rows_as_depth(*problem.product());
  std::vector<Schedule> schedules;
  if (!has_vector_loads(*problem.product()) || !serves(p, hardware)) return schedules;
  const auto add = [&](Tiling t) {
    if (!fit_stages(t, problem, hardware)) return;
    schedules.push_back({t.name(),
                         [&problem, t, hardware](const Sizes& sizes) {
                           return estimate(problem, t, hardware, sizes);
                         },
                         [&problem, t, hardware] { return write(problem, t, hardware); }, false});
  };
  for (const Tiling& t : kTilings) {
    if (p.second_b && t.columns % 64 != 0) continue;
    add(t);
    if (t.crew != lone && t.columns > 32 && !provably_le(p.rows(), t.rows))
      add({t.rows, t.columns, t.crew, 2});
    for (const int split : {2, 3, 4, 6, 8}) {
      if (t.crew != turns && provably_le(2 * split, depth_steps(p)))
        add({t.rows, t.columns, t.crew, 1, split});
    }
  }
  return schedules;
}

}  // namespace burnish::cuda
