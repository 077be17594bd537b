// Float activations times 4- or 8-bit weights, which stay that small in memory.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/tensor.h"
#include "cpu/epilogue.h"
#include "cpu/left_operand.h"
#include "cpu/routine.h"
#include "kernel/packed_weights.h"

namespace burnish::cpu {
namespace {

/// Up to this many rows each read the codes. For more, the codes are decoded once.
constexpr int64_t kFewRows = 2;
constexpr int64_t kTaskRows = 96;

class CodedRoutine final : public Routine {
 public:
  CodedRoutine(const kernel::Problem& problem, const Simd& simd)
      : simd(simd),
        product(*problem.product()),
        a(product, false, simd),
        epilogue(problem, false, simd) {
    if (packed.group > 0) return;
    plain_table.resize(width, 1);
    plain_table.resize(2 * width, 128);
  }

  std::string packing(int slot) const override {
    if (slot != product.b.slot && slot != packed.table_slot) return {};
    return fmt::format("coded blocks of {}: {}x{}", width, columns, depth);
  }

  Tensor pack(int slot, const Tensor& weight) const override {
    return slot == product.b.slot ? pack_codes(weight) : pack_table(weight);
  }

  size_t workspace(const Sizes& sizes) const override { return a.workspace(sizes); }
  Job bind(const Sizes& sizes, int threads) const override;

  /// The weights of one block, from the position `start` on.
  CodedSlab slab(std::span<void* const> slots, int64_t block, int64_t start, int64_t count) const {
    const auto* codes = static_cast<const std::uint8_t*>(slots[product.b.slot]);
    CodedSlab slab{codes + (block * depth + start) * packed.bits / 8 * width,
                   packed.bits,
                   count,
                   plain_table.data(),
                   0,
                   kernel::kPackedDepth};
    if (packed.group == 0) return slab;
    slab.group = packed.group;
    slab.table_stride = 2 * width;
    slab.table = static_cast<const float*>(slots[packed.table_slot]) +
                 (block * groups() + start / packed.group) * slab.table_stride;
    return slab;
  }

  const Simd& simd;
  kernel::Product product;
  kernel::PackedWeights packed = product.packed.value();
  int64_t columns = product.columns.value();
  int64_t depth = product.depth.value();
  int64_t width = kCodedVectors * simd.lanes;
  int64_t blocks = ceil_div(columns, width);
  LeftOperand a;
  Epilogue epilogue;
  /// Serves every group of weights that come with no table.
  std::vector<float> plain_table;

 private:
  int64_t groups() const { return ceil_div(depth, packed.group); }

  Tensor pack_codes(const Tensor& weight) const {
    const int64_t lines = depth * packed.bits / 8;
    Tensor result(DType::uint8, {blocks, lines, width});
    std::memset(result.data(), 0, result.bytes());
    std::vector<std::uint8_t> codes(depth);
    for (int64_t c = 0; c < columns; ++c) {
      kernel::read_packed_column(weight.data(), packed.bits, c, codes);
      std::uint8_t* to = result.data<std::uint8_t>() + c / width * lines * width + c % width;
      for (int64_t i = 0; i < lines; ++i)
        to[i * width] = packed.bits == 8 ? codes[i] : codes[2 * i] | codes[2 * i + 1] << 4U;
    }
    return result;
  }

  Tensor pack_table(const Tensor& table) const {
    const Tensor entries = table.converted(DType::float32);
    Tensor result(DType::float32, {blocks, groups(), 2, width});
    std::memset(result.data(), 0, result.bytes());
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t g = 0; g < groups(); ++g) {
        const float* entry = entries.data<float>() + kernel::table_entry(depth, packed.group, c, g);
        float* to = result.data<float>() + (c / width * groups() + g) * 2 * width + c % width;
        to[0] = entry[0];
        to[width] = entry[1];
      }
    }
    return result;
  }
};

