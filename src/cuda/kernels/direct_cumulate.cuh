// Cumulate. A line is one outer and inner position. Floats are totalled in float64, as on the CPU.
#pragma once

#include "direct.cuh"

// The block goes through the steps from `begin` up to `end`, and every thread gets their total.
template <class Reduction, class Total, class Load, class Store>
INLINE Total scan_steps(Total carry, i64 begin, i64 end, Load load, Store store) {
  Total* warp_totals = reinterpret_cast<Total*>(shared_memory());
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  for (i64 base = begin; base < end; base += kDirectThreads) {
    const i64 step = base + threadIdx.x;
    Total prefix = step < end ? load(step) : Reduction::identity();
    Total total = prefix;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const Total other = exchange(total, distance);
      if ((lane & distance) != 0) prefix = Reduction::combine(other, prefix);
      total = Reduction::combine(total, other);
    }
    __syncthreads();
    if (lane == 0) warp_totals[warp] = total;
    __syncthreads();
    UNROLL for (int i = 0; i < kDirectThreads / 32; ++i) {
      if (i == warp) prefix = Reduction::combine(carry, prefix);
      carry = Reduction::combine(carry, warp_totals[i]);
    }
    if (step < end) store(step, prefix);
  }
  return carry;
}

// In pass 0 a thread does a whole line. Otherwise a block does one chunk of a line, of the length
// in the first number: pass 1 leaves the chunk's total in the workspace, and pass 2 writes the
// result.
template <class T, class Total, class Reduction>
INLINE void cumulate(const DirectParams<2>& p) {
  const Box x = p.box[0];
  const i64 length = x.shape[1];
  const i64 chunks = parts_of(length, p.number[0]);
  const i64 line = p.pass == 0 ? thread_number() : quotient(static_cast<i64>(blockIdx.x), chunks);
  const i64 outer = quotient(line, x.shape[2]);
  const i64 inner = line - outer * x.shape[2];
  if (outer >= x.shape[0]) return;
  const T* source = p.data<T>(0) + x.at(outer, 0, inner);
  T* target = p.data<T>(1) + outer * length * x.shape[2] + inner;
  const auto load = [&](i64 step) { return static_cast<Total>(source[step * x.strides[1]]); };
  const auto store = [&](i64 step, Total total) {
    target[step * x.shape[2]] = static_cast<T>(total);
  };
  const auto discard = [](i64, Total) {};

  Total carry = Reduction::identity();
  if (p.pass == 0) {
    for (i64 step = 0; step < length; ++step) {
      carry = Reduction::combine(carry, load(step));
      store(step, carry);
    }
    return;
  }
  Total* totals = p.scratch<Total>(0) + line * chunks;
  const i64 chunk = blockIdx.x - line * chunks;
  const i64 begin = chunk * p.number[0];
  const i64 end = fn_min(begin + p.number[0], length);
  if (p.pass == 1) {
    carry = scan_steps<Reduction>(carry, begin, end, load, discard);
    if (threadIdx.x == 0) totals[chunk] = carry;
  } else {
    carry = scan_steps<Reduction>(carry, 0, chunk, [&](i64 i) { return totals[i]; }, discard);
    scan_steps<Reduction>(carry, begin, end, load, store);
  }
}
