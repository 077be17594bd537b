// Matrix products and convolutions, with their epilogues.
#include <algorithm>
#include <vector>

#include "backend/reversible_packing.h"
#include "cpu/epilogue.h"
#include "cpu/left_operand.h"
#include "cpu/right_operand.h"
#include "cpu/routine.h"
#include "cpu/row_table.h"

namespace burnish::cpu {
namespace {

constexpr int64_t kCacheLine = 64;

/// Whole taps, or a part of the depth of one.
struct Slab {
  int64_t first_tap = 0;
  int64_t taps = 1;
  int64_t offset = 0;
  /// Without any word of correction.
  int64_t depth = 0;
  bool corrects = false;

  int64_t steps() const { return taps * (depth + (corrects ? 1 : 0)); }
};

/// The depth is cut at even places.
std::vector<Slab> cut_into_slabs(int64_t taps, int64_t depth, bool corrected, int64_t most) {
  if (corrected) --depth;
  const int64_t depth_parts = std::max<int64_t>(ceil_div(depth, most), 1);
  const int64_t tap_parts = std::clamp<int64_t>(ceil_div(taps * depth, most), 1, taps);
  const auto start = [&](int64_t part) {
    return std::min(2 * part_start(ceil_div(depth, 2), depth_parts, part), depth);
  };
  std::vector<Slab> slabs;
  for (int64_t t = 0; t < tap_parts; ++t) {
    const int64_t tap = part_start(taps, tap_parts, t);
    for (int64_t d = 0; d < depth_parts; ++d) {
      slabs.push_back({tap, part_start(taps, tap_parts, t + 1) - tap, start(d),
                       start(d + 1) - start(d), corrected && d + 1 == depth_parts});
    }
  }
  return slabs;
}

class ProductRoutine final : public Routine, public backend::ReversiblePacking {
 public:
  ProductRoutine(const kernel::Problem& problem, const Blocking& blocking, bool sweeps,
                 const Simd& simd)
      : simd(simd),
        blocking(blocking),
        sweeps(sweeps),
        product(*problem.product()),
        a(product, true, simd),
        epilogue(problem, false, simd),
        packed_ahead(is_packed_ahead(problem)) {}

  /// The loop that reads the weights in 16 bits. It is null if they are kept as floats.
  Multiplier half_multiplier() const {
    if (!packed_ahead || !is_half(product.dtype)) return {};
    return product.dtype == DType::float16 ? simd.multiply_float16 : simd.multiply_bfloat16;
  }

  RightOperand b(const Sizes& sizes) const {
    return {product, sizes, simd,
            half_multiplier().run != nullptr ? product.dtype : DType::float32};
  }

  std::string packing(int slot) const override {
    return packed_ahead && slot == product.b.slot ? b({}).name() : std::string();
  }

  Tensor pack(int /*slot*/, const Tensor& weight) const override {
    return b({}).pack(weight.data());
  }

  Unpack unpacker(int /*slot*/, const ir::Weight& weight) const override {
    if (!b({}).covers(weight.shape)) return {};
    return [b = b({}), dtype = weight.dtype, whole = weight.shape](const void* packed) {
      Tensor values(dtype, whole);
      b.unpack(packed, values);
      return values;
    };
  }

  /// The copy of `a`, and then the panels if they are made for each run.
  size_t workspace(const Sizes& sizes) const override {
    return a.workspace(sizes) + (packed_ahead ? 0 : b(sizes).elements() * sizeof(float));
  }
  Job bind(const Sizes& sizes, int threads) const override;

