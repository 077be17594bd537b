// Convolutions whose groups are too narrow to fill a vector, so that vectors span the groups.
#include <algorithm>
#include <utility>

#include "core/strides.h"
#include "cpu/epilogue.h"
#include "cpu/left_operand.h"
#include "cpu/right_operand.h"
#include "cpu/routine.h"
#include "cpu/row_table.h"

namespace burnish::cpu {
namespace {

/// The product whose `a` has the channels of all groups as its depth.
kernel::Product across_groups(kernel::Product product) {
  product.depth = product.depth * product.batch;
  product.batch = 1;
  return product;
}

class DepthwiseRoutine final : public Routine {
 public:
  DepthwiseRoutine(const kernel::Problem& problem, const Blocking& blocking, bool rolls,
                   const Simd& simd)
      : simd(simd),
        rolls(rolls),
        threads(blocking.threads),
        product(*problem.product()),
        group(product.depth.value()),
        channels(product.batch.value() * group),
        a(across_groups(product), false, simd),
        epilogue(problem, true, simd) {}

  std::string packing(int slot) const override {
    return slot == product.b.slot ? "by tap, of " + RightOperand(product, {}, simd).name() : "";
  }

  Tensor pack(int /*slot*/, const Tensor& weight) const override {
    const Shape by = evaluate(product.b.strides, {});
    return dense_copy(strided_view(weight, {product.taps(), group, channels / group, group},
                                   {by[3], by[2], by[0], by[1]}, product.b.offset.value()))
        .converted(DType::float32);
  }

  size_t workspace(const Sizes& sizes) const override { return a.workspace(sizes); }
  Job bind(const Sizes& sizes, int threads) const override;

  const Simd& simd;
  /// Whether it takes the loop that keeps the weights in registers, wherever that serves.
  bool rolls;
  int threads;
  kernel::Product product;
  int64_t group;
  int64_t channels;
  LeftOperand a;
  Epilogue epilogue;
};

/// A task is a run of pixels.
class DepthwiseJob {
 public:
  DepthwiseJob(const DepthwiseRoutine& routine, const Sizes& sizes, int threads)
      : routine_(routine),
        threads_(std::min(threads, routine.threads)),
        epilogue_(routine.epilogue, sizes),
        rows_(evaluate(routine.product.rows(), sizes)),
        copy_(routine.a, sizes),
        a_(routine.a.seen(), sizes),
        tasks_(std::min(ceil_div(rows_ * routine.channels * a_.taps(), kLeastTaskWork),
                        tasks_for(threads_))) {
    constexpr int64_t kCached = 1 << 16;
    constexpr int64_t kMostReads = 4;
    int64_t reads = 1;
    for (const kernel::WindowAxis& axis : routine.product.window) reads *= axis.step;
    if (rows_ * routine.channels * reads > kCached && reads <= kMostReads) reads_ahead_ = reads;
  }

  size_t scratch_bytes() const { return scratch_.bytes(); }

  void operator()(const Launch& launch) const {
    const float* a = copy_.run(launch);
    const Slide slide{.x = a,
                      .step = a_.step(),
                      .weights = static_cast<const float*>(launch.slots[routine_.product.b.slot]),
                      .group = routine_.group,
                      .prefetch_step = reads_ahead_};
    launch.run(tasks_, threads_, [&](int64_t task, int thread) {
      std::byte* scratch = launch.scratch(thread);
      Finisher finisher(epilogue_, 0, launch.slots, registers_.in(scratch));
      const int64_t first = part_start(rows_, tasks_, task);
      a_.for_each_run(0, first, part_start(rows_, tasks_, task + 1) - first,
                      [&](int64_t row, int64_t count, std::span<const RowTable::Reach> reaches) {
                        if (routine_.rolls && roll_pixels(slide, row, count, reaches, finisher))
                          return;
                        run_pixels(slide, row, count, reaches, finisher, scratch);
                      });
    });
  }

 private:
  /// Below this many multiplications, a task costs more to hand over than to do.
  static constexpr int64_t kLeastTaskWork = 1 << 16;

  /// It is false, and does nothing, if more of the run's window than its rim is in the padding.
  bool roll_pixels(const Slide& slide, int64_t row, int64_t count,
                   std::span<const RowTable::Reach> reaches, const Finisher& finisher) const {
    // What this many pixels read stays in the cache from one vector of channels to the next.
    constexpr int64_t kMostPixels = 16;
    const auto is_outside = [](const RowTable::Reach& reach) { return reach.begin == reach.end; };
    const auto* const all = reaches.data();
    while (!reaches.empty() && is_outside(reaches[1])) reaches = reaches.subspan(kRollTaps);
    while (!reaches.empty() && is_outside(reaches[reaches.size() - 2]))
      reaches = reaches.first(reaches.size() - kRollTaps);
    if (reaches.empty() || reaches[1].begin > 0 || reaches[1].end < count) return false;

    Roll roll{.line_stride =
                  reaches.size() > kRollTaps ? reaches[kRollTaps].offset - reaches[0].offset : 0,
              .pixel_stride = reaches[1].offset - reaches[0].offset,
              .step = routine_.product.window.back().step,
              .lines = std::ssize(reaches) / kRollTaps,
              .weights = slide.weights + (reaches.data() - all) * routine_.channels,
              .tail = finisher.ending(row, 0).tail};
    const Strips pieces(count, kMostPixels);
    for (int64_t i = 0; i < pieces.count; ++i) {
      const int64_t first = pieces.start(i);
      roll.x = slide.x + reaches[1].offset + first * slide.step;
      roll.starts_inside = reaches[0].begin <= first && first < reaches[0].end;
      roll.ends_inside = first + pieces.rows(i) <= reaches[2].end;
      roll.result =
          finisher.destination(row + first, 0, {nullptr, 0, pieces.rows(i), routine_.channels});
      routine_.simd.roll(roll);
    }
    return true;
  }

