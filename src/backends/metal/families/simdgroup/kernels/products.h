// The two matrix products of attention and its gradients, for one SIMD group. Each takes only the first rows of the
// block B, rounded up to 8, since the rest are masked.
#pragma once

#include "visibility.h"

// The size of the threadgroup array through which head slices add up their scores.
FV_CONSTANT int kPartialScorePairs = HEAD_SLICES > 1 ? (kThreads* kScorePairs) : 1;

// Keeps the compiler from loading a whole block into registers ahead of the products.
FV_INLINE void end_slab() { simdgroup_barrier(mem_flags::mem_none); }

// A slab's even columns make one matrix and its odd columns another.
template <typename W>
FV_INLINE void mm_ABt_slabs(thread ScoreTile& s, const thread OperandTile<W>& left, const threadgroup Quad* right,
                            int rows) {
  FV_UNROLL
  for (int slab = 0; slab < W::kSlabs; ++slab) {
    FV_UNROLL
    for (int i = 0; i < kScorePairs; ++i) {
      if (8 * i < rows) {
        const Quad a = left.slabs[slab], b = right[8 * i * W::kPitch + 8 * slab];
        s.pairs[i] = multiply_add<Operand, Operand>(a[0], a[2], b[0], b[1], s.pairs[i]);
        s.pairs[i] = multiply_add<Operand, Operand>(a[1], a[3], b[2], b[3], s.pairs[i]);
      }
    }
    end_slab();
  }
}

// s = A B^T over this head slice's columns. After a barrier, sum_head_slices completes it.
template <typename W>
FV_INLINE void mm_ABt(thread ScoreTile& s, const thread OperandTile<W>& a, InterleavedBlock<W> b, int rows,
                      threadgroup float2* partial_scores, ThreadId tid) {
  const threadgroup Quad* right =
      b.quads + (2 * tid.pair * W::kPitch + 8 * tid.slice * W::kSlabs + matrix_row(tid.lane));
  fill(s, 0.0f);
  // A full block gets its own copy of the loop, with no branches in it.
  if (rows >= BLOCK_ROWS) {
    mm_ABt_slabs(s, a, right, BLOCK_ROWS);
  } else if (rows > 0) {
    mm_ABt_slabs(s, a, right, rows);
  }
  if (HEAD_SLICES == 1) return;
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) partial_scores[i * kThreads + tid.index] = s.pairs[i];
}

// Every slice adds up the partial scores in the same order, so all get the same bits.
FV_INLINE void sum_head_slices(thread ScoreTile& s, const threadgroup float2* partial_scores, ThreadId tid) {
  if (HEAD_SLICES == 1) return;
  const threadgroup float2* first = partial_scores + tid.row_tile * HEAD_SLICES * kLanes + tid.lane;
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) {
    s.pairs[i] = first[i * kThreads];
    FV_UNROLL
    for (int slice = 1; slice < HEAD_SLICES; ++slice) s.pairs[i] += first[i * kThreads + slice * kLanes];
  }
}

// One slab of A B. A stays float32, which costs Apple's GPUs nothing and keeps small probabilities. The lane's row of B
// among rows 8 * i to 8 * i + 7 counts as zero unless `kept` has bit 8 * i.
template <typename W>
FV_INLINE float4 slab_of_AB(const thread ScoreTile& left, const threadgroup Quad* right, int rows, uint kept = ~0u) {
  float2 low = float2(0.0f), high = float2(0.0f);
  FV_UNROLL
  for (int i = 0; i < kScorePairs; ++i) {
    if (8 * i < rows) {
      Quad b = right[8 * i * W::kPitch];
      if (kChoosesKeys && (kept >> 8 * i & 1) == 0) b = Quad(Operand(0.0f));
      low = multiply_add<float, Operand>(left.pairs[i][0], left.pairs[i][1], b[0], b[1], low);
      high = multiply_add<float, Operand>(left.pairs[i][0], left.pairs[i][1], b[2], b[3], high);
    }
  }
  return float4(low[0], low[1], high[0], high[1]);
}

// A weight of zero does not stop a NaN or an infinity in B. So where a product has a NaN, it is done again for each row
// of A alone, with only the rows of B that this one is `shown`.
template <typename W>
FV_INLINE void confine_nans(thread float4& product, const thread ScoreTile& left, const threadgroup Quad* right,
                            int rows, uint shown, uint lane) {
  if (!simd_any(is_nan(product[0] + product[1] + product[2] + product[3]))) return;
  FV_ROLLED
  for (int row = 0; row < 8; ++row) {
    const float4 alone = slab_of_AB<W>(left, right, rows, simd_shuffle(shown, first_lane_of(row)) >> matrix_row(lane));
    if (row == matrix_row(lane)) product = alone;
  }
}

// A block's product is summed on its own and then added by the multiply-add that rescales, which keeps long rows
// accurate for free.
template <typename W>
FV_INLINE void mma_AB_slabs(thread Accumulator<W>& acc, float rescale, const thread ScoreTile& left,
                            const threadgroup Quad* right, int rows, uint shown, uint lane) {
  FV_UNROLL
  for (int slab = 0; slab < W::kSlabs; ++slab) {
    float4 product = slab_of_AB<W>(left, right + 4 * slab, rows);
    if (kChoosesKeys) confine_nans<W>(product, left, right + 4 * slab, rows, shown, lane);
    acc.slabs[slab] = fma(acc.slabs[slab], float4(rescale), product);
    end_slab();
  }
}

// acc = rescale * acc + A B
template <typename W>
FV_INLINE void mma_AB(thread Accumulator<W>& acc, float rescale, const thread ScoreTile& a, RowMajorBlock<W> b,
                      Columns columns, ThreadId tid) {
  const threadgroup Quad* right = b.quads + (matrix_row(tid.lane) * W::kPitch + own_quad<W>(tid, 0));
  if (columns.multiplied >= BLOCK_ROWS) {
    mma_AB_slabs(acc, rescale, a, right, BLOCK_ROWS, columns.shown, tid.lane);
  } else if (columns.multiplied > 0) {
    mma_AB_slabs(acc, rescale, a, right, columns.multiplied, columns.shown, tid.lane);
  }
}
