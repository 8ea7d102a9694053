// What the general family's two backward kernels share.
#pragma once

#include "backends/cuda/common/kernels/backward/epilogue.cuh"
#include "backends/cuda/common/kernels/backward/recompute.cuh"
#include "backends/cuda/general/kernels/operands.cuh"

using Pairs = OperandA<BLOCK_N>[ROW_TILES];

// In a pass over keys, those of the queries from `block` on.
FV_INLINE auto streamed_statistics(const PassParams& p, const WorkTile& work, int head, int block) {
  return block_statistics<SCORES>([&p, &work, head, block](int k, int byte) {
    const int query = block + k * kMmaRows;
    const u32 row_tile = head * p.row_tiles.per_head + work.row_tile + u32(query) / kMmaRows;
    const float* at = statistics_at(p.row_tiles, query < work.streamed ? row_tile : p.row_tiles.idle);
    return __ldca(reinterpret_cast<const int4*>(reinterpret_cast<const char*>(at) + byte));
  });
}

// A warp's sums of a result that has `columns`, from own row `row` and from `column` on.
template <int M>
FV_INLINE void store_row_tiles(const PassParams& p, const WorkTile& work, int result, int row, int column, int columns,
                               const float (&sums)[ROW_TILES][M]) {
#pragma unroll
  for (int m = 0; m < ROW_TILES; ++m) {
    if (ELEMENT == kFloat32 || p.partial) {
      store_row_tile<kFloat32>(p, work, result, row + 16 * m, column, columns - column, sums[m]);
    } else {
      store_row_tile<ELEMENT>(p, work, result, row + 16 * m, column, columns - column, sums[m]);
    }
  }
}
