// Kernels that belong to no model: for the tuner, and for tensors with strides.
#pragma once

#include "team.cuh"

// Calls `work` with a value of the type that has this number in burnish::DType. Integers go by
// size.
template <class Work>
INLINE void with_type(i64 dtype, i64 size, Work work) {
  if (dtype == 0) return work(f32{});
  if (dtype == 1) return work(f16{});
  if (dtype == 2) return work(bf16{});
  if (dtype == 3) return work(f64{});
  if (size == 1) return work(i8{});
  if (size == 2) return work(i16{});
  size == 4 ? work(i32{}) : work(i64{});
}

// Products read this type, so the tuner has to treat its codes as numbers.
constexpr i64 kE4m3 = 13;

// Unrolled, these loops would take most of the time that a small model's build spends compiling.
#define FOR_EACH(i, count)                                                                  \
  _Pragma("unroll 1") for (i64 i = blockIdx.x * i64{blockDim.x} + threadIdx.x; i < (count); \
                           i += i64{gridDim.x} * blockDim.x)

struct FillParams {
  void* data;
  i64 count, dtype, size, seed;
};

// Floats in [-1, 1), and integers that are 0 or 1.
extern "C" __global__ void fill_random(const FillParams p) {
  with_type(p.dtype, p.size, [&](auto type) {
    FOR_EACH(i, p.count) {
      u64 bits = (i + (p.seed << 40)) * 0x9E3779B97F4A7C15ULL;
      bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93ULL;
      const float value = (bits >> 40) * 0x1p-23F;
      static_cast<decltype(type)*>(p.data)[i] =
          convert<decltype(type)>(p.dtype <= 3 ? value - 1 : value);
      if (p.dtype == kE4m3) static_cast<u8*>(p.data)[i] = saturate<e4m3>(value - 1);
    }
  });
}

struct CompareParams {
  const void* actual;
  const void* expected;
  double* totals;  // The squared error, the squared norm, and how many are finite on one side only.
  i64 count, dtype, size;
};

extern "C" __global__ void compare(const CompareParams p) {
  double totals[3] = {};
  with_type(p.dtype, p.size, [&](auto type) {
    FOR_EACH(i, p.count) {
      const auto read = [&](const void* data) -> double {
        if (p.dtype == kE4m3) return E4m3::decode(static_cast<const u8*>(data)[i]);
        return convert<double>(static_cast<const decltype(type)*>(data)[i]);
      };
      const double a = read(p.actual);
      const double b = read(p.expected);
      const int finite = isfinite(a) + isfinite(b);
      totals[0] += finite == 2 ? (a - b) * (a - b) : 0;
      totals[1] += finite == 2 ? b * b : 0;
      totals[2] += finite == 1;
    }
  });
  for (int i = 0; i < 3; ++i) {
    const double total = reduce_team<32, 1>(totals[i], [](double a, double b) { return a + b; });
    if (threadIdx.x % 32 == 0) atomicAdd(p.totals + i, total);
  }
}

struct EvictParams {
  Packet<u32, 4>* zeros;
  i64 count;
};

// Fills L2 with lines that are clean, so that whatever runs next pays for no write-backs.
extern "C" __global__ void evict(const EvictParams p) {
  FOR_EACH(i, p.count) {
    const Packet<u32, 4> packet = p.zeros[i];
    if (packet.at[0] | packet.at[1] | packet.at[2] | packet.at[3]) p.zeros[i] = {};
  }
}

struct StampParams {
  u64* ring;  // How many times have been noted, and then the last `length` of them.
  u64 length;
};

// Notes when the kernel before it has ended. It holds back the next one no more than that does.
extern "C" __global__ void stamp(const StampParams p) {
  release_next_kernel();
  const u64 count = *static_cast<volatile u64*>(p.ring);
  u64* const place = p.ring + 1 + count % p.length;
  wait_for_previous_kernel();
  *place = nanoseconds();
  *p.ring = count + 1;
}

struct CopyParams {
  const char* source;
  char* target;
  i64 count, size, rank;
  struct {
    i64 size, source, target;  // The strides are in bytes.
  } axis[32];
};

extern "C" __global__ void copy_strided(const CopyParams p) {
  FOR_EACH(i, p.count) {
    const char* source = p.source;
    char* target = p.target;
    i64 rest = i;
    _Pragma("unroll 1") for (int d = p.rank - 1; d >= 0; --d) {
      source += rest % p.axis[d].size * p.axis[d].source;
      target += rest % p.axis[d].size * p.axis[d].target;
      rest /= p.axis[d].size;
    }
    _Pragma("unroll 1") for (int byte = 0; byte < p.size; ++byte) target[byte] = source[byte];
  }
}