  /// Cuts the run wherever a tap enters or leaves the input.
  void run_pixels(Slide slide, int64_t row, int64_t count, std::span<const RowTable::Reach> reaches,
                  Finisher& finisher, std::byte* scratch) const {
    const int64_t channels = routine_.channels;
    const kernel::WindowAxis& last = routine_.product.window.back();
    Tap* taps = taps_.in(scratch);
    for (int64_t pixel = 0, end = 0; pixel < count; pixel = end) {
      end = routine_.epilogue.is_direct() ? count : std::min(count, pixel + block_pixels_);
      const auto holds = [&](const RowTable::Reach& reach) {
        return reach.begin <= pixel && pixel < reach.end;
      };
      size_t inside = 0;
      for (int64_t t = 0; t < std::ssize(reaches); ++t) {
        const RowTable::Reach& reach = reaches[t];
        if (reach.end <= pixel) continue;
        end = std::min(end, reach.begin > pixel ? reach.begin : reach.end);
        if (holds(reach))
          taps[inside++] = {reach.offset + pixel * slide.step, t * routine_.group * channels};
      }
      const Rows block{sums_.in(scratch), channels, end - pixel, channels};
      slide.taps = {taps, inside};
      // Every line of the window has the same taps inside, if it has any.
      const bool whole_lines = last.step == 1 && last.dilation == 1 &&
                               std::cmp_greater_equal(inside, last.size) &&
                               taps[last.size - 1].weight - taps[0].weight ==
                                   (last.size - 1) * routine_.group * channels &&
                               taps[0].weight % (last.size * routine_.group * channels) == 0;
      slide.line = whole_lines ? last.size : 1;
      // What lies a whole run of outputs further on is new to the next run.
      slide.prefetch =
          slide.x + reaches.back().offset + count * slide.step + pixel * channels * reads_ahead_;
      slide.result = finisher.destination(row + pixel, 0, block);
      slide.ending = finisher.ending(row + pixel, 0);
      routine_.simd.slide(slide);
      finisher.complete(row + pixel, 0, block);
    }
  }

  const DepthwiseRoutine& routine_;
  int threads_;
  Epilogue::Bound epilogue_;
  int64_t rows_;
  LeftOperand::Copy copy_;
  RowTable a_;
  int64_t tasks_;
  /// The inputs to prefetch for each output.
  int64_t reads_ahead_ = 0;
  int64_t block_pixels_ = std::max<int64_t>(kBlockPoints / routine_.channels / 4, 1) * 4;
  Layout scratch_;
  Layout::Array<std::byte> registers_ =
      scratch_.add<std::byte>(static_cast<int64_t>(routine_.epilogue.scratch_bytes()));
  Layout::Array<Tap> taps_ = scratch_.add<Tap>(a_.taps());
  Layout::Array<float> sums_ = scratch_.add<float>(block_pixels_ * routine_.channels);
};

Job DepthwiseRoutine::bind(const Sizes& sizes, int threads) const {
  DepthwiseJob job(*this, sizes, threads);
  return {job.scratch_bytes(), std::move(job)};
}

}  // namespace

bool has_depthwise_routine(const kernel::Problem& problem, const Simd& simd) {
  const kernel::Product& product = *problem.product();
  return is_float(product.dtype) && !product.window.empty() && is_packed_ahead(problem) &&
         product.batch.is_constant() && product.batch != 1 && product.columns == product.depth &&
         (product.depth == 1 || (product.depth == 4 && simd.lanes >= 4)) &&
         product.batch.value() * product.depth.value() >= simd.lanes;
}

std::shared_ptr<const Routine> depthwise_routine(const kernel::Problem& problem,
                                                 const Blocking& blocking, const Simd& simd) {
  return std::make_shared<DepthwiseRoutine>(problem, blocking, false, simd);
}

bool has_roll_routine(const kernel::Problem& problem, const Simd& simd) {
  const kernel::Product& product = *problem.product();
  if (!has_depthwise_routine(problem, simd) || product.depth != 1 || product.window.size() > 2)
    return false;
  const kernel::WindowAxis& last = product.window.back();
  return last.size == kRollTaps && last.step <= 2 && last.dilation == 1 &&
         product.taps() <= kRollTaps * kRollTaps &&
         Epilogue(problem, true, simd).only_biases_and_clamps();
}

std::shared_ptr<const Routine> roll_routine(const kernel::Problem& problem,
                                            const Blocking& blocking, const Simd& simd) {
  return std::make_shared<DepthwiseRoutine>(problem, blocking, true, simd);
}

}  // namespace burnish::cpu