  const Simd& simd;
  Blocking blocking;
  /// Whether each strip crosses the panels of a tile, where else each panel passes down the strips.
  bool sweeps;
  kernel::Product product;
  LeftOperand a;
  Epilogue epilogue;
  bool packed_ahead;
};

/// A task is a run of rows times a run of panels, in one batch.
class ProductJob {
 public:
  ProductJob(const ProductRoutine& routine, const Sizes& sizes, int threads)
      : routine_(routine),
        simd_(routine.simd),
        threads_(std::min(threads, routine.blocking.threads)),
        epilogue_(routine.epilogue, sizes),
        batches_(evaluate(routine.product.batch, sizes)),
        rows_(evaluate(routine.product.rows(), sizes)),
        copy_(routine.a, sizes),
        a_(routine.a.seen(), sizes),
        depth_(evaluate(routine.a.seen().depth, sizes)),
        aside_(routine.a.aside(sizes)),
        b_(routine.b(sizes)),
        b_offset_(routine.a.workspace(sizes)),
        multiply_(is_float(routine.product.dtype) ? simd_.multiply : simd_.codes.multiply),
        zeros_(routine.product.window.empty() ? 0 : depth_) {
    if (batches_ <= 0 || rows_ <= 0 || b_.panels.columns <= 0) return;
    if (rows_ <= routine.half_multiplier().rows) {
      multiply_ = routine.half_multiplier();
    } else {
      widens_ = is_half(b_.panels.dtype);
    }
    share_out();
    // A shallow product is limited by its epilogue's memory, which streams best in long rows.
    tile_panels_ =
        std::max<int64_t>(routine.blocking.depth / std::max<int64_t>(a_.taps() * depth_, 1), 1);
    const int64_t task_rows = ceil_div(rows_, row_parts_);
    registers_ = scratch_.add<std::byte>(static_cast<int64_t>(routine.epilogue.scratch_bytes()));
    table_ = scratch_.add<const float*>(task_rows * a_.taps());
    if (!routine.sweeps) plan_slabs(task_rows);
  }

  size_t scratch_bytes() const { return scratch_.bytes(); }

  void operator()(const Launch& launch) const {
    if (row_parts_ == 0) return;
    const float* a = copy_.run(launch);
    const char* b = right_operand(launch);
    launch.run(batches_ * row_parts_ * panel_parts_, threads_, [&](int64_t task, int thread) {
      run_task(task, a, b, launch.slots, launch.scratch(thread));
    });
  }

 private:
  int64_t strips() const { return ceil_div(rows_, multiply_.rows); }

  /// Roughly how long the job takes when cut this way, in steps of one strip along the depth.
  double duration(int64_t row_parts, int64_t panel_parts) const {
    constexpr int64_t kHandOver = 200;
    // Threads differ in speed, so one waits for about this much of the last task of another.
    constexpr double kStraggling = 0.25;
    const int64_t depth = a_.taps() * depth_;
    const int64_t task_strips = ceil_div(strips(), row_parts);
    const int64_t first_fetch = 3 * std::min(depth, routine_.blocking.depth);
    // Each task fetches its rows, and those that another thread wrote come slowly.
    const int64_t table =
        task_strips * (a_.taps() + 4 + (row_parts * batches_ < threads_ ? 2 * depth_ : 0));
    const int64_t task =
        kHandOver + first_fetch + table +
        (task_strips + 1) * ceil_div(b_.panels.count(), panel_parts) * (depth + 16);
    const int64_t rounds = ceil_div(batches_ * row_parts * panel_parts, threads_);
    return (static_cast<double>(rounds) + (threads_ > 1 ? kStraggling : 0)) *
           static_cast<double>(task);
  }

  void share_out() {
    const int64_t least_row_parts = std::min(ceil_div(rows_, routine_.blocking.rows), strips());
    row_parts_ = least_row_parts;
    panel_parts_ = 1;
    for (int64_t panel_parts = 1; panel_parts <= std::min(b_.panels.count(), tasks_for(threads_));
         ++panel_parts) {
      for (int64_t tasks = threads_; tasks <= tasks_for(threads_); tasks += threads_) {
        const int64_t row_parts =
            std::clamp(tasks / (batches_ * panel_parts), least_row_parts, strips());
        if (duration(row_parts, panel_parts) < duration(row_parts_, panel_parts_)) {
          row_parts_ = row_parts;
          panel_parts_ = panel_parts;
        }
      }
    }
  }

