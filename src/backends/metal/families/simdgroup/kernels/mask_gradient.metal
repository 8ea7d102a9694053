// The gradient of a mask that varies along the keys, or that a score function follows. It takes the macros of
// backward.metal, and so gets its scores.
//
// A threadgroup owns the gradient's entries for a tile of keys and a block of queries. It steps through the batch rows,
// heads, blocks of queries and tiles of keys that share those entries, and adds up their dS in registers. Its blocks
// start on multiples of BLOCK_ROWS, so it has a block map of its own.
#include "key_tiles.h"

// Launches that take later steps add to what the earlier ones stored.
FV_INLINE void store_entry(constant MaskParams& m, device float* entry, float sum) {
  *entry = m.first_step == 0 ? sum : *entry + sum;
}

// Adds up the tile's rows. Every row gets the totals.
FV_INLINE void sum_keys(thread ScoreTile& sums, threadgroup float4* room, ThreadId tid) {
  static_assert(ROW_TILES <= 4, "each column has room for four floats");
  threadgroup float* parts = reinterpret_cast<threadgroup float*>(room);
  group_barrier();
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const float part = reduce_column_sum(sums.pairs[n / 2][n % 2]);
    if (tid.slice == 0 && tid.row % 8 == 0) parts[4 * score_column(0, tid, n) + tid.row_tile] = part;
  }
  group_barrier();
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    float total = 0.0f;
    for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) total += parts[4 * score_column(0, tid, n) + row_tile];
    sums.pairs[n / 2][n % 2] = total;
  }
}

[[kernel, max_total_threads_per_threadgroup(FV_THREADS)]] void mask_gradient(
    constant MaskParams& m [[buffer(0)]], const device Sequence* sequences [[buffer(1)]],
    device float* grad_mask [[buffer(2)]], const device float4* stats [[buffer(3)]],
    const device Element* grad_out [[buffer(4)]], const device Element* q [[buffer(5)]],
    const device Element* k [[buffer(6)]], const device Element* v [[buffer(7)]],
    const device MaskElement* mask [[buffer(8)]], const device uchar* per_head [[buffer(9)]],
    const device int* seeds [[buffer(10)]],
    FV_FUNCTION_PARAMS FV_MAP_PARAMS uint3 group [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Quad block[kBlockQuads];
  threadgroup float2 partial_scores[kPartialScorePairs];
  threadgroup float4 block_stats[BLOCK_ROWS];

  constant BackwardParams& b = m.backward;
  constant AttentionParams& p = b.attention;
  const ThreadId tid = thread_id(simd, lane);
  const uint owned_key_tiles = p.tiles_per_head / m.summed_key_tiles;
  const uint key_tile = (m.first_owner + group.x) % owned_key_tiles;
  const uint3 owned = unravel(m.owned, (m.first_owner + group.x) / owned_key_tiles);

  ScoreTile sums;
  fill(sums, 0.0f);
  for (uint step_index = m.first_step; step_index < m.end_step; ++step_index) {
    const uint3 place = owned + unravel(m.summed, step_index / m.summed_key_tiles);
    const uint head = place[1];
    const int first = int(place[2]) * BLOCK_ROWS;
    const uint list = place[0] * p.head_groups + head / p.heads_per_kv;
    const uint index = list * p.tiles_per_head + key_tile + step_index % m.summed_key_tiles;
    const WorkTile tile = work_tile_at(p, sequences, index, kTileRows);
    const Range range = queries_of(p, tile);
    FV_UNROLL
    for (int i = 0; i < kScorePairs; ++i) sums.pairs[i] += float2(as_type<float>(tile.sequence.poison));
    if (max(first, range.first) >= min(first + BLOCK_ROWS, range.end)) continue;
    const TileBlocks blocks = blocks_of(p, FV_MAP, index, tile, kTileRows, head % p.heads_per_kv);
    if (is_hidden(blocks, first, BLOCK_ROWS)) continue;

    const Columns columns = columns_at(visibility_of(p, tile, range, tid), first, tid);
    Row key = row_at(p, tile, tid.row);
    ResidentTiles resident;
    load_kv(resident, p, k, v, key, tid);
    key.head = head;
    ScoreTile s, ds;
    FetchedBlocks fetched;
    load_queries_and_multiply(s, ds, fetched, resident, b, queries_at(b, q, grad_out, stats, tile, head, first),
                              columns, block, partial_scores, block_stats, tid);
    if (tid.slice == 0 && columns.multiplied > 0 && in_key_range(tile, tid.row)) {
      const ScoreRow score_inputs = score_row(p, kKeyRows, tile, key, mask, per_head, seeds, FV_FUNCTIONS);
      ScoreRecord record;
      ScoreTile deltas;
      modify_scores(s, record, p, score_inputs, columns, is_partial(blocks, first, BLOCK_ROWS), tid);
      softmax_from_block_stats(s, deltas, block_stats, tid);
      softmax_backward(ds, s, deltas, p, score_inputs, columns, tid);
      score_function_backward(ds, record, score_inputs, columns, tid);
      FV_UNROLL
      for (int i = 0; i < kScorePairs; ++i) sums.pairs[i] += ds.pairs[i];
    }
  }

#ifdef SCORE_FUNCTION
  if (b.grad_mask.row_stride == 0) sum_keys(sums, block_stats, tid);
#endif
  float total = 0.0f;
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) total += sums.pairs[i][0] + sums.pairs[i][1];
  total = reduce_row_sum(total);
  const int key = int(key_tile) * kTileRows + tid.row;
  if (tid.slice != 0 || key >= (b.grad_mask.row_stride == 0 ? 1 : p.whole.queries)) return;
  grad_mask += offset_of(b.grad_mask, owned[0], key, owned[1]);
  if (b.grad_mask.column_stride == 0) {
    if (tid.pair == 0) store_entry(m, grad_mask, total);
    return;
  }
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const int query = score_column(int(owned[2]) * BLOCK_ROWS, tid, n);
    if (query < p.whole.key_end)
      store_entry(m, grad_mask + query * b.grad_mask.column_stride, sums.pairs[n / 2][n % 2]);
  }
}
