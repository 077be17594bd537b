// Matrix products and convolutions, with their epilogues.
#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "backend/reversible_packing.h"
#include "core/strides.h"
#include "cpu/machine.h"
#include "cpu/pairs.h"
#include "cpu/panels.h"
#include "cpu/routine.h"
#include "cpu/row_table.h"

namespace burnish::cpu {
namespace {

/// A slab is as much of a panel as stays in the second-level cache while every strip of a task
/// reads it and the next slab arrives.
constexpr int64_t kSlabDepth = 512;
/// The most strips in a task, whose rows should stay in that cache from one panel to the next.
constexpr int64_t kTaskStrips = 36;
constexpr int64_t kCacheLine = 64;

/// The epilogue's outer variables.
enum : std::uint8_t { kBatchCell, kRowCell, kColumnCell };

/// The right-hand operand at one shape.
struct RightOperand {
  RightOperand(const kernel::Product& product, const Sizes& sizes, const Simd& simd)
      : panels{&simd, product.taps(), evaluate(in_pairs(product).depth, sizes),
               evaluate(product.columns, sizes)},
        matrix{.dtype = product.b_dtype(),
               .offset = evaluate(product.b.offset, sizes),
               .tap_stride = evaluate(product.b.strides[3], sizes),
               .depth_stride = evaluate(product.b.strides[2], sizes),
               .column_stride = evaluate(product.b.strides[1], sizes),
               .depth = evaluate(product.depth, sizes)},
        batch_stride(evaluate(product.b.strides[0], sizes)),
        batches(product.b.strides[0] == 0 ? 1 : evaluate(product.batch, sizes)) {}

  int64_t elements() const { return batches * panels.elements(); }
  int64_t pieces() const { return batches * panels.count(); }

  void pack(const void* source, int64_t piece, float* packed) const {
    const int64_t batch = piece / panels.count();
    Matrix part = matrix;
    part.data = source;
    part.offset += batch * batch_stride;
    panels.pack(part, piece % panels.count(), packed + batch * panels.elements());
  }

  /// Puts the packed elements back where `pack` read them, among those of `target`.
  void unpack(const float* packed, const Tensor& target) const {
    for (int64_t piece = 0; piece < pieces(); ++piece) {
      const int64_t batch = piece / panels.count();
      const int64_t panel = piece % panels.count();
      const int64_t width = panels.width(panel);
      const Shape shape{panels.taps, panels.depth, panels.used_width(panel)};
      const Tensor values = Tensor(DType::float32, {panels.taps, panels.depth, width},
                                   packed + batch * panels.elements() + panels.start(panel), {})
                                .converted(target.dtype());
      const int64_t start =
          matrix.offset + batch * batch_stride + panels.first_column(panel) * matrix.column_stride;
      copy_elements(
          strided_view(values, shape, dense_strides(values.shape())),
          strided_view(target, shape,
                       {matrix.tap_stride, matrix.depth_stride, matrix.column_stride}, start));
    }
  }

  Panels panels;
  Matrix matrix;
  int64_t batch_stride;
  /// How many different matrices there are.
  int64_t batches;
};

/// Whole taps, or a part of the depth of one.
struct Slab {
  int64_t first_tap = 0;
  int64_t taps = 1;
  int64_t offset = 0;
  int64_t depth = 0;
};

std::vector<Slab> cut_into_slabs(int64_t taps, int64_t depth) {
  const int64_t depth_parts = std::max<int64_t>(ceil_div(depth, kSlabDepth), 1);
  const int64_t tap_parts = std::clamp<int64_t>(ceil_div(taps * depth, kSlabDepth), 1, taps);
  std::vector<Slab> slabs;
  for (int64_t t = 0; t < tap_parts; ++t) {
    const int64_t tap = part_start(taps, tap_parts, t);
    for (int64_t d = 0; d < depth_parts; ++d) {
      const int64_t offset = part_start(depth, depth_parts, d);
      slabs.push_back({tap, part_start(taps, tap_parts, t + 1) - tap, offset,
                       part_start(depth, depth_parts, d + 1) - offset});
    }
  }
  return slabs;
}

class ProductRoutine final : public Routine, public backend::ReversiblePacking {
 public:
  ProductRoutine(const kernel::Problem& problem, const Simd& simd)
      : product(*problem.product()),
        a_elements(problem.slots[product.a.slot].elements),
        epilogue(compile(
            problem, {problem.kernel.outer[kRowCell], problem.kernel.outer[kColumnCell]}, simd)),
        packed_ahead(problem.slots[product.b.slot].role == kernel::Role::weight &&
                     ir::is_static(product.b.strides) &&
                     ir::is_static({product.b.offset, product.depth, product.columns}) &&
                     (product.batch.is_constant() || product.b.strides[0] == 0)) {}

