// Every instruction that is written as PTX, save wgmma. The host emulator in the tests replaces
// this file.
#pragma once

#include "types.cuh"

INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

INLINE float to_float(f16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

// Two floats, rounded to T, with the first in the low half.
template <class T>
INLINE u32 round_pair(float first, float second) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
#else
  const auto round = [](float x) -> u32 {
    const u32 raw = __float_as_uint(x);
    u16 bits = x != x ? 0x7FFF : (raw + 0x7FFF + ((raw >> 16) & 1)) >> 16;
    if constexpr (is_same<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
  };
  pair = round(first) | round(second) << 16;
#endif
  return pair;
}

// Four floats, each as the nearest value of T, which is i8, u8 or e4m3. The first is lowest.
template <class T>
INLINE u32 saturate_four(float a, float b, float c, float d) {
  u32 low, high;
  if constexpr (is_same<T, e4m3>) {
    u16 pairs[2];
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[0]) : "f"(b), "f"(a));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[1]) : "f"(d), "f"(c));
    asm("mov.b32 %0, {%1, %2};" : "=r"(low) : "h"(pairs[0]), "h"(pairs[1]));
  } else {
#define PACK(type, result, upper, lower, rest)        \
  asm("cvt.pack.sat." type ".s32.b32 %0, %1, %2, %3;" \
      : "=r"(result)                                  \
      : "r"(__float2int_rn(upper)), "r"(__float2int_rn(lower)), "r"(rest))
    if constexpr (is_same<T, i8>) {
      PACK("s8", high, d, c, 0);
      PACK("s8", low, b, a, high);
    } else {
      PACK("u8", high, d, c, 0);
      PACK("u8", low, b, a, high);
    }
#undef PACK
  }
  return low;
}

// Whether saturate_four can make e4m3.
constexpr bool kConvertsToE4m3 = __CUDA_ARCH__ >= 890;

// word & mask | bits. Left to itself, the compiler takes two instructions for two constants.
INLINE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// a * b + c on pairs of f16.
INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within one unit in the last place, and without the branch that a division has.
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// As fn_max, in one instruction. It needs compute capability 8.0.
INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The next kernel may start once some thread of each block has called this.
INLINE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// With dependent launch a kernel starts before the one ahead of it has ended. Until this call it
// may read weights, but not touch activations.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  release_next_kernel();
}

// The same clock on every multiprocessor.
INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

INLINE void prefetch(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// Copies 16 bytes to shared memory, or writes zeros without reading.
INLINE void copy_async(char* target, const void* source, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(valid ? 16 : 0)
               : "memory");
#else
  using Bytes = Packet<u32, 4>;
  *reinterpret_cast<Bytes*>(target) = valid ? *static_cast<const Bytes*>(source) : Bytes{};
#endif
}

INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPending>
INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
INLINE void load_matrices(u32 (&r)[4], const char* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// A 16x8 tile, over 32 bytes of depth. With T = f32 the operands are TF32.
template <class T>
INLINE void multiply_add(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(shape_and_types)                                       \
  asm("mma.sync.aligned." shape_and_types                          \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, f16>) {
    MMA("m16n8k16.row.col.f32.f16.f16");
  } else if constexpr (is_same<T, bf16>) {
    MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else if constexpr (is_same<T, e4m3>) {
    MMA("m16n8k32.row.col.f32.e4m3.e4m3");
  } else {
    MMA("m16n8k8.row.col.f32.tf32.tf32");
  }
#undef MMA
}

// The same for an `a` of i8 or u8, and a `b` of i8.
template <class T>
INLINE void multiply_add(i32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type                   \
      ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, i8>) {
    MMA("s8");
  } else {
    MMA("u8");
  }
#undef MMA
}

// The tensor cores would truncate.
INLINE u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
template <class T>
INLINE T* in_block(T* pointer, int block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(block));
  return pointer;
}
