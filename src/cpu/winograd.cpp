// 3 × 3 convolutions by Winograd's method. A tile of m × m outputs takes (m + 2)² multiplications
// for each pair of channels, where the direct way takes 9 m².
#include <algorithm>
#include <array>
#include <vector>

#include "cpu/epilogue.h"
#include "cpu/left_operand.h"
#include "cpu/right_operand.h"
#include "cpu/routine.h"
#include "cpu/row_table.h"

namespace burnish::cpu {
namespace {

/// Keeps the points of a tile, which are often a power of two apart, in different cache sets.
constexpr int64_t kSkew = 16;

const Transforms& transforms_for(DType dtype, int64_t side, const Simd& simd) {
  if (!is_float(dtype)) return simd.winograd2_codes;
  return side == 2 ? simd.winograd2 : simd.winograd4;
}

/// Three weights at the points of cpu/winograd-inl.h, of which a side of 2 uses the first four.
std::array<float, 6> transform_weights(int64_t side, float a, float b, float c) {
  if (side == 2) return {a, (a + c + b) / 2, (a + c - b) / 2, c};
  return {
      a / 4, (a + c + b) / -6, (a + c - b) / -6, (a + 4 * c + 2 * b) / 24, (a + 4 * c - 2 * b) / 24,
      c};
}

/// The product whose rows are tiles, and whose taps are their points.
kernel::Product by_tiles(kernel::Product product, int64_t side) {
  for (kernel::WindowAxis& axis : product.window)
    axis = {axis.input, ceil_div(axis.output, Dim(side)), side + 2, side, 1, axis.before};
  return product;
}

class WinogradRoutine final : public Routine {
 public:
  WinogradRoutine(const kernel::Problem& problem, int64_t side, const Blocking& blocking,
                  const Simd& simd)
      : simd(simd),
        side(side),
        blocking(blocking),
        product(*problem.product()),
        a(product, false, simd),
        b(product, {}, simd),
        panels{&simd, (side + 2) * (side + 2), b.panels.depth, b.panels.columns},
        epilogue(problem, false, simd) {}

  std::string packing(int slot) const override {
    return slot == product.b.slot ? "Winograd " + std::to_string(side) + " of " + b.name() : "";
  }

  Tensor pack(int /*slot*/, const Tensor& weight) const override {
    const Tensor values =
        weight.dtype() == DType::float32 ? weight : weight.converted(DType::float32);
    Tensor packed(DType::float32, {b.batches * panels.elements()});
    const int64_t depth = b.matrix.depth;
    const Tensor points(DType::float32, {panels.taps, depth, simd.panel_columns});
    for (int64_t piece = 0; piece < b.pieces(); ++piece) {
      const int64_t batch = piece / panels.count();
      const int64_t panel = piece % panels.count();
      std::fill_n(points.data<float>(), points.size(), 0.0F);
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t c = 0; c < panels.used_width(panel); ++c) {
          transform(values.data<float>() + b.matrix.offset + batch * b.batch_stride +
                        k * b.matrix.depth_stride +
                        (panels.first_column(panel) + c) * b.matrix.column_stride,
                    points.data<float>() + k * simd.panel_columns + c, depth * simd.panel_columns);
        }
      }
      const Tensor held = points.converted(is_float(product.dtype) ? DType::float32 : DType::int16);
      const Panels one{&simd, panels.taps, panels.depth, panels.used_width(panel)};
      one.pack(
          {held.dtype(), held.data(), 0, depth * simd.panel_columns, simd.panel_columns, 1, depth},
          0, packed.data<float>() + batch * panels.elements() + panels.start(panel));
    }
    return packed;
  }

  size_t workspace(const Sizes& sizes) const override { return a.workspace(sizes); }
  Job bind(const Sizes& sizes, int threads) const override;

  const Simd& simd;
  int64_t side;
  Blocking blocking;
  kernel::Product product;
  LeftOperand a;
  RightOperand b;
  Panels panels;
  Epilogue epilogue;

 private:
  /// From the nine taps of one filter to its points.
  void transform(const float* taps, float* points, int64_t point_stride) const {
    // Four times a code's points are whole numbers.
    const float gain = is_float(product.dtype) ? 1 : 4;
    const int64_t apart = b.matrix.tap_stride;
    std::array<std::array<float, 6>, 3> lines{};
    for (int64_t y = 0; y < 3; ++y, taps += 3 * apart)
      lines[y] = transform_weights(side, taps[0], taps[apart], taps[2 * apart]);
    for (int64_t x = 0; x < side + 2; ++x) {
      const auto column = transform_weights(side, lines[0][x], lines[1][x], lines[2][x]);
      for (int64_t y = 0; y < side + 2; ++y)
        points[(y * (side + 2) + x) * point_stride] = gain * column[y];
    }
  }
};

