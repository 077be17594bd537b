// Attention for any type, width and alignment: a warp for each query, and no tensor cores.
#pragma once

#include "attention_head.cuh"

template <class P, class Params>
INLINE void attention(const Params& p) {
  using Index = typename P::Index;
  constexpr int kPerLane = (P::kValueWidth + 31) / 32;
  constexpr int kRun = P::kVectorLoads ? 16 / sizeof(typename P::Element) : 1;
  const int lane = threadIdx.x % 32;
  const Head<P> head(p, P::kThreads / 32);
  const Index query = head.first_query + threadIdx.x / 32;
  wait_for_previous_kernel();
  if (query >= head.queries) return;

  float sums[kPerLane] = {};
  float top = head.minus_infinity();
  float total = 0;
  for (Index first = 0; first < head.keys; first += 32) {
    // A lane scores one key,
    const auto* key = head.k + fn_min<Index>(first + lane, head.keys - 1) * P::k(p).row;
    float product = 0;
    _Pragma("unroll 4") for (int d = 0; d < P::kWidth; d += kRun) {
      float left[kRun], right[kRun];
      load_packet(left, head.q + query * P::q(p).row + d);
      load_packet(right, key + d);
      UNROLL for (int e = 0; e < kRun; ++e) product += left[e] * right[e];
    }
    const float score = head.score(p, product, query, first + lane);
    const float new_top =
        fmaxf(top, reduce_team<32, 1>(score, [](float a, float b) { return fmaxf(a, b); }));
    const float decay = head.weight(top, new_top);
    const float weight = head.weight(score, new_top);
    top = new_top;
    total = total * decay + weight;

    // and then sums its columns of the values.
    UNROLL for (int i = 0; i < kPerLane; ++i) sums[i] *= decay;
    const int count = fn_min<Index>(head.keys - first, 32);
    _Pragma("unroll 4") for (int j = 0; j < count; ++j) {
      const float share = __shfl_sync(~0U, weight, j);
      UNROLL for (int i = 0; i < kPerLane; ++i) {
        if (32 * i + lane < P::kValueWidth)
          sums[i] += share * convert<float>(head.v[(first + j) * P::v(p).row + 32 * i + lane]);
      }
    }
  }
  total = reduce_team<32, 1>(total, [](float a, float b) { return a + b; });
  UNROLL for (int i = 0; i < kPerLane; ++i) {
    if (32 * i + lane >= P::kValueWidth) continue;
    head.result[query * P::result(p).row + 32 * i + lane] =
        convert<typename P::Element>(head.normalize(sums[i], total));
  }
}
