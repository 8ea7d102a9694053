// A work tile of keys, with blocks of queries streaming past it. The parameters are transposed: see AttentionParams.
#pragma once

#include "gradients.h"

// The queries that see some key of the tile. None, if the whole tile lies outside the key range.
FV_INLINE Range queries_of(constant AttentionParams& p, WorkTile tile) {
  const bool used = tile.row < tile.sequence.row_end && tile.row + kTileRows > tile.sequence.row_start;
  return used ? columns_of(p, tile, kTileRows) : Range{0, 0};
}

// A key outside the range is multiplied like any other. That reaches only its own row of dK and dV, which must be
// dropped.
FV_INLINE bool in_key_range(WorkTile tile, int row) {
  return tile.row + row >= tile.sequence.row_start && tile.row + row < tile.sequence.row_end;
}

FV_INLINE void load_kv(thread ResidentTiles& resident, constant AttentionParams& p, const device Element* k,
                       const device Element* v, Row key, ThreadId tid) {
  load_tile(resident.qk, k + offset_of(p.k, key), p.k, tid);
  load_tile(resident.vo, v + offset_of(p.v, key), p.v, tid);
}

// Where a block of queries starts in each array.
struct Queries {
  const device Element* q;
  const device Element* grad_out;
  const device float4* stats;
};

FV_INLINE Queries queries_at(constant BackwardParams& b, const device Element* q, const device Element* grad_out,
                             const device float4* stats, WorkTile tile, uint head, int query) {
  const Row row = Row{tile.sequence.batch, tile.sequence.first_k + query, head, 0};
  return Queries{q + offset_of(b.attention.q, row), grad_out + offset_of(b.grad_out, row),
                 stats + offset_of(b.stats, row)};
}

FV_INLINE void advance(thread Queries& queries, constant BackwardParams& b, int rows) {
  queries.q += rows * b.attention.q.row_stride;
  queries.grad_out += rows * b.grad_out.row_stride;
  queries.stats += rows;
}

// Fetches a block, puts its statistics in `block_stats`, and computes S^T and dP^T.
FV_INLINE void load_queries_and_multiply(thread ScoreTile& s, thread ScoreTile& dp, thread FetchedBlocks& fetched,
                                         const thread ResidentTiles& resident, constant BackwardParams& b,
                                         Queries queries, Columns columns, threadgroup Quad* block,
                                         threadgroup float2* partial_scores, threadgroup float4* block_stats,
                                         ThreadId tid) {
  const int rows = columns.visible.end - columns.first;
  fetch_block(fetched.qk, queries.q, b.attention.q, rows, tid);
  fetch_block(fetched.vo, queries.grad_out, b.grad_out, rows, tid);
  float4 row_stats = float4(0.0f);
  if (int(tid.index) < min(rows, BLOCK_ROWS)) row_stats = queries.stats[tid.index];
  group_barrier();
  if (tid.index < BLOCK_ROWS) block_stats[tid.index] = row_stats;
  compute_s_and_dp(s, dp, resident, fetched, columns.multiplied, block, partial_scores, tid);
}

// Turns S^T into P^T, and gives each score its query's delta. Here the statistics vary along the columns.
FV_INLINE void softmax_from_block_stats(thread ScoreTile& s, thread ScoreTile& deltas,
                                        const threadgroup float4* block_stats, ThreadId tid) {
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) {
    const float4 even = block_stats[8 * i + 2 * tid.pair], odd = block_stats[8 * i + 2 * tid.pair + 1];
    s.pairs[i] = float2(probability(even, s.pairs[i][0]), probability(odd, s.pairs[i][1]));
    deltas.pairs[i] = float2(even[kDelta], odd[kDelta]);
  }
}
