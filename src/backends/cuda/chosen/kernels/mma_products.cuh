// The five products of the backward pass over chosen keys, on mma.sync. wgmma_products.cuh has the same interface.
#pragma once

#include "backends/cuda/chosen/kernels/operands.cuh"
#include "backends/cuda/common/kernels/sm80/products.cuh"

// Own rows of float32, where they lie.
struct GlobalTile {
  const char* const* starts;
  i64 column_stride;
  int columns;

  FV_INLINE u32 word(int row, int column) const {
    return starts[row] && column < columns ? load_bits<kFloat32>(starts[row] + 4 * column * column_stride) : 0;
  }
  // As the left operand of mma_ABt; see SharedRows.
  FV_INLINE void get(u32 (&a)[4], int /*row_tile*/, int slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = word(threadIdx.x % 32 / 4 + i % 2 * 8, 8 * slice + i / 2 * 4 + threadIdx.x % 4);
  }
};

FV_INLINE u32 word_of(const GlobalTile& tile, int row, int column) { return tile.word(row, column); }

template <int AT, int ROWS, int COLUMNS>
FV_INLINE u32 word_of(const SharedTile<AT, ROWS, COLUMNS>& tile, int row, int column) {
  return load_word(tile.chunk_at(row, 0) + 4 * column);
}

// sums += W B over DEPTH rows of B, for M row tiles of W from `row` on, and 2 N columns of B from `column` on. W is the
// tile of weights at `weights`, or its transpose. If those columns may pass B's, END is their number.
template <int DEPTH, bool TRANSPOSED, int END = 0, int M, int N, class Left, class Right>
FV_INLINE void add_product(float (&sums)[M][N], const Left& weights, int row, const Right& right, int column) {
  const auto clamped = [](int first, int count) { return END > 0 ? min(first, END - count) : first; };
  const int lane = threadIdx.x % 32;
  if constexpr (ELEMENT == kFloat32) {
#pragma unroll 1
    for (int k = lane % 4; k < DEPTH; k += 8) {
      Tf32Parts<4> a[M];
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const auto at = [&](int down, int along) {
          const int own = row + 16 * m + lane / 4 + down;
          return TRANSPOSED ? word_of(weights, k + along, own) : word_of(weights, own, k + along);
        };
        a[m] = Tf32Parts<4>({at(0, 0), at(8, 0), at(0, 4), at(8, 4)});
      }
#pragma unroll
      for (int n = 0; n < N / 4; ++n) {
        const int own = clamped(column + 8 * n, 8) + lane / 4;
        const Tf32Parts<2> b({word_of(right, k, own), word_of(right, k + 4, own)});
#pragma unroll
        for (int m = 0; m < M; ++m) {
          float chain[4] = {};
          mma(chain, a[m].low, b.high);
          mma(chain, a[m].high, b.low);
          mma(chain, a[m].high, b.high);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[m][4 * n + i] += chain[i];
        }
      }
    }
  } else {
    const u32 left =
        weights.at + (TRANSPOSED ? (lane % 8 + lane / 16 * 8) * PTile::ROW_BYTES + 2 * row + lane / 8 % 2 * 16
                                 : (row + lane % 16) * PTile::ROW_BYTES + lane / 16 * 16);
    const u32 block = right.at + lane % 16 * Right::ROW_BYTES + lane / 16 * 16;
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
      u32 a[M][4];
#pragma unroll
      for (int m = 0; m < M; ++m) {
        if (TRANSPOSED) load_transposed(a[m], left + k * PTile::ROW_BYTES + 32 * m);
        if (!TRANSPOSED) load_fragment(a[m], left + 16 * m * PTile::ROW_BYTES + 2 * k);
      }
#pragma unroll
      for (int n = 0; n < N / 8; ++n) {
        u32 b[4];
        load_transposed(b, block + k * Right::ROW_BYTES + 2 * clamped(column + 16 * n, 16));
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) mma(sums[i / 2] + 8 * n + i % 2 * 4, a[i / 2], b + i % 2 * 2);
      }
    }
  }
}

