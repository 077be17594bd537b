// Matrix products and convolutions, with their epilogues.
#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "cpu/machine.h"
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

/// The right-hand operand at one shape.
struct RightOperand {
  RightOperand(const kernel::Product& product, const Sizes& sizes, const Simd& simd)
      : panels{&simd, product.taps(), evaluate(product.depth, sizes),
               evaluate(product.columns, sizes)},
        matrix{.dtype = product.dtype,
               .offset = evaluate(product.b.offset, sizes),
               .tap_stride = evaluate(product.b.strides[3], sizes),
               .depth_stride = evaluate(product.b.strides[2], sizes),
               .column_stride = evaluate(product.b.strides[1], sizes)},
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

class ProductRoutine final : public Routine {
 public:
  ProductRoutine(const kernel::Problem& problem, const Simd& simd)
      : product(*problem.product()),
        a_elements(problem.slots[product.a.slot].elements),
        epilogue(compile(problem, {problem.kernel.outer[1], problem.kernel.outer[2]}, simd)),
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

  /// The operands that have to be converted for each run.
  struct Workspace {
    Layout layout;
    Layout::Array<float> a;
    Layout::Array<float> b;
  };

  Workspace plan_workspace(const Sizes& sizes) const {
    Workspace plan;
    plan.a = plan.layout.add<float>(is_half(product.dtype) ? evaluate(a_elements, sizes) : 0);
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
        a_(routine.product, sizes),
        b_(routine.product, sizes, simd_),
        slabs_(cut_into_slabs(b_.panels.taps, b_.panels.depth)),
        zeros_(routine.product.window.empty() ? 0 : b_.panels.depth),
        workspace_(routine.plan_workspace(sizes)) {
    if (batches_ <= 0 || rows_ <= 0 || b_.panels.columns <= 0) return;
    share_out(threads);
    const int64_t task_rows = ceil_div(strips(), row_parts_) * kStripRows;
    registers_ =
        scratch_.add<std::byte>(static_cast<int64_t>(Machine::scratch_bytes(routine.epilogue)));
    table_ = scratch_.add<const float*>(task_rows * b_.panels.taps);
    sums_ = scratch_.add<float>(task_rows * simd_.panel_columns);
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

  /// Panels are shared out before rows are, so that few threads fetch each weight.
  void share_out(int threads) {
    constexpr int64_t kLeastTaskWork = 1 << 16;
    constexpr int64_t kLeastStrips = 4;
    const int64_t work = strips() * b_.panels.elements();
    const int64_t wanted =
        std::clamp<int64_t>(work / kLeastTaskWork, 1, ceil_div(tasks_for(threads), batches_));
    row_parts_ = ceil_div(strips(), kTaskStrips);
    panel_parts_ = std::min(b_.panels.count(), ceil_div(wanted, row_parts_));
    const auto tasks = [&] { return batches_ * row_parts_ * panel_parts_; };
    while (row_parts_ * panel_parts_ < wanted && tasks() % threads != 0 &&
           (row_parts_ + 1) * kLeastStrips <= strips()) {
      ++row_parts_;
    }
  }

  const float* left_operand(const Launch& launch) const {
    const kernel::Product& product = routine_.product;
    const void* stored = launch.slots[product.a.slot];
    if (!is_half(product.dtype)) return static_cast<const float*>(stored);
    constexpr int64_t kChunk = 1 << 14;
    float* wide = workspace_.a.in(launch.workspace);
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

  void run_task(int64_t task, const float* a, const float* b, std::span<void* const> slots,
                std::byte* scratch) const {
    const Panels& panels = b_.panels;
    const int64_t panel_part = task % panel_parts_;
    const int64_t row_part = task / panel_parts_ % row_parts_;
    const int64_t batch = task / panel_parts_ / row_parts_;
    const int64_t first_row = part_start(strips(), row_parts_, row_part) * kStripRows;
    const int64_t rows =
        std::min(part_start(strips(), row_parts_, row_part + 1) * kStripRows, rows_) - first_row;
    const float** table = table_.in(scratch);
    a_.fill(a, zeros_.data(), batch, first_row, rows, table);

    Machine machine(routine_.epilogue, cells_, slots, registers_.in(scratch));
    machine.cell(0) = batch;
    const int64_t block_rows = kBlockPoints / simd_.panel_columns / kStripRows * kStripRows;
    const int64_t last_panel = part_start(panels.count(), panel_parts_, panel_part + 1);
    for (int64_t panel = part_start(panels.count(), panel_parts_, panel_part); panel < last_panel;
         ++panel) {
      const int64_t width = panels.width(panel);
      const float* weights = b + batch % b_.batches * panels.elements() + panels.start(panel);
      machine.cell(2) = panels.first_column(panel);
      for (const Slab& slab : slabs_) {
        const bool last = &slab == &slabs_.back();
        const int64_t steps = slab.taps * slab.depth;
        Strip strip{.offset = slab.offset,
                    .taps = slab.taps,
                    .depth = slab.depth,
                    .b = weights,
                    .accumulate = &slab != slabs_.data()};
        // The next slab follows this one in memory, and the strips share the work of fetching it.
        weights += steps * width;
        strip.prefetch = reinterpret_cast<const char*>(weights);
        if (!last || panel + 1 < last_panel) {
          strip.prefetch_step = std::min(
              ceil_div(width * int64_t{sizeof(float)}, ceil_div(rows, kStripRows)), kCacheLine);
        }
        for (int64_t top = 0; top < rows; top += block_rows) {
          const int64_t height = std::min(block_rows, rows - top);
          float* sums = sums_.in(scratch) + (slabs_.size() == 1 ? 0 : top * width);
          for (int64_t r = 0; r < height; r += kStripRows) {
            strip.a = table + (top + r) * panels.taps + slab.first_tap * kStripRows;
            strip.result = {sums + r * width, width, std::min(kStripRows, height - r), width};
            simd_.multiply(strip);
            strip.prefetch += steps * strip.prefetch_step;
          }
          if (!last) continue;
          machine.cell(1) = first_row + top;
          machine.shape() = {height, panels.used_width(panel)};
          machine.set_accumulator({sums, width, 1});
          for (const Phase& phase : routine_.epilogue.phases) machine.run(phase);
        }
      }
    }
  }

  const ProductRoutine& routine_;
  const Simd& simd_;
  std::vector<int64_t> cells_;
  int64_t batches_;
  int64_t rows_;
  int64_t a_elements_;
  RowTable a_;
  RightOperand b_;
  std::vector<Slab> slabs_;
  std::vector<float> zeros_;
  ProductRoutine::Workspace workspace_;
  int64_t row_parts_ = 0;
  int64_t panel_parts_ = 0;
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
