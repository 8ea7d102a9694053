// The forward's loop over blocks of keys, dense, packed and PAGED. tiles.h defines the words, and it, quads.h, scores.h
// and the three sources of keys list the other macros. With VALUES_ARE_KEYS, as in MLA, a value is the first columns of
// its key, and is not read again.
//
// Q, the scores and the output stay in registers, while the keys and then the values of each block pass through one
// array in threadgroup memory.
#pragma once

#include "online_softmax.h"
#include "products.h"
#include "scores.h"
#if defined(KEY_FORMAT)
#include "integer_kv.h"
#elif PAGED
#include "paged_kv.h"
#else
#include "dense_kv.h"
#endif

// Scales P so that PV cannot overflow. No element of P exceeds 1, so the number of keys bounds their sum.
FV_INLINE float pv_guard(WorkTile tile) { return overflow_guard(float(tile.sequence.key_end)); }

// A lane's part of a row of queries, and of its result before that is normalised.
struct QueryRow {
  ThreadId tid;
  Visibility visible;
  ScoreRow score_inputs;
  float guard;
  OperandTile<KeyWidth> q;
  Accumulator<ValueWidth> o;
  OnlineSoftmax softmax;
};

// `own` is the work tile as the lane's row sees it, and `q` that row.
FV_INLINE void start_row(thread QueryRow& row, constant AttentionParams& p, WorkTile own, const device Element* q,
                         ScoreRow score_inputs, Range keys, ThreadId tid) {
  row.tid = tid;
  row.visible = visibility_of(p, own, keys, tid);
  row.score_inputs = score_inputs;
  row.guard = pv_guard(own);
  // Each split loads Q anew, so padding rows, which are most of a decoding tile, do not.
  const int columns = tid.row < own.rows ? HEAD_DIM : 0;
#ifdef KEY_FORMAT
  load_rotated(row.q, q, p.q, columns, tid);
#else
  load_tile(row.q, q, p.q, tid, columns);
#endif
  zero(row.o);
  row.softmax = start_softmax(as_type<float>(own.sequence.poison));
}

// Turns Q K^T into P. Returns the factor that rescales the output.
FV_INLINE float softmax_step(thread ScoreTile& s, thread QueryRow& row, constant AttentionParams& p, KvSource source,
                             TileBlocks blocks, Columns columns, const threadgroup float2* partial_scores) {
  if (columns.multiplied <= 0) return 1.0f;
  ScoreRecord unused_record;
  sum_head_slices(s, partial_scores, row.tid);
  dequantize_scores(s, source);
  modify_scores(s, unused_record, p, row.score_inputs, columns, is_partial(blocks, columns.first, BLOCK_ROWS), row.tid);
  const float rescale = online_softmax(s, row.softmax);
  multiply(s, row.guard);
  if (has_dropout(p)) {
    ScoreTile kept;
    dropout_factors(kept, p.dropout, row.score_inputs.dropout, columns, row.tid);
    multiply(s, kept);
  }
  return rescale;
}

// A lane has a row in each of its SIMD group's OWN_ROW_TILES.
FV_INLINE void attend(thread QueryRow* rows, constant AttentionParams& p, KvSource source, Range keys,
                      TileBlocks blocks, KeyList list, threadgroup Quad* block, threadgroup float2* partial_scores) {
  const ThreadId tid = rows[0].tid;
  const InterleavedBlock<KeyWidth> k_block = {block};
  const RowMajorBlock<ValueWidth> v_block = {block};

  for (int key = keys.first; key < keys.end; key += BLOCK_ROWS) {
    const int hidden = hidden_columns(blocks, key, keys.end, BLOCK_ROWS);
    key += hidden;
    if (key >= keys.end) break;
    skip_keys(source, p, hidden);
    const BlockKeys block_keys = keys_of_block(p, list, Range{key, keys.end}, BLOCK_ROWS, tid.lane);

    // S = Q K^T
    ScoreTile s[OWN_ROW_TILES];
    Columns columns[OWN_ROW_TILES];
    FetchedKeys fetched_k;
    fetch_keys(fetched_k, source, p, block_keys, tid);
    group_barrier();
    store_block(k_block, fetched_k, tid);
    group_barrier();
    FV_UNROLL
    for (int i = 0; i < OWN_ROW_TILES; ++i) {
      columns[i] = columns_at(rows[i].visible, block_keys, tid);
      mm_ABt(s[i], rows[i].q, k_block, columns[i].multiplied, partial_scores, tid);
    }

    // P = exp(S - row max), while the loads of V are in flight
    FetchedValues fetched_v;
    if (!VALUES_ARE_KEYS) fetch_values(fetched_v, source, p, block_keys, tid);
    group_barrier();
    float rescale[OWN_ROW_TILES];
    FV_UNROLL
    for (int i = 0; i < OWN_ROW_TILES; ++i)
      rescale[i] = softmax_step(s[i], rows[i], p, source, blocks, columns[i], partial_scores);

    // O = rescale * O + P V
    if (VALUES_ARE_KEYS) {
      clear_bad_keys(fetched_k, source, tid);
      store_block(v_block, fetched_k, tid);
    } else {
      store_values(v_block, fetched_v, tid);
    }
    group_barrier();
    FV_UNROLL
    for (int i = 0; i < OWN_ROW_TILES; ++i) mma_AB(rows[i].o, rescale[i], s[i], v_block, columns[i], tid);
  }

  FV_UNROLL
  for (int i = 0; i < OWN_ROW_TILES; ++i) {
    rows[i].softmax.row_sum = reduce_row_sum(rows[i].softmax.row_sum);
    dequantize_output(rows[i].o, source, tid);
  }
}
