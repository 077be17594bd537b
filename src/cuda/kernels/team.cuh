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
