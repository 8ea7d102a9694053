// Attention forward. attend.h has its loop, and lists the macros.
//
// Threadgroup (x, y) computes tile x, or split y of its keys. Query heads that have the same keys share a tile's rows,
// so that decoding reads each key once.
#include "attend.h"
#include "epilogue.h"
#include "prefix_slots.h"
#include "splits.h"

static_assert(OWN_ROW_TILES == 1, "a lane has one row");

FV_INLINE void store_result(constant AttentionParams& p, device Element* out, device float* lse, device float* saved,
                            WorkTile tile, Row row, RowEpilogue epilogue, int quad, float4 acc) {
  if (epilogue.empty) acc = float4(0.0f);
  float4 mean = normalise(acc, epilogue.factor / pv_guard(tile));
#ifdef KEY_FORMAT
  mean = clamp_to_element(mean);
#endif
  store_quad(out + offset_of(p.out, row), p.out.column_stride, 4 * quad, HEAD_DIM_V, mean);
  if (quad != 0) return;
  if (present(p.lse)) lse[offset_of(p.lse, row)] = log_sum_exp(epilogue.saved);
  if (present(p.saved)) {
    saved[offset_of(p.saved, row)] = epilogue.saved[0];
    saved[offset_of(p.saved, row) + p.saved.column_stride] = epilogue.saved[1];
  }
}

[[kernel, max_total_threads_per_threadgroup(FV_THREADS)]] void attention(
    constant AttentionParams& p [[buffer(0)]], const device Sequence* sequences [[buffer(1)]],
    const device uchar* sinks [[buffer(2)]], device float4* partials [[buffer(3)]], device Element* out [[buffer(4)]],
    device float* lse [[buffer(5)]], device float* saved [[buffer(6)]], const device Element* q [[buffer(7)]],
    const device Stored* k [[buffer(8)]], const device Stored* v [[buffer(9)]],
    const device MaskElement* mask [[buffer(10)]], const device uchar* per_head [[buffer(11)]],
    const device int* seeds [[buffer(12)]],
    FV_SOURCE_PARAMS FV_FUNCTION_PARAMS FV_MAP_PARAMS FV_PREFIX_PARAMS FV_FAULT_PARAMS uint3 group
    [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Quad block[kBlockQuads];
  threadgroup float2 partial_scores[kPartialScorePairs];

  group.y += p.first_split;
  WorkTile tile = work_tile_at(p, sequences, group.x, kTileRows);
  if (tile.rows <= 0) return;
  const KeyList list = list_of(p, FV_MAP, group.x, tile);
  const Splits splits = splits_of(p, FV_MAP, group.x, tile, columns_of(p, list, tile, kTileRows), lane);
  if (group.y >= splits.count) return;
  const ThreadId tid = thread_id(simd, lane);
  const Row row = row_at(p, tile, tid.row);
  const Range keys = columns_in(splits, group.y, lane);
  tile.sequence.poison = poison_of(p, list, tile, tid.row);
  QueryRow result;
  start_row(result, p, tile, q + offset_of(p.q, row),
            score_row(p, kQueryRows, tile, row, mask, per_head, seeds, FV_FUNCTIONS), keys, tid);
#ifdef FAULT_FUNCTION
  result.score_inputs.faults = function_faults;
#endif
  attend(&result, p, source_of(p, tile, keys, FV_SOURCE_ARGUMENTS), keys,
         blocks_of(p, FV_MAP, group.x, tile, kTileRows), list, block, partial_scores);

  if (tid.row >= tile.rows) return;
  if (splits.count > 1) return store_partial(p, partials, group, result.o, result.softmax, tid);
  add_shared_prefix<VALUE_SLABS>(result.o.slabs, result.softmax, p, FV_PREFIXES, tile, row,
                                 own_quad<ValueWidth>(tid, 0));
  const RowEpilogue epilogue = row_epilogue(p, sinks, row, result.softmax);
  FV_UNROLL
  for (int slab = 0; slab < VALUE_SLABS; ++slab) {
    store_result(p, out, lse, saved, tile, row, epilogue, own_quad<ValueWidth>(tid, slab), result.o.slabs[slab]);
  }
}

// Split-KV's second launch. Threadgroup (x, y) is one SIMD group, and has row y of tile x.
[[kernel]] void combine_splits(constant AttentionParams& p [[buffer(0)]],
                               const device Sequence* sequences [[buffer(1)]], const device uchar* sinks [[buffer(2)]],
                               const device float4* partials [[buffer(3)]], device Element* out [[buffer(4)]],
                               device float* lse [[buffer(5)]], device float* saved [[buffer(6)]],
                               FV_MAP_PARAMS FV_PREFIX_PARAMS uint3 group [[threadgroup_position_in_grid]],
                               uint lane [[thread_index_in_simdgroup]]) {
  const WorkTile tile = work_tile_at(p, sequences, group.x, kTileRows);
  if (int(group.y) >= tile.rows) return;
  const uint splits = count_splits(p, FV_MAP, group.x, tile, lane);
  if (splits == 1) return;
  const Row row = row_at(p, tile, int(group.y));
  for (int quad = int(lane); 4 * quad < HEAD_DIM_V; quad += kLanes) {
    OnlineSoftmax softmax = start_softmax(0.0f);
    float4 acc = combine_partials<ValueWidth>(p, partials, group, splits, quad, softmax);
    add_shared_prefix<1>(&acc, softmax, p, FV_PREFIXES, tile, row, quad);
    store_result(p, out, lse, saved, tile, row, row_epilogue(p, sinks, row, softmax), quad, acc);
  }
}
