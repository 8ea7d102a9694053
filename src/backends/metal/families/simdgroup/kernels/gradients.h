// S, dP and dS for one block, in the kernels whose rows are queries and in those whose rows are keys.
//
// One side of the block is Q and dO, and the other K and V. The work tile's side stays in registers. The streamed side
// is fetched once, and stored to the one array in threadgroup memory anew for each product that takes it.
#pragma once

#include "products.h"
#include "row_stats.h"
#include "scores.h"

// The work tile's side.
struct ResidentTiles {
  OperandTile<KeyWidth> qk;    // Q or K
  OperandTile<ValueWidth> vo;  // dO or V
};

// The streamed side.
struct FetchedBlocks {
  FetchedPairs<KeyWidth> qk;    // K or Q
  FetchedPairs<ValueWidth> vo;  // V or dO
};

// S = Q K^T and dP = dO V^T, or their transposes. No thread may be reading `block` before, and none is afterwards.
FV_INLINE void compute_s_and_dp(thread ScoreTile& s, thread ScoreTile& dp, const thread ResidentTiles& resident,
                                const thread FetchedBlocks& fetched, int rows, threadgroup Quad* block,
                                threadgroup float2* partial_scores, ThreadId tid) {
  const InterleavedBlock<KeyWidth> qk_block = {block};
  const InterleavedBlock<ValueWidth> vo_block = {block};
  store_block(qk_block, fetched.qk, tid);
  group_barrier();
  mm_ABt(s, resident.qk, qk_block, rows, partial_scores, tid);
  group_barrier();
  store_block(vo_block, fetched.vo, tid);
  sum_head_slices(s, partial_scores, tid);
  group_barrier();
  mm_ABt(dp, resident.vo, vo_block, rows, partial_scores, tid);
  group_barrier();
  sum_head_slices(dp, partial_scores, tid);
}

// Turns dP into dS = P (dP - delta). With dropout, dP is dropped before and P afterwards, as dV needs it. Where P is
// zero so is dS, even if dP is NaN.
FV_INLINE void softmax_backward(thread ScoreTile& ds, thread ScoreTile& probabilities, const thread ScoreTile& deltas,
                                constant AttentionParams& p, ScoreRow row, Columns columns, ThreadId tid) {
  zero_unchosen(probabilities, columns, tid);
  const bool drops = has_dropout(p);
  ScoreTile kept;
  if (drops) {
    dropout_factors(kept, p.dropout, row.dropout, columns, tid);
    multiply(ds, kept);
  }
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) {
    const float2 pair = probabilities.pairs[i], result = pair * (ds.pairs[i] - deltas.pairs[i]);
    ds.pairs[i] = float2(is_zero(pair[0]) ? 0.0f : result[0], is_zero(pair[1]) ? 0.0f : result[1]);
  }
  if (drops) multiply(probabilities, kept);
}
