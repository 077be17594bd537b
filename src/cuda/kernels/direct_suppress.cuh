// Suppress, a panel of boxes at a time. One block for each group settles the panel, and then the
// whole GPU strikes out the later boxes that the panel's winners hide. Until a box is settled, the
// result says whether it is still a candidate.
#pragma once

#include "direct.cuh"

using SuppressParams = DirectParams<5>;
using Corners = Packet<float, 4>;

// The winners of the last panel, as positions in the group's list of marked boxes.
struct Winners {
  i64 begin, end;
};

// Products are rounded on their own, as on the CPU: a fused one could move a ratio past the
// threshold.
INLINE bool overlaps(const Corners& a, const Corners& b, float threshold) {
  const float height = fn_min(a.at[2], b.at[2]) - fn_max(a.at[0], b.at[0]);
  const float width = fn_min(a.at[3], b.at[3]) - fn_max(a.at[1], b.at[1]);
  if (!(height > 0 && width > 0)) return false;
  const float shared = __fmul_rn(height, width);
  const float both = __fmul_rn(a.at[2] - a.at[0], a.at[3] - a.at[1]) +
                     __fmul_rn(b.at[2] - b.at[0], b.at[3] - b.at[1]);
  return shared / (both - shared) > threshold;
}

// The numbers of a pass are the panel's bounds, and where the Winners lie in the workspace.
struct SuppressGroup {
  INLINE SuppressGroup(const SuppressParams& params, i64 number)
      : p(params),
        group(number),
        threshold(params.data<float>(2)[params.box[2].offset]),
        limit(params.data<i64>(3)[params.box[3].offset]),
        marks(params.data<u8>(4) + number * params.box[0].shape[1]),
        marked(params.scratch<Corners>(0) + number * params.box[0].shape[1]),
        winners(params.scratch<Winners>(params.number[2]) + number) {}

  INLINE bool is_candidate(i64 i) const {
    return (p.number[0] == 0 ? p.data<u8>(1)[p.box[1].at(0, group, i)] : marks[i]) != 0;
  }
  INLINE Corners corners(i64 i) const {
    Corners box;
    UNROLL for (int k = 0; k < 4; ++k) box.at[k] = p.data<float>(0)[p.box[0].at(group, i, k)];
    return box;
  }
  INLINE bool is_hidden(const Corners& box, i64 begin, i64 end) const {
    for (i64 k = begin; k < end; ++k) {
      const Corners other = marked[k];
      if (overlaps(other, box, threshold)) return true;
    }
    return false;
  }

  const SuppressParams& p;
  i64 group;
  float threshold;
  i64 limit;
  u8* marks;
  Corners* marked;
  Winners* winners;
};

constexpr int kMaskWords = kDirectThreads / 64;

// A block's worth of boxes, in shared memory.
struct Batch {
  Corners boxes[kDirectThreads];
  u64 hidden_by[kDirectThreads][kMaskWords];  // A bit for each earlier box of the batch.
  i32 ranks[kDirectThreads];                  // Among the batch's winners, or -1 once a box is out.
  i32 winners;
};

// The one serial part. It takes at most `room` boxes.
INLINE void choose_winners(Batch& batch, i64 room) {
  u64 chosen[kMaskWords] = {};
  int count = 0;
  UNROLL for (int word = 0; word < kMaskWords; ++word) {
    for (int bit = 0; bit < 64; ++bit) {
      const int i = 64 * word + bit;
      if (batch.ranks[i] < 0) continue;
      u64 rivals = 0;
      UNROLL for (int k = 0; k < kMaskWords; ++k) rivals |= batch.hidden_by[i][k] & chosen[k];
      const bool wins = rivals == 0 && count < room;
      batch.ranks[i] = wins ? count++ : -1;
      if (wins) chosen[word] |= 1ULL << bit;
    }
  }
  batch.winners = count;
}

INLINE void settle_panel(const SuppressParams& p) {
  const SuppressGroup g(p, blockIdx.x);
  Batch& batch = *reinterpret_cast<Batch*>(shared_memory());
  i32* votes = reinterpret_cast<i32*>(&batch + 1);
  const int me = threadIdx.x;
  const i64 first = p.number[0] == 0 ? 0 : g.winners->end;
  i64 count = first;
  for (i64 base = p.number[0]; base < p.number[1]; base += kDirectThreads) {
    const i64 i = base + me;
    Corners box{};
    bool alive = i < p.number[1] && count < g.limit && g.is_candidate(i);
    if (alive) {
      box = g.corners(i);
      alive = !g.is_hidden(box, first, count);
    }
    batch.boxes[me] = box;
    batch.ranks[me] = alive ? 0 : -1;
    i32 any = alive ? 1 : 0;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) any |= exchange(any, distance);
    if (me % 32 == 0) votes[me / 32] = any;
    __syncthreads();
    UNROLL for (int warp = 0; warp < kDirectThreads / 32; ++warp) any |= votes[warp];
    if (any != 0) {
      for (int word = 0; alive && word < kMaskWords; ++word) {
        u64 bits = 0;
        for (int other = 64 * word; other < 64 * word + 64 && other < me; ++other) {
          if (batch.ranks[other] >= 0 && overlaps(batch.boxes[other], box, g.threshold))
            bits |= 1ULL << (other % 64);
        }
        batch.hidden_by[me][word] = bits;
      }
      __syncthreads();
      if (me == 0) choose_winners(batch, g.limit - count);
      __syncthreads();
      alive = batch.ranks[me] >= 0;
      if (alive) g.marked[count + batch.ranks[me]] = box;
      count += batch.winners;
    }
    if (i < p.number[1]) g.marks[i] = alive ? 1 : 0;
    __syncthreads();
  }
  if (me == 0) *g.winners = Winners{first, count};
}

INLINE void strike_out(const SuppressParams& p) {
  const i64 rest = p.box[0].shape[1] - p.number[1];
  const i64 group = quotient(thread_number(), rest);
  if (group >= p.box[0].shape[0]) return;
  const SuppressGroup g(p, group);
  const i64 i = p.number[1] + thread_number() - group * rest;
  const Winners winners = *g.winners;
  const bool alive = winners.end < g.limit && g.is_candidate(i) &&
                     !g.is_hidden(g.corners(i), winners.begin, winners.end);
  g.marks[i] = alive ? 1 : 0;
}

INLINE void suppress(const SuppressParams& p) {
  if (p.pass == 0) {
    settle_panel(p);
  } else {
    strike_out(p);
  }
}