  std::string packing(int slot) const override {
    if (!packed_ahead || slot != product.b.slot) return {};
    const RightOperand b(product, {}, *epilogue.simd);
    return fmt::format("panels of {} by {}: {}x{}x{}x{} at {} by {}", epilogue.simd->panel_columns,
                       epilogue.simd->lanes, b.batches, b.panels.columns, b.panels.depth,
                       b.panels.taps, b.matrix.offset, to_string(product.b.strides));
  }

  Tensor pack(int /*slot*/, const Tensor& weight) const override {
    const RightOperand b(product, {}, *epilogue.simd);
    Tensor packed(DType::float32, {b.elements()});
    for (int64_t piece = 0; piece < b.pieces(); ++piece)
      b.pack(weight.data(), piece, packed.data<float>());
    return packed;
  }

  Unpack unpacker(int /*slot*/, const ir::Weight& weight) const override {
    const RightOperand b(product, {}, *epilogue.simd);
    const Shape shape{b.batches, b.panels.columns, b.panels.depth, b.panels.taps};
    if (!is_float(product.dtype) || element_count(shape) != element_count(weight.shape) ||
        !is_permuted_dense(shape, evaluate(product.b.strides, {}))) {
      return {};
    }
    return [b, dtype = weight.dtype, whole = weight.shape](const void* packed) {
      Tensor values(dtype, whole);
      b.unpack(static_cast<const float*>(packed), values);
      return values;
    };
  }

  /// The operands that have to be converted for each run.
  struct Workspace {
    Layout layout;
    Layout::Array<float> a;
    Layout::Array<float> b;
  };

  Workspace plan_workspace(const Sizes& sizes) const {
    Workspace plan;
    plan.a = plan.layout.add<float>(!is_float(product.dtype) ? PairCopy(product, sizes).elements()
                                    : is_half(product.dtype) ? evaluate(a_elements, sizes)
                                                             : 0);
    plan.b = plan.layout.add<float>(
        packed_ahead ? 0 : RightOperand(product, sizes, *epilogue.simd).elements());
    return plan;
  }

  size_t workspace(const Sizes& sizes) const override {
    return plan_workspace(sizes).layout.bytes();
  }
  Job bind(const Sizes& sizes, int threads) const override;

  kernel::Product product;
  Dim a_elements;
  Bytecode epilogue;
  bool packed_ahead;
};

/// A task is a run of strips times a run of panels, in one batch.
class ProductJob {
 public:
  ProductJob(const ProductRoutine& routine, const Sizes& sizes, int threads)
      : routine_(routine),
        simd_(*routine.epilogue.simd),
        cells_(routine.epilogue.first_cells(sizes)),
        batches_(evaluate(routine.product.batch, sizes)),
        rows_(evaluate(routine.product.rows(), sizes)),
        a_elements_(evaluate(routine.a_elements, sizes)),
        pairs_(routine.product, sizes),
        a_(in_pairs(routine.product), sizes),
        b_(routine.product, sizes, simd_),
        slabs_(cut_into_slabs(b_.panels.taps, b_.panels.depth)),
        zeros_(routine.product.window.empty() ? 0 : b_.panels.depth),
        workspace_(routine.plan_workspace(sizes)) {
    if (batches_ <= 0 || rows_ <= 0 || b_.panels.columns <= 0) return;
    share_out(threads);
    // A shallow product is limited by its epilogue's memory, which streams best in long rows.
    tile_panels_ =
        std::clamp<int64_t>(kSlabDepth / std::max<int64_t>(b_.panels.taps * b_.panels.depth, 1), 1,
                            kBlockPoints / kStripRows / simd_.panel_columns);
    const int64_t task_rows = ceil_div(strips(), row_parts_) * kStripRows;
    registers_ =
        scratch_.add<std::byte>(static_cast<int64_t>(Machine::scratch_bytes(routine.epilogue)));
    table_ = scratch_.add<const float*>(task_rows * b_.panels.taps);
    sums_ = scratch_.add<float>(std::max(task_rows * simd_.panel_columns, kBlockPoints));
  }

