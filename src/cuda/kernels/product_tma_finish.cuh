// From a tile's sums to its stored results, for product_tma.cuh.
//
// The unit of work is a patch of 8 rows and 4 kWidth columns. One warp holds it, and each of its
// threads has kWidth neighbouring columns of one row, in each accumulator.
#pragma once

#include "product_tma_feed.cuh"

template <class P>
struct Patch {
  using Sum = typename P::Sum;
  static constexpr int kWidth = P::kWidth;
  using Sums = Sum[kWidth * P::kAccumulators];
  static constexpr int kAcross = Tiles<P>::kColumns / (4 * kWidth);
  static constexpr int kDown = P::kALines / 8;

  int down, across;

  // A warp has two rows of patches in each block of 64 rows.
  template <int kBlocks>
  static INLINE Patch held(int first_line, int item) {
    return {first_line / 8 + item / 2 % kBlocks * 8 + int(threadIdx.x) % 128 / 32 * 2 + item % 2,
            item / (2 * kBlocks)};
  }

  template <int kBlocks, int kN>
  static INLINE void take(Sums& taken, const Sum (&sums)[kBlocks][kN][4], int item) {
    UNROLL for (int e = 0; e < kWidth * P::kAccumulators; ++e) {
      const int first = (e / kWidth * kAcross + item / (2 * kBlocks)) * kWidth / 2;
      taken[e] = sums[item / 2 % kBlocks][first + e % kWidth / 2][item % 2 * 2 + e % 2];
    }
  }

  template <class Place>
  INLINE auto row(const Place& place) const {
    return place.row + down * 8 + int(threadIdx.x) % 32 / 4;
  }
  template <class Place>
  INLINE auto group(const Place& place) const {
    return place.column / kWidth + across * 4 + int(threadIdx.x) % 4;
  }
};

// Runs the epilogue on a warp's patches. Those for which `exists` is false are left out.
template <class P, int kItems, class Params, class Place, class PatchOf, class Exists, class Take>
INLINE void finish_patches(const Params& p, const Place& place, PatchOf patch, Exists exists,
                           Take take) {
  using Index = typename P::Index;
  // Several results are finished before any is stored, so that their loads overlap. That takes
  // registers, which are short with three warpgroups or with over 160 sums to a thread.
  constexpr int kTogether =
      (P::kGroups == 3 || kItems * P::kAccumulators * P::kWidth > 160 ? 32 : 64) / P::kWidth;
  const auto g = P::geometry(p);
  const Index groups = g.columns / P::kWidth;
  UNROLL for (int first = 0; first < kItems; first += kTogether) {
    typename P::Result results[kTogether][P::kWidth];
    UNROLL for (int item = first; item < first + kTogether && item < kItems; ++item) {
      typename Patch<P>::Sums sums;
      take(sums, item);
      P::finish(p, place.batch, fn_min<Index>(patch(item).row(place), g.rows - 1),
                fn_min<Index>(patch(item).group(place), groups - 1), sums, results[item - first]);
    }
    UNROLL for (int item = first; item < first + kTogether && item < kItems; ++item) {
      const Index row = patch(item).row(place);
      const Index group = patch(item).group(place);
      if (exists(item) && row < g.rows && group < groups)
        P::store(p, place.batch, row, group, results[item - first]);
    }
  }
}

template <class P, class Params, class Place, int kBlocks, int kN>
INLINE void finish_tile(const Params& p, const Place& place, int first_line,
                        const typename P::Sum (&sums)[kBlocks][kN][4]) {
  p.manner.wait_for_the_rest();
  finish_patches<P, 2 * kBlocks * Patch<P>::kAcross>(
      p, place, [&](int item) { return Patch<P>::template held<kBlocks>(first_line, item); },
      [](int) { return true; }, [&](auto& taken, int item) { Patch<P>::take(taken, sums, item); });
}

// With a split depth the patches are dealt out to the blocks of the cluster. Each gets every
// block's part of its own, where its ring was, and adds the parts in the order of the blocks.
template <class P>
struct Shares {
  static constexpr int kPatches = Patch<P>::kAcross * Patch<P>::kDown;
  static constexpr int kMost = (kPatches + P::kSplit - 1) / P::kSplit;
  static constexpr int kVectors = P::kWidth / 4 * P::kAccumulators;
  static constexpr int kPartBytes = 512 * kVectors;

