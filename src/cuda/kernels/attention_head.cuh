// What the two attention kernels share. P is generated, and holds the types, widths and views.
#pragma once

#include "team.cuh"

template <class T, class Index>
struct HeadView {
  T* data;
  Index batch, head, row, column;

  INLINE T* at(Index b, Index h) const { return data + b * batch + h * head; }
};

// The operands of one head of one batch entry, and the run of queries that this block serves.
template <class P>
struct Head {
  using T = typename P::Element;
  using Index = typename P::Index;

  template <class Params>
  INLINE Head(const Params& p, int queries_per_block) : queries(P::queries(p)), keys(P::keys(p)) {
    const Index blocks = (queries + queries_per_block - 1) / queries_per_block;
    const Index number = quotient(static_cast<Index>(blockIdx.x), blocks);
    const Index batch = quotient(number, P::heads(p));
    const Index head = number - batch * P::heads(p);
    const Index key_head = quotient(head, quotient(P::heads(p), P::key_heads(p)));
    first_query = (blockIdx.x - number * blocks) * queries_per_block;
    q = P::q(p).at(batch, head);
    k = P::k(p).at(batch, key_head);
    v = P::v(p).at(batch, key_head);
    result = P::result(p).at(batch, head);
    if constexpr (P::kHasBias) bias = P::bias(p).at(batch, head);
  }

  // The score that softmax sees. Keys past the end count for nothing.
  template <class Params>
  INLINE float score(const Params& p, float product, Index query, Index key) const {
    float value = product * P::scale();
    if constexpr (P::kHasBias) {
      value += convert<float>(bias[fn_min<Index>(query, queries - 1) * P::bias(p).row +
                                   fn_min<Index>(key, keys - 1) * P::bias(p).column]);
    }
    return P::kWholeKeyTiles || key < keys ? value : minus_infinity();
  }

  static INLINE float minus_infinity() { return __uint_as_float(0xFF800000); }

  // e^(score - top). The difference comes first, as a mask of -FLT_MAX would overflow if scaled.
  static INLINE float weight(float score, float top) {
    return power_of_two((score - (top == minus_infinity() ? 0.0F : top)) * 1.4426950408889634F);
  }

  INLINE float normalize(float sum, float total) const {
    return keys == 0 || (P::kZeroMaskedRows && !(total > 0)) ? 0.0F : sum * (1.0F / total);
  }

  Index queries, keys, first_query;
  const T* q;
  const T* k;
  const T* v;
  T* result;
  const typename P::Bias* bias;
};
