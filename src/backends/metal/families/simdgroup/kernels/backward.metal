// dQ, dK and dV, dense and packed. tiles.h defines the words, and it, quads.h and scores.h list the macros.
//
// Each gradient's row is summed by the one work tile that owns it, and needs no atomics. The price is that both
// kernels compute S and dP: seven products in all. In each, threadgroup (x, y) has split y of what streams past tile x.
// In the combine kernels it is one SIMD group, and has row y of tile x.
#include "captured_gradients.h"
#include "epilogue.h"
#include "key_tiles.h"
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
  const Splits splits = splits_of(p, FV_MAP, group.x, tile, columns_of(p, tile, kTileRows), lane);
  if (group.y >= splits.count) return;
  const ThreadId tid = thread_id(simd, lane);
  const Row row = row_at(p, tile, tid.row);
  const Range keys = columns_in(splits, group.y, lane);
  const Visibility visible = visibility_of(p, tile, keys, tid);
  const ScoreRow score_inputs = score_row(p, kQueryRows, tile, row, mask, per_head, seeds, FV_FUNCTIONS);
  const TileBlocks blocks = blocks_of(p, FV_MAP, group.x, tile, kTileRows);
  const float4 row_stats = stats[offset_of(b.stats, row)];
  k += first_key_offset(p, p.k, tile, keys);
  v += first_key_offset(p, p.v, tile, keys);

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
    k += hidden * p.k.row_stride;
    v += hidden * p.v.row_stride;
    const int visible_keys = visible.row_tile_end - key;

    // S = Q K^T and dP = dO V^T
    ScoreTile s, ds;
    FetchedBlocks fetched;
    fetch_block(fetched.qk, k, p.k, keys.end - key, tid);
    fetch_block(fetched.vo, v, p.v, keys.end - key, tid);
    group_barrier();
    compute_s_and_dp(s, ds, resident, fetched, visible_keys, block, partial_scores, tid);
    store_block(k_block, fetched.qk, tid);

    // dS = P (dP - delta)
    float rescale = 1.0f;
    if (visible_keys > 0) {
      ScoreRecord record;
      ScoreTile deltas;
      modify_scores(s, record, p, score_inputs, visible, is_partial(blocks, key, BLOCK_ROWS), key, tid);
      if (b.recomputes_stats != 0) {
        rescale = online_softmax(s, softmax);
      } else {
        softmax_from_stats(s, row_stats, softmax);
      }
      fill(deltas, row_stats[kDelta]);
      softmax_backward(ds, s, deltas, p, score_inputs, key, tid);
      modify_scores_backward(ds, record, p, score_inputs, visible, key, tid);
    }

    // dQ += dS K
    group_barrier();
    mma_AB(dq, rescale, ds, k_block, visible_keys, tid);
    k += BLOCK_ROWS * p.k.row_stride;
    v += BLOCK_ROWS * p.v.row_stride;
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
  const uint splits = splits_of(p, FV_MAP, group.x, tile, columns_of(p, tile, kTileRows), lane).count;
  if (splits == 1) return;
  const Row row = row_at(p, tile, int(group.y));
  for (int quad = int(lane); 4 * quad < HEAD_DIM; quad += kLanes) {
    OnlineSoftmax softmax = start_softmax(0.0f);
    const float4 acc = combine_partials<KeyWidth>(p, partials, group, splits, quad, softmax);
    store_grad_q(b, grad_q, stats, new_stats, tile, row, row_epilogue(p, sinks, row, softmax), quad, acc);
  }
}

// A key's partial result is its quads of grad_k, then those of grad_v.
FV_CONSTANT int kKeyPartialQuads = KeyWidth::kQuads + ValueWidth::kQuads;