  size_t scratch_bytes() const { return scratch_.bytes(); }

  void operator()(const Launch& launch) const {
    if (row_parts_ == 0) return;
    const float* a = left_operand(launch);
    const float* b = right_operand(launch);
    launch.pool->run(batches_ * row_parts_ * panel_parts_, [&](int64_t task, int thread) {
      run_task(task, a, b, launch.slots, launch.scratch(thread));
    });
  }

 private:
  int64_t strips() const { return ceil_div(rows_, kStripRows); }

  /// Roughly how long the job takes when cut this way, in steps of one strip along the depth.
  double duration(int64_t row_parts, int64_t panel_parts, int threads) const {
    constexpr int64_t kHandOver = 200;
    // Threads differ in speed, so one waits for about this much of the last task of another.
    constexpr double kStraggling = 0.25;
    const int64_t depth = b_.panels.taps * b_.panels.depth;
    const int64_t task_strips = ceil_div(strips(), row_parts);
    const int64_t first_fetch = 3 * std::min(depth, kSlabDepth);
    const int64_t table = task_strips * (b_.panels.taps + 4);
    const int64_t task =
        kHandOver + first_fetch + table +
        (task_strips + 1) * ceil_div(b_.panels.count(), panel_parts) * (depth + 16);
    const int64_t rounds = ceil_div(batches_ * row_parts * panel_parts, threads);
    return (static_cast<double>(rounds) + (threads > 1 ? kStraggling : 0)) *
           static_cast<double>(task);
  }

  void share_out(int threads) {
    const int64_t least_row_parts = ceil_div(strips(), kTaskStrips);
    row_parts_ = least_row_parts;
    panel_parts_ = 1;
    for (int64_t panel_parts = 1; panel_parts <= std::min(b_.panels.count(), tasks_for(threads));
         ++panel_parts) {
      for (int64_t tasks = threads; tasks <= tasks_for(threads); tasks += threads) {
        const int64_t row_parts =
            std::clamp(tasks / (batches_ * panel_parts), least_row_parts, strips());
        if (duration(row_parts, panel_parts, threads) <
            duration(row_parts_, panel_parts_, threads)) {
          row_parts_ = row_parts;
          panel_parts_ = panel_parts;
        }
      }
    }
  }

  const float* left_operand(const Launch& launch) const {
    const kernel::Product& product = routine_.product;
    const void* stored = launch.slots[product.a.slot];
    if (product.dtype == DType::float32) return static_cast<const float*>(stored);
    float* wide = workspace_.a.in(launch.workspace);
    if (!is_float(product.dtype)) {
      pairs_.run(stored, wide, *launch.pool);
      return wide;
    }
    constexpr int64_t kChunk = 1 << 14;
    launch.pool->run(ceil_div(a_elements_, kChunk), [&](int64_t chunk, int) {
      const int64_t first = chunk * kChunk;
      simd_.widen(product.dtype, static_cast<const std::uint16_t*>(stored) + first, wide + first,
                  std::min(kChunk, a_elements_ - first));
    });
    return wide;
  }

  const float* right_operand(const Launch& launch) const {
    const void* stored = launch.slots[routine_.product.b.slot];
    if (routine_.packed_ahead) return static_cast<const float*>(stored);
    float* packed = workspace_.b.in(launch.workspace);
    launch.pool->run(b_.pieces(), [&](int64_t piece, int) { b_.pack(stored, piece, packed); });
    return packed;
  }

  /// A task's rows, and a few of its panels.
  struct Tile {
    const float* const* table = nullptr;
    int64_t first_row = 0;
    int64_t rows = 0;
    /// The panels of the batch.
    const float* b = nullptr;
    int64_t first_panel = 0;
    int64_t end_panel = 0;
    /// Whether the task goes on to further panels.
    bool continues = false;
  };

