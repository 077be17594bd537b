// Hopper's main loop for matrix products and implicit-GEMM convolutions. One thread feeds a ring of
// stages through the copy engine, and one to three warpgroups multiply. If two alternate, one's
// epilogue hides behind the other's main loop. A block stays on its multiprocessor and takes tile
// after tile, unless a cluster shares the depth of one tile. P is generated: it holds the tile
// shape, the geometry and the epilogue.
#pragma once

#include "product_math.cuh"
#include "product_tma_finish.cuh"

// Each slice is 32 bytes of depth.
template <class P, int kSlices, int kBlocks, int kN>
INLINE void start_step(typename P::Sum (&sums)[kBlocks][kN][4], u32 a, u32 b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int slice = 0; slice < kSlices; ++slice) {
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      P::wgmma(sums[block], describe_tile(a) + block * (64 * kLineBytes >> 4) + 2 * slice,
               describe_tile(b) + 2 * slice);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <class P>
INLINE void release(Barrier emptied) {
  const int lane = threadIdx.x % 32;
  if constexpr (P::kSharers == 1) {
    if (lane == 0) emptied.arrive();
  } else {
    if (lane < P::kSharers) emptied.arrive_in_block(lane);
  }
}

template <class P, class Params>
INLINE void multiply(const Params& p, int group) {
  constexpr int kTurns = P::kAlternate ? 2 : 1;
  constexpr int kGroupRows = P::kTileRows * kTurns / P::kGroups;
  const int first_line = P::kAlternate ? 0 : group * kGroupRows;
  const Tiles<P> tiles(p);
  const int taps = P::geometry(p).taps;
  const int first_tile = tiles.first() + group % kTurns * tiles.stride();

  Ring<P> ring;
  ring.skip(group % kTurns * tiles.steps);
  u32 turn = group ^ 1;
  _Pragma("unroll 1") for (int tile = first_tile; tile < tiles.count;
                           tile += kTurns * tiles.stride(), turn ^= 1) {
    typename P::Sum sums[kGroupRows / 64][P::kTileColumns / 8][4] = {};
    prefetch_epilogue<P>(p, tiles.place(tile), tile == first_tile);
    if (tile == first_tile) p.manner.wait_for_operands();
    // Without taking turns, a warpgroup would mistake an earlier lap of the ring for its own.
    if constexpr (P::kAlternate) ring.turn_of(group).wait(turn);
    Barrier in_use{0};
    const auto step = [&](auto start) {
      ring.filled().wait(ring.lap);
      start(ring.a() + first_line * kLineBytes, ring.b());
      // Streaming weights leave the tensor cores idle anyway, and want each stage back at once.
      asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(P::kStreams ? 0 : 1) : "memory");
      if (P::kStreams || in_use.address != 0) release<P>(P::kStreams ? ring.emptied() : in_use);
      in_use = ring.emptied();
      ring.advance();
    };
    _Pragma("unroll 1") for (int tap = 0; tap < (P::kLastSlices < 4 ? taps : 1); ++tap) {
      _Pragma("unroll 1") for (int left = P::kLastSlices < 4 ? tiles.lines - 1 : tiles.steps;
                               left > 0; --left)
          step([&](u32 a, u32 b) { start_step<P, 4>(sums, a, b); });
      if constexpr (P::kLastSlices < 4)
        step([&](u32 a, u32 b) { start_step<P, P::kLastSlices>(sums, a, b); });
    }
    if constexpr (P::kAlternate) {
      if (threadIdx.x % 32 == 0) ring.turn_of(group ^ 1).arrive();
      ring.skip(tiles.steps);
    }
    UNROLL for (auto& block : sums) finish_wgmma(block);
    if constexpr (P::kSplit > 1) return finish_share<P>(p, tiles.place(tile), first_line, sums);
    if constexpr (!P::kStreams) release<P>(in_use);
    finish_tile<P>(p, tiles.place(tile), first_line, sums);
  }
}

template <class P, class Params>
INLINE void set_up(const Params& p) {
  UNROLL for (int i = 0; i <= P::kAccumulators; ++i) prefetch_map(p.map[i]);
  Ring<P> ring;
  UNROLL for (; ring.stage < P::kStages; ++ring.stage) {
    ring.filled().initialize(1);
    ring.emptied().initialize(4 * (P::kAlternate ? 1 : P::kGroups) * P::kSharers);
  }
  UNROLL for (int group = 0; P::kAlternate && group < 2; ++group) ring.turn_of(group).initialize(4);
  if constexpr (P::kSplit > 1) {
    ring.drained().initialize(4 * P::kGroups * P::kSplit);
    ring.gathered().initialize(1);
    ring.gathered().arrive_expecting(Shares<P>::bytes());
  }
  publish_barriers();
}

template <class P, class Params>
INLINE void product(const Params& p) {
  if (threadIdx.x == 0) set_up<P>(p);
  __syncthreads();
  if constexpr (Tiles<P>::kCluster > 1) meet_cluster();

  // The shuffle tells the compiler that a warp's threads agree.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  if (warp >= 4 * P::kGroups) {
    if constexpr (P::kGroups > 1)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(P::kGroups == 2 ? 40 : 32));
    if (warp % 4 == 0 && is_elected()) feed<P>(p);
    // Even if the others read early, the next kernel is released as soon as it may be.
    if (warp % 4 == 1) wait_for_previous_kernel();
    __syncwarp();
  } else {
    if constexpr (P::kGroups > 1)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(P::kGroups == 2 ? 232 : 160));
    multiply<P>(p, warp / 4);
  }
}
