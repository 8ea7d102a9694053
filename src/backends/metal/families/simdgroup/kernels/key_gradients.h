// The loop that sums dK and dV for a work tile of keys, and the storing of both.
#pragma once

#include "captured_gradients.h"
#include "key_tiles.h"

// A key's partial result is its quads of grad_k, then those of grad_v.
FV_CONSTANT int kKeyPartialQuads = KeyWidth::kQuads + ValueWidth::kQuads;

struct KeyGradients {
  Accumulator<KeyWidth> dk;
  Accumulator<ValueWidth> dv;
};

// A lane's key, and the queries that stream past it.
struct KeyRow {
  ThreadId tid;
  Row key;
  Range queries;
  Visibility visible;
  bool counts;  // false for a padding row, which repeats another's scores, and for a key outside the range
};

struct KeyBuffers {
  const device float4* stats;
  const device Element *grad_out, *q, *k, *v;
  const device MaskElement* mask;
  const device uchar* per_head;
  const device int* seeds;
  Functions functions;
  const device uint2* map;
  device atomic_float* grad_mask;  // only with chosen keys
};

#define FV_KEY_BUFFERS(grad_mask) \
  KeyBuffers { stats, grad_out, q, k, v, mask, per_head, seeds, FV_FUNCTIONS, FV_MAP, grad_mask }

// With chosen keys, a floating mask's gradient starts as zeros, and gets the dS of those keys alone. Every lane of the
// SIMD group must come here.
FV_INLINE void add_mask_gradient(constant Array& a, device atomic_float* grad_mask, const thread ScoreTile& ds, Row key,
                                 Columns columns, bool adds, ThreadId tid) {
  if (!kChoosesKeys || MASK_DTYPE == kAbsent || MASK_DTYPE == kBoolean || !present(a)) return;
  grad_mask += offset_of(a, key);
  float total = 0.0f;
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const float term = ds.pairs[n / 2][n % 2];
    total += term;
    if (adds && a.column_stride != 0) add_atomically(grad_mask + column_at(columns, tid, n) * a.column_stride, term);
  }
  total = reduce_row_sum(total);
  if (adds && a.column_stride == 0 && tid.pair == 0) add_atomically(grad_mask, total);
}

// For threadgroup `index`. This loop adds the captured tensors' gradients too, since its weights are always normalised.
FV_INLINE void sum_key_gradients(thread KeyGradients& sums, CapturedGradients captured, constant BackwardParams& b,
                                 KeyBuffers buffers, uint index, WorkTile tile, KeyRow row, threadgroup Quad* block,
                                 threadgroup float2* partial_scores, threadgroup float4* block_stats) {
  constant AttentionParams& p = b.attention;
  const ThreadId tid = row.tid;
  const RowMajorBlock<KeyWidth> q_block = {block};
  const RowMajorBlock<ValueWidth> do_block = {block};
  ResidentTiles resident;
  load_kv(resident, p, buffers.k, buffers.v, row.key, tid);
  zero(sums.dk);
  zero(sums.dv);
  // The other head slices repeat this one's scores.
  const bool adds = tid.slice == 0 && row.counts;

  // Every query head of this KV head adds to dK and dV. The head is taken from the tile, and not from the lane's row,
  // so that the compiler can see that it is uniform.
  for (uint member = 0; member < p.heads_per_kv; ++member) {
    const Row key = Row{row.key.batch, row.key.token, tile.head_group * p.heads_per_kv + member, row.key.position};
    const ScoreRow score_inputs =
        score_row(p, kKeyRows, tile, key, buffers.mask, buffers.per_head, buffers.seeds, buffers.functions);
    const TileBlocks blocks = blocks_of(p, buffers.map, index, tile, kTileRows, member);
    Queries queries = queries_at(b, buffers.q, buffers.grad_out, buffers.stats, tile, key.head, row.queries.first);
    for (int query = row.queries.first; query < row.queries.end; query += BLOCK_ROWS) {
      const int hidden = hidden_columns(blocks, query, row.queries.end, BLOCK_ROWS);
      query += hidden;
      if (query >= row.queries.end) break;
      advance(queries, b, hidden);
      const Columns columns = columns_at(row.visible, query, tid);

      // S^T = K Q^T and dP^T = V dO^T
      ScoreTile s, ds;
      FetchedBlocks fetched;
      load_queries_and_multiply(s, ds, fetched, resident, b, queries, columns, block, partial_scores, block_stats, tid);
      store_block(do_block, fetched.vo, tid);

      // dS = P (dP - delta)
      if (columns.multiplied > 0) {
        ScoreRecord record;
        ScoreTile deltas;
        modify_scores(s, record, p, score_inputs, columns, is_partial(blocks, query, BLOCK_ROWS), tid);
        softmax_from_block_stats(s, deltas, block_stats, tid);
        softmax_backward(ds, s, deltas, p, score_inputs, columns, tid);
        if (adds) add_captured(captured, ds, record, score_inputs, columns, tid);
        score_function_backward(ds, record, score_inputs, columns, tid);
        add_mask_gradient(b.grad_mask, buffers.grad_mask, ds, key, columns, adds, tid);
        presets_backward(ds, record, columns, tid);
      }

      // dV += P^T dO and dK += dS^T Q
      group_barrier();
      mma_AB(sums.dv, 1.0f, s, do_block, columns, tid);
      group_barrier();
      store_block(q_block, fetched.qk, tid);
      group_barrier();
      mma_AB(sums.dk, 1.0f, ds, q_block, columns, tid);
      advance(queries, b, BLOCK_ROWS);
    }
  }
  finish_captured(captured, tid);
}

template <typename W>
FV_INLINE void store_key_quad(constant AttentionParams& p, device Element* to, constant Array& a, WorkTile tile,
                              int row, int quad, float4 gradient) {
  if (!in_key_range(tile, row)) gradient = float4(0.0f);
  store_quad(to + offset_of(a, row_at(p, tile, row)), a.column_stride, 4 * quad, W::kDim,
             gradient + as_type<float>(tile.sequence.poison));
}

// Stores quad `quad` of a key's partial result, once it has been summed.
FV_INLINE void store_summed_quad(constant BackwardParams& b, device Element* grad_k, device Element* grad_v,
                                 WorkTile tile, int row, int quad, float4 sum) {
  constant AttentionParams& p = b.attention;
  if (quad < KeyWidth::kQuads) {
    store_key_quad<KeyWidth>(p, grad_k, b.grad_k, tile, row, quad, sum * p.scale);
  } else {
    store_key_quad<ValueWidth>(p, grad_v, b.grad_v, tile, row, quad - KeyWidth::kQuads, sum);
  }
}
