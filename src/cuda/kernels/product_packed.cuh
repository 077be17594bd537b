// Products of 16-bit activations and packed 4- or 8-bit weights: see kernel/packed_weights.h. The
// weights are mma's left operand, so that a few rows of activations waste little of it, and they
// are unpacked in registers. P is generated: it holds the tile shape and the epilogue.
#pragma once

#include "product_finish.cuh"

constexpr int kBlockColumns = 16;
constexpr int kBlockDepth = 128;

// One step's weights and activations in shared memory. Each of kDeep warps takes one block of it.
template <class P>
struct PackedStage {
  static constexpr int kBlocks = P::kTileColumns / kBlockColumns;
  static constexpr int kCodeBytes = kBlockColumns * kBlockDepth * P::kBits / 8;
  static constexpr int kTableBytes = P::kGroup == 0 ? 0 : kBlockDepth / P::kGroup * 64;
  // The padding keeps the two rows that eight lanes read in different banks.
  static constexpr int kRowBytes = P::kDeep * kBlockDepth * 2 + 64;
  static constexpr int kTables = kBlocks * P::kDeep * kCodeBytes;
  static constexpr int kRows = kTables + kBlocks * P::kDeep * kTableBytes;
  static constexpr int kBytes = kRows + P::kTileRows * kRowBytes;
};

// Copies one step of each of the tile's columns of blocks, whose blocks have kBytes each. Columns
// past the edge repeat the last, and depth past the end gives zeros.
template <class P, int kBytes>
INLINE void fetch_blocks(char* target, const char* source, int first, int count, int depth_blocks,
                         int step) {
  constexpr int kRun = P::kDeep * kBytes / 16;
  constexpr int kAll = PackedStage<P>::kBlocks * kRun;
  UNROLL for (int start = 0; start < kAll; start += P::kThreads) {
    const int i = start + threadIdx.x;
    if (kAll % P::kThreads != 0 && i >= kAll) break;
    const int column = kRun % P::kThreads == 0 ? start / kRun : quotient(i, kRun);
    const int place = step * kRun + i - column * kRun;
    const bool valid = place < depth_blocks * (kBytes / 16);
    const char* blocks = source + i64{fn_min(first + column, count - 1)} * depth_blocks * kBytes;
    copy_async(target + 16 * i, blocks + (valid ? 16 * place : 0), valid);
  }
}

// Eight codes as four pairs of T. `entry` has the scale in its low half, and the zero point above.
template <class P>
INLINE void unpack(u32 (&pairs)[4], const u32* words, u32 entry) {
  using T = typename P::Element;
  // In f16, a code in the low bits of 1024 adds its value to it.
  constexpr u32 kRaised = 0x64006400, kOnes = 0x3C003C00, kSigns = 0x80008000;
  if constexpr (is_same<T, f16>) {
    const u32 scale = __byte_perm(entry, 0, 0x1010);
    const u32 zero = __byte_perm(entry, 0, 0x3232);
    const u32 lowered = P::kGroup == 0 ? (kRaised + 0x00800080) | kSigns
                                       : multiply_add_pairs(zero, kOnes | kSigns, kRaised | kSigns);
    // A nibble that is not shifted down counts 16-fold, which saves the shift.
    constexpr u32 kSixteenths = 0x2C002C00, kMinus64 = 0xD400D400;
    const u32 upper_lowered = multiply_add_pairs(zero, kOnes | kSigns, kMinus64);
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = P::kBits == 8 ? words[i / 2] : words[0] >> i / 2 * 8;
      if constexpr (P::kBits == 8) {
        const u32 raised = __byte_perm(word, kRaised, i % 2 == 0 ? 0x5150 : 0x5352);
        pairs[i] = multiply_add_pairs(raised, kOnes, lowered);
      } else if (i % 2 == 0) {
        pairs[i] = multiply_add_pairs(mask_and_set(word, 0x000F000F, kRaised), kOnes, lowered);
      } else {
        pairs[i] =
            multiply_add_pairs(mask_and_set(word, 0x00F000F0, kRaised), kSixteenths, upper_lowered);
      }
      if constexpr (P::kGroup != 0) pairs[i] = multiply_add_pairs(pairs[i], scale, kSigns);
    }
  } else {
    const f32 scale = P::kGroup == 0 ? 1 : __uint_as_float(entry << 16);
    const f32 zero = 0x1p23F + (P::kGroup == 0 ? 128 : __uint_as_float(entry & 0xFFFF0000));
    const auto value = [&](int k) {
      const f32 raised =
          P::kBits == 8 ? raised_byte(words[k / 4], k % 4)
                        : raised_byte(words[0] >> (k / 2 % 2 * 4) & 0x0F0F0F0F, k % 2 * 2 + k / 4);
      return (raised - zero) * scale;
    };
    UNROLL for (int i = 0; i < 4; ++i) pairs[i] = round_pair<T>(value(2 * i), value(2 * i + 1));
  }
}

