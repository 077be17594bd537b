#include "kernel/packed_weights.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/bands.h"
#include "core/fail.h"
#include "core/narrow.h"
#include "core/tensor.h"
#include "ir/origin.h"

namespace burnish::kernel {
namespace {

constexpr int64_t kRun = 8;
constexpr int64_t kLeastGroup = 16;

/// What makes the type's codes unsigned.
int offset_of(DType codes) { return static_cast<int>(-finite_range(codes).low); }

/// Eight codes, one to a byte, as a word of nibbles.
std::uint32_t as_nibbles(std::uint64_t codes) {
  std::uint64_t even = codes & 0x000F000F000F000FULL;
  std::uint64_t odd = codes >> 8U & 0x000F000F000F000FULL;
  for (std::uint64_t* half : {&even, &odd}) {
    *half |= *half >> 12U;
    *half = (*half & 0xFFU) | (*half >> 24U & 0xFF00U);
  }
  return static_cast<std::uint32_t>(even | odd << 16U);
}

/// Where eight codes of a column lie, among the blocks that it belongs to.
int64_t run_place(int64_t bits, int64_t column, int64_t run) {
  const int64_t runs_in_vector = 64 / kRun / bits;
  const int64_t chunk = run / 4;
  const int64_t lane = column % 8 * 4 + run % 4;
  return chunk / runs_in_vector * 512 + lane * 16 +
         (chunk % runs_in_vector * 2 + column / 8) * bits;
}

/// Writes one column into the blocks that it belongs to, which start at `blocks`.
template <int64_t kBits>
void pack_column(const char* codes, int64_t depth, int offset, int64_t column, char* blocks) {
  const std::uint64_t flip = 0x0101010101010101ULL * offset;
  for (int64_t run = 0; run < depth / kRun; ++run) {
    std::uint64_t eight = 0;
    std::memcpy(&eight, codes + run * kRun, kRun);
    eight = kBits == 4 ? as_nibbles(eight ^ flip) : eight ^ flip;
    std::memcpy(blocks + run_place(kBits, column, run), &eight, kBits);
  }
}

}  // namespace

std::optional<ir::PackedMatMul> plan_packing(const ir::CodedWeight& weight) {
  const Shape& shape = weight.codes->shape;
  const Shape& layout = weight.scale->shape;
  const DType dtype = weight.codes->dtype;
  if (shape.size() != 2 || is_narrow_float(dtype) || element_count(shape) == 0 ||
      shape[0] % kRun != 0 || (layout[1] != 1 && layout[1] != shape[1])) {
    return std::nullopt;
  }
  ir::PackedMatMul op{shape[1], bit_width(dtype), kPackedDepth};
  if (layout[0] > 1) op.group = std::gcd(weight.op.axis == 0 ? weight.op.block : 1, kPackedDepth);
  if (op.group < kLeastGroup) return std::nullopt;
  if (layout[0] == 1 && dtype == DType::int8 && !weight.zero) op.group = 0;
  return op;
}

ir::WeightRef pack_codes(const ir::CodedWeight& weight) {
  const ir::WeightRef by_column = ir::transposed(weight.codes, {1, 0});
  const int64_t columns = by_column->shape[0];
  const int64_t depth = by_column->shape[1];
  const int64_t bits = bit_width(by_column->dtype);
  const Shape shape{ceil_div(columns, kPackedColumns),
                    round_up(depth, kPackedDepth) * kPackedColumns * bits / 8};
  const auto recipe = [=] {
    const Tensor given = by_column->load();
    const int offset = offset_of(given.dtype());
    Tensor packed(DType::uint8, shape);
    for_each_band(shape[0], shape[1], [&](int64_t first, int64_t count) {
      std::memset(packed.data<char>() + first * shape[1], 0, count * shape[1]);
      const int64_t end = std::min((first + count) * kPackedColumns, columns);
      for (int64_t column = first * kPackedColumns; column < end; ++column) {
        (bits == 4 ? pack_column<4>
                   : pack_column<8>)(given.data<char>() + column * depth, depth, offset,
                                     column % kPackedColumns,
                                     packed.data<char>() + column / kPackedColumns * shape[1]);
      }
    });
    return packed;
  };
  return ir::derived_weight("packed codes", {by_column}, DType::uint8, shape, recipe);
}

ir::WeightRef pack_table(const ir::CodedWeight& weight, int64_t group) {
  const int64_t depth = weight.codes->shape[0];
  const int64_t columns = weight.codes->shape[1];
  const Shape shape{ceil_div(columns, kPackedColumns), round_up(depth, kPackedDepth) / group,
                    kPackedColumns, 2};
  const ir::WeightRef scale = ir::transposed(weight.scale, {1, 0});
  const ir::WeightRef zero = weight.zero ? ir::transposed(weight.zero, {1, 0}) : nullptr;
  const int offset = offset_of(weight.codes->dtype);
  const ir::Dequantize op = weight.op;
  const auto recipe = [=] {
    const Tensor scales = scale->load();
    const Tensor zeros = zero ? zero->load().converted(DType::int16) : Tensor();
    const Shape& layout = scales.shape();
    Tensor table(op.dtype, shape);
    const int64_t width = table.size() / shape[0];
    for_each_band(shape[0], width, [&](int64_t first, int64_t count) {
      std::vector<float> band(count * width);
      for (int64_t i = 0; i < count * kPackedColumns; ++i) {
        const int64_t line = std::min(first * kPackedColumns + i, layout[0] - 1) * layout[1];
        float* entry = &band[i / kPackedColumns * width + (i % 8 * 2 + i / 8 % 2) * 2];
        for (int64_t at = 0; at < depth; at += group, entry += 2 * kPackedColumns) {
          const int64_t place = line + (layout[1] == 1 ? 0 : at / op.block);
          entry[0] = scales.data<float>()[place];
          entry[1] = static_cast<float>(offset + (zero ? zeros.data<std::int16_t>()[place] : 0));
        }
      }
      convert_elements(DType::float32, band.data(), op.dtype,
                       table.data<char>() + first * width * size_of(op.dtype), std::ssize(band));
    });
    return table;
  };
  return ir::derived_weight(
      fmt::format("table of {} {} {} {}", short_name(op.dtype), op.block, group, to_string(shape)),
      weight.operands(), op.dtype, shape, recipe);
}

void read_packed_column(const void* packed, int64_t bits, int64_t column,
                        std::span<std::uint8_t> codes) {
  const int64_t depth = std::ssize(codes);
  const std::uint8_t* blocks =
      static_cast<const std::uint8_t*>(packed) +
      column / kPackedColumns * round_up(depth, kPackedDepth) * kPackedColumns * bits / 8;
  for (int64_t run = 0; run < depth / kRun; ++run) {
    const std::uint8_t* from = blocks + run_place(bits, column % kPackedColumns, run);
    for (unsigned i = 0; i < kRun; ++i)
      codes[run * kRun + i] =
          bits == 8 ? from[i] : from[i % 2 * 2 + i / 4] >> (i / 2 % 2 * 4) & 15U;
  }
}

int64_t table_entry(int64_t depth, int64_t group, int64_t column, int64_t index) {
  const int64_t line = column / kPackedColumns * round_up(depth, kPackedDepth) / group + index;
  return (line * kPackedColumns + column % 8 * 2 + column / 8 % 2) * 2;
}

}  // namespace burnish::kernel