  /// A slab's sums wait in scratch memory, which bounds the width of a tile.
  void plan_slabs(int64_t task_rows) {
    // One row uses each weight once, so it has slabs only to keep its rounding error small.
    constexpr int64_t kRowDepth = 16384;
    streams_ = rows_ == 1 && multiply_.run_row != nullptr && a_.taps() * depth_ <= kRowDepth;
    slabs_ = cut_into_slabs(a_.taps(), depth_, is_corrected(routine_.product, simd_),
                            streams_ ? kRowDepth : routine_.blocking.depth);
    const int64_t most_panels = kBlockPoints / kStripRows / simd_.panel_columns;
    tile_panels_ = streams_ ? most_panels : std::min(tile_panels_, most_panels);
    const int64_t columns = tile_panels_ * simd_.panel_columns;
    const int64_t steps = std::ranges::max(slabs_, {}, &Slab::steps).steps();
    sums_ = scratch_.add<float>(std::max(task_rows * columns, kBlockPoints));
    wide_ = scratch_.add<float>(widens_ ? steps * columns : 0);
  }

  /// The bytes that each strip fetches in a step, so that together they fetch the next weights.
  int64_t weight_prefetch_step(const Strips& strips) const {
    return std::min(ceil_div(simd_.panel_columns * element_bytes_, strips.count), kCacheLine);
  }

  const char* right_operand(const Launch& launch) const {
    const void* stored = launch.slots[routine_.product.b.slot];
    if (routine_.packed_ahead) return static_cast<const char*>(stored);
    char* packed = reinterpret_cast<char*>(launch.workspace) + b_offset_;
    launch.pool->run(b_.pieces(), [&](int64_t piece, int) { b_.pack(stored, piece, packed); });
    return packed;
  }

  /// A task's rows, and a few of its panels.
  struct Tile {
    int64_t first_row = 0;
    int64_t rows = 0;
    /// The panels of the batch.
    const char* b = nullptr;
    int64_t first_panel = 0;
    int64_t end_panel = 0;
    int64_t first_column = 0;
    int64_t columns = 0;
    /// Whether the task goes on to further panels.
    bool continues = false;
  };

  void run_task(int64_t task, const float* a, const char* b, std::span<void* const> slots,
                std::byte* scratch) const {
    const Panels& panels = b_.panels;
    const int64_t panel_part = task % panel_parts_;
    const int64_t row_part = task / panel_parts_ % row_parts_;
    const int64_t batch = task / panel_parts_ / row_parts_;
    Tile tile{.first_row = part_start(rows_, row_parts_, row_part),
              .b = b + batch % b_.batches * panels.elements() * element_bytes_};
    tile.rows = part_start(rows_, row_parts_, row_part + 1) - tile.first_row;
    a_.fill(a, zeros_.data(), batch, tile.first_row, tile.rows, table_.in(scratch));

    Finisher finisher(epilogue_, batch, slots, registers_.in(scratch));
    const int64_t end = part_start(panels.count(), panel_parts_, panel_part + 1);
    for (tile.end_panel = part_start(panels.count(), panel_parts_, panel_part);
         tile.end_panel < end;) {
      tile.first_panel = tile.end_panel;
      tile.end_panel = std::min(tile.first_panel + tile_panels_, end);
      tile.first_column = panels.first_column(tile.first_panel);
      tile.columns =
          std::min(panels.first_column(tile.end_panel), panels.columns) - tile.first_column;
      tile.continues = tile.end_panel < end;
      if (routine_.sweeps) {
        sweep(tile, finisher, scratch);
      } else {
        for (const Slab& slab : slabs_) add_slab(tile, slab, finisher, scratch);
      }
    }
  }