/// A task is a run of tiles times a run of panels, in one batch.
class WinogradJob {
 public:
  WinogradJob(const WinogradRoutine& routine, const Sizes& sizes, int threads)
      : routine_(routine),
        simd_(routine.simd),
        panels_(routine.panels),
        side_(routine.side),
        threads_(std::min(threads, routine.blocking.threads)),
        epilogue_(routine.epilogue, sizes),
        batches_(evaluate(routine.product.batch, sizes)),
        height_(evaluate(routine.product.window[0].output, sizes)),
        width_(evaluate(routine.product.window[1].output, sizes)),
        tiles_(evaluate(by_tiles(routine.product, side_).rows(), sizes)),
        copy_(routine.a, sizes),
        a_(by_tiles(routine.a.seen(), side_), sizes),
        zeros_(panels_.depth) {
    if (batches_ <= 0 || tiles_ <= 0) return;
    tile_parts_ = ceil_div(tiles_, routine.blocking.rows);
    // Each run of panels transforms the inputs again, and each run of tiles reads the weights
    // again.
    if (batches_ * tile_parts_ < threads_) {
      panel_parts_ = std::min(ceil_div(threads_, batches_ * tile_parts_), panels_.count());
    } else if (batches_ == 1) {
      tile_parts_ = std::min(round_up(tile_parts_, threads_), tiles_);
    }
    const int64_t most = ceil_div(tiles_, tile_parts_);
    input_stride_ = round_up(most * panels_.depth, 2 * kSkew) + kSkew;
    sum_stride_ = round_up(most * simd_.panel_columns, 2 * kSkew) + kSkew;
    registers_ = scratch_.add<std::byte>(static_cast<int64_t>(routine.epilogue.scratch_bytes()));
    table_ = scratch_.add<const float*>(most * panels_.taps);
    inputs_ = scratch_.add<float>(panels_.taps * input_stride_);
    sums_ = scratch_.add<float>(panels_.taps * sum_stride_);
    outputs_ = scratch_.add<float>(side_ * side_ * most * simd_.panel_columns);
  }

  size_t scratch_bytes() const { return scratch_.bytes(); }

  void operator()(const Launch& launch) const {
    if (tile_parts_ == 0) return;
    const float* a = copy_.run(launch);
    const auto* b = static_cast<const float*>(launch.slots[routine_.product.b.slot]);
    launch.run(batches_ * tile_parts_ * panel_parts_, threads_, [&](int64_t task, int thread) {
      std::byte* scratch = launch.scratch(thread);
      const int64_t panel_part = task % panel_parts_;
      const int64_t tile_part = task / panel_parts_ % tile_parts_;
      const int64_t batch = task / panel_parts_ / tile_parts_;
      const int64_t first = part_start(tiles_, tile_parts_, tile_part);
      const int64_t count = part_start(tiles_, tile_parts_, tile_part + 1) - first;
      a_.fill(a, zeros_.data(), batch, first, count, table_.in(scratch));
      transform_inputs(count, scratch);
      Finisher finisher(epilogue_, batch, launch.slots, registers_.in(scratch));
      for (int64_t panel = part_start(panels_.count(), panel_parts_, panel_part);
           panel < part_start(panels_.count(), panel_parts_, panel_part + 1); ++panel) {
        multiply(b + batch % routine_.b.batches * panels_.elements(), panel, count, scratch);
        transform_outputs(panel, first, count, finisher, scratch);
      }
    });
  }

 private:
  /// Afterwards the table has the rows of each point.
  void transform_inputs(int64_t count, std::byte* scratch) const {
    const float** table = table_.in(scratch);
    for (int64_t tile = 0; tile < count; ++tile) {
      transforms_.input(
          table + tile, count,
          {inputs_.in(scratch) + tile * panels_.depth, input_stride_, panels_.taps, depth_});
    }
    for (int64_t point = 0; point < panels_.taps; ++point) {
      for (int64_t tile = 0; tile < count; ++tile) {
        float* row = inputs_.in(scratch) + point * input_stride_ + tile * panels_.depth;
        if (has_codes_) simd_.codes.correct(row, depth_);
        table[point * count + tile] = row;
      }
    }
  }