// Adds a warp's share of a stage to its sums, which are by block of columns and by eight rows.
template <class P, int kOwn, int kEights>
INLINE void multiply_stage(float (&sums)[kOwn][kEights][4], const char* stage, int first_block,
                           int deep) {
  using S = PackedStage<P>;
  constexpr int kWords = P::kBits / 4;
  const int lane = threadIdx.x % 32;
  u32 codes[kOwn][4];
  UNROLL for (int chunk = 0; chunk < 4; ++chunk) {
    u32 rows[kEights][4];
    UNROLL for (int i = 0; i < kEights; ++i) {
      const int row = fn_min(8 * i + lane / 4, P::kTileRows - 1);
      load_packet(rows[i], reinterpret_cast<const u32*>(stage + S::kRows + row * S::kRowBytes +
                                                        deep * 256 + chunk * 64 + lane % 4 * 16));
    }
    UNROLL for (int j = 0; j < kOwn; ++j) {
      const int block = (first_block + j) * P::kDeep + deep;
      if (chunk * kWords % 2 == 0) {
        load_packet(codes[j], reinterpret_cast<const u32*>(stage + block * S::kCodeBytes +
                                                           chunk * kWords * 256 + lane * 16));
      }
      u32 entries[2] = {};
      if constexpr (P::kGroup != 0) {
        const int group = P::kGroup < 32 ? 2 * chunk + lane % 4 / 2 : 32 * chunk / P::kGroup;
        load_packet(entries,
                    reinterpret_cast<const u32*>(stage + S::kTables + block * S::kTableBytes +
                                                 group * 64 + lane / 4 * 8));
      }
      u32 columns[2][4];
      UNROLL for (int i = 0; i < 2; ++i)
          unpack<P>(columns[i], codes[j] + (chunk * kWords % 2 * 2 + i * kWords), entries[i]);
      UNROLL for (int k = 0; k < 4; k += 2) {
        const u32 weights[4] = {columns[0][k], columns[1][k], columns[0][k + 1], columns[1][k + 1]};
        UNROLL for (int i = 0; i < kEights; ++i)
            multiply_add<typename P::Element>(sums[j][i], weights, rows[i][k], rows[i][k + 1]);
      }
    }
  }
}

// Adds up the sums of the warps that share a column, always in the same order.
template <class P, int kOwn, int kEights>
INLINE void gather_sums(float* staged, const float (&sums)[kOwn][kEights][4], int first_block,
                        int deep) {
  constexpr int kStride = P::kTileColumns + kSumPadding;
  constexpr int kPart = P::kTileRows * kStride;
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < kOwn * kEights * 4; ++i) {
    const int row = i / 4 % kEights * 8 + lane % 4 * 2 + i % 2;
    const int column = (first_block + i / 4 / kEights) * kBlockColumns + i / 2 % 2 * 8 + lane / 4;
    if (row < P::kTileRows)
      staged[deep * kPart + row * kStride + column] = sums[i / 4 / kEights][i / 4 % kEights][i % 4];
  }
  __syncthreads();
  if constexpr (P::kDeep > 1) {
    for (int i = threadIdx.x; i < P::kTileRows * P::kTileColumns; i += P::kThreads) {
      float* const first = staged + i / P::kTileColumns * kStride + i % P::kTileColumns;
      float total = *first;
      UNROLL for (int part = 1; part < P::kDeep; ++part) total += first[part * kPart];
      *first = total;
    }
    __syncthreads();
  }
}

