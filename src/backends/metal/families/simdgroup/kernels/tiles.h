// The typed tiles of the kernels, and the moves between them: from device memory to registers to threadgroup memory.
//
// A threadgroup owns a work tile of rows, and streams blocks of other rows past it: keys and values past queries, or,
// for dK and dV, the other way round. Each SIMD group has one MMA row tile, which is 8 rows of the work tile, and one
// head slice, which is a range of the head's columns.
//
// A quad is 4 neighbouring columns: one vector load. A slab is 16 columns: two 8x8 matrices, of which a lane holds one
// quad. The order of a slab's columns is free as long as both operands of a product agree on it. Giving lane
// (row, pair) the quad at `pair` means that nothing is ever transposed.
//
// Macros:
//   OPERAND_DTYPE           of the matrix products' operands
//   HEAD_DIM, HEAD_DIM_V
//   ROW_TILES               MMA row tiles in a work tile
//   OWN_ROW_TILES           those that one SIMD group has: 1, or in a shared tile of narrow heads 2
//   HEAD_SLICES             SIMD groups that share an MMA row tile
//   KEY_SLABS, VALUE_SLABS  in a head slice
//   BLOCK_ROWS              keys (or queries) in a block; a multiple of 8
#pragma once

#include "backends/metal/common/kernels/matrix.h"
#include "backends/metal/common/kernels/quads.h"

typedef TypeOf<OPERAND_DTYPE>::Type Operand;
typedef vec<Operand, 4> Quad;

// 64-bit products are slow, and the plan calls rows aligned only if offsets within a block fit 32 bits.
#if ALIGNED_ROWS
typedef int BlockOffset;
#else
typedef long BlockOffset;
#endif

FV_CONSTANT int kTileRows = 8 * ROW_TILES;
#define FV_THREADS (32 * ROW_TILES / OWN_ROW_TILES * HEAD_SLICES)
FV_CONSTANT int kThreads = FV_THREADS;
static_assert(OWN_ROW_TILES == 1 || HEAD_SLICES == 1, "head slices have room for one tile of scores each");

// The sizes that follow from a head size.
template <int DIM, int SLABS>
struct Width {
  FV_CONSTANT int kDim = DIM;
  FV_CONSTANT int kSlabs = SLABS;
  FV_CONSTANT int kQuads = 4 * SLABS * HEAD_SLICES;
  // Quads from row to row in threadgroup memory. An odd number of slabs avoids bank conflicts.
  FV_CONSTANT int kPitch = 4 * ((SLABS * HEAD_SLICES) | 1);
  // A thread fetches all its quads of a block before it stores any, so that the loads are in flight together.
  FV_CONSTANT int kRowFetches = (BLOCK_ROWS * kQuads + kThreads - 1) / kThreads;
  FV_CONSTANT int kPairFetches = (BLOCK_ROWS / 2 * kQuads + kThreads - 1) / kThreads;
};

typedef Width<HEAD_DIM, KEY_SLABS> KeyWidth;        // of queries too
typedef Width<HEAD_DIM_V, VALUE_SLABS> ValueWidth;  // of the output too

FV_CONSTANT int kBlockQuads =
    BLOCK_ROWS * 4 * (((KEY_SLABS > VALUE_SLABS ? KEY_SLABS : VALUE_SLABS) * HEAD_SLICES) | 1);

// A lane has two neighbouring scores for every 8 rows of a block.
FV_CONSTANT int kScorePairs = BLOCK_ROWS / 8;

// A lane's fragments of an MMA row tile, in registers.
template <typename W>
struct OperandTile {
  Quad slabs[W::kSlabs];
};
template <typename W>
struct Accumulator {
  float4 slabs[W::kSlabs];
};
struct ScoreTile {
  float2 pairs[kScorePairs];  // pairs[i][j] lies 8 * i + j columns after the lane's first
};

// A thread's part of a block on its way to threadgroup memory, loaded two rows at a time or one.
template <typename W>
struct FetchedPairs {
  ElementQuad quads[2 * W::kPairFetches];
};
template <typename W>
struct FetchedRows {
  ElementQuad quads[W::kRowFetches];
};

// A block in threadgroup memory. For A B^T a lane needs the same columns of two rows of B, so each pair of rows is
// interleaved. A B takes plain rows.
template <typename W>
struct InterleavedBlock {
  threadgroup Quad* quads;
};
template <typename W>
struct RowMajorBlock {
  threadgroup Quad* quads;
};

// A thread's place in its threadgroup.
struct ThreadId {
  uint index, lane;
  int row_tile, slice;
  int row, pair;  // its row of the work tile, and which pair of columns it has in each 8x8 matrix
};

// For one of the SIMD group's own row tiles. They lie far apart, so that a half-empty work tile keeps all groups busy.
FV_INLINE ThreadId thread_id(uint simd, uint lane, int own = 0) {
  const int row_tile = int(simd / HEAD_SLICES) + own * (ROW_TILES / OWN_ROW_TILES);
  return ThreadId{simd * kLanes + lane, lane, row_tile, int(simd % HEAD_SLICES), 8 * row_tile + matrix_row(lane),
                  matrix_pair(lane)};
}

