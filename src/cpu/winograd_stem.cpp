// Shallow convolutions with a tall window and a step of 2, as in a 7 × 7 stem, by Winograd's method
// along the height alone. The even and the odd lines each meet four weights, so a band of four
// output lines is two F(4, 4) that share their sums: 14 multiplications where the direct way
// takes 28.
#include <algorithm>
#include <array>

#include "cpu/epilogue.h"
#include "cpu/left_operand.h"
#include "cpu/right_operand.h"
#include "cpu/routine.h"

namespace burnish::cpu {
namespace {

constexpr int64_t kBand = 4;
constexpr int64_t kPhases = 2;
constexpr int64_t kPoints = 7;
/// Those of `winograd_band`. The last point is infinity.
constexpr std::array<double, kPoints - 1> kFinitePoints{0, 1, -1, 2, -2, 0.5};

/// What each line of a phase, and each of its weights, adds to a point.
struct Shares {
  std::array<float, kPoints> lines{};
  std::array<double, kBand> weights{};
};

constexpr Shares shares_of(size_t point) {
  const bool is_finite = point < kFinitePoints.size();
  // The lines take the coefficients of the polynomial whose roots are the other finite points.
  Shares shares{{1}, {0, 0, 0, 1}};
  double value = 1;
  for (size_t other = 0; other < kFinitePoints.size(); ++other) {
    if (other == point) continue;
    const auto root = static_cast<float>(kFinitePoints[other]);
    for (size_t i = kPoints; i-- > 0;)
      shares.lines[i] = (i > 0 ? shares.lines[i - 1] : 0) - root * shares.lines[i];
    if (is_finite) value *= kFinitePoints[point] - root;
  }
  for (size_t i = 0; is_finite && i < kBand; ++i)
    shares.weights[i] = i == 0 ? 1 / value : shares.weights[i - 1] * kFinitePoints[point];
  return shares;
}

constexpr std::array kShares{shares_of(0), shares_of(1), shares_of(2), shares_of(3),
                             shares_of(4), shares_of(5), shares_of(6)};

class StemRoutine final : public Routine {
 public:
  StemRoutine(const kernel::Problem& problem, const Blocking& blocking, const Simd& simd)
      : simd(simd),
        threads(blocking.threads),
        product(*problem.product()),
        a(product, true, simd),
        b(product, {}, simd),
        panels{&simd, kPoints * kPhases, a.seen().depth.value(), b.panels.columns},
        epilogue(problem, false, simd) {}

  std::string packing(int slot) const override {
    if (slot != product.b.slot) return {};
    return "Winograd bands, " + std::to_string(product.window[0].size) + " tall, of " + b.name();
  }

  Tensor pack(int /*slot*/, const Tensor& weight) const override {
    const Tensor values = weight.converted(DType::float32);
    const Matrix& from = b.matrix;
    const Tensor points(DType::float32, {panels.taps, panels.depth, panels.columns});
    auto* next = points.data<float>();
    for (int64_t tap = 0; tap < panels.taps; ++tap) {
      for (int64_t k = 0; k < panels.depth; ++k) {
        const float* top = values.data<float>() + from.offset + k / from.depth * from.tap_stride +
                           k % from.depth * from.depth_stride;
        for (int64_t c = 0; c < panels.columns; ++c)
          *next++ = transform(top + c * from.column_stride, tap / kPhases, tap % kPhases);
      }
    }
    Tensor packed(DType::float32, {panels.elements()});
    const Matrix matrix{.data = points.data(),
                        .tap_stride = panels.depth * panels.columns,
                        .depth_stride = panels.columns,
                        .column_stride = 1,
                        .depth = panels.depth};
    for (int64_t panel = 0; panel < panels.count(); ++panel)
      panels.pack(matrix, panel, packed.data());
    return packed;
  }

  /// Lines are read in whole vectors.
  size_t workspace(const Sizes& sizes) const override {
    return a.workspace(sizes) + simd.lanes * sizeof(float);
  }
  Job bind(const Sizes& sizes, int threads) const override;

  const Simd& simd;
  int threads;
  kernel::Product product;
  LeftOperand a;
  RightOperand b;
  Panels panels;
  Epilogue epilogue;

 private:
  /// `top` is a weight in the window's first line.
  float transform(const float* top, int64_t point, int64_t phase) const {
    const int64_t apart = product.window[1].size * b.matrix.tap_stride;
    double sum = 0;
    for (int64_t y = phase; y < product.window[0].size; y += kPhases)
      sum += kShares[point].weights[y / kPhases] * top[y * apart];
    return static_cast<float>(sum);
  }
};

/// A task is a band of one image.
class StemJob {
 public:
  StemJob(const StemRoutine& routine, const Sizes& sizes)
      : routine_(routine),
        epilogue_(routine.epilogue, sizes),
        copy_(routine.a, sizes),
        strides_(evaluate(routine.a.seen().a.strides, sizes)),
        images_(evaluate(routine.product.images, sizes)),
        lines_(evaluate(routine.product.window[0].input, sizes)),
        before_(evaluate(routine.product.window[0].before, sizes)),
        height_(evaluate(routine.product.window[0].output, sizes)),
        width_(evaluate(routine.product.window[1].output, sizes)) {}

  size_t scratch_bytes() const { return scratch_.bytes(); }

