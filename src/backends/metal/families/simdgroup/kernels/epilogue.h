// The epilogue of an online softmax, and split-KV's partial results and their combination.
#pragma once

#include "backends/metal/common/kernels/softmax.h"
#include "tiles.h"
#include "work_tile.h"

// Where a split's partial result of `quads` starts. `tile` counts within the launch.
FV_INLINE ulong partial_at(constant AttentionParams& p, uint tile, int row, uint split, int quads) {
  return ((ulong(tile) * kTileRows + row) * p.splits + split) * quads;
}

template <typename W>
FV_INLINE void store_accumulator(device float4* partial, const thread Accumulator<W>& acc, ThreadId tid) {
  FV_UNROLL
  for (int slab = 0; slab < W::kSlabs; ++slab) partial[own_quad<W>(tid, slab)] = acc.slabs[slab];
}

// A row's partial result is its accumulator's quads, and then one quad with the row max and the row sum.
template <typename W>
FV_INLINE void store_partial(constant AttentionParams& p, device float4* partials, uint3 group,
                             const thread Accumulator<W>& acc, OnlineSoftmax softmax, ThreadId tid) {
  device float4* partial = partials + partial_at(p, group.x, tid.row, group.y, W::kQuads + 1);
  store_accumulator(partial, acc, tid);
  if (own_quad<W>(tid, 0) == 0) partial[W::kQuads] = float4(softmax.row_max, softmax.row_sum, 0.0f, 0.0f);
}

// Combines the splits of one quad of row group.y of tile group.x, always in the same order.
template <typename W>
FV_INLINE float4 combine_partials(constant AttentionParams& p, const device float4* partials, uint3 group, uint splits,
                                  int quad, thread OnlineSoftmax& softmax) {
  float4 acc = float4(0.0f);
  const device float4* partial = partials + partial_at(p, group.x, int(group.y), 0, W::kQuads + 1);
  for (uint split = 0; split < splits; ++split, partial += W::kQuads + 1) {
    const float2 state = *reinterpret_cast<const device float2*>(partial + W::kQuads);
    acc = combine(acc, partial[quad], combine(softmax, state[0], state[1]));
  }
  return acc;
}

struct RowEpilogue {
  bool empty;    // fully masked: the output is zero, even if a masked value put a NaN in the accumulator
  float factor;  // normalises the accumulator
  float2 saved;
};

// A sink counts as one more score, which has no value.
FV_INLINE RowEpilogue row_epilogue(constant AttentionParams& p, const device uchar* sinks, Row row,
                                   OnlineSoftmax softmax) {
  const bool empty = is_zero(softmax.row_sum);
  float rescale = 1.0f;
  if (present(p.sinks)) rescale = combine(softmax, load_per_head(sinks, p.sinks, row.batch, row.head), 1.0f)[0];
  return RowEpilogue{empty, rescale * normaliser(softmax), saved_form(softmax)};
}