  void run_task(int64_t task, const float* a, const float* b, std::span<void* const> slots,
                std::byte* scratch) const {
    const Panels& panels = b_.panels;
    const int64_t panel_part = task % panel_parts_;
    const int64_t row_part = task / panel_parts_ % row_parts_;
    const int64_t batch = task / panel_parts_ / row_parts_;
    Tile tile{.table = table_.in(scratch),
              .first_row = part_start(strips(), row_parts_, row_part) * kStripRows,
              .b = b + batch % b_.batches * panels.elements()};
    tile.rows = std::min(part_start(strips(), row_parts_, row_part + 1) * kStripRows, rows_) -
                tile.first_row;
    a_.fill(a, zeros_.data(), batch, tile.first_row, tile.rows, table_.in(scratch));

    Machine machine(routine_.epilogue, cells_, slots, registers_.in(scratch));
    machine.cell(kBatchCell) = batch;
    const int64_t end = part_start(panels.count(), panel_parts_, panel_part + 1);
    for (tile.end_panel = part_start(panels.count(), panel_parts_, panel_part);
         tile.end_panel < end;) {
      tile.first_panel = tile.end_panel;
      tile.end_panel = std::min(tile.first_panel + tile_panels_, end);
      tile.continues = tile.end_panel < end;
      for (const Slab& slab : slabs_) add_slab(tile, slab, machine, sums_.in(scratch));
    }
  }

  /// After the last slab, it runs the epilogue on each block while that is still in the cache.
  void add_slab(const Tile& tile, const Slab& slab, Machine& machine, float* all_sums) const {
    const Panels& panels = b_.panels;
    const bool last = &slab == &slabs_.back();
    const int64_t first_column = panels.first_column(tile.first_panel);
    const int64_t columns =
        std::min(panels.first_column(tile.end_panel), panels.columns) - first_column;
    const int64_t stride = round_up(columns, simd_.lanes);
    const int64_t block_rows = kBlockPoints / stride / kStripRows * kStripRows;
    const int64_t steps = slab.taps * slab.depth;
    const auto weights = [&](int64_t panel) {
      return tile.b + panels.start(panel) +
             (slab.first_tap * panels.depth + slab.offset) * panels.width(panel);
    };

    Strip strip{.offset = slab.offset,
                .taps = slab.taps,
                .depth = slab.depth,
                .accumulate = &slab != slabs_.data(),
                .finishes = last};
    const auto multiply = is_float(routine_.product.dtype) ? simd_.multiply : simd_.multiply_pairs;
    // The next weights follow these in memory, and the strips share the work of fetching them.
    strip.prefetch = reinterpret_cast<const char*>(weights(tile.first_panel) + steps * stride);
    if (!last || tile.continues) {
      strip.prefetch_step = std::min(
          ceil_div(simd_.panel_columns * int64_t{sizeof(float)}, ceil_div(tile.rows, kStripRows)),
          kCacheLine);
    }
    for (int64_t top = 0; top < tile.rows; top += block_rows) {
      const int64_t height = std::min(block_rows, tile.rows - top);
      float* sums = all_sums + (slabs_.size() == 1 ? 0 : top * stride);
      for (int64_t panel = tile.first_panel; panel < tile.end_panel; ++panel) {
        strip.b = weights(panel);
        for (int64_t r = 0; r < height; r += kStripRows) {
          strip.a = tile.table + (top + r) * panels.taps + slab.first_tap * kStripRows;
          strip.result = {sums + r * stride + panels.first_column(panel) - first_column, stride,
                          std::min(kStripRows, height - r), panels.width(panel)};
          multiply(strip);
          strip.prefetch += steps * strip.prefetch_step;
        }
      }
      if (!last) continue;
      machine.cell(kRowCell) = tile.first_row + top;
      machine.cell(kColumnCell) = first_column;
      machine.shape() = {height, columns};
      machine.set_accumulator({sums, stride, 1});
      for (const Phase& phase : routine_.epilogue.phases) machine.run(phase);
    }
  }

  const ProductRoutine& routine_;
  const Simd& simd_;
  std::vector<int64_t> cells_;
  int64_t batches_;
  int64_t rows_;
  int64_t a_elements_;
  PairCopy pairs_;
  RowTable a_;
  RightOperand b_;
  std::vector<Slab> slabs_;
  std::vector<float> zeros_;
  ProductRoutine::Workspace workspace_;
  int64_t row_parts_ = 0;
  int64_t panel_parts_ = 0;
  int64_t tile_panels_ = 1;
  Layout scratch_;
  Layout::Array<std::byte> registers_;
  Layout::Array<const float*> table_;
  Layout::Array<float> sums_;
};

Job ProductRoutine::bind(const Sizes& sizes, int threads) const {
  ProductJob job(*this, sizes, threads);
  return {job.scratch_bytes(), std::move(job)};
}

}  // namespace

std::shared_ptr<const Routine> product_routine(const kernel::Problem& problem, const Simd& simd) {
  return std::make_shared<ProductRoutine>(problem, simd);
}

}  // namespace burnish::cpu