  void operator()(const Launch& launch) const {
    if (images_ <= 0 || height_ <= 0 || width_ <= 0) return;
    const float* a = copy_.run(launch);
    const auto* b = static_cast<const float*>(launch.slots[routine_.product.b.slot]);
    const int64_t bands = ceil_div(height_, kBand);
    launch.run(images_ * bands, routine_.threads, [&](int64_t task, int thread) {
      std::byte* scratch = launch.scratch(thread);
      const int64_t image = task / bands;
      const int64_t y = task % bands * kBand;
      transform_lines(a + image * strides_[1], kPhases * y - before_, scratch);
      Finisher finisher(epilogue_, 0, launch.slots, registers_.in(scratch));
      const Strips runs(width_, kRun);
      for (int64_t run = 0; run < runs.count; ++run) {
        const int64_t count = runs.rows(run);
        fill_table(runs.start(run), count, scratch);
        for (int64_t panel = 0; panel < panels_.count(); ++panel) {
          const int64_t columns = panels_.width(panel);
          multiply(b + panels_.start(panel), count, columns, scratch);
          float* outputs = sums_.in(scratch);
          simd_.winograd_band(outputs, count * columns);
          for (int64_t line = y; line < std::min(y + kBand, height_); ++line) {
            finisher.finish((image * height_ + line) * width_ + runs.start(run),
                            panels_.first_column(panel),
                            {outputs + (line - y) * count * columns, columns, count,
                             panels_.used_width(panel)});
          }
        }
      }
    });
  }

 private:
  /// The most pixels of a line whose sums are held at once.
  static constexpr int64_t kRun = 4 * kStripRows;

  /// The band's first line is `top`, which may lie in the padding.
  void transform_lines(const float* image, int64_t top, std::byte* scratch) const {
    for (int64_t tap = 0; tap < panels_.taps; ++tap) {
      const int64_t start = top + tap % kPhases;
      const auto lines_before = [&](int64_t line) {
        return std::min(ceil_div(std::max<int64_t>(line - start, 0), kPhases), kPoints);
      };
      const int64_t first = lines_before(0);
      const int64_t count = lines_before(lines_) - first;
      const int64_t line = count > 0 ? start + first * kPhases : 0;
      simd_.dot_each_column({image + line * strides_[3], kPhases * strides_[3], 1},
                            kShares[tap / kPhases].lines.data() + first, count, line_,
                            inputs_.in(scratch) + tap * line_);
    }
  }

  void fill_table(int64_t x, int64_t count, std::byte* scratch) const {
    const int64_t step = routine_.product.window[1].step * strides_[4];
    const float** entry = table_.in(scratch);
    for (int64_t tap = 0; tap < panels_.taps; ++tap) {
      for (int64_t i = 0; i < count; ++i)
        *entry++ = inputs_.in(scratch) + tap * line_ + (x + i) * step;
    }
  }

  void multiply(const float* b, int64_t count, int64_t columns, std::byte* scratch) const {
    const Strips strips(count, simd_.multiply.rows);
    Strip strip{.tap_stride = count, .depth = panels_.depth};
    for (int64_t point = 0; point < kPoints; ++point) {
      // At infinity only a phase's fourth weight counts, and a shorter window has none.
      strip.taps =
          point + 1 < kPoints ? kPhases : routine_.product.window[0].size - kPhases * (kBand - 1);
      strip.b = b + point * kPhases * panels_.depth * columns;
      strip.prefetch = static_cast<const char*>(strip.b);
      strip.a = table_.in(scratch) + point * kPhases * count;
      strip.result = {sums_.in(scratch) + point * count * columns, columns, count, columns};
      multiply_strips(simd_.multiply, strips, strip);
    }
  }

  const StemRoutine& routine_;
  const Simd& simd_ = routine_.simd;
  const Panels& panels_ = routine_.panels;
  Epilogue::Bound epilogue_;
  LeftOperand::Copy copy_;
  /// Of the copy.
  Shape strides_;
  int64_t images_;
  int64_t lines_;
  int64_t before_;
  int64_t height_;
  int64_t width_;
  int64_t line_ = round_up(strides_[3], simd_.lanes);
  Layout scratch_;
  Layout::Array<std::byte> registers_ =
      scratch_.add<std::byte>(static_cast<int64_t>(routine_.epilogue.scratch_bytes()));
  Layout::Array<const float*> table_ = scratch_.add<const float*>(panels_.taps * kRun);
  Layout::Array<float> inputs_ = scratch_.add<float>(panels_.taps * line_);
  Layout::Array<float> sums_ = scratch_.add<float>(kPoints * kRun * simd_.panel_columns);
};

Job StemRoutine::bind(const Sizes& sizes, int /*threads*/) const {
  StemJob job(*this, sizes);
  return {job.scratch_bytes(), std::move(job)};
}

}  // namespace

bool has_winograd_stem_routine(const kernel::Problem& problem, const Simd& simd) {
  const kernel::Product& product = *problem.product();
  if (product.window.size() != 2 || product.batch != 1 || !is_packed_ahead(problem) ||
      product.depth == 0 || product.columns == 0) {
    return false;
  }
  const kernel::WindowAxis& down = product.window[0];
  return down.step == kPhases && down.dilation == 1 && down.size > kBand + 1 &&
         down.size <= kPhases * kBand && LeftOperand(product, true, simd).joins();
}

std::shared_ptr<const Routine> winograd_stem_routine(const kernel::Problem& problem,
                                                     const Blocking& blocking, const Simd& simd) {
  return std::make_shared<StemRoutine>(problem, blocking, simd);
}

}  // namespace burnish::cpu
