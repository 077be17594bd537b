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

/// The keys and values that a task has packed.
struct Packed {
  Panels keys;
  Panels values;
  /// Instead of the panels, for few queries.
  Plane key_rows{};
  Plane value_rows{};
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
        largest_(panels_for(keys_)) {
    if (const auto& counts = problem_.key_counts) {
      counts_ = View({counts->slot, counts->offset, {counts->strides[0], 0, counts->strides[1]}},
                     DType::int64, sizes);
    }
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
      const int64_t end =
          std::min(part_start(blocks(), parts_, part + 1) * kBlockQueries, queries_);
      block.first = part_start(blocks(), parts_, part) * kBlockQueries;
      block.count = end - block.first;
      Packed packed = panels_for(most_keys(launch, block));
      if (reads_rows_) {
        packed.key_rows = rows_of(k, k_.strides[2], packed.keys.columns, problem_.width,
                                  packed_keys_.in(scratch));
        packed.value_rows = rows_of(v, v_.strides[2], packed.keys.columns, problem_.value_width,
                                    packed_values_.in(scratch));
      } else {
        for (int64_t i = 0; i < packed.keys.count(); ++i)
          packed.keys.pack(k, i, packed_keys_.in(scratch));
        for (int64_t i = 0; i < packed.values.count(); ++i)
          packed.values.pack(v, i, packed_values_.in(scratch));
      }
      for (; block.first < end; block.first += kBlockQueries) {
        block.count = std::min(kBlockQueries, end - block.first);
        attend(launch, block, packed, scratch);
      }
    });
  }

 private:
  int64_t blocks() const { return ceil_div(queries_, kBlockQueries); }

  Packed panels_for(int64_t keys) const {
    return {{&simd_, 1, problem_.width, keys}, {&simd_, 1, keys, problem_.value_width}};
  }

  /// The rows as floats: where they are, or else in `spare`.
  Plane rows_of(const Matrix& x, int64_t stride, int64_t count, int64_t width, float* spare) const {
    if (x.dtype == DType::float32) return {x.data, stride, 1};
    for (int64_t r = 0; r < count; ++r)
      simd_.widen(x.dtype, static_cast<const std::uint16_t*>(x.data) + r * stride,
                  spare + r * width, width);
    return {spare, width, 1};
  }

  /// How many keys one query of the block sees.
  int64_t keys_of(const Launch& launch, const Block& block, int64_t row) const {
    if (!problem_.key_counts) return keys_;
    const void* count = counts_.at(launch, block.batch, 0, block.first + row);
    return std::clamp<int64_t>(*static_cast<const int64_t*>(count), 0, keys_);
  }

  int64_t most_keys(const Launch& launch, const Block& block) const {
    int64_t most = 0;
    for (int64_t r = 0; r < block.count; ++r) most = std::max(most, keys_of(launch, block, r));
    return most;
  }

  /// It reads the panels only as far as the columns of `a` and of the result go.
  void multiply(const Rows& a, const Panels& panels, const float* b, const Rows& result) const {
    std::array<const float*, kBlockQueries> rows{};
    for (int64_t r = 0; r < result.rows; ++r) rows[r] = a.data + r * a.stride;
    for (int64_t panel = 0; panels.first_column(panel) < result.columns; ++panel) {
      for (int64_t r = 0; r < result.rows; r += kStripRows) {
        simd_.multiply.run(
            {.a = &rows[r],
             .depth = a.columns,
             .b = b + panels.start(panel),
             .result = {result.data + r * result.stride + panels.first_column(panel), result.stride,
                        std::min(kStripRows, result.rows - r), panels.width(panel)},
             .prefetch = reinterpret_cast<const char*>(b)});
      }
    }
  }

  Plane bias_of(const Launch& launch, const Block& block, int64_t keys, float* spare) const {
    const int64_t down = bias_.strides[2];
    const int64_t across = bias_.strides[3];
    const void* first = bias_.at(launch, block.batch, block.head, block.first);
    if (bias_.dtype == DType::float32 && across == 1) return {first, down, across};
    for (int64_t r = 0; r < (down == 0 ? 1 : block.count); ++r) {
      const void* row = bias_.at(launch, block.batch, block.head, block.first + r);
      if (across == 1) {
        simd_.widen(bias_.dtype, row, spare + r * keys, keys);
        continue;
      }
      for (int64_t c = 0; c < keys; ++c) {
        spare[r * keys + c] = static_cast<float>(read_scalar(bias_.dtype, row, c * across).real);
      }
    }
    return {spare, down == 0 ? 0 : keys, 1};
  }

  void attend(const Launch& launch, const Block& block, const Packed& packed,
              std::byte* scratch) const {
    const int64_t keys = most_keys(launch, block);
    const int64_t width = problem_.width;
    float* q = wide_queries_.in(scratch);
    for (int64_t r = 0; r < block.count; ++r) {
      simd_.widen(q_.dtype, q_.at(launch, block.batch, block.head, block.first + r), q + r * width,
                  width);
    }
    const Rows scores{scores_.in(scratch), packed.keys.padded_columns(), block.count, keys};
    const Rows sums{sums_.in(scratch), packed.values.padded_columns(), block.count,
                    problem_.value_width};
    std::array<float, kBlockQueries> totals{};
    const Plane bias =
        problem_.bias ? bias_of(launch, block, keys, wide_bias_.in(scratch)) : Plane();
    if (!reads_rows_)
      multiply({q, width, block.count, width}, packed.keys, packed_keys_.in(scratch), scores);
    for (int64_t r = 0; r < block.count; ++r) {
      float* row = scores.data + r * scores.stride;
      const int64_t seen = keys_of(launch, block, r);
      if (reads_rows_) simd_.dot_each_row(packed.key_rows, q + r * width, seen, width, row);
      const auto* added = static_cast<const float*>(bias.data);
      totals[r] = simd_.soften(row, static_cast<float>(problem_.scale),
                               added != nullptr ? added + r * bias.row_stride : nullptr, seen);
      std::fill(row + seen, row + keys, 0.0F);
      if (reads_rows_)
        simd_.dot_each_column(packed.value_rows, row, seen, sums.columns,
                              sums.data + r * sums.stride);
    }
    if (!reads_rows_) multiply(scores, packed.values, packed_values_.in(scratch), sums);
    const std::array operands{Plane{sums.data, sums.stride, 1}, Plane{totals.data(), 1, 0}};
    simd_.find_map(ir::Fn::div)(operands.data(), sums);
    for (int64_t r = 0; r < block.count; ++r) {
      float* row = sums.data + r * sums.stride;
      if (keys_of(launch, block, r) == 0 || (problem_.zero_masked_rows && std::isnan(totals[r])))
        std::fill_n(row, sums.columns, 0.0F);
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
  View counts_;
  Packed largest_;
  /// Packing would take longer than so few queries.
  bool reads_rows_ =
      queries_ <= 3 && problem_.width % simd_.lanes == 0 && problem_.value_width % simd_.lanes == 0;
  int64_t parts_ = 0;
  Layout scratch_;
  Layout::Array<float> packed_keys_ = scratch_.add<float>(largest_.keys.elements());
  Layout::Array<float> packed_values_ = scratch_.add<float>(largest_.values.elements());
  Layout::Array<float> wide_queries_ = scratch_.add<float>(kBlockQueries * problem_.width);
  Layout::Array<float> scores_ =
      scratch_.add<float>(kBlockQueries * largest_.keys.padded_columns());
  Layout::Array<float> sums_ =
      scratch_.add<float>(kBlockQueries * largest_.values.padded_columns());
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
