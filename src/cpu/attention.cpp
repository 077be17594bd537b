// Attention, one head and a few queries at a time, so that the scores never leave the cache.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/panels.h"
#include "cpu/routine.h"

namespace burnish::cpu {
namespace {

constexpr int64_t kBlockQueries = 4 * kStripRows;

/// An operand at one shape.
struct View {
  View() = default;
  View(const kernel::Operand& operand, DType type, const Sizes& sizes)
      : slot(operand.slot),
        dtype(type),
        offset(evaluate(operand.offset, sizes)),
        strides(evaluate(operand.strides, sizes)) {}

  void* at(const Launch& launch, int64_t batch, int64_t head, int64_t position) const {
    return static_cast<char*>(launch.slots[slot]) +
           (offset + batch * strides[0] + head * strides[1] + position * strides[2]) *
               element_bytes;
  }

  int slot = -1;
  DType dtype = DType::float32;
  int64_t element_bytes = static_cast<int64_t>(size_of(dtype));
  int64_t offset = 0;
  Shape strides;
};

/// Some queries of one head.
struct Block {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t first = 0;
  int64_t count = 0;
};

class AttentionJob {
 public:
  AttentionJob(const kernel::Problem& problem, const Simd& simd, const Sizes& sizes, int threads)
      : problem_(*problem.attention()),
        simd_(simd),
        batches_(evaluate(problem_.batch, sizes)),
        heads_(evaluate(problem_.heads, sizes)),
        key_heads_(evaluate(problem_.key_heads, sizes)),
        queries_(evaluate(problem_.queries, sizes)),
        keys_(evaluate(problem_.keys, sizes)),
        q_(problem_.q, problem_.dtype, sizes),
        k_(problem_.k, problem_.dtype, sizes),
        v_(problem_.v, problem_.dtype, sizes),
        result_(problem_.result, problem_.dtype, sizes),
        key_panels_{&simd, 1, problem_.width, keys_},
        value_panels_{&simd, 1, keys_, problem_.value_width} {
    if (problem_.bias)
      bias_ = View(*problem_.bias, problem.slots[problem_.bias->slot].dtype, sizes);
    // Each part of a head packs the keys and values again.
    parts_ =
        std::min(blocks(), ceil_div(tasks_for(threads), std::max<int64_t>(batches_ * heads_, 1)));
  }

  size_t scratch_bytes() const { return scratch_.bytes(); }

  void operator()(const Launch& launch) const {
    if (problem_.value_width == 0) return;
    launch.pool->run(batches_ * heads_ * parts_, [&](int64_t task, int thread) {
      std::byte* scratch = launch.scratch(thread);
      const int64_t part = task % parts_;
      Block block{.batch = task / parts_ / heads_, .head = task / parts_ % heads_};
      const int64_t key_head = block.head / (heads_ / key_heads_);
      const Matrix k{k_.dtype, k_.at(launch, block.batch, key_head, 0), 0, 0, 1, k_.strides[2]};
      const Matrix v{v_.dtype, v_.at(launch, block.batch, key_head, 0), 0, 0, v_.strides[2], 1};
      for (int64_t i = 0; i < key_panels_.count(); ++i)
        key_panels_.pack(k, i, packed_keys_.in(scratch));
      for (int64_t i = 0; i < value_panels_.count(); ++i)
        value_panels_.pack(v, i, packed_values_.in(scratch));
      for (int64_t i = part_start(blocks(), parts_, part);
           i < part_start(blocks(), parts_, part + 1); ++i) {
        block.first = i * kBlockQueries;
        block.count = std::min(kBlockQueries, queries_ - block.first);
        attend(launch, block, scratch);
      }
    });
  }

 private:
  int64_t blocks() const { return ceil_div(queries_, kBlockQueries); }

  void multiply(const float* a, int64_t stride, const Panels& panels, const float* b,
                const Rows& result) const {
    std::array<const float*, kBlockQueries> rows{};
    for (int64_t r = 0; r < result.rows; ++r) rows[r] = a + r * stride;
    for (int64_t panel = 0; panel < panels.count(); ++panel) {
      for (int64_t r = 0; r < result.rows; r += kStripRows) {
        simd_.multiply(
            {.a = &rows[r],
             .depth = panels.depth,
             .b = b + panels.start(panel),
             .result = {result.data + r * result.stride + panels.first_column(panel), result.stride,
                        std::min(kStripRows, result.rows - r), panels.width(panel)},
             .prefetch = reinterpret_cast<const char*>(b)});
      }
    }
  }

  /// x = fn(x, y).
  void update(ir::Fn fn, const Rows& x, const Plane& y = {}) const {
    const std::array operands{Plane{x.data, x.stride, 1}, y};
    simd_.find_map(fn)(operands.data(), x);
  }

