// What the kernels of the direct primitives share. Each is launched several times, once for each
// pass, and takes every size as an argument. cuda/direct_schedule.cpp fills in the arguments.
#pragma once

#include "team.cuh"

constexpr int kDirectThreads = 256;

// An operand, with axes of size 1 in front to make three.
struct Box {
  i64 offset, shape[3], strides[3];

  INLINE i64 at(i64 i, i64 j, i64 k) const {
    return offset + i * strides[0] + j * strides[1] + k * strides[2];
  }
};

// The operands come first, and then the result, which is dense.
template <int kSlots>
struct DirectParams {
  void* slot[kSlots];
  char* workspace;
  Box box[kSlots];
  i64 pass;
  i64 number[3];

  template <class T>
  INLINE T* data(int index) const {
    return static_cast<T*>(slot[index]);
  }
  template <class T>
  INLINE T* scratch(i64 offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }
};

INLINE i64 thread_number() { return static_cast<i64>(blockIdx.x) * kDirectThreads + threadIdx.x; }
INLINE i64 parts_of(i64 count, i64 size) { return quotient(count + size - 1, size); }
