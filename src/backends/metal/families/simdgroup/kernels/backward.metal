// dQ, dK and dV, dense and packed. tiles.h defines the words, and it, quads.h and scores.h list the macros.
//
// Each gradient's row is summed by the one work tile that owns it, and needs no atomics. The price is that both
// kernels compute S and dP: seven products in all. In each, threadgroup (x, y) has split y of what streams past tile x.
// In the combine kernels it is one SIMD group, and has row y of tile x.
#include "dense_kv.h"
#include "epilogue.h"
#include "key_gradients.h"
#include "online_softmax.h"
#include "splits.h"

// Turns S into P by the forward's statistics. The row sum then only tells whether the row is fully masked.
FV_INLINE void softmax_from_stats(thread ScoreTile& s, float4 row_stats, thread OnlineSoftmax& softmax) {
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) {
    s.pairs[i] = float2(probability(row_stats, s.pairs[i][0]), probability(row_stats, s.pairs[i][1]));
    softmax.row_sum += s.pairs[i][0] + s.pairs[i][1];
  }
}

// If the statistics were recomputed, dQ is still to be normalised, and they are stored for the kernels that follow.
FV_INLINE void store_grad_q(constant BackwardParams& b, device Element* grad_q, const device float4* stats,
                            device float4* new_stats, WorkTile tile, Row row, RowEpilogue epilogue, int quad,
                            float4 acc) {
  const float factor = b.recomputes_stats != 0 ? epilogue.factor : 1.0f + as_type<float>(tile.sequence.poison);
  store_quad(grad_q + offset_of(b.grad_q, row), b.grad_q.column_stride, 4 * quad, HEAD_DIM,
             epilogue.empty ? float4(0.0f) : acc * factor * b.attention.scale);
  if (quad != 0 || b.recomputes_stats == 0) return;
  const float4 row_stats = stats[offset_of(b.stats, row)];
  new_stats[offset_of(b.stats, row)] = make_stats(epilogue.saved, row_stats[kDelta], row_stats[kGradLse]);
}

