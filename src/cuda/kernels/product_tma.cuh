// Hopper's main loop for matrix products and implicit-GEMM convolutions. Each block stays on its
// multiprocessor and takes tile after tile. One thread feeds a ring of stages through the copy
// engine, and two warpgroups multiply. If they alternate, one's epilogue hides behind the other's
// main loop. P is generated: it holds the tile shape, the geometry and the epilogue.
#pragma once

#include "product_math.cuh"
#include "tma.cuh"

constexpr int kLineElements = kLineBytes / 2;

// A position in the ring of stages.
template <class P>
struct Ring {
  static constexpr int kABytes = P::kTileRows * kLineBytes;
  static constexpr int kStageBytes = kABytes + P::kTileColumns * kLineBytes;

  u32 base = shared_address(shared_memory());
  int stage = 0;
  u32 lap = 0;

  INLINE u32 a() const { return base + stage * kStageBytes; }
  INLINE u32 b() const { return a() + kABytes; }
  INLINE Barrier barrier(int number) const {
    return {base + P::kStages * kStageBytes + 8 * number};
  }
  INLINE Barrier filled() const { return barrier(stage); }
  INLINE Barrier emptied() const { return barrier(P::kStages + stage); }
  INLINE Barrier turn_of(int group) const { return barrier(2 * P::kStages + group); }

  INLINE void advance() {
    if (++stage == P::kStages) stage = 0, lap ^= 1;
  }
  INLINE void skip(u32 steps) {
    lap ^= (stage + steps) / P::kStages & 1;
    stage = (stage + steps) % P::kStages;
  }
};

// The tiles of a product. They are numbered down bands of a few rows of tiles, so that those in
// work at one time share both operands in L2.
template <class P>
struct Tiles {
  using Index = typename P::Index;
  static constexpr int kBand = 8 / P::kCluster;
  static constexpr int kRows = P::kTileRows * P::kCluster;

  struct Place {
    Index batch, row, column;
  };

  template <class Params>
  INLINE explicit Tiles(const Params& p) {
    const auto g = P::geometry(p);
    down = (g.rows + kRows - 1) / kRows;
    across = (g.columns + P::kTileColumns - 1) / P::kTileColumns;
    count = P::batches(p) * down * across;
    lines = (g.depth + kLineElements - 1) / kLineElements;
    steps = lines * g.taps;
  }

  static INLINE int first() { return blockIdx.x / P::kCluster; }
  static INLINE int stride() { return gridDim.x / P::kCluster; }

  INLINE Place place(int tile) const {
    const int rest = fn_remainder_of(tile, down * across);
    const int top = quotient(rest, kBand * across) * kBand;
    const int height = fn_min(kBand, down - top);
    const int within = rest - top * across;
    const int below = blockIdx.x % P::kCluster * P::kTileRows;
    return {quotient(tile, down * across),
            Index(top + fn_remainder_of(within, height)) * kRows + below,
            quotient(within, height) * P::kTileColumns};
  }

  int down, across, count;
  int lines, steps;  // Of depth: in one tap, and in all.
};

// Asks for the steps of one tile. Whatever lies outside a tensor arrives as zeros.
template <class P, class Params>
class TileFeeder {
  using Index = typename P::Index;
  static constexpr int kRank = P::kRank > 0 ? P::kRank : 1;

 public:
  INLINE TileFeeder(const Params& p, const Tiles<P>& tiles, int tile)
      : p_(p), lines_(tiles.lines), place_(tiles.place(tile)), image_(place_.row) {
    const auto g = P::geometry(p);
    UNROLL for (int d = P::kRank - 1; P::kGathers && d >= 0; --d) {
      corner_[d] = fn_remainder_of(image_, g.axis[d].output) * g.axis[d].step - g.axis[d].before;
      image_ = quotient(image_, g.axis[d].output);
    }
  }

