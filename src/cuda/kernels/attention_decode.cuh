// Attention for a few queries, whose time is that of reading the keys and values. A block, or a
// cluster of them, has one query. Its warps take turns along the keys, and merge their softmaxes
// at the end.
#pragma once

#include "attention_head.cuh"

// A team of lanes shares a row, in 16-byte vectors.
template <class P, int kWidth>
struct RowPart {
  using T = typename P::Element;
  static constexpr int kRun = 16 / sizeof(T);
  static constexpr int kVectors = (kWidth / kRun + P::kTeam - 1) / P::kTeam;
  static constexpr int kSize = kVectors * kRun;

  static INLINE int column(int i) {
    return (i / kRun * P::kTeam + threadIdx.x % P::kTeam) * kRun + i % kRun;
  }

  // Gives zeros, and reads nothing, past the row's end or if it is not valid.
  INLINE void load(const T* row, bool valid) {
    UNROLL for (int i = 0; i < kVectors; ++i) {
      bits[i] = {};
      if (valid && column(i * kRun) < kWidth)
        bits[i] = *reinterpret_cast<const Packet<u32, 4>*>(row + column(i * kRun));
    }
  }

  INLINE float operator[](int i) const {
    const u32 word = bits[i / kRun].at[i % kRun * 4 / kRun];
    if constexpr (is_half<T>) {
      return convert<float>(T{static_cast<u16>(word >> i % 2 * 16)});
    } else {
      return __uint_as_float(word);
    }
  }

  Packet<u32, 4> bits[kVectors];
};

// What a warp leaves in shared memory.
template <class P>
struct PartialSoftmax {
  float top, total, sums[P::kValueWidth];
};

template <class P, class Params>
INLINE void attention(const Params& p) {
  using Index = typename P::Index;
  using Key = RowPart<P, P::kWidth>;
  using Value = RowPart<P, P::kValueWidth>;
  constexpr int kWarps = P::kThreads / 32;
  constexpr int kTeams = 32 / P::kTeam;
  // The keys that a team has in flight at once.
  constexpr int kBatch = Key::kVectors + Value::kVectors > 2 ? 2 : 4;
  constexpr int kWarpKeys = kTeams * kBatch;
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  const auto sum = [](float a, float b) { return a + b; };

  const int warp = threadIdx.x / 32;
  const int team = threadIdx.x % 32 / P::kTeam;
  const int rank = blockIdx.x % P::kSplit;
  const Head<P> head(p, blockIdx.x / P::kSplit, 1);
  wait_for_previous_kernel();
  const auto query = head.query(p, head.first_query);
  Key packed_query;
  packed_query.load(head.q + query.position * P::q(p).row, true);
  float left[Key::kSize];
  UNROLL for (int i = 0; i < Key::kSize; ++i) left[i] = packed_query[i];

  float sums[Value::kSize] = {};
  float total = 0;
  float top = head.minus_infinity();
  _Pragma("unroll 1") for (Index first = (warp * P::kSplit + rank) * kWarpKeys; first < query.keys;
                           first += kWarps * P::kSplit * kWarpKeys) {
    Key keys[kBatch];
    Value values[kBatch];
    UNROLL for (int j = 0; j < kBatch; ++j) {
      const Index key = first + j * kTeams + team;
      keys[j].load(head.k + key * P::k(p).row, key < query.keys);
      values[j].load(head.v + key * P::v(p).row, key < query.keys);
    }
    float scores[kBatch];
    float new_top = top;
    UNROLL for (int j = 0; j < kBatch; ++j) {
      float product = 0;
      UNROLL for (int i = 0; i < Key::kSize; ++i) product += left[i] * keys[j][i];
      scores[j] =
          head.score(p, reduce_team<P::kTeam, 1>(product, sum), query, first + j * kTeams + team);
      new_top = fmaxf(new_top, scores[j]);
    }
    const float decay = head.weight(top, new_top);
    top = new_top;
    total *= decay;
    UNROLL for (int i = 0; i < Value::kSize; ++i) sums[i] *= decay;
    UNROLL for (int j = 0; j < kBatch; ++j) {
      const float weight = head.weight(scores[j], top);
      total += weight;
      UNROLL for (int i = 0; i < Value::kSize; ++i) sums[i] += weight * values[j][i];
    }
  }

  // The teams of a warp merge in registers,
  auto* const partials = reinterpret_cast<PartialSoftmax<P>*>(shared_memory());
  const float warp_top = reduce_team<kTeams, P::kTeam>(top, larger);
  const float share = head.weight(top, warp_top);
  total = reduce_team<kTeams, P::kTeam>(total * share, sum);
  if (threadIdx.x % 32 == 0) {
    partials[warp].top = warp_top;
    partials[warp].total = total;
  }
  UNROLL for (int i = 0; i < Value::kSize; ++i) {
    const float merged = reduce_team<kTeams, P::kTeam>(sums[i] * share, sum);
    if (team == 0 && Value::column(i) < P::kValueWidth)
      partials[warp].sums[Value::column(i)] = merged;
  }

  // and the warps through shared memory, with a thread of the first block for each column.
  if constexpr (P::kSplit == 1) {
    __syncthreads();
  } else {
    sync_cluster();
  }
  const auto partial = [&](int i) -> const PartialSoftmax<P>* {
    if constexpr (P::kSplit > 1) return in_block(partials + i % kWarps, i / kWarps);
    return partials + i;
  };
  for (int column = threadIdx.x; rank == 0 && column < P::kValueWidth; column += P::kThreads) {
    top = head.minus_infinity();
    UNROLL for (int i = 0; i < kWarps * P::kSplit; ++i) top = fmaxf(top, partial(i)->top);
    float result = 0;
    total = 0;
    UNROLL for (int i = 0; i < kWarps * P::kSplit; ++i) {
      const float weight = head.weight(partial(i)->top, top);
      total += weight * partial(i)->total;
      result += weight * partial(i)->sums[column];
    }
    head.result[query.position * P::result(p).row + column] =
        convert<typename P::Element>(head.normalize(result, total, query));
  }
  // A block's shared memory must outlive its neighbours' reads.
  if constexpr (P::kSplit > 1) sync_cluster();
}
