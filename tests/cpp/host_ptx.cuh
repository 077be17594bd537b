// Stands in for src/cuda/kernels/ptx.cuh and CUDA's built-ins when a kernel is compiled for the
// host. It includes no C++ library header, which keeps each compilation to a fraction of a second.
#pragma once

#include <stdint.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

#include "types.cuh"

#define HOST_FUNCTION(name)                                     \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
namespace host_math {
// clang-format off
HOST_FUNCTION(floor) HOST_FUNCTION(ceil) HOST_FUNCTION(rint) HOST_FUNCTION(sqrt) HOST_FUNCTION(exp)
HOST_FUNCTION(log) HOST_FUNCTION(log1p) HOST_FUNCTION(fabs) HOST_FUNCTION(erf) HOST_FUNCTION(tanh)
HOST_FUNCTION(sin) HOST_FUNCTION(cos) HOST_FUNCTION(tan) HOST_FUNCTION(asin) HOST_FUNCTION(acos)
HOST_FUNCTION(atan) HOST_FUNCTION(sinh) HOST_FUNCTION(cosh) HOST_FUNCTION(asinh) HOST_FUNCTION(acosh)
HOST_FUNCTION(atanh) HOST_FUNCTION(expm1)
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> T pow(T a, T b) { return __builtin_pow(a, b); }
template <class T> T fmod(T a, T b) { return __builtin_fmod(a, b); }
inline float copysign(float a, float b) { return __builtin_copysignf(a, b); }
inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
// clang-format on
}  // namespace host_math
using namespace host_math;

inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(i64 bits) { return __builtin_bit_cast(double, bits); }
inline u32 __byte_perm(u32 low, u32 high, u32 choices) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (choices >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}
inline float __fmul_rn(float a, float b) { return a * b; }
// Fibers give way only at barriers, so this is atomic already.
inline void atomicMax(int* target, int value) { *target = value > *target ? value : *target; }

