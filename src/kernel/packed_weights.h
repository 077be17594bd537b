// A matrix of 4- or 8-bit weights, in the order in which a warp multiplies it.
//
// It is cut into blocks of 16 columns and 128 positions of depth, which go along the depth first.
// Codes are made unsigned by adding half of their range. A block is a run of 512-byte vectors, of
// which lane 4 g + t owns 16 bytes. Of each chunk of 32 positions, that lane has the eight from 8 t
// on of column g, and then those of column g + 8. Eight 4-bit codes fill a word, the even ones in
// its low half.
//
// The table has 16 entries for each group of each block, in the order of columns g, g + 8, g + 1
// and so on. An entry is a scale and a zero point, in the activations' type.
#pragma once

#include <optional>
#include <span>

#include "ir/quantized.h"

namespace burnish::kernel {

constexpr int64_t kPackedColumns = 16;
constexpr int64_t kPackedDepth = 128;

/// Nothing, unless the weight is a matrix of integers whose scales a table can hold. Without a
/// table, the result still has to be multiplied by the scale of its column.
std::optional<ir::PackedMatMul> plan_packing(const ir::CodedWeight& weight);

ir::WeightRef pack_codes(const ir::CodedWeight& weight);
ir::WeightRef pack_table(const ir::CodedWeight& weight, int64_t group);

/// Reads a column's unsigned codes back, one to a byte. `codes` is as long as the depth.
void read_packed_column(const void* packed, int64_t bits, int64_t column,
                        std::span<std::uint8_t> codes);
/// The place in the table of the scale for a column's group number `index`. Its zero point is next.
int64_t table_entry(int64_t depth, int64_t group, int64_t column, int64_t index);

}  // namespace burnish::kernel