  INLINE void load_a(const Ring<P>& ring, int step) const {
    if constexpr (P::kGathers) {
      const auto g = P::geometry(p_);
      u16 offsets[kRank];
      int rest = tap(step);
      UNROLL for (int d = kRank - 1; d >= 0; --d) {
        offsets[d] = fn_remainder_of(rest, g.axis[d].size) * g.axis[d].dilation;
        rest = quotient(rest, g.axis[d].size);
      }
      copy_pixels(ring.a(), p_.map[0], ring.filled(), channel(step), image_, corner_, offsets);
    } else {
      copy_box(ring.a(), p_.map[0], ring.filled(), channel(step), place_.row,
               P::kAHasBatches ? place_.batch : 0);
    }
  }

  // The blocks of a cluster each fetch a share, for all of them.
  INLINE void load_b(const Ring<P>& ring, int step) const {
    ring.filled().arrive_expecting(Ring<P>::kStageBytes);
    const int depth = tap(step) * P::geometry(p_).depth + channel(step);
    UNROLL for (int first = 0; first < P::kTileColumns; first += 32 * P::kCluster) {
      const int line = first + blockIdx.x % P::kCluster * 32;
      if (line >= P::kTileColumns) break;
      copy_dealt_box<P::kCluster>(ring.b() + line * kLineBytes, p_.map[1], ring.filled(), depth,
                                  (place_.column + line) / 8, P::kBHasBatches ? place_.batch : 0);
    }
  }

 private:
  INLINE int tap(int step) const { return P::kGathers ? quotient(step, lines_) : 0; }
  INLINE int channel(int step) const { return (step - tap(step) * lines_) * kLineElements; }

  const Params& p_;
  const int lines_;
  const typename Tiles<P>::Place place_;
  Index image_;
  int corner_[kRank];
};

template <class P, class Params>
INLINE void feed(const Params& p) {
  const Tiles<P> tiles(p);
  // Weights are asked for while the previous kernel is still running.
  int early = P::kBIsWeight ? fn_min(P::kStages, tiles.steps) : 0;
  const TileFeeder<P, Params> first(p, tiles, tiles.first());
  Ring<P> ring;
  _Pragma("unroll 1") for (Ring<P> ahead; ahead.stage < early; ++ahead.stage)
      first.load_b(ahead, ahead.stage);
  wait_for_previous_kernel();
  _Pragma("unroll 1") for (int tile = tiles.first(); tile < tiles.count;
                           tile += tiles.stride(), early = 0) {
    const TileFeeder<P, Params> feeder(p, tiles, tile);
    _Pragma("unroll 1") for (int step = 0; step < tiles.steps; ++step, ring.advance()) {
      if (step >= early) {
        ring.emptied().wait(ring.lap ^ 1);
        feeder.load_b(ring, step);
      }
      feeder.load_a(ring, step);
    }
  }
}

// A thread has two rows of each block of 64, and eight neighbouring columns of each 32.
template <class P, class Params, class Index, int kBlocks, int kN>
INLINE void finish_tile(const Params& p, const float (&sums)[kBlocks][kN][4], Index batch,
                        Index first_row, Index first_column) {
  constexpr int kRows = 2 * kBlocks;
  constexpr int kItems = kRows * kN / 4;
  // Several results are finished before any is stored, so that their loads overlap.
  constexpr int kTogether = 8;
  const auto g = P::geometry(p);
  const Index groups = g.columns / 8;
  const auto row = [&](int item) -> Index {
    return first_row + item % kRows / 2 * 64 + item % 2 * 8 + threadIdx.x % 128 / 32 * 16 +
           threadIdx.x % 32 / 4;
  };
  const auto group = [&](int item) -> Index {
    return first_column / 8 + item / kRows * 4 + threadIdx.x % 4;
  };
  UNROLL for (int first = 0; first < kItems; first += kTogether) {
    typename P::Result results[kTogether][8];
    UNROLL for (int item = first; item < first + kTogether && item < kItems; ++item) {
      float vector[8];
      UNROLL for (int e = 0; e < 8; ++e) vector[e] =
          sums[item % kRows / 2][item / kRows * 4 + e / 2][item % 2 * 2 + e % 2];
      P::finish(p, batch, fn_min<Index>(row(item), g.rows - 1),
                fn_min<Index>(group(item), groups - 1), vector, results[item - first]);
    }
    UNROLL for (int item = first; item < first + kTogether && item < kItems; ++item) {
      if (row(item) < g.rows && group(item) < groups)
        P::store(p, batch, row(item), group(item), results[item - first]);
    }
  }
}

