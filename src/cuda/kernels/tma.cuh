// Hopper's copy engine, and the barriers that it reports to. Addresses are in shared memory.
#pragma once

#include "ptx.cuh"

struct alignas(128) TensorMap {
  u64 opaque[16];
};

// True in one thread of the warp. Under another test the compiler would loop around each copy.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A phase ends when its arrivals, and the bytes that they announced, are all in.
struct Barrier {
  u32 address;

  INLINE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  INLINE void arrive_in_block(int block) const {
    asm volatile(
        "{ .reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  INLINE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the latest phase with this parity. At first, parity 1 has ended.
  INLINE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred ended;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::: "memory");
}

// Like sync_cluster, but it publishes no writes, and so has no fence to wait for.
INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Writes four words into a block of the cluster, and counts their bytes on its barrier.
INLINE void send_to_block(u32 block, u32 target, Barrier barrier, const u32 (&four)[4]) {
  asm volatile(
      "{ .reg .b32 to, count;\nmapa.shared::cluster.u32 to, %0, %2;\n"
      "mapa.shared::cluster.u32 count, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, "
      "[count]; }" ::"r"(target),
      "r"(barrier.address), "r"(block), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
      : "memory");
}

#define COPY(rank, mode, place)                               \
  "cp.async.bulk.tensor." rank ".shared::cluster.global" mode \
  ".mbarrier::complete_tx::"                                  \
  "bytes" place
#define COPY_OPERANDS "r"(target), "l"(&map), "r"(barrier.address)

INLINE void copy_box(u32 target, const TensorMap& map, Barrier barrier, int x, int y, int z) {
  asm volatile(COPY("3d", "", " [%0], [%1, {%3, %4, %5}], [%2];")::COPY_OPERANDS, "r"(x), "r"(y),
               "r"(z)
               : "memory");
}

// The box starts at 0 on the second and fourth axes. It goes to the same place in each of kBlocks.
// What is read only once leaves L2 first. Other data gets no policy at all: even the normal one
// costs a third of the speed where several blocks read the same lines.
template <int kBlocks, bool kReadOnce>
INLINE void copy_dealt_box(u32 target, const TensorMap& map, Barrier barrier, int x, int y, int z) {
#define COPY_DEALT(mode, last, operand)                                                            \
  asm volatile(COPY("5d", "", mode " [%0], [%1, {%3, %6, %4, %6, %5}], [%2]" last)::COPY_OPERANDS, \
               "r"(x), "r"(y), "r"(z), "r"(0), operand                                             \
               : "memory")
  if constexpr (kBlocks > 1) {
    COPY_DEALT(".multicast::cluster", ", %7;", "h"(u16((1 << kBlocks) - 1)));
  } else if constexpr (kReadOnce) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    COPY_DEALT(".L2::cache_hint", ", %7;", "l"(policy));
  } else {
    COPY_DEALT("", ";", "n"(0));
  }
#undef COPY_DEALT
}

// One tap of a run of windows, from the one with this corner on. Axes are slowest first.
template <int kRank>
INLINE void copy_pixels(u32 target, const TensorMap& map, Barrier barrier, int channel, int image,
                        const int (&corner)[kRank], const u16 (&tap)[kRank]) {
  if constexpr (kRank == 1) {
    asm volatile(COPY("3d", ".im2col", " [%0], [%1, {%3, %5, %4}], [%2], {%6};")::COPY_OPERANDS,
                 "r"(channel), "r"(image), "r"(corner[0]), "h"(tap[0])
                 : "memory");
  } else if constexpr (kRank == 2) {
    asm volatile(
        COPY("4d", ".im2col", " [%0], [%1, {%3, %6, %5, %4}], [%2], {%8, %7};")::COPY_OPERANDS,
        "r"(channel), "r"(image), "r"(corner[0]), "r"(corner[1]), "h"(tap[0]), "h"(tap[1])
        : "memory");
  } else {
    asm volatile(COPY("5d", ".im2col",
                      " [%0], [%1, {%3, %7, %6, %5, %4}], [%2], {%10, %9, %8};")::COPY_OPERANDS,
                 "r"(channel), "r"(image), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]),
                 "h"(tap[0]), "h"(tap[1]), "h"(tap[2])
                 : "memory");
  }
}

#undef COPY
#undef COPY_OPERANDS