  Plane bias_of(const Launch& launch, const Block& block, float* spare) const {
    const int64_t down = bias_.strides[2];
    const int64_t across = bias_.strides[3];
    const void* first = bias_.at(launch, block.batch, block.head, block.first);
    if (bias_.dtype == DType::float32 && (across == 0 || across == 1)) return {first, down, across};
    for (int64_t r = 0; r < (down == 0 ? 1 : block.count); ++r) {
      const void* row = bias_.at(launch, block.batch, block.head, block.first + r);
      if (across == 1) {
        simd_.widen(bias_.dtype, row, spare + r * keys_, keys_);
        continue;
      }
      for (int64_t c = 0; c < keys_; ++c) {
        spare[r * keys_ + c] = static_cast<float>(read_scalar(bias_.dtype, row, c * across).real);
      }
    }
    return {spare, down == 0 ? 0 : keys_, 1};
  }

  void attend(const Launch& launch, const Block& block, std::byte* scratch) const {
    const int64_t width = problem_.width;
    float* q = wide_queries_.in(scratch);
    for (int64_t r = 0; r < block.count; ++r) {
      simd_.widen(q_.dtype, q_.at(launch, block.batch, block.head, block.first + r), q + r * width,
                  width);
    }
    const Rows scores{scores_.in(scratch), key_panels_.padded_columns(), block.count, keys_};
    const Rows sums{sums_.in(scratch), value_panels_.padded_columns(), block.count,
                    problem_.value_width};
    std::array<float, kBlockQueries> totals{};
    if (keys_ > 0) {
      multiply(q, width, key_panels_, packed_keys_.in(scratch), scores);
      const auto scale = static_cast<float>(problem_.scale);
      update(ir::Fn::mul, scores, {&scale, 0, 0});
      if (problem_.bias)
        update(ir::Fn::add, scores, bias_of(launch, block, wide_bias_.in(scratch)));
      const Plane all{scores.data, scores.stride, 1};
      simd_.fold_each_row(ir::Reduction::max, all, block.count, keys_, totals.data());
      update(ir::Fn::sub, scores, {totals.data(), 1, 0});
      update(ir::Fn::exp, scores);
      simd_.fold_each_row(ir::Reduction::sum, all, block.count, keys_, totals.data());
    }
    multiply(scores.data, scores.stride, value_panels_, packed_values_.in(scratch), sums);
    if (keys_ > 0) update(ir::Fn::div, sums, {totals.data(), 1, 0});
    for (int64_t r = 0; r < block.count; ++r) {
      float* row = sums.data + r * sums.stride;
      if (problem_.zero_masked_rows && std::isnan(totals[r])) std::fill_n(row, sums.columns, 0.0F);
      simd_.narrow(result_.dtype, row, result_.at(launch, block.batch, block.head, block.first + r),
                   sums.columns);
    }
  }

  const kernel::AttentionProblem& problem_;
  const Simd& simd_;
  int64_t batches_;
  int64_t heads_;
  int64_t key_heads_;
  int64_t queries_;
  int64_t keys_;
  View q_;
  View k_;
  View v_;
  View result_;
  View bias_;
  Panels key_panels_;
  Panels value_panels_;
  int64_t parts_ = 0;
  Layout scratch_;
  Layout::Array<float> packed_keys_ = scratch_.add<float>(key_panels_.elements());
  Layout::Array<float> packed_values_ = scratch_.add<float>(value_panels_.elements());
  Layout::Array<float> wide_queries_ = scratch_.add<float>(kBlockQueries * problem_.width);
  Layout::Array<float> scores_ = scratch_.add<float>(kBlockQueries * key_panels_.padded_columns());
  Layout::Array<float> sums_ = scratch_.add<float>(kBlockQueries * value_panels_.padded_columns());
  Layout::Array<float> wide_bias_ = scratch_.add<float>(kBlockQueries * keys_);
};

class AttentionRoutine final : public Routine {
 public:
  AttentionRoutine(kernel::Problem problem, const Simd& simd)
      : problem_(std::move(problem)), simd_(simd) {}

  Job bind(const Sizes& sizes, int threads) const override {
    AttentionJob job(problem_, simd_, sizes, threads);
    return {job.scratch_bytes(), std::move(job)};
  }

 private:
  kernel::Problem problem_;
  const Simd& simd_;
};

}  // namespace

std::shared_ptr<const Routine> attention_routine(const kernel::Problem& problem, const Simd& simd) {
  return std::make_shared<AttentionRoutine>(problem, simd);
}

}  // namespace burnish::cpu