// Which quad of its row a lane has in one of its slabs.
template <typename W>
FV_INLINE int own_quad(ThreadId tid, int slab) {
  return 4 * (tid.slice * W::kSlabs + slab) + tid.pair;
}

// The column of a lane's score n, counted through its pairs, in the block that starts at column `first`.
FV_INLINE int score_column(int first, ThreadId tid, int n) { return first + 2 * tid.pair + n / 2 * 8 + n % 2; }

template <typename W>
FV_INLINE void zero(thread Accumulator<W>& acc) {
  FV_UNROLL
  for (int slab = 0; slab < W::kSlabs; ++slab) acc.slabs[slab] = float4(0.0f);
}

FV_INLINE void fill(thread ScoreTile& tile, float value) {
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) tile.pairs[i] = float2(value);
}

FV_INLINE void multiply(thread ScoreTile& tile, float factor) {
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) tile.pairs[i] *= factor;
}

FV_INLINE void multiply(thread ScoreTile& tile, const thread ScoreTile& factors) {
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) tile.pairs[i] *= factors.pairs[i];
}

// Columns from `columns` on are zero.
template <typename W>
FV_INLINE void load_tile(thread OperandTile<W>& to, const device Element* row, constant Array& a, ThreadId tid,
                         int columns = W::kDim) {
  FV_UNROLL
  for (int slab = 0; slab < W::kSlabs; ++slab) {
    to.slabs[slab] = Quad(load_quad(row, a.column_stride, 4 * own_quad<W>(tid, slab), columns));
  }
}

// What a thread has of a block in one of its fetches: a quad of one row, or of one pair of rows.
struct BlockPlace {
  uint row, quad;
};

template <typename W>
FV_INLINE BlockPlace place_of(int fetch, ThreadId tid) {
  const uint n = fetch * kThreads + tid.index;
  return BlockPlace{n / W::kQuads, n % W::kQuads};
}

// Rows from `rows` on may lie outside the sequence. They are not read, and become zeros.
FV_INLINE ElementQuad fetch(const device Element* block, constant Array& a, uint row, int rows, uint quad, int dim) {
  if (int(row) >= min(rows, BLOCK_ROWS)) return ElementQuad(Element(0.0f));
  return load_quad(block + int(row) * BlockOffset(a.row_stride), a.column_stride, int(4 * quad), dim);
}

// `rows` is what `fetch` takes: their number, or in dense_kv.h a block's keys.
template <typename W, typename Rows>
FV_INLINE void fetch_block(thread FetchedPairs<W>& to, const device Element* block, constant Array& a, Rows rows,
                           ThreadId tid) {
  FV_UNROLL
  for (int i = 0; i < W::kPairFetches; ++i) {
    const BlockPlace at = place_of<W>(i, tid);
    to.quads[2 * i] = fetch(block, a, 2 * at.row, rows, at.quad, W::kDim);
    to.quads[2 * i + 1] = fetch(block, a, 2 * at.row + 1, rows, at.quad, W::kDim);
  }
}

template <typename W, typename Rows>
FV_INLINE void fetch_block(thread FetchedRows<W>& to, const device Element* block, constant Array& a, Rows rows,
                           ThreadId tid) {
  FV_UNROLL
  for (int i = 0; i < W::kRowFetches; ++i) {
    const BlockPlace at = place_of<W>(i, tid);
    to.quads[i] = fetch(block, a, at.row, rows, at.quad, W::kDim);
  }
}

// Stores one quad of each row of a pair.
template <typename W>
FV_INLINE void store_pair(InterleavedBlock<W> to, uint pair, uint quad, Quad even, Quad odd) {
  to.quads[2 * pair * W::kPitch + 2 * quad] = Quad(even[0], odd[0], even[1], odd[1]);
  to.quads[2 * pair * W::kPitch + 2 * quad + 1] = Quad(even[2], odd[2], even[3], odd[3]);
}

// This block may be narrower than the rows, and then takes their first columns.
template <typename W>
FV_INLINE void store_pair(RowMajorBlock<W> to, uint pair, uint quad, Quad even, Quad odd) {
  if (quad >= W::kQuads) return;
  to.quads[2 * pair * W::kPitch + quad] = even;
  to.quads[(2 * pair + 1) * W::kPitch + quad] = odd;
}

template <typename Block, typename W>
FV_INLINE void store_block(Block to, const thread FetchedPairs<W>& from, ThreadId tid) {
  FV_UNROLL
  for (int i = 0; i < W::kPairFetches; ++i) {
    const BlockPlace at = place_of<W>(i, tid);
    if (at.row < BLOCK_ROWS / 2) store_pair(to, at.row, at.quad, Quad(from.quads[2 * i]), Quad(from.quads[2 * i + 1]));
  }
}

template <typename W>
FV_INLINE void store_block(RowMajorBlock<W> to, const thread FetchedRows<W>& from, ThreadId tid) {
  FV_UNROLL
  for (int i = 0; i < W::kRowFetches; ++i) {
    const BlockPlace at = place_of<W>(i, tid);
    if (at.row < BLOCK_ROWS) to.quads[at.row * W::kPitch + at.quad] = Quad(from.quads[i]);
  }
}