[[kernel, max_total_threads_per_threadgroup(FV_THREADS)]] void query_gradients(
    constant BackwardParams& b [[buffer(0)]], const device Sequence* sequences [[buffer(1)]],
    const device float4* stats [[buffer(2)]], device float4* partials [[buffer(3)]],
    device Element* grad_q [[buffer(4)]], device float4* new_stats [[buffer(5)]],
    const device uchar* sinks [[buffer(6)]], const device Element* grad_out [[buffer(7)]],
    const device Element* q [[buffer(8)]], const device Element* k [[buffer(9)]],
    const device Element* v [[buffer(10)]], const device MaskElement* mask [[buffer(11)]],
    const device uchar* per_head [[buffer(12)]], const device int* seeds [[buffer(13)]],
    FV_FUNCTION_PARAMS FV_MAP_PARAMS uint3 group [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Quad block[kBlockQuads];
  threadgroup float2 partial_scores[kPartialScorePairs];

  constant AttentionParams& p = b.attention;
  group.y += p.first_split;
  const WorkTile tile = work_tile_at(p, sequences, group.x, kTileRows);
  if (tile.rows <= 0) return;
  const KeyList list = list_of(p, FV_MAP, group.x, tile);
  const Splits splits = splits_of(p, FV_MAP, group.x, tile, columns_of(p, list, tile, kTileRows), lane);
  if (group.y >= splits.count) return;
  const ThreadId tid = thread_id(simd, lane);
  const Row row = row_at(p, tile, tid.row);
  const Range keys = columns_in(splits, group.y, lane);
  const Visibility visible = visibility_of(p, tile, keys, tid);
  const ScoreRow score_inputs = score_row(p, kQueryRows, tile, row, mask, per_head, seeds, FV_FUNCTIONS);
  const TileBlocks blocks = blocks_of(p, FV_MAP, group.x, tile, kTileRows);
  const float4 row_stats = stats[offset_of(b.stats, row)];
  KvSource source = source_of(p, tile, keys, k, v);

  const RowMajorBlock<KeyWidth> k_block = {block};
  ResidentTiles resident;
  Accumulator<KeyWidth> dq;
  OnlineSoftmax softmax = start_softmax(as_type<float>(tile.sequence.poison));
  load_tile(resident.qk, q + offset_of(p.q, row), p.q, tid);
  load_tile(resident.vo, grad_out + offset_of(b.grad_out, row), b.grad_out, tid);
  zero(dq);

  for (int key = keys.first; key < keys.end; key += BLOCK_ROWS) {
    const int hidden = hidden_columns(blocks, key, keys.end, BLOCK_ROWS);
    key += hidden;
    if (key >= keys.end) break;
    skip_keys(source, p, hidden);
    const BlockKeys block_keys = keys_of_block(p, list, Range{key, keys.end}, BLOCK_ROWS, lane);
    const Columns columns = columns_at(visible, block_keys, tid);

    // S = Q K^T and dP = dO V^T
    ScoreTile s, ds;
    FetchedBlocks fetched;
    fetch_keys(fetched.qk, source, p, block_keys, tid);
    fetch_values(fetched.vo, source, p, block_keys, tid);
    group_barrier();
    compute_s_and_dp(s, ds, resident, fetched, columns.multiplied, block, partial_scores, tid);
    store_block(k_block, fetched.qk, tid);

    // dS = P (dP - delta)
    float rescale = 1.0f;
    if (columns.multiplied > 0) {
      ScoreRecord record;
      ScoreTile deltas;
      modify_scores(s, record, p, score_inputs, columns, is_partial(blocks, key, BLOCK_ROWS), tid);
      if (b.recomputes_stats != 0) {
        rescale = online_softmax(s, softmax);
      } else {
        softmax_from_stats(s, row_stats, softmax);
      }
      fill(deltas, row_stats[kDelta]);
      softmax_backward(ds, s, deltas, p, score_inputs, columns, tid);
      score_function_backward(ds, record, score_inputs, columns, tid);
      presets_backward(ds, record, columns, tid);
    }

    // dQ += dS K
    group_barrier();
    mma_AB(dq, rescale, ds, k_block, columns, tid);
  }

  softmax.row_sum = reduce_row_sum(softmax.row_sum);
  if (tid.row >= tile.rows) return;
  if (splits.count > 1) {
    store_partial(p, partials, group, dq, softmax, tid);
  } else {
    const RowEpilogue epilogue = row_epilogue(p, sinks, row, softmax);
    FV_UNROLL
    for (int slab = 0; slab < KEY_SLABS; ++slab) {
      store_grad_q(b, grad_q, stats, new_stats, tile, row, epilogue, own_quad<KeyWidth>(tid, slab), dq.slabs[slab]);
    }
  }
}

[[kernel]] void combine_query_gradients(constant BackwardParams& b [[buffer(0)]],
                                        const device Sequence* sequences [[buffer(1)]],
                                        const device float4* stats [[buffer(2)]],
                                        const device float4* partials [[buffer(3)]],
                                        device Element* grad_q [[buffer(4)]], device float4* new_stats [[buffer(5)]],
                                        const device uchar* sinks [[buffer(6)]],
                                        FV_MAP_PARAMS uint3 group [[threadgroup_position_in_grid]],
                                        uint lane [[thread_index_in_simdgroup]]) {
  constant AttentionParams& p = b.attention;
  const WorkTile tile = work_tile_at(p, sequences, group.x, kTileRows);
  if (int(group.y) >= tile.rows) return;
  const uint splits = count_splits(p, FV_MAP, group.x, tile, lane);
  if (splits == 1) return;
  const Row row = row_at(p, tile, int(group.y));
  for (int quad = int(lane); 4 * quad < HEAD_DIM; quad += kLanes) {
    OnlineSoftmax softmax = start_softmax(0.0f);
    const float4 acc = combine_partials<KeyWidth>(p, partials, group, splits, quad, softmax);
    store_grad_q(b, grad_q, stats, new_stats, tile, row, row_epilogue(p, sinks, row, softmax), quad, acc);
  }
}

#ifdef CHOSEN_KEYS
#include "listed_key_gradients.h"
#else
[[kernel, max_total_threads_per_threadgroup(FV_THREADS)]] void key_gradients(
    constant BackwardParams& b [[buffer(0)]], const device Sequence* sequences [[buffer(1)]],
    device float4* partials [[buffer(2)]], device Element* grad_k [[buffer(3)]], device Element* grad_v [[buffer(4)]],
    const device float4* stats [[buffer(5)]], const device Element* grad_out [[buffer(6)]],
    const device Element* q [[buffer(7)]], const device Element* k [[buffer(8)]], const device Element* v [[buffer(9)]],
    const device MaskElement* mask [[buffer(10)]], const device uchar* per_head [[buffer(11)]],
    const device int* seeds [[buffer(12)]],
    FV_FUNCTION_PARAMS FV_MAP_PARAMS FV_GRADIENT_PARAMS uint3 group [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Quad block[kBlockQuads];
  threadgroup float2 partial_scores[kPartialScorePairs];
  threadgroup float4 block_stats[BLOCK_ROWS];

  constant AttentionParams& p = b.attention;
  group.y += p.first_split;
  const WorkTile tile = work_tile_at(p, sequences, group.x, kTileRows);
  if (tile.rows <= 0) return;
  const Splits splits = splits_of(p, FV_MAP, group.x, tile, queries_of(p, tile), lane);
  if (group.y >= splits.count) return;
  const ThreadId tid = thread_id(simd, lane);
  const Range range = columns_in(splits, group.y, lane);
  const KeyRow row = {tid, row_at(p, tile, tid.row), range, visibility_of(p, tile, range, tid),
                      in_key_range(tile, tid.row)};
  KeyGradients sums;
  sum_key_gradients(sums, FV_CAPTURED_GRADIENTS, b, FV_KEY_BUFFERS(nullptr), group.x, tile, row, block, partial_scores,
                    block_stats);

  if (tid.row >= tile.rows) return;
  if (splits.count > 1) {
    device float4* partial = partials + partial_at(p, group.x, tid.row, group.y, kKeyPartialQuads);
    store_accumulator(partial, sums.dk, tid);
    store_accumulator(partial + KeyWidth::kQuads, sums.dv, tid);
    return;
  }
  FV_UNROLL
  for (int slab = 0; slab < KEY_SLABS; ++slab) {
    const int quad = own_quad<KeyWidth>(tid, slab);
    store_key_quad<KeyWidth>(p, grad_k, b.grad_k, tile, tid.row, quad, sums.dk.slabs[slab] * p.scale);
  }
  FV_UNROLL
  for (int slab = 0; slab < VALUE_SLABS; ++slab) {
    store_key_quad<ValueWidth>(p, grad_v, b.grad_v, tile, tid.row, own_quad<ValueWidth>(tid, slab),
                               sums.dv.slabs[slab]);
  }
}

[[kernel]] void combine_key_gradients(constant BackwardParams& b [[buffer(0)]],
                                      const device Sequence* sequences [[buffer(1)]],
                                      const device float4* partials [[buffer(2)]], device Element* grad_k [[buffer(3)]],
                                      device Element* grad_v [[buffer(4)]],
                                      FV_MAP_PARAMS uint3 group [[threadgroup_position_in_grid]],
                                      uint lane [[thread_index_in_simdgroup]]) {
  constant AttentionParams& p = b.attention;
  const WorkTile tile = work_tile_at(p, sequences, group.x, kTileRows);
  const int row = int(group.y);
  if (row >= tile.rows) return;
  const uint splits = splits_of(p, FV_MAP, group.x, tile, queries_of(p, tile), lane).count;
  if (splits == 1) return;
  for (int quad = int(lane); quad < kKeyPartialQuads; quad += kLanes) {
    const device float4* partial = partials + partial_at(p, group.x, row, 0, kKeyPartialQuads) + quad;
    float4 sum = float4(0.0f);
    for (uint split = 0; split < splits; ++split, partial += kKeyPartialQuads) sum += *partial;
    store_summed_quad(b, grad_k, grad_v, tile, row, quad, sum);
  }
}
#endif