  void sweep(const Tile& tile, const Finisher& finisher, std::byte* scratch) const {
    // Memory for the results is asked for at least this much of a strip's work before they are due.
    constexpr int64_t kColumnsAhead = 64;
    const int64_t steps = a_.taps() * depth_;
    const Strips strips(tile.rows, kStripRows);
    const char* weights = tile.b + b_.panels.start(tile.first_panel) * element_bytes_;
    Strip strip{.tap_stride = tile.rows,
                .taps = a_.taps(),
                .depth = depth_,
                .b = weights,
                .rows_ahead = kStripRows * ceil_div(kColumnsAhead, tile.columns)};
    strip.prefetch = weights + steps * tile.columns * element_bytes_;
    if (tile.continues) strip.prefetch_step = weight_prefetch_step(strips);
    for (int64_t i = 0; i < strips.count; i += strip.count) {
      strip.count = strips.end_of_equals(i) - i;
      const int64_t row = tile.first_row + strips.start(i);
      strip.a = table_.in(scratch) + strips.start(i);
      strip.ending = finisher.ending(row, tile.first_column);
      strip.result =
          finisher.destination(row, tile.first_column, {nullptr, 0, strips.rows(i), tile.columns});
      simd_.sweep(strip);
      strip.prefetch +=
          strip.count * (tile.end_panel - tile.first_panel) * steps * strip.prefetch_step;
    }
  }

  /// After the last slab, it runs the epilogue on each block while that is still in the cache.
  void add_slab(const Tile& tile, const Slab& slab, Finisher& finisher, std::byte* scratch) const {
    const Panels& panels = b_.panels;
    const bool first = &slab == slabs_.data();
    const bool last = &slab == &slabs_.back();
    const int64_t left = tile.first_column;
    const int64_t stride = round_up(tile.columns, simd_.lanes);
    const Strips strips(tile.rows, multiply_.rows);
    // Sums that go straight to their place need no room, so only the rows of `a` limit a block.
    constexpr int64_t kDirectStrips = 8;
    const int64_t block_strips = std::max(kBlockPoints / stride / multiply_.rows,
                                          routine_.epilogue.is_direct() ? kDirectStrips : 1);
    const int64_t steps = slab.steps();
    // The tile's part of this slab is dense, since several panels come only with one slab.
    const char* weights =
        tile.b + (panels.start(tile.first_panel) +
                  (slab.first_tap * depth_ + slab.offset) * panels.width(tile.first_panel)) *
                     element_bytes_;

    Strip strip{.tap_stride = tile.rows,
                .offset = slab.offset,
                .taps = slab.taps,
                .depth = slab.depth,
                .zeros = zeros_.data(),
                .corrects = slab.corrects,
                .aside = aside_};
    // The next weights follow these in memory.
    strip.prefetch = weights + steps * stride * element_bytes_;
    if (!streams_ && (!last || tile.continues)) strip.prefetch_step = weight_prefetch_step(strips);
    // With weights that stay in the cache, it is the next block's rows that are worth fetching.
    const bool fetches_rows = first && last && !tile.continues && slab.taps == 1 && !streams_;
    if (fetches_rows)
      strip.prefetch_step =
          ceil_div(multiply_.rows * int64_t{sizeof(float)}, tile.end_panel - tile.first_panel);
    if (widens_) {
      simd_.widen(panels.dtype, weights, wide_.in(scratch), steps * stride);
      weights = reinterpret_cast<const char*>(wide_.in(scratch));
    }
    const int64_t column_bytes = steps * (widens_ ? int64_t{sizeof(float)} : element_bytes_);
    for (int64_t begin = 0; begin < strips.count; begin += block_strips) {
      const int64_t end = std::min(begin + block_strips, strips.count);
      const int64_t top = strips.start(begin);
      if (fetches_rows) {
        strip.rows_ahead = strips.start(end) - top;
        strip.prefetch =
            reinterpret_cast<const char*>(table_.in(scratch)[strips.start(end) - 1] + depth_);
      }
      float* sums = sums_.in(scratch) + (first && last ? 0 : top * stride);
      for (int64_t panel = tile.first_panel; panel < tile.end_panel; ++panel) {
        const int64_t column = panels.first_column(panel);
        strip.b = weights + (column - left) * column_bytes;
        for (int64_t i = begin; i < end; i += strip.count) {
          strip.count = std::min(end, strips.end_of_equals(i)) - i;
          const int64_t row = strips.start(i);
          strip.a = table_.in(scratch) + slab.first_tap * tile.rows + row;
          strip.result = {sums + (row - top) * stride + column - left, stride, strips.rows(i),
                          panels.width(panel)};
          if (!first) strip.earlier = {strip.result.data, stride, 1};
          if (last) {
            strip.ending = finisher.ending(tile.first_row + row, column);
            strip.result = finisher.destination(tile.first_row + row, column, strip.result);
          }
          if (streams_ &&
              panel + kStreams <= std::min(tile.end_panel, panels.columns / simd_.panel_columns)) {
            multiply_.run_row(strip, steps * simd_.panel_columns);
            panel += kStreams - 1;
          } else {
            multiply_.run(strip);
          }
          strip.prefetch += strip.count * steps * strip.prefetch_step;
        }
      }
      if (last)
        finisher.complete(tile.first_row + top, left,
                          {sums, stride, strips.start(end) - top, tile.columns});
    }
  }