  void multiply(const float* b, int64_t panel, int64_t count, std::byte* scratch) const {
    constexpr int64_t kCacheLine = 64;
    constexpr int64_t kFloatsAhead = 2048;
    const Multiplier& multiplier = has_codes_ ? simd_.codes.multiply : simd_.multiply;
    const Strips strips(count, multiplier.rows);
    const int64_t width = panels_.width(panel);
    Strip strip{.depth = depth_,
                .corrects = has_codes_,
                .prefetch_step =
                    std::min(ceil_div(width * int64_t{sizeof(float)}, strips.count), kCacheLine)};
    b += panels_.start(panel);
    for (int64_t point = 0; point < panels_.taps; ++point, b += panels_.depth * width) {
      strip.b = b;
      strip.prefetch =
          reinterpret_cast<const char*>(b + std::max(panels_.depth * width, kFloatsAhead));
      strip.a = table_.in(scratch) + point * count;
      strip.result = {sums_.in(scratch) + point * sum_stride_, width, count, width};
      multiply_strips(multiplier, strips, strip);
    }
  }

  /// Tiles that are side by side give whole runs of the product's rows to the epilogue.
  void transform_outputs(int64_t panel, int64_t first, int64_t count, Finisher& finisher,
                         std::byte* scratch) const {
    const int64_t across = ceil_div(width_, side_);
    const int64_t down = ceil_div(height_, side_);
    const int64_t width = panels_.width(panel);
    float* outputs = outputs_.in(scratch);
    for (int64_t tile = first; tile < first + count;) {
      const int64_t run = std::min(across - tile % across, first + count - tile);
      const int64_t line_stride = run * side_ * width;
      for (int64_t i = 0; i < run; ++i) {
        transforms_.output({sums_.in(scratch) + (tile - first + i) * width, sum_stride_, 1},
                           {outputs + i * side_ * width, line_stride, side_, width});
      }
      const int64_t x = tile % across * side_;
      const int64_t y = tile / across % down * side_;
      const int64_t row = (tile / across / down * height_ + y) * width_ + x;
      for (int64_t line = 0; line < std::min(side_, height_ - y); ++line) {
        finisher.finish(row + line * width_, panels_.first_column(panel),
                        {outputs + line * line_stride, width, std::min(run * side_, width_ - x),
                         panels_.used_width(panel)});
      }
      tile += run;
    }
  }

  const WinogradRoutine& routine_;
  const Simd& simd_;
  const Panels& panels_;
  int64_t side_;
  const Transforms& transforms_ = transforms_for(routine_.product.dtype, side_, simd_);
  bool has_codes_ = !is_float(routine_.product.dtype);
  /// Without the word of correction.
  int64_t depth_ = panels_.depth - (has_codes_ ? 1 : 0);
  int threads_;
  Epilogue::Bound epilogue_;
  int64_t batches_;
  int64_t height_;
  int64_t width_;
  int64_t tiles_;
  LeftOperand::Copy copy_;
  RowTable a_;
  std::vector<float> zeros_;
  int64_t tile_parts_ = 0;
  int64_t panel_parts_ = 1;
  int64_t input_stride_ = 0;
  int64_t sum_stride_ = 0;
  Layout scratch_;
  Layout::Array<std::byte> registers_;
  Layout::Array<const float*> table_;
  Layout::Array<float> inputs_;
  Layout::Array<float> sums_;
  Layout::Array<float> outputs_;
};

Job WinogradRoutine::bind(const Sizes& sizes, int threads) const {
  WinogradJob job(*this, sizes, threads);
  return {job.scratch_bytes(), std::move(job)};
}

}  // namespace

bool has_winograd_routine(const kernel::Problem& problem, int64_t side, const Simd& simd) {
  // Four times a sum of codes must fit in an int32.
  constexpr int64_t kDeepestCodes = (int64_t{1} << 31) / (4 * 9 * 255 * 128);
  const kernel::Product& product = *problem.product();
  const auto is_plain = [](const kernel::WindowAxis& axis) {
    return axis.size == 3 && axis.step == 1 && axis.dilation == 1;
  };
  if (product.window.size() != 2 || !std::ranges::all_of(product.window, is_plain) ||
      !is_packed_ahead(problem) || product.depth == 0 || product.columns == 0) {
    return false;
  }
  const int64_t depth = product.depth.value();
  if (is_float(product.dtype)) return depth % simd.lanes == 0;
  return side == 2 && simd.winograd2_codes.input != nullptr && depth <= kDeepestCodes &&
         depth % std::max<int64_t>(2 * simd.lanes, 4) == 0;
}

std::shared_ptr<const Routine> winograd_routine(const kernel::Problem& problem, int64_t side,
                                                const Blocking& blocking, const Simd& simd) {
  return std::make_shared<WinogradRoutine>(problem, side, blocking, simd);
}

}  // namespace burnish::cpu
