// The five products of the backward pass over chosen keys, on wgmma. mma_products.cuh describes the interface.
//
// The two warpgroups divide a tile of 128 rows. With 64, they divide the keys of the scores and the columns of dQ.
#pragma once

#include "backends/cuda/chosen/kernels/operands.cuh"
#include "backends/cuda/common/kernels/sm90/wgmma.cuh"

static_assert(STEP_KEYS == 64 && (OWN_ROWS == 64 || OWN_ROWS == 128) && ALIGNED, "the plan");

constexpr int DQ_ROW_TILES = 1, DQ_COLUMNS = 64 * ceil_div(DIM / 64, 128 / OWN_ROWS);
constexpr int PATCH_ROW_TILES = 1, PATCH_COLUMNS = 64;

struct Products : Operands {
  const PassParams& p;
  const int group_row = score_row / 64 * 64;
  const int dq_row = score_row, dq_column = warp / OWN_ROW_TILES * DQ_COLUMNS, patch_key = warp % 4 * 16;

  FV_INLINE static void publish() { fence_async_proxy(); }

  // Otherwise the compiler works out every descriptor ahead of the main loop, and spills them.
  FV_INLINE static int afresh(int x) { return uniform(x); }

  // `row` is a multiple of 8, and `column` of 64.
  template <bool TRANSPOSED, int AT, int ROWS, int COLUMNS>
  FV_INLINE static Operand<ROWS, TRANSPOSED> operand(SharedTile<AT, ROWS, COLUMNS> tile, int row, int column = 0) {
    return Operand<ROWS, TRANSPOSED>(tile.at / 16 + row * 8 + column / 64 * ROWS * 8);
  }

  FV_INLINE void find_scores(Accumulator<BLOCK_N>& s, Accumulator<BLOCK_N>& dp) const {
    const int row = afresh(group_row), key = afresh(score_key);
    wgmma_fence();
    gemm<DIM / 16>(s, operand<false>(tile<QTile>(), row), operand<false>(tile<KTile>(), key), false);
    gemm<DIM_V / 16>(dp, operand<false>(tile<DOTile>(), row), operand<false>(tile<VTile>(), key), false);
    wgmma_wait<0>();
    pin(s);
    pin(dp);
  }

  // A panel past the last repeats it.
  FV_INLINE void add_dq(Accumulator<DQ_COLUMNS> (&dq)[1]) const {
    const int row = afresh(group_row), first = afresh(dq_column);
    pin(dq[0]);
    wgmma_fence();
#pragma unroll
    for (int column = 0; column < DQ_COLUMNS; column += 64) {
      gemm<STEP_KEYS / 16>(reinterpret_cast<Accumulator<64>&>(dq[0][column / 2]), operand<false>(tile<DSTile>(), row),
                           operand<true>(tile<KTile>(), 0, OWN_ROWS == 128 ? column : min(first + column, DIM - 64)),
                           true);
    }
    wgmma_wait<0>();
    pin(dq[0]);
  }

  // The tile of dO follows that of q, so their panels count on from one to the other.
  template <class Take>
  FV_INLINE void for_each_patch(Take take) const {
#pragma unroll 1
    for (int column = afresh(warp / 4) * PATCH_COLUMNS; column < DIM + DIM_V; column += 2 * PATCH_COLUMNS) {
      Accumulator<PATCH_COLUMNS> patch[1];
      wgmma_fence();
      gemm<OWN_ROWS / 16>(patch[0], column < DIM ? operand<true>(tile<DSTile>(), 0) : operand<true>(tile<PTile>(), 0),
                          operand<true>(tile<QTile>(), 0, column), false);
      wgmma_wait<0>();
      pin(patch[0]);
      take(patch, column);
    }
  }
};