  const ProductRoutine& routine_;
  const Simd& simd_;
  int threads_;
  Epilogue::Bound epilogue_;
  int64_t batches_;
  int64_t rows_;
  LeftOperand::Copy copy_;
  RowTable a_;
  int64_t depth_;
  int64_t aside_;
  RightOperand b_;
  int64_t element_bytes_ = static_cast<int64_t>(size_of(b_.panels.dtype));
  size_t b_offset_;
  Multiplier multiply_;
  /// Whether each slab of 16-bit weights is made floats before the strips read it.
  bool widens_ = false;
  /// Whether it has one row, and reads several panels at once.
  bool streams_ = false;
  std::vector<Slab> slabs_;
  std::vector<float> zeros_;
  int64_t row_parts_ = 0;
  int64_t panel_parts_ = 0;
  int64_t tile_panels_ = 1;
  Layout scratch_;
  Layout::Array<std::byte> registers_;
  Layout::Array<const float*> table_;
  Layout::Array<float> sums_;
  Layout::Array<float> wide_;
};

Job ProductRoutine::bind(const Sizes& sizes, int threads) const {
  ProductJob job(*this, sizes, threads);
  return {job.scratch_bytes(), std::move(job)};
}

}  // namespace

std::shared_ptr<const Routine> product_routine(const kernel::Problem& problem,
                                               const Blocking& blocking, const Simd& simd) {
  const kernel::Product& product = *problem.product();
  const bool has_faster =
      product.dtype == DType::uint8 && !product.shifted && simd.for_unsigned != nullptr;
  return std::make_shared<ProductRoutine>(problem, blocking, false,
                                          has_faster ? *simd.for_unsigned : simd);
}

bool has_sweep_routine(const kernel::Problem& problem, const Simd& simd) {
  // It sums without slabs, so the rounding error grows with the depth.
  constexpr int64_t kMostDepth = 1024;
  const kernel::Product& product = *problem.product();
  return product.dtype == DType::float32 && provably_le(1, product.depth) &&
         provably_le(product.depth * product.taps(), kMostDepth) &&
         provably_multiple(product.columns, simd.lanes) &&
         Epilogue(problem, false, simd).is_light();
}

std::shared_ptr<const Routine> sweep_routine(const kernel::Problem& problem,
                                             const Blocking& blocking, const Simd& simd) {
  return std::make_shared<ProductRoutine>(problem, blocking, true, simd);
}

}  // namespace burnish::cpu