// A warp's part of dQ, and its patches of dK and dV.
constexpr int DQ_ROW_TILES = OWN_ROW_TILES > 1 ? 2 : 1, DQ_DOWN = OWN_ROW_TILES / DQ_ROW_TILES;
constexpr int DQ_COLUMNS = 16 * ceil_div(DIM / 16, WARPS / DQ_DOWN);
constexpr int PATCH_ROW_TILES = STEP_KEYS > 16 ? 2 : 1, PATCHES_DOWN = STEP_KEYS / (16 * PATCH_ROW_TILES);
constexpr int PATCH_COLUMNS = kSumColumns;

struct Products : Operands {
  const PassParams& p;
  const int dq_row = warp % DQ_DOWN * 16 * DQ_ROW_TILES, dq_column = warp / DQ_DOWN * DQ_COLUMNS;
  const int patch_key = warp % PATCHES_DOWN * 16 * PATCH_ROW_TILES;

  // After a thread's writes to the tiles, and before the barrier that lets products read them.
  FV_INLINE static void publish() {}

  template <class Own>
  FV_INLINE auto own_tile(int side, int row = 0) const {
    if constexpr (OWN_IN_SHARED) {
      return tile<Own>();
    } else {
      return GlobalTile{own_starts(side) + row, p.own[side].column_stride, side ? p.view.dim_v : p.view.dim};
    }
  }

  template <class Own, class Keys, int COLUMNS>
  FV_INLINE void multiply(Accumulator<BLOCK_N>& s, int side) const {
    const u32 keys = tile<Keys>().chunk_at(score_key, 0);
    if constexpr (OWN_IN_SHARED) {
      SharedRows<SLICES<COLUMNS>, Own::ROW_BYTES> rows;
      rows.start(tile<Own>().chunk_at(score_row, 0));
      mma_ABt<SLICES<COLUMNS>, Keys::ROW_BYTES>(reinterpret_cast<Scores&>(s), rows, keys);
    } else {
      mma_ABt<SLICES<COLUMNS>, Keys::ROW_BYTES>(reinterpret_cast<Scores&>(s), own_tile<Own>(side, score_row), keys);
    }
  }

  // S = Q K^T and dP = dO V^T
  FV_INLINE void find_scores(Accumulator<BLOCK_N>& s, Accumulator<BLOCK_N>& dp) const {
    multiply<QTile, KTile, DIM>(s, 0);
    multiply<DOTile, VTile, DIM_V>(dp, 1);
  }

  // dQ += dS K
  FV_INLINE void add_dq(Accumulator<DQ_COLUMNS> (&dq)[DQ_ROW_TILES]) const {
    constexpr int END = DQ_COLUMNS * (WARPS / DQ_DOWN) > DIM ? DIM : 0;
    add_product<STEP_KEYS, false, END>(dq, tile<DSTile>(), dq_row, tile<KTile>(), dq_column);
  }

  // Calls take(patch, column) for the warp's patches of dK = dS^T Q and dV = P^T dO, whose columns follow dK's.
  template <class Take>
  FV_INLINE void for_each_patch(Take take) const {
    constexpr int STEP = WARPS / PATCHES_DOWN * PATCH_COLUMNS;
#pragma unroll 1
    for (int column = warp / PATCHES_DOWN * PATCH_COLUMNS; column < DIM + DIM_V; column += STEP) {
      Accumulator<PATCH_COLUMNS> patch[PATCH_ROW_TILES] = {};
      if (column < DIM) {
        add_product<OWN_ROWS, true>(patch, tile<DSTile>(), patch_key, own_tile<QTile>(0), column);
      } else {
        add_product<OWN_ROWS, true>(patch, tile<PTile>(), patch_key, own_tile<DOTile>(1), column - DIM);
      }
      take(patch, column);
    }
  }
};