namespace {

struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

constexpr unsigned kMostThreads = 1024;
constexpr unsigned kStackBytes = 128 * 1024;

struct Barrier {
  unsigned waiting, generation;
};

struct Block {
  ucontext_t scheduler, fibers[kMostThreads];
  bool finished[kMostThreads];
  unsigned threads, shared_bytes;
  Barrier whole, warps[kMostThreads / 32];
  u64 posted[kMostThreads][8];  // What each lane offers to the others of its warp.
  alignas(1024) char shared[256 * 1024];
} block;

void meet(Barrier& barrier, unsigned count) {
  const unsigned generation = barrier.generation;
  if (++barrier.waiting == count) barrier = {0, generation + 1};
  while (barrier.generation == generation)
    swapcontext(&block.fibers[threadIdx.x], &block.scheduler);
}

void __syncthreads() { meet(block.whole, block.threads); }
void __syncwarp() { meet(block.warps[threadIdx.x / 32], 32); }

// Shows `value` to the warp while `read` runs. `read` takes a function from a lane to its value.
template <class T, class Read>
void with_warp(const T& value, Read read) {
  __builtin_memcpy(block.posted[threadIdx.x], &value, sizeof(T));
  __syncwarp();
  read([](int lane) {
    return *reinterpret_cast<const T*>(block.posted[threadIdx.x / 32 * 32 + lane]);
  });
  __syncwarp();
}

template <class T>
T __shfl_sync(u32, T value, int lane) {
  T result;
  with_warp(value, [&](auto of) { result = of(lane); });
  return result;
}

template <class T>
T __shfl_xor_sync(u32 mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

char* shared_memory() { return block.shared; }
float to_float(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }
float power_of_two(float x) { return __builtin_exp2f(x); }
float reciprocal(float x) { return 1 / x; }
float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
void release_next_kernel() {}
void wait_for_previous_kernel() {}
void prefetch(const void*) {}
void commit_copies() {}
template <int kPending>
void wait_for_copies() {}
u32 round_to_tf32(u32 bits) { return (bits + 0x1000) & ~0x1FFFU; }
void sync_cluster() { __builtin_trap(); }
template <class T>
T* in_block(T*, int);

template <class T>
u32 round_pair(float first, float second) {
  const auto round = [](float x) -> u32 {
    const u32 raw = __builtin_bit_cast(u32, x);
    if (is_same<T, f16>) return __builtin_bit_cast(u16, static_cast<_Float16>(x));
    return x != x ? 0x7FFF : (raw + 0x7FFF + ((raw >> 16) & 1)) >> 16;
  };
  return round(first) | round(second) << 16;
}

constexpr bool kConvertsToE4m3 = false;

template <class T>
u32 saturate_four(float a, float b, float c, float d) {
  const auto code = [](float x) -> u32 {
    const float low = is_same<T, i8> ? -128 : 0;
    return x != x ? 0 : static_cast<int>(rint(__builtin_fminf(fmaxf(x, low), low + 255))) & 0xFF;
  };
  return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
}

u32 mask_and_set(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    const auto of = [&](u32 pair) { return to_float(f16{static_cast<u16>(pair >> shift)}); };
    return of(a) * of(b) + of(c);
  };
  return round_pair<f16>(half(0), half(16));
}

void require_shared_chunk(const char* chunk) {
  if (chunk < block.shared || chunk + 16 > block.shared + block.shared_bytes ||
      (chunk - block.shared) % 16)
    __builtin_trap();
}

void copy_async(char* target, const void* source, bool valid) {
  require_shared_chunk(target);
  if (reinterpret_cast<uintptr_t>(source) % 16) __builtin_trap();
  valid ? __builtin_memcpy(target, source, 16) : __builtin_memset(target, 0, 16);
}

template <bool kTransposed>
void load_matrices(u32 (&r)[4], const char* row) {
  require_shared_chunk(row);
  const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  with_warp(reinterpret_cast<const u16*>(row), [&](auto row_of) {
    for (int m = 0; m < 4; ++m) {
      r[m] = kTransposed ? row_of(8 * m + pair)[group] | row_of(8 * m + pair + 1)[group] << 16
                         : row_of(8 * m + group)[pair] | row_of(8 * m + group)[pair + 1] << 16;
    }
  });
}

template <class T>
float code_value(u8 code) {
  if (!is_same<T, e4m3>) return is_same<T, i8> ? static_cast<i8>(code) : code;
  return to_float(f16{static_cast<u16>((code & 0x80) << 8 | (code & 0x7F) << 7)}) * 256;
}

// The product of one register of each operand: one TF32 value, two 16-bit ones or four codes.
template <class T>
float register_product(u32 a, u32 b) {
  if (is_same<T, f32>) return __uint_as_float(a) * __uint_as_float(b);
  if (sizeof(T) == 1) {
    float sum = 0;
    for (int i = 0; i < 32; i += 8)
      sum +=
          code_value<T>(a >> i) * (is_same<T, u8> ? code_value<i8>(b >> i) : code_value<T>(b >> i));
    return sum;
  }
  const auto value = [](u16 bits) {
    return is_same<T, f16> ? to_float(f16{bits}) : __uint_as_float(bits << 16);
  };
  return value(a) * value(b) + value(a >> 16) * value(b >> 16);
}

template <class T, class Sum>
void multiply_add(Sum (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Fragments {
    u32 a[4], b[2];
  };
  const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  with_warp(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}}, [&](auto of) {
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 8; ++k) {
        c[i] += (Sum)register_product<T>(of(4 * group + k % 4).a[i / 2 + k / 4 * 2],
                                         of(4 * (pair + i % 2) + k % 4).b[k / 4]);
      }
    }
  });
}

void run_blocks(void (*thread)(), unsigned blocks, unsigned threads, unsigned shared_bytes) {
  char* stacks = static_cast<char*>(__builtin_malloc(threads * kStackBytes));
  gridDim.x = blocks;
  block.threads = threads;
  block.shared_bytes = shared_bytes;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    __builtin_memset(block.shared, 0xFF, shared_bytes + 1024);
    for (unsigned i = 0; i < threads; ++i) {
      getcontext(&block.fibers[i]);
      block.fibers[i].uc_stack = {stacks + i * kStackBytes, 0, kStackBytes};
      block.fibers[i].uc_link = &block.scheduler;
      makecontext(&block.fibers[i], thread, 0);
      block.finished[i] = false;
    }
    for (bool running = true; running;) {
      running = false;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        if (block.finished[threadIdx.x]) continue;
        running = true;
        swapcontext(&block.scheduler, &block.fibers[threadIdx.x]);
      }
    }
  }
  __builtin_free(stacks);
}

}  // namespace

#define EXPORT_LAUNCHER(kernel)                                                               \
  extern "C" __attribute__((visibility("default"))) void launch(                              \
      const Params* params, unsigned blocks, unsigned threads, unsigned shared_bytes) {       \
    static const Params* current;                                                             \
    current = params;                                                                         \
    run_blocks([] { kernel(*current), block.finished[threadIdx.x] = true; }, blocks, threads, \
               shared_bytes);                                                                 \
  }