  static INLINE int rank() { return blockIdx.x % P::kSplit; }
  static INLINE int count() { return (kPatches - rank() + P::kSplit - 1) / P::kSplit; }
  static INLINE int bytes() { return count() * P::kSplit * kPartBytes; }
  static INLINE int offset(int number, int sender, int vector) {
    return (number * P::kSplit + sender) * kPartBytes + vector * 512 + threadIdx.x % 32 * 16;
  }
};

template <class P, class Params, class Place, int kBlocks, int kN>
INLINE void finish_share(const Params& p, const Place& place, int first_line,
                         const typename P::Sum (&sums)[kBlocks][kN][4]) {
  using S = Shares<P>;
  using Sum = typename P::Sum;
  constexpr int kWarps = 4 * P::kGroups;
  static_assert(S::kMost * P::kSplit * S::kPartBytes <= P::kRingBytes);
  const Ring<P> ring;
  if (threadIdx.x % 32 < P::kSplit) ring.drained().arrive_in_block(threadIdx.x % 32);
  ring.drained().wait(0);
  UNROLL for (int item = 0; item < 2 * kBlocks * Patch<P>::kAcross; ++item) {
    const auto patch = Patch<P>::template held<kBlocks>(first_line, item);
    if (P::kALines < P::kTileRows && patch.down >= Patch<P>::kDown) continue;
    const u32 number = patch.across * Patch<P>::kDown + patch.down;
    typename Patch<P>::Sums part;
    Patch<P>::take(part, sums, item);
    UNROLL for (int v = 0; v < S::kVectors; ++v) {
      u32 words[4];
      UNROLL for (int e = 0; e < 4; ++e) words[e] = reinterpret<u32>(part[4 * v + e]);
      send_to_block(number % P::kSplit, ring.base + S::offset(number / P::kSplit, S::rank(), v),
                    ring.gathered(), words);
    }
  }
  p.manner.wait_for_the_rest();
  ring.gathered().wait(0);

  const int warp = threadIdx.x / 32;
  if (warp >= S::count()) return;
  const auto own = [&](int item) { return fn_min(item * kWarps + warp, S::count() - 1); };
  finish_patches<P, (S::kMost + kWarps - 1) / kWarps>(
      p, place,
      [&](int item) {
        const int number = own(item) * P::kSplit + S::rank();
        return Patch<P>{fn_remainder_of(number, Patch<P>::kDown),
                        quotient(number, Patch<P>::kDown)};
      },
      [&](int item) { return item * kWarps + warp < S::count(); },
      [&](auto& total, int item) {
        UNROLL for (int i = 0; i < P::kSplit * S::kVectors; ++i) {
          const int sender = i / S::kVectors;
          Sum* const into = total + i % S::kVectors * 4;
          Sum part[4];
          load_packet(part, reinterpret_cast<const Sum*>(
                                shared_memory() + S::offset(own(item), sender, i % S::kVectors)));
          UNROLL for (int e = 0; e < 4; ++e) into[e] = sender == 0 ? part[e] : into[e] + part[e];
        }
      });
}

// Brings what the epilogue will load into L2, a line to a thread.
template <class P, class Params, class Place>
INLINE void prefetch_epilogue(const Params& p, const Place& place, bool with_weights) {
  using Index = typename P::Index;
  constexpr int kThreads = P::kAlternate ? 128 : 128 * P::kGroups;
  constexpr int kLine = kLineBytes / 2;
  constexpr int kLines = (Tiles<P>::kColumns + kLine - 1) / kLine;
  const auto g = P::geometry(p);
  const int thread = threadIdx.x % kThreads;
  if (with_weights && thread < Tiles<P>::kColumns / P::kWidth &&
      place.column + thread * P::kWidth < g.columns && place.row < g.rows) {
    P::prefetch_weights(p, place.batch, place.row, place.column / P::kWidth + thread);
  }
  if (P::kSplit > 1) return;
  UNROLL for (int first = 0; first < P::kALines * kLines; first += kThreads) {
    const Index row = place.row + (first + thread) / kLines;
    const Index column = place.column + (first + thread) % kLines * kLine;
    if (first + thread < P::kALines * kLines && row < g.rows && column < g.columns)
      P::prefetch_activations(p, place.batch, row, column / P::kWidth);
  }
}
