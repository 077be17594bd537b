// From a tile's sums in shared memory to its stored results.
#pragma once

#include "product_tiles.cuh"

// A stride of 8 modulo 32 floats spreads a warp's sums over the banks.
constexpr int kSumPadding = 8;

// Runs the epilogue on the sums in shared memory. With a split depth, each block of the cluster
// adds up and finishes its own share of the tile, always in the same order.
template <class P, class Params, class Index>
INLINE void finish_tile(const Params& p, const typename P::Sum* sums, Index batch, Index first_row,
                        Index first_column) {
  using Sum = typename P::Sum;
  constexpr int kGroups = kResultColumns<P> / P::kWidth;
  constexpr int kShare = P::kTileRows * kGroups / P::kSplit;
  constexpr int kTrips = (kShare + P::kThreads - 1) / P::kThreads;
  // Several results are finished before any is stored, so that their loads overlap.
  constexpr int kTogether = kTrips < 4 ? kTrips : 4;
  const auto g = P::geometry(p);
  const Index groups = g.columns / P::kWidth;
  _Pragma("unroll 1") for (int first = 0; first < kTrips; first += kTogether) {
    typename P::Result results[kTogether][P::kWidth];
    Index rows[kTogether], columns[kTogether];
    bool inside[kTogether];
    UNROLL for (int i = 0; i < kTogether; ++i) {
      const int local = (first + i) * P::kThreads + threadIdx.x;
      const int item = blockIdx.x % P::kSplit * kShare + local % kShare;
      const Sum* source =
          sums + item / kGroups * (P::kTileColumns + kSumPadding) + item % kGroups * P::kWidth;
      Sum total[P::kAccumulators * P::kWidth];
      UNROLL for (int which = 0; which < P::kAccumulators; ++which) {
        const Sum* own = source + which * kResultColumns<P>;
        UNROLL for (int block = 0; block < P::kSplit; ++block) {
          Sum part[P::kWidth];
          if constexpr (P::kSplit == 1) {
            load_packet(part, own);
          } else {
            load_packet(part, in_block(own, block));
          }
          UNROLL for (int e = 0; e < P::kWidth; ++e) {
            Sum& sum = total[which * P::kWidth + e];
            sum = block == 0 ? part[e] : sum + part[e];
          }
        }
      }
      rows[i] = first_row + item / kGroups;
      columns[i] = first_column / P::kWidth + item % kGroups;
      inside[i] = local < kShare && rows[i] < g.rows && columns[i] < groups;
      P::finish(p, batch, fn_min<Index>(rows[i], g.rows - 1), fn_min<Index>(columns[i], groups - 1),
                total, results[i]);
    }
    UNROLL for (int i = 0; i < kTogether; ++i) {
      if (inside[i]) P::store(p, batch, rows[i], columns[i], results[i]);
    }
  }
}
