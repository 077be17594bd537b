// Reducing over a team of threads.
#pragma once

#include "scalar.cuh"

template <class T>
INLINE T exchange(T value, int distance) {
  if constexpr (sizeof(T) < 4) {
    return static_cast<T>(__shfl_xor_sync(~0U, static_cast<int>(value), distance));
  } else {
    return __shfl_xor_sync(~0U, value, distance);
  }
}

// The team's kMembers threads are kSpacing apart, and both are powers of two. Every thread of the
// block must call it, and each gets its team's total. It uses 8 bytes of shared memory a thread.
template <int kMembers, int kSpacing, class T, class Combine>
INLINE T reduce_team(T value, Combine combine) {
  constexpr int kSpan = kMembers * kSpacing;
  UNROLL for (int distance = kSpacing; distance < (kSpan < 32 ? kSpan : 32); distance *= 2) {
    value = combine(value, exchange(value, distance));
  }
  if constexpr (kMembers > 1 && kSpan > 32) {
    constexpr int kStep = kSpacing > 32 ? kSpacing : 32;
    T* partials = reinterpret_cast<T*>(shared_memory());
    __syncthreads();
    partials[threadIdx.x] = value;
    __syncthreads();
    partials += threadIdx.x / kSpan * kSpan + threadIdx.x % kSpacing;
    value = partials[0];
    UNROLL for (int i = kStep; i < kSpan; i += kStep) value = combine(value, partials[i]);
  }
  return value;
}

// Where the blocks of a cluster tell each other their totals. Between `post` and `combined` they
// must meet. A block has kTeams teams, whose threads take turns.
template <class T, int kBlocks, int kTeams>
struct ClusterTotals {
  T* totals;

  INLINE explicit ClusterTotals(int offset)
      : totals(reinterpret_cast<T*>(shared_memory() + offset) + threadIdx.x % kTeams) {}

  INLINE void post(T total) const {
    const int block = threadIdx.x / kTeams;
    if (block < kBlocks) *in_block(totals + blockIdx.x % kBlocks * kTeams, block) = total;
  }

  template <class Combine>
  INLINE T combined(Combine combine) const {
    T value = totals[0];
    UNROLL for (int block = 1; block < kBlocks; ++block) value =
        combine(value, totals[block * kTeams]);
    return value;
  }
};
