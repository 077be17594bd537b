// Multiplying two tiles in shared memory. All three ways keep the sums in mma's layout: of each
// 16x8 block, lane l holds rows l / 4 and l / 4 + 8, and columns 2 * (l % 4) and the next.
#pragma once

#include "product_tiles.cuh"

enum class Math { fma, mma, wgmma };

template <class T, int kM, int kN>
INLINE void multiply_with_fma(float (&sums)[kM][kN][4], const char* a, const char* b) {
  constexpr int kChunk = 16 / sizeof(T);
  const int lane = threadIdx.x % 32;
  _Pragma("unroll 2") for (int chunk = 0; chunk < 8; ++chunk) {
    float rows[2 * kM][kChunk];
    UNROLL for (int i = 0; i < 2 * kM; ++i) {
      load_packet(rows[i], reinterpret_cast<const T*>(a + chunk_offset(8 * i + lane / 4, chunk)));
    }
    UNROLL for (int j = 0; j < 2 * kN; ++j) {
      float column[kChunk];
      load_packet(column, reinterpret_cast<const T*>(
                              b + chunk_offset(j / 2 * 8 + lane % 4 * 2 + j % 2, chunk)));
      UNROLL for (int i = 0; i < 2 * kM; ++i) {
        UNROLL for (int k = 0; k < kChunk; ++k) sums[i / 2][j / 2][i % 2 * 2 + j % 2] +=
            rows[i][k] * column[k];
      }
    }
  }
}

template <class T>
INLINE void load_fragments(u32 (&fragments)[4], const char* line) {
  load_matrices<false>(fragments, line);
  if constexpr (is_same<T, f32>) {
    UNROLL for (int i = 0; i < 4; ++i) fragments[i] = round_to_tf32(fragments[i]);
  }
}

template <class T, class Sum, int kM, int kN>
INLINE void multiply_with_mma(Sum (&sums)[kM][kN][4], const char* a, const char* b) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int chunk = 0; chunk < 8; chunk += 2) {
    u32 rows[kM][4];
    UNROLL for (int i = 0; i < kM; ++i)
        load_fragments<T>(rows[i], a + chunk_offset(16 * i + lane % 16, chunk + lane / 16));
    UNROLL for (int j = 0; j < kN; j += 2) {
      u32 columns[4];
      load_fragments<T>(columns,
                        b + chunk_offset(8 * j + lane % 8 + lane / 16 * 8, chunk + lane / 8 % 2));
      UNROLL for (int i = 0; i < kM; ++i) {
        multiply_add<T>(sums[i][j], rows[i], columns[0], columns[1]);
        multiply_add<T>(sums[i][j + 1], rows[i], columns[2], columns[3]);
      }
    }
  }
}

#if __CUDA_ARCH__ == 900

// The address, the 1024 bytes between groups of eight lines, and the swizzle mode.
INLINE u64 describe_tile(u32 address) {
  return (address & 0x3FFFF) >> 4 | 1ULL << 16 | 64ULL << 32 | 1ULL << 62;
}

// wgmma reads shared memory through another proxy than the one that wrote it.
INLINE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// P::wgmma is generated, since the instruction names each of its sums.
template <class P, int kN>
INLINE void start_wgmma(typename P::Sum (&sums)[kN][4], const char* a, const char* b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int chunk = 0; chunk < 8; chunk += 2) P::wgmma(
      sums, describe_tile(shared_address(a)) + chunk, describe_tile(shared_address(b)) + chunk);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <class Sum, int kN>
INLINE void finish_wgmma(Sum (&sums)[kN][4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // The compiler must not read the sums before the wait.
  UNROLL for (int i = 0; i < 4 * kN; ++i) {
    if constexpr (is_same<Sum, f32>) {
      asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
    } else {
      asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
    }
  }
}

#else

INLINE void publish_to_wgmma() {}
template <class P, int kN>
INLINE void start_wgmma(typename P::Sum (&sums)[kN][4], const char* a, const char* b);

#endif
