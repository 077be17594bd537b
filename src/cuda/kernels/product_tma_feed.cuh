// The tiles of product_tma.cuh, and the thread that asks the copy engine for them.
#pragma once

#include "product_tiles.cuh"
#include "tma.cuh"

// A position in the ring of stages. If `a` has fewer lines than a tile has rows, wgmma reads on
// into other data, for results that are never stored.
template <class P>
struct Ring {
  static constexpr int kABytes = P::kALines * kLineBytes;
  static constexpr int kStageBytes = kABytes + P::kTileColumns * kLineBytes;

  u32 base = shared_address(shared_memory());
  int stage = 0;
  u32 lap = 0;

  INLINE u32 a() const { return base + stage * kStageBytes; }
  INLINE u32 b() const { return a() + kABytes; }
  INLINE Barrier barrier(int number) const { return {base + P::kRingBytes + 8 * number}; }
  INLINE Barrier filled() const { return barrier(stage); }
  INLINE Barrier emptied() const { return barrier(P::kStages + stage); }
  INLINE Barrier turn_of(int group) const { return barrier(2 * P::kStages + group); }
  // With a split depth: every block is done with its ring, and this block has its share's parts.
  INLINE Barrier drained() const { return barrier(2 * P::kStages + 2); }
  INLINE Barrier gathered() const { return barrier(2 * P::kStages + 3); }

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
  static constexpr int kBand = 8 / P::kSharers;
  static constexpr int kRows = P::kTileRows * P::kSharers;
  static constexpr int kColumns = kResultColumns<P>;
  static constexpr int kCluster = P::kSharers * P::kSplit;

  struct Place {
    Index batch, row, column;
  };

  template <class Params>
  INLINE explicit Tiles(const Params& p) : manner(p.manner) {
    const auto g = P::geometry(p);
    down = (g.rows + kRows - 1) / kRows;
    across = (g.columns + kColumns - 1) / kColumns;
    count = P::batches(p) * down * across;
    lines = (g.depth + kLineElements<P> - 1) / kLineElements<P>;
    const int rank = blockIdx.x % P::kSplit;
    first_step = lines * g.taps * rank / P::kSplit;
    steps = lines * g.taps * (rank + 1) / P::kSplit - first_step;
    // With a way around the main loop, ptxas would run each wgmma to its end before the next.
    __builtin_assume(steps > 0);
  }

  static INLINE int first() { return blockIdx.x / kCluster; }
  static INLINE int stride() { return gridDim.x / kCluster; }

  INLINE Place place(int turn) const {
    const int tile = manner.piece(turn, count);
    const int rest = fn_remainder_of(tile, down * across);
    const int top = quotient(rest, kBand * across) * kBand;
    const int height = fn_min(kBand, down - top);
    const int within = rest - top * across;
    const int below = blockIdx.x % P::kSharers * P::kTileRows;
    return {quotient(tile, down * across),
            Index(top + fn_remainder_of(within, height)) * kRows + below,
            quotient(within, height) * kColumns};
  }

  Manner manner;
  int down, across, count;
  int lines;              // The steps of depth in one tap.
  int first_step, steps;  // Those of this block.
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

  // Takes `count` steps, of at most kBurst. Blocks that share `b` each fetch a part, for all of
  // them. A second `b` follows the first.
  INLINE void load_b(const Ring<P>& ring, int step, int count) const {
    constexpr int kColumns = Tiles<P>::kColumns;
    constexpr int kBox = 4 * P::kWidth;
    UNROLL for (int first = 0; first < P::kTileColumns; first += kBox * P::kSharers) {
      const int line = first + blockIdx.x % P::kSharers * kBox;
      Ring<P> at = ring;
      UNROLL for (int i = 0; i < P::kBurst; ++i, at.advance()) {
        if (i > 0 && i >= count) break;
        if (first == 0) at.filled().arrive_expecting(Ring<P>::kStageBytes);
        if (line >= P::kTileColumns) continue;
        copy_dealt_box<P::kSharers, P::kStreams>(
            at.b() + line * kLineBytes, p_.map[1 + line / kColumns], at.filled(),
            tap(step + i) * P::geometry(p_).depth + channel(step + i),
            (place_.column + line % kColumns) / P::kWidth, P::kBHasBatches ? place_.batch : 0);
      }
    }
  }

 private:
  INLINE int tap(int step) const { return P::kGathers ? quotient(step, lines_) : 0; }
  INLINE int channel(int step) const { return (step - tap(step) * lines_) * kLineElements<P>; }

  const Params& p_;
  const int lines_;
  const typename Tiles<P>::Place place_;
  Index image_;
  int corner_[kRank];
};

template <class P, class Params>
INLINE void feed(const Params& p) {
  static_assert(P::kStages % P::kBurst == 0);
  const Tiles<P> tiles(p);
  const auto burst = [&](int step) {
    return P::kBurst == 1 ? 1 : fn_min(P::kBurst, tiles.steps - step);
  };
  // Weights are asked for while the previous kernel is still running.
  int early = P::kBIsWeight ? fn_min(P::kStages, tiles.steps) : 0;
  const TileFeeder<P, Params> first(p, tiles, tiles.first());
  Ring<P> ring;
  _Pragma("unroll 1") for (Ring<P> ahead; ahead.stage < early; ahead.stage += P::kBurst)
      first.load_b(ahead, tiles.first_step + ahead.stage, burst(ahead.stage));
  p.manner.wait_for_operands();
  _Pragma("unroll 1") for (int tile = tiles.first(); tile < tiles.count;
                           tile += tiles.stride(), early = 0) {
    const TileFeeder<P, Params> feeder(p, tiles, tile);
    _Pragma("unroll 1") for (int step = 0; step < tiles.steps; step += P::kBurst) {
      if (step >= early) {
        Ring<P> ahead = ring;
        for (int i = 0; i < burst(step); ++i, ahead.advance()) ahead.emptied().wait(ahead.lap ^ 1);
        feeder.load_b(ring, tiles.first_step + step, burst(step));
      }
      for (int i = 0; i < burst(step); ++i, ring.advance())
        feeder.load_a(ring, tiles.first_step + step + i);
    }
  }
  // A block's barriers must outlive its neighbour's arrivals. Meeting that neighbour would not show
  // that they have landed.
  _Pragma("unroll 1") for (int i = 0; P::kSharers > 1 && i < P::kStages; ++i, ring.advance())
      ring.emptied()
          .wait(ring.lap ^ 1);
}
