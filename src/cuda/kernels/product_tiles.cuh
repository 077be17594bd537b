// Bringing the operands of a matrix product or convolution into shared memory.
//
// A tile has one 128-byte line for each row of `a` or column of `b`. The line's eight 16-byte
// chunks are permuted by the line's number, which keeps ldmatrix free of bank conflicts and is the
// layout that wgmma calls the 128-byte swizzle.
#pragma once

#include "scalar.cuh"

constexpr int kLineBytes = 128;
template <class P>
constexpr int kLineElements = kLineBytes / sizeof(typename P::Element);

INLINE int chunk_offset(int line, int chunk) {
  return line * kLineBytes + ((chunk ^ (line & 7)) << 4);
}

template <class Index>
struct WindowAxis {
  Index input, output, stride, before;
  int size, step, dilation;
  bool padded;
};

// kernel::Product, in numbers. After inlining, the static ones are constants.
template <class Index, int kRank>
struct Geometry {
  Index rows, columns, depth, taps;
  Index a_batch, a_image;
  Index b_batch, b_column, b_depth, b_tap;
  WindowAxis<Index> axis[kRank > 0 ? kRank : 1];
};

// The columns of the result that a tile makes. With two accumulators, the first half of its lines
// of `b` feed the first and the rest the second.
template <class P>
constexpr int kResultColumns = P::kTileColumns / P::kAccumulators;

// Each thread fetches the same chunk of every (kThreads / 8)th line.
template <class P>
class TileLoader {
  using T = typename P::Element;
  using Index = typename P::Index;
  static constexpr int kRank = P::kRank;
  static constexpr int kChunk = 16 / sizeof(T);
  static constexpr int kLineStep = P::kThreads / 8;
  static constexpr int kRows = P::kTileRows / kLineStep;
  static constexpr int kColumns = P::kTileColumns / kLineStep;

  // A place in the input: of a window's corner, or of a tap relative to the corner.
  struct Place {
    Index offset;
    int at[kRank > 0 ? kRank : 1];
  };

 public:
  // Lines past the edge repeat the last one. Their results are never stored.
  INLINE TileLoader(const Geometry<Index, kRank>& g, const T* a, const T* b, const T* second_b,
                    Index batch, Index first_row, Index first_column)
      : g_(g),
        a_(a + batch * g.a_batch),
        b_(b + batch * g.b_batch),
        second_b_(second_b + batch * g.b_batch) {
    UNROLL for (int i = 0; i < kRows; ++i) {
      Index rest = fn_min<Index>(first_row + line(i), g.rows - 1);
      corners_[i].offset = 0;
      UNROLL for (int d = kRank - 1; d >= 0; --d) {
        const WindowAxis<Index>& axis = g.axis[d];
        corners_[i].at[d] = fn_remainder_of(rest, axis.output) * axis.step - axis.before;
        corners_[i].offset += corners_[i].at[d] * axis.stride;
        rest = quotient(rest, axis.output);
      }
      corners_[i].offset += rest * g.a_image;
    }
    UNROLL for (int i = 0; i < kColumns; ++i) {
      const int column = is_second(i) ? line(i) - kResultColumns<P> : line(i);
      columns_[i] = fn_min<Index>(first_column + column, g.columns - 1) * g.b_column;
    }
  }

  INLINE void load_a(char* tile, Index step) const {
    const Index k = first_element(step);
    UNROLL for (int e = 0; e < (P::kVectorLoads ? 1 : kChunk); ++e) {
      const Place tap = tap_at(k + e);
      UNROLL for (int i = 0; i < kRows; ++i) {
        bool valid = k + e < g_.depth * g_.taps;
        UNROLL for (int d = 0; d < kRank; ++d) {
          if (g_.axis[d].padded)
            valid &= static_cast<u32>(corners_[i].at[d] + tap.at[d]) <
                     static_cast<u32>(g_.axis[d].input);
        }
        fetch(tile, i, e, a_, corners_[i].offset + tap.offset, valid);
      }
    }
  }

  INLINE void load_b(char* tile, Index step) const {
    const Index k = first_element(step);
    UNROLL for (int e = 0; e < (P::kVectorLoads ? 1 : kChunk); ++e) {
      const Index offset =
          P::kVectorLoads ? k : tap_number(k + e) * g_.b_tap + channel(k + e) * g_.b_depth;
      UNROLL for (int i = 0; i < kColumns; ++i)
          fetch(tile, i, e, is_second(i) ? second_b_ : b_, columns_[i] + offset,
                k + e < g_.depth * g_.taps);
    }
  }

 private:
  static INLINE int line(int i) { return threadIdx.x / 8 + i * kLineStep; }
  static INLINE bool is_second(int i) {
    if constexpr (P::kAccumulators == 1) return false;
    return kColumns % 2 == 0 ? i >= kColumns / 2 : line(i) >= kResultColumns<P>;
  }
  static INLINE Index first_element(Index step) { return (step * 8 + threadIdx.x % 8) * kChunk; }
  INLINE Index tap_number(Index k) const { return P::kOneTap ? 0 : quotient(k, g_.depth); }
  INLINE Index channel(Index k) const { return k - tap_number(k) * g_.depth; }

  INLINE Place tap_at(Index k) const {
    Place tap{channel(k)};
    int rest = tap_number(k);
    UNROLL for (int d = kRank - 1; d >= 0; --d) {
      tap.at[d] = (d == 0 ? rest : fn_remainder_of(rest, g_.axis[d].size)) * g_.axis[d].dilation;
      tap.offset += tap.at[d] * g_.axis[d].stride;
      rest = quotient(rest, g_.axis[d].size);
    }
    return tap;
  }

  static INLINE void fetch(char* tile, int i, int element, const T* base, Index offset,
                           bool valid) {
    char* target = tile + chunk_offset(line(i), threadIdx.x % 8);
    if constexpr (P::kVectorLoads) {
      copy_async(target, base + (valid ? offset : 0), valid);
    } else {
      reinterpret_cast<T*>(target)[element] = valid ? base[offset] : T{};
    }
  }

  const Geometry<Index, kRank> g_;
  const T* const a_;
  const T* const b_;
  const T* const second_b_;
  Place corners_[kRows];
  Index columns_[kColumns];
};