template <typename W>
FV_INLINE void store_key_quad(constant AttentionParams& p, device Element* to, constant Array& a, WorkTile tile,
                              int row, int quad, float4 gradient) {
  if (!in_key_range(tile, row)) gradient = float4(0.0f);
  store_quad(to + offset_of(a, row_at(p, tile, row)), a.column_stride, 4 * quad, W::kDim,
             gradient + as_type<float>(tile.sequence.poison));
}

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
  const Row key = row_at(p, tile, tid.row);
  const Range range = columns_in(splits, group.y, lane);
  const Visibility visible = visibility_of(p, tile, range, tid);

  const RowMajorBlock<KeyWidth> q_block = {block};
  const RowMajorBlock<ValueWidth> do_block = {block};
  ResidentTiles resident;
  Accumulator<KeyWidth> dk;
  Accumulator<ValueWidth> dv;
  load_kv(resident, p, k, v, key, tid);
  zero(dk);
  zero(dv);

  // This kernel adds the captured tensors' gradients, since its weights are always normalised. Other head slices and
  // the padding rows repeat scores.
  CapturedGradients captured = FV_CAPTURED_GRADIENTS;
  const bool adds_captured = tid.slice == 0 && in_key_range(tile, tid.row);

  // Every query head of this KV head adds to dK and dV. The head is taken from the tile, and not from the lane's row,
  // so that the compiler can see that it is uniform.
  for (uint member = 0; member < p.heads_per_kv; ++member) {
    const uint head = tile.head_group * p.heads_per_kv + member;
    const ScoreRow score_inputs = score_row(p, kKeyRows, tile, Row{key.batch, key.token, head, key.position}, mask,
                                            per_head, seeds, FV_FUNCTIONS);
    const TileBlocks blocks = blocks_of(p, FV_MAP, group.x, tile, kTileRows, member);
    Queries queries = queries_at(b, q, grad_out, stats, tile, head, range.first);
    for (int query = range.first; query < range.end; query += BLOCK_ROWS) {
      const int hidden = hidden_columns(blocks, query, range.end, BLOCK_ROWS);
      query += hidden;
      if (query >= range.end) break;
      advance(queries, b, hidden);
      const int visible_queries = visible.row_tile_end - query;

      // S^T = K Q^T and dP^T = V dO^T
      ScoreTile s, ds;
      FetchedBlocks fetched;
      load_queries_and_multiply(s, ds, fetched, resident, b, queries, visible, query, block, partial_scores,
                                block_stats, tid);
      store_block(do_block, fetched.vo, tid);

      // dS = P (dP - delta)
      if (visible_queries > 0) {
        ScoreRecord record;
        ScoreTile deltas;
        modify_scores(s, record, p, score_inputs, visible, is_partial(blocks, query, BLOCK_ROWS), query, tid);
        softmax_from_block_stats(s, deltas, block_stats, tid);
        softmax_backward(ds, s, deltas, p, score_inputs, query, tid);
        if (adds_captured) add_captured(captured, ds, record, score_inputs, visible, query, tid);
        modify_scores_backward(ds, record, p, score_inputs, visible, query, tid);
      }

      // dV += P^T dO and dK += dS^T Q
      group_barrier();
      mma_AB(dv, 1.0f, s, do_block, visible_queries, tid);
      group_barrier();
      store_block(q_block, fetched.qk, tid);
      group_barrier();
      mma_AB(dk, 1.0f, ds, q_block, visible_queries, tid);
      advance(queries, b, BLOCK_ROWS);
    }
  }

  finish_captured(captured, tid);
  if (tid.row >= tile.rows) return;
  if (splits.count > 1) {
    device float4* partial = partials + partial_at(p, group.x, tid.row, group.y, kKeyPartialQuads);
    store_accumulator(partial, dk, tid);
    store_accumulator(partial + KeyWidth::kQuads, dv, tid);
    return;
  }
  FV_UNROLL
  for (int slab = 0; slab < KEY_SLABS; ++slab) {
    const int quad = own_quad<KeyWidth>(tid, slab);
    store_key_quad<KeyWidth>(p, grad_k, b.grad_k, tile, tid.row, quad, dk.slabs[slab] * p.scale);
  }
  FV_UNROLL
  for (int slab = 0; slab < VALUE_SLABS; ++slab) {
    store_key_quad<ValueWidth>(p, grad_v, b.grad_v, tile, tid.row, own_quad<ValueWidth>(tid, slab), dv.slabs[slab]);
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
    if (quad < KeyWidth::kQuads) {
      store_key_quad<KeyWidth>(p, grad_k, b.grad_k, tile, row, quad, sum * p.scale);
    } else {
      store_key_quad<ValueWidth>(p, grad_v, b.grad_v, tile, row, quad - KeyWidth::kQuads, sum);
    }
  }
}