template <class P, class Params>
INLINE void product(const Params& p) {
  using S = PackedStage<P>;
  using Index = typename P::Index;
  constexpr int kOwn = S::kBlocks * P::kDeep * 32 / P::kThreads;
  constexpr int kStepDepth = P::kDeep * kBlockDepth;

  // Blocks that share their weights are neighbours.
  const auto g = P::geometry(p);
  const Index down = (g.rows + P::kTileRows - 1) / P::kTileRows;
  const Index tile = p.manner.own_piece();
  const Index first_row = fn_remainder_of(tile, down) * P::kTileRows;
  const Index first_column = quotient(tile, down) * P::kTileColumns;
  const int depth_blocks = (g.depth + kBlockDepth - 1) / kBlockDepth;
  const int steps = (depth_blocks + P::kDeep - 1) / P::kDeep;

  char* const shared = shared_memory();
  const auto load_weights = [&](int stage, int step) {
    const int first = first_column / kBlockColumns;
    const int count = (g.columns + kBlockColumns - 1) / kBlockColumns;
    char* const target = shared + stage * S::kBytes;
    fetch_blocks<P, S::kCodeBytes>(target, reinterpret_cast<const char*>(P::b(p)), first, count,
                                   depth_blocks, step);
    if constexpr (P::kGroup != 0) {
      fetch_blocks<P, S::kTableBytes>(target + S::kTables, P::table(p), first, count, depth_blocks,
                                      step);
    }
  };
  const auto load_rows = [&](int stage, int step) {
    constexpr int kRun = kStepDepth / 8;
    UNROLL for (int start = 0; start < P::kTileRows * kRun; start += P::kThreads) {
      const int row = (start + threadIdx.x) / kRun;
      const int k = (start + threadIdx.x) % kRun * 8;
      if (P::kTileRows * kRun % P::kThreads != 0 && row >= P::kTileRows) break;
      const bool valid = first_row + row < g.rows && step * kStepDepth + k < g.depth;
      copy_async(shared + stage * S::kBytes + S::kRows + row * S::kRowBytes + 2 * k,
                 P::a(p) + (valid ? (first_row + row) * g.a_image + step * kStepDepth + k : 0),
                 valid);
    }
  };

  // Fill the pipeline. Weights are asked for while the previous kernel is still running.
  _Pragma("unroll 1") for (int stage = 0; stage < P::kStages - 1 && stage < steps; ++stage)
      load_weights(stage, stage);
  if (threadIdx.x < P::kTileColumns / P::kWidth &&
      first_column + threadIdx.x * P::kWidth < g.columns)
    P::prefetch_weights(p, 0, first_row, first_column / P::kWidth + threadIdx.x);
  p.manner.wait_for_operands();
  _Pragma("unroll 1") for (int stage = 0; stage < P::kStages - 1; ++stage) {
    if (stage < steps) load_rows(stage, stage);
    commit_copies();
  }

  const int deep = threadIdx.x / 32 % P::kDeep;
  const int first_block = threadIdx.x / 32 / P::kDeep * kOwn;
  float sums[kOwn][(P::kTileRows + 7) / 8][4] = {};
  int stage = 0;
  _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
    // After the barrier this stage is full, and the one before it is free to be refilled.
    wait_for_copies<P::kStages - 2>();
    __syncthreads();
    if (step + P::kStages - 1 < steps) {
      const int free = stage == 0 ? P::kStages - 1 : stage - 1;
      load_weights(free, step + P::kStages - 1);
      load_rows(free, step + P::kStages - 1);
    }
    commit_copies();
    multiply_stage<P>(sums, shared + stage * S::kBytes, first_block, deep);
    stage = stage + 1 == P::kStages ? 0 : stage + 1;
  }

  __syncthreads();
  gather_sums<P>(reinterpret_cast<float*>(shared), sums, first_block, deep);
  p.manner.wait_for_the_rest();
  finish_tile<P>(p, reinterpret_cast<const float*>(shared), Index{0}, first_row, first_column);
}
