// The tiles that the backward pass over chosen keys has in shared memory.
//
// Macros, beside those of backward/work_tile.cuh and common/kernels/sm80/tiles.cuh:
//   WGMMA           the products are on wgmma, and not on mma.sync
//   DIM, DIM_V      head sizes, rounded up to multiples of kSumColumns, or for wgmma of 64
//   STEP_KEYS       the keys that the CTA has at a time. BLOCK_N are those whose scores one warp computes.
//   VALUES_IN_KEYS  v is a view of the first columns of k
//   OWN_IN_SHARED   keep q and dO there. If not, which only float32 needs, the addresses of their rows are kept.
#pragma once

#include "backends/cuda/chosen/kernels/params.h"
#include "backends/cuda/common/kernels/sm80/tiles.cuh"
#if WGMMA
#include "backends/cuda/common/kernels/sm90/tma.cuh"
#endif

// It starts at offset AT.
template <int AT, int ROWS, int COLUMNS>
struct SharedTile {
  static constexpr int START = AT, ROW_BYTES = WGMMA ? COLUMNS * ELEMENT_SIZE : PITCH<COLUMNS>;
  static constexpr int END = AT + ROWS * ROW_BYTES;
  u32 at;

  FV_INLINE explicit SharedTile(u32 memory) : at(memory + AT) {}

  FV_INLINE u32 chunk_at(int row, int chunk) const {
#if WGMMA
    return at + swizzled(ROWS, row, chunk);
#else
    return at + row * ROW_BYTES + 16 * chunk;
#endif
  }

  // Eight neighbouring lanes copy a row that has `columns`, or zeros if `from` is null.
  FV_INLINE void copy_row(bool when, int row, const char* from, const Array& array, int columns) const {
    constexpr int CHUNKS = COLUMNS / PER_CHUNK, UNROLL = ALIGNED ? CHUNKS : 1, STEP_BYTES = WGMMA ? ROWS * 128 : 128;
    const i64 stride = ALIGNED ? 1 : array.column_stride;
    const u32 to = chunk_at(row, threadIdx.x % 8);
#pragma unroll UNROLL
    for (int step = 0; step < CHUNKS; step += 8) {
      const int chunk = step + threadIdx.x % 8, column = chunk * PER_CHUNK;
      const bool whole = (step + 8) * PER_CHUNK <= COLUMNS - 64;
      const int count = whole ? PER_CHUNK : max(min(columns - column, PER_CHUNK), 0);
      copy_chunk(when && (step + 8 <= CHUNKS || chunk < CHUNKS), to + step / 8 * STEP_BYTES,
                 from + column * stride * ELEMENT_SIZE, stride, from ? count : 0);
    }
  }
};

constexpr int ROWS_AT_ONCE = THREADS / 8;

using QTile = SharedTile<OWN_IN_SHARED ? 0 : 2 * OWN_ROWS * sizeof(char*), OWN_IN_SHARED * OWN_ROWS, DIM>;
using DOTile = SharedTile<QTile::END, OWN_IN_SHARED * OWN_ROWS, DIM_V>;
using KTile = SharedTile<DOTile::END, STEP_KEYS, DIM>;
using VTile = SharedTile<VALUES_IN_KEYS ? KTile::START : KTile::END, STEP_KEYS, VALUES_IN_KEYS ? DIM : DIM_V>;
using PTile = SharedTile<VTile::END, OWN_ROWS, STEP_KEYS>;
using DSTile = SharedTile<PTile::END, OWN_ROWS, STEP_KEYS>;
static_assert(DSTile::END == SHARED_BYTES && (OWN_IN_SHARED || ELEMENT == kFloat32), "the plan");

constexpr int OWN_ROW_TILES = OWN_ROWS / 16, SCORING_WARPS = OWN_ROW_TILES * STEP_KEYS / BLOCK_N;
static_assert(WARPS == kScatterWarps && SCORING_WARPS <= WARPS, "the plan");

// The tiles, and where a warp's scores start in those of P and dS. mma_products.cuh and wgmma_products.cuh extend it.
struct Operands {
  char* const memory;
  const int warp = uniform(threadIdx.x / 32);
  const int score_row = warp % OWN_ROW_TILES * 16, score_key = warp / OWN_ROW_TILES * BLOCK_N;

  template <class Part>
  FV_INLINE Part tile() const {
    return Part(shared_address(memory));
  }
  // SIDE 0 is q, and SIDE 1 is dO. A row that is not there has null.
  FV_INLINE const char** own_starts(int side) const { return reinterpret_cast<const char**>(memory) + side * OWN_ROWS; }
};
