// Attention for any type, width and alignment, without tensor cores. A warp has a few queries,
// which share each load of a key or a value.
#pragma once

#include "attention_head.cuh"

template <class P, class Params>
INLINE void attention(const Params& p) {
  using Index = typename P::Index;
  constexpr int kRows = P::kWarpQueries;
  constexpr int kPerLane = (P::kValueWidth + 31) / 32;
  constexpr int kRun = P::kVectorLoads ? 16 / sizeof(typename P::Element) : 1;
  const int lane = threadIdx.x % 32;
  const Head<P> head(p, blockIdx.x, P::kThreads / 32 * kRows);
  const Index warp_query = head.first_query + threadIdx.x / 32 * kRows;
  wait_for_previous_kernel();
  if (warp_query >= head.queries) return;
  const Index key_count = head.most_keys(p, warp_query, kRows);
  typename Head<P>::Query queries[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) queries[r] = head.query(p, warp_query + r);

  float sums[kRows][kPerLane] = {};
  float total[kRows] = {};
  float top[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) top[r] = head.minus_infinity();
  for (Index first = 0; first < key_count; first += 32) {
    // A lane scores one key,
    const auto* key = head.k + fn_min<Index>(first + lane, key_count - 1) * P::k(p).row;
    float weights[kRows] = {};
    _Pragma("unroll 2") for (int d = 0; d < P::kWidth; d += kRun) {
      float right[kRun];
      load_packet(right, key + d);
      UNROLL for (int r = 0; r < kRows; ++r) {
        float left[kRun];
        load_packet(left, head.q + queries[r].position * P::q(p).row + d);
        UNROLL for (int e = 0; e < kRun; ++e) weights[r] += left[e] * right[e];
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      const float score = head.score(p, weights[r], queries[r], first + lane);
      const float new_top =
          fmaxf(top[r], reduce_team<32, 1>(score, [](float a, float b) { return fmaxf(a, b); }));
      const float decay = head.weight(top[r], new_top);
      top[r] = new_top;
      weights[r] = head.weight(score, new_top);
      total[r] = total[r] * decay + weights[r];
      UNROLL for (int i = 0; i < kPerLane; ++i) sums[r][i] *= decay;
    }

    // and then sums its columns of the values.
    const int count = fn_min<Index>(key_count - first, 32);
    _Pragma("unroll 4") for (int j = 0; j < count; ++j) {
      float values[kPerLane];
      UNROLL for (int i = 0; i < kPerLane; ++i) {
        values[i] = convert<float>(
            head.v[(first + j) * P::v(p).row + fn_min(32 * i + lane, P::kValueWidth - 1)]);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const float weight = __shfl_sync(~0U, weights[r], j);
        UNROLL for (int i = 0; i < kPerLane; ++i) sums[r][i] += weight * values[i];
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    const float divisor = reduce_team<32, 1>(total[r], [](float a, float b) { return a + b; });
    UNROLL for (int i = 0; i < kPerLane; ++i) {
      if (warp_query + r >= head.queries || 32 * i + lane >= P::kValueWidth) continue;
      head.result[(warp_query + r) * P::result(p).row + 32 * i + lane] =
          convert<typename P::Element>(head.normalize(sums[r][i], divisor, queries[r]));
    }
  }
}
