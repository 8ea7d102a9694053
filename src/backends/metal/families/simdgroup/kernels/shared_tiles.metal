// Attention over shared prefixes: each tile has the queries of several sequences, and reads their common pages once. It
// takes the macros of attend.h. forward.metal then computes each sequence's own keys, and adds these results.
#include "attend.h"
#include "prefix_slots.h"

// The lengths of the tiles are known only here, so here they are cut for the watchdog and for accuracy. The pass has
// `splits` launches. A long tile is spread over several of them, and the tiles start in different ones.
struct Part {
  int index;  // within the tile; negative if the tile has no part in this launch
  Range keys;
};

FV_INLINE Part part_of(constant AttentionParams& p, WorkTile tile, uint place) {
  const Range keys = Range{tile.sequence.key_start, tile.sequence.key_end};
  const uint length = uint(max(keys.end - keys.first, 1)),
             parts = min(divide_up(length, p.splitting.longest), p.splits);
  const uint index = p.first_split - place % (p.splits - parts + 1);
  if (index >= parts) return Part{-1, keys};
  const int each = int(divide_up(length, parts * BLOCK_ROWS) * BLOCK_ROWS), first = keys.first + int(index) * each;
  return Part{int(index), Range{first, min(first + each, keys.end)}};
}

[[kernel, max_total_threads_per_threadgroup(FV_THREADS)]] void attend_to_prefixes(
    constant AttentionParams& p [[buffer(0)]], const device int* lists [[buffer(1)]],
    device float4* slots [[buffer(2)]], const device Element* q [[buffer(3)]], const device Stored* k [[buffer(4)]],
    const device Stored* v [[buffer(5)]], const device MaskElement* mask [[buffer(6)]],
    const device uchar* per_head [[buffer(7)]], const device int* seeds [[buffer(8)]],
    FV_SOURCE_PARAMS FV_FUNCTION_PARAMS FV_MAP_PARAMS uint3 group [[threadgroup_position_in_grid]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Quad block[kBlockQuads];
  threadgroup float2 partial_scores[kPartialScorePairs];

  const WorkTile tile = shared_tile_at(p, lists, group.x);
  if (tile.rows <= 0) return;
  const Part part = part_of(p, tile, group.x);
  if (part.index < 0) return;

  // The score options and pv_guard go by each row's own sequence.
  QueryRow rows[OWN_ROW_TILES];
  FV_UNROLL
  for (int i = 0; i < OWN_ROW_TILES; ++i) {
    const ThreadId tid = thread_id(simd, lane, i);
    const Row shared_row = row_at(p, tile, tid.row);
    const PrefixMember member = member_at(p, lists, shared_row);
    const Row row = Row{member.sequence, member.token, shared_row.head, member.position};
    WorkTile own = tile;
    own.sequence.offset = member.position - member.query;
    own.sequence.key_end = listed<PrefixLink>(lists, p.prefixes.links, member.sequence).length;
    start_row(rows[i], p, own, q + offset_of(p.q, row),
              score_row(p, kQueryRows, own, row, mask, per_head, seeds, FV_FUNCTIONS), part.keys, tid);
  }
  attend(rows, p, source_of(p, tile, part.keys, FV_SOURCE_ARGUMENTS), part.keys,
         blocks_of(p, FV_MAP, group.x, tile, kTileRows), KeyList{}, block, partial_scores);

  const device PrefixTile& shared = listed<PrefixTile>(lists, p.prefixes.tiles, int(group.x % p.tiles_per_head));
  FV_UNROLL
  for (int i = 0; i < OWN_ROW_TILES; ++i) {
    const Row row = row_at(p, tile, rows[i].tid.row);
    const int slot = shared.group.first_slot + (row.token - shared.group.first_member) * shared.group.splits;
    device float4* to = slots + slot_at(p, slot + shared.split, row.head);
    const int first = own_quad<ValueWidth>(rows[i].tid, 0);
    const bool exists = rows[i].tid.row < tile.rows;
    if (part.index > 0) {
      if (exists) add_slot<VALUE_SLABS>(rows[i].o.slabs, rows[i].softmax, to, first);
      device_barrier();
    }
    if (exists) store_slot<VALUE_SLABS>(to, rows[i].o.slabs, rows[i].softmax, first);
  }
}

// Makes each sequence start at its own keys. A thread has one entry of the list. A bad sequence has no keys, and a
// packed one that this pass leaves out has no queries.
[[kernel]] void start_after_prefixes(constant AttentionParams& p [[buffer(0)]], const device int* lists [[buffer(1)]],
                                     device Sequence* sequences [[buffer(2)]], uint index [[thread_position_in_grid]]) {
  if (index >= p.listed || sequences[index].key_end == 0 || sequences[index].queries == 0) return;
  sequences[index].key_start = listed<PrefixSequence>(lists, p.prefixes.sequences, sequences[index].batch).shared_keys;
}