/// A task is a run of rows times one block of columns.
class CodedJob {
 public:
  CodedJob(const CodedRoutine& routine, const Sizes& sizes)
      : routine_(routine),
        simd_(routine.simd),
        epilogue_(routine.epilogue, sizes),
        copy_(routine.a, sizes),
        rows_(evaluate(routine.product.rows(), sizes)),
        offset_(evaluate(routine.a.seen().a.offset, sizes)),
        stride_(evaluate(routine.a.seen().a.strides[1], sizes)) {}

  size_t scratch_bytes() const { return scratch_.bytes(); }

  void operator()(const Launch& launch) const {
    const float* a = copy_.run(launch) + offset_;
    const int64_t parts = ceil_div(rows_, kTaskRows);
    const int64_t width = routine_.width;
    launch.pool->run(parts * routine_.blocks, [&](int64_t task, int thread) {
      std::byte* scratch = launch.scratch(thread);
      const int64_t block = task % routine_.blocks;
      const int64_t top = part_start(rows_, parts, task / routine_.blocks);
      const int64_t rows = part_start(rows_, parts, task / routine_.blocks + 1) - top;
      const Rows sums{sums_.in(scratch), width, rows,
                      std::min(width, routine_.columns - block * width)};
      if (rows > kFewRows) {
        multiply_decoded(launch.slots, block, a + top * stride_, sums, panels_.in(scratch));
      } else {
        for (int64_t r = 0; r < rows; ++r) {
          simd_.multiply_coded(routine_.slab(launch.slots, block, 0, routine_.depth),
                               a + (top + r) * stride_, sums.data + r * width);
        }
      }
      Finisher(epilogue_, 0, launch.slots, registers_.in(scratch)).finish(top, block * width, sums);
    });
  }

 private:
  void multiply_decoded(std::span<void* const> slots, int64_t block, const float* a,
                        const Rows& sums, float* panels) const {
    std::array<const float*, kTaskRows> rows{};
    for (int64_t r = 0; r < sums.rows; ++r) rows[r] = a + r * stride_;
    const Strips strips(sums.rows, simd_.multiply.rows);
    for (int64_t start = 0; start < routine_.depth; start += kernel::kPackedDepth) {
      Strip strip{.offset = start,
                  .depth = std::min(kernel::kPackedDepth, routine_.depth - start),
                  .prefetch = reinterpret_cast<const char*>(panels)};
      simd_.decode(routine_.slab(slots, block, start, strip.depth), panels);
      for (int64_t left = 0; left < sums.columns; left += simd_.panel_columns) {
        strip.b = panels + left * strip.depth;
        strip.a = std::data(rows);
        strip.result = {sums.data + left, sums.stride, sums.rows, simd_.panel_columns};
        if (start > 0) strip.earlier = {strip.result.data, sums.stride, 1};
        multiply_strips(simd_.multiply, strips, strip);
      }
    }
  }

  const CodedRoutine& routine_;
  const Simd& simd_;
  Epilogue::Bound epilogue_;
  LeftOperand::Copy copy_;
  int64_t rows_;
  int64_t offset_;
  int64_t stride_;
  Layout scratch_;
  Layout::Array<std::byte> registers_ =
      scratch_.add<std::byte>(static_cast<int64_t>(routine_.epilogue.scratch_bytes()));
  Layout::Array<float> sums_ = scratch_.add<float>(kTaskRows * routine_.width);
  Layout::Array<float> panels_ = scratch_.add<float>(kernel::kPackedDepth * routine_.width);
};

Job CodedRoutine::bind(const Sizes& sizes, int /*threads*/) const {
  CodedJob job(*this, sizes);
  return {job.scratch_bytes(), std::move(job)};
}

}  // namespace

std::shared_ptr<const Routine> coded_weights_routine(const kernel::Problem& problem,
                                                     const Simd& simd) {
  return std::make_shared<CodedRoutine>(problem, simd);
}

}  // namespace burnish::cpu
