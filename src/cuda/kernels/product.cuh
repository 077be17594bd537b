// The main loop of matrix products and implicit-GEMM convolutions. P is generated: it holds the
// tile shape, the geometry and the epilogue.
#pragma once

#include "product_finish.cuh"
#include "product_math.cuh"

template <class P, class Params>
INLINE void product(const Params& p) {
  using T = typename P::Element;
  using Sum = typename P::Sum;
  using Index = typename P::Index;
  constexpr int kWarpRows = P::kTileRows / P::kWarpsDown;
  constexpr int kWarpColumns = P::kTileColumns / (P::kThreads / 32 / P::kWarpsDown);
  constexpr int kABytes = P::kTileRows * kLineBytes;
  constexpr int kStageBytes = kABytes + P::kTileColumns * kLineBytes;

  // Blocks go through a band of tiles column by column, so both operands come from L2.
  const auto g = P::geometry(p);
  const Index across = (g.columns + kResultColumns<P> - 1) / kResultColumns<P>;
  const Index down = (g.rows + P::kTileRows - 1) / P::kTileRows;
  const Index tile = p.manner.template own_piece<P::kSplit>();
  const Index batch = quotient(tile, across * down);
  const Index band = quotient(tile - batch * across * down, across * P::kBand) * P::kBand;
  const Index in_band = tile - (batch * down + band) * across;
  const Index height = P::kBand == 1 ? 1 : fn_min<Index>(down - band, P::kBand);
  const Index first_column = quotient(in_band, height) * kResultColumns<P>;
  const Index first_row = (band + fn_remainder_of(in_band, height)) * P::kTileRows;

  // Steps past the end of the depth load zeros, so every block of a cluster can take as many.
  const Index steps =
      ((g.depth * g.taps + kLineElements<P> - 1) / kLineElements<P> + P::kSplit - 1) / P::kSplit;
  const Index first_step = blockIdx.x % P::kSplit * steps;

  char* const shared = shared_memory();
  const TileLoader<P> loader(g, P::a(p), P::b(p), P::second_b(p), batch, first_row, first_column);

  // Fill the pipeline. Weights are asked for while the previous kernel is still running.
  if constexpr (!P::kBIsWeight) p.manner.wait_for_operands();
  _Pragma("unroll 1") for (int stage = 0; stage < P::kStages - 1 && stage < steps; ++stage) {
    loader.load_b(shared + stage * kStageBytes + kABytes, first_step + stage);
  }
  if (threadIdx.x < kResultColumns<P> / P::kWidth &&
      first_column + threadIdx.x * P::kWidth < g.columns) {
    P::prefetch_weights(p, batch, first_row, first_column / P::kWidth + threadIdx.x);
  }
  if constexpr (P::kBIsWeight) p.manner.wait_for_operands();
  _Pragma("unroll 1") for (int stage = 0; stage < P::kStages - 1; ++stage) {
    if (stage < steps) loader.load_a(shared + stage * kStageBytes, first_step + stage);
    commit_copies();
  }

  const int warp = threadIdx.x / 32;
  const int warp_row = warp % P::kWarpsDown * kWarpRows;
  const int warp_column = warp / P::kWarpsDown * kWarpColumns;
  Sum sums[kWarpRows / 16][kWarpColumns / 8][4] = {};
  int stage = 0;
  _Pragma("unroll 1") for (Index step = 0; step < steps; ++step) {
    // After the barrier this stage is full, and the one before it is free to be refilled.
    wait_for_copies<P::kStages - 2>();
    if constexpr (P::kMath == Math::wgmma) publish_to_wgmma();
    __syncthreads();
    const char* a = shared + stage * kStageBytes;
    const char* b = a + kABytes + warp_column * kLineBytes;
    if constexpr (P::kMath == Math::wgmma)
      start_wgmma<P>(sums[0], a + warp_row / 64 * 64 * kLineBytes, b);

    if (step + P::kStages - 1 < steps) {
      char* free = shared + (stage == 0 ? P::kStages - 1 : stage - 1) * kStageBytes;
      loader.load_a(free, first_step + step + P::kStages - 1);
      loader.load_b(free + kABytes, first_step + step + P::kStages - 1);
    }
    commit_copies();

    if constexpr (P::kMath == Math::wgmma) finish_wgmma(sums[0]);
    if constexpr (P::kMath == Math::mma) multiply_with_mma<T>(sums, a + warp_row * kLineBytes, b);
    if constexpr (P::kMath == Math::fma) multiply_with_fma<T>(sums, a + warp_row * kLineBytes, b);
    stage = stage + 1 == P::kStages ? 0 : stage + 1;
  }

  // The sums pass through shared memory, so that the epilogue reads and writes whole vectors.
  __syncthreads();
  Sum* const staged = reinterpret_cast<Sum*>(shared);
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < kWarpRows / 8; ++i) {
    UNROLL for (int j = 0; j < kWarpColumns / 8; ++j) {
      const Sum pair[2] = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
      store_packet(staged + (warp_row + 8 * i + lane / 4) * (P::kTileColumns + kSumPadding) +
                       warp_column + 8 * j + lane % 4 * 2,
                   pair);
    }
  }
  if constexpr (P::kSplit == 1) {
    __syncthreads();
  } else {
    sync_cluster();
  }
  p.manner.wait_for_the_rest();
  finish_tile<P>(p, staged, batch, first_row, first_column);
  // A block's shared memory must outlive its neighbours' reads.
  if constexpr (P::kSplit > 1) sync_cluster();
}
