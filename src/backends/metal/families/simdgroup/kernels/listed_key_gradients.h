// dK and dV with chosen keys: the part of backward.metal that takes the place of key_gradients.
//
// Few of a tile of neighbouring keys would be chosen by any one query. So each block of queries has a key list, and the
// work tiles are cut from that. They add their results to the *key sums*, which hold a partial result for each key. A
// launch has only one block of queries from each batch row, so no two threadgroups meet, and the order is fixed.
#pragma once

#include "key_gradients.h"

FV_INLINE device float4* sums_of(constant BackwardParams& b, device float4* key_sums, Row key) {
  return key_sums + offset_of(b.key_sums, key) / 4;
}

template <typename W>
FV_INLINE void add_accumulator(device float4* sums, const thread Accumulator<W>& acc, ThreadId tid) {
  FV_UNROLL
  for (int slab = 0; slab < W::kSlabs; ++slab) sums[own_quad<W>(tid, slab)] += acc.slabs[slab];
}

// As far as sum_key_gradients reads it.
FV_INLINE WorkTile transposed(WorkTile tile) {
  tile.sequence.first_k = tile.sequence.first_q;
  tile.sequence.offset = -tile.sequence.offset;
  return tile;
}

// The parameters' tiles are the blocks of queries, and only their mask and dropout are transposed. Threadgroup (x, y)
// has tile y of a list, for the batch row and KV head that come x after those of AttentionParams::first_tile.
[[kernel, max_total_threads_per_threadgroup(FV_THREADS)]] void key_gradients(
    constant BackwardParams& b [[buffer(0)]], const device Sequence* sequences [[buffer(1)]],
    device float4* key_sums [[buffer(2)]], device atomic_float* grad_mask [[buffer(3)]],
    const device float4* stats [[buffer(4)]], const device Element* grad_out [[buffer(5)]],
    const device Element* q [[buffer(6)]], const device Element* k [[buffer(7)]], const device Element* v [[buffer(8)]],
    const device MaskElement* mask [[buffer(9)]], const device uchar* per_head [[buffer(10)]],
    const device int* seeds [[buffer(11)]],
    FV_FUNCTION_PARAMS FV_MAP_PARAMS FV_GRADIENT_PARAMS uint3 group [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Quad block[kBlockQuads];
  threadgroup float2 partial_scores[kPartialScorePairs];
  threadgroup float4 block_stats[BLOCK_ROWS];

  constant AttentionParams& p = b.attention;
  const uint index = group.x * p.tiles_per_head;
  const WorkTile queries = work_tile_at(p, sequences, index, BLOCK_ROWS);
  if (queries.rows <= 0) return;
  const KeyList list = list_of(p, FV_MAP, index, queries);
  const int first = int(b.first_key_tile + group.y) * kTileRows;
  if (first >= list.columns) return;
  const ListedKey listed = keys_of_block(p, list, Range{first, list.columns}, kTileRows, lane).own;
  const uint choosers = simd_or(listed.choosers);
  if (choosers == 0) return;

  // Only the queries from the tile's first chooser to its last stream past. A row with no key takes key 0.
  const ThreadId tid = thread_id(simd, lane);
  const int key = max(simd_shuffle(listed.key, ushort(tid.row)), 0), skipped = int(ctz(choosers));
  const uint own_choosers = simd_shuffle(listed.choosers, ushort(tid.row));
  const Range range = {queries.row + skipped, queries.row + kLanes - int(clz(choosers))};
  const int row_tile_end = queries.row + kLanes - int(clz(simd_or(own_choosers)));
  const Sequence sequence = queries.sequence;
  const KeyRow row = {tid, Row{sequence.batch, sequence.first_k + key, queries.head_group, key - sequence.offset},
                      range, Visibility{range.end, row_tile_end, Range{}, Range{}, own_choosers >> skipped, 0u},
                      own_choosers != 0};
  KeyGradients sums;
  sum_key_gradients(sums, FV_CAPTURED_GRADIENTS, b, FV_KEY_BUFFERS(grad_mask), index, transposed(queries), row, block,
                    partial_scores, block_stats);

  if (!row.counts) return;
  add_accumulator(sums_of(b, key_sums, row.key), sums.dk, tid);
  add_accumulator(sums_of(b, key_sums, row.key) + KeyWidth::kQuads, sums.dv, tid);
}

// Before those launches this clears the key sums, and after them it `stores` the gradients. A threadgroup is one SIMD
// group, and has a tile of neighbouring keys, by transposed parameters.
[[kernel]] void pass_over_key_sums(constant BackwardParams& b [[buffer(0)]],
                                   const device Sequence* sequences [[buffer(1)]],
                                   device float4* key_sums [[buffer(2)]], device Element* grad_k [[buffer(3)]],
                                   device Element* grad_v [[buffer(4)]], constant int& stores [[buffer(5)]],
                                   uint3 group [[threadgroup_position_in_grid]],
                                   uint lane [[thread_index_in_simdgroup]]) {
  const WorkTile tile = work_tile_at(b.attention, sequences, group.x, kTileRows);
  for (int n = int(lane); n < min(tile.rows, kTileRows) * kKeyPartialQuads; n += kLanes) {
    const int row = n / kKeyPartialQuads, quad = n % kKeyPartialQuads;
    device float4* sum = sums_of(b, key_sums, row_at(b.attention, tile, row)) + quad;
    if (stores != 0) {
      store_summed_quad(b, grad_k, grad_v, tile, row, quad, *sum);
    } else {
      *sum = float4(0.0f);
    }
  }
}