// Each slice is 16 elements of depth.
template <class P, int kSlices, int kBlocks, int kN>
INLINE void start_step(float (&sums)[kBlocks][kN][4], u32 a, u32 b) {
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
  if constexpr (P::kCluster == 1) {
    if (lane == 0) emptied.arrive();
  } else {
    if (lane < P::kCluster) emptied.arrive_in_block(lane);
  }
}

template <class P, class Params>
INLINE void multiply(const Params& p, int group) {
  constexpr int kGroupRows = P::kAlternate ? P::kTileRows : P::kTileRows / 2;
  constexpr int kSharers = P::kAlternate ? 2 : 1;
  const int first_line = P::kAlternate ? 0 : group * kGroupRows;
  const Tiles<P> tiles(p);
  const int taps = P::geometry(p).taps;
  int tile = tiles.first() + group % kSharers * tiles.stride();
  if (tile < tiles.count && threadIdx.x % 128 < P::kTileColumns / 8) {
    const auto place = tiles.place(tile);
    const auto column = place.column + threadIdx.x % 128 * 8;
    if (column < P::geometry(p).columns && place.row < P::geometry(p).rows)
      P::prefetch_weights(p, place.batch, place.row, column / 8);
  }
  wait_for_previous_kernel();

  Ring<P> ring;
  ring.skip(group % kSharers * tiles.steps);
  _Pragma("unroll 1") for (u32 turn = group ^ 1; tile < tiles.count;
                           tile += kSharers * tiles.stride(), turn ^= 1) {
    float sums[kGroupRows / 64][P::kTileColumns / 8][4] = {};
    // Without taking turns, a warpgroup would mistake an earlier lap of the ring for its own.
    if constexpr (P::kAlternate) ring.turn_of(group).wait(turn);
    Barrier in_use{0};
    const auto step = [&](auto start) {
      ring.filled().wait(ring.lap);
      start(ring.a() + first_line * kLineBytes, ring.b());
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (in_use.address != 0) release<P>(in_use);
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
    release<P>(in_use);
    const auto place = tiles.place(tile);
    finish_tile<P>(p, sums, place.batch, place.row + first_line, place.column);
  }
}

template <class P, class Params>
INLINE void product(const Params& p) {
  if (threadIdx.x == 0) {
    prefetch_map(p.map[0]);
    prefetch_map(p.map[1]);
    Ring<P> ring;
    UNROLL for (; ring.stage < P::kStages; ++ring.stage) {
      ring.filled().initialize(1);
      ring.emptied().initialize((P::kAlternate ? 4 : 8) * P::kCluster);
    }
    UNROLL for (int group = 0; group < 2; ++group) ring.turn_of(group).initialize(4);
    publish_barriers();
  }
  if constexpr (P::kCluster == 1) {
    __syncthreads();
  } else {
    sync_cluster();
  }

  // The shuffle tells the compiler that a warp's threads agree.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const int group = warp / 4;
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0 && is_elected()) feed<P>(p);
    __syncwarp();
    // A block's barriers must outlive its neighbour's arrivals.
    if constexpr (P::kCluster > 1) sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply<P>(p, group - 1);
    if constexpr (P::kCluster > 1) sync_cluster();
  }
}
