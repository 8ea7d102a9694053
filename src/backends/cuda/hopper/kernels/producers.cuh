// The threads that hand out the Hopper attention kernel's tiles, and store their outputs.
#pragma once

#include "backends/cuda/common/kernels/block_mask.cuh"
#include "backends/cuda/common/kernels/tile.cuh"
#include "backends/cuda/hopper/kernels/layout.cuh"

struct Scheduler {
  const HopperParams& p;
  const Shared sm;
  const TensorMap& q_map;
  Ring<Q_STAGES> ring;
  Tile t;     // its keys are those that are left
  u32 entry;  // of the block mask, for the segment that they start with
  int flags = 0;
  int summed;  // the blocks in the groups' accumulators

  FV_INLINE bool has_entries() const { return HAS_BLOCK_MASK && p.block_mask.entries; }
  FV_INLINE int kv_head() const { return t.head_group / p.heads_per_kv; }

  FV_INLINE u32 splits() const { return SPLITS_KEYS ? p.splits : 1; }

  FV_INLINE void take_split(u32 split) {
    const int each = (blocks_for(t.keys) + p.splits - 1) / p.splits * BLOCK_N, before = split * each;
    if (before < t.keys) t.first_key += before;
    t.keys = max(min(t.keys - before, each), 0);
    flags |= split << Job::SPLIT_SHIFT;
  }

  FV_INLINE void start_tile(u32 work) {
    const u32 per_head = tiles_per_head(p), index = work / splits();
    if (index >= per_head * p.batch_heads) {
      t = {};
      t.keys = Job::NONE;
    } else if (has_entries()) {
      const TileEntry* by_rank = p.schedule.by_rank;
      const TileIndex at = tile_index_at(index, per_head, p.batch_heads, by_rank ? *p.schedule.tail : 1);
      const u32 batch = at.batch_head / p.head_groups, head = at.batch_head % p.head_groups;
      const TileEntry tile = by_rank ? by_rank[tile_number(p.block_mask, p, batch, head, at.rank)] : TileEntry{at.rank};
      t = tile_of<BLOCK_M, TILE_UNIT>(p, batch, head, tile.place, 1);
      t.first_key += tile.first_segment * SEGMENT;
      t.keys = min(t.keys, int(tile.last_segment + 1) * SEGMENT) - tile.first_segment * SEGMENT;
      entry = first_entry(p.block_mask, p, batch, head, tile.place) + tile.first_segment;
    } else {
      t = tile_at<BLOCK_M, TILE_UNIT>(p, index, per_head, 1);
    }
    flags = t.bad || (SCALED && t.keys != Job::NONE && !check_scales(p, kv_head())) ? Job::BAD : 0;
    if (SPLITS_KEYS && t.keys != Job::NONE) take_split(work % splits());
  }

  FV_INLINE void start_next_segment() {
#pragma unroll 1
    do {
      t.first_key += SEGMENT;
      t.keys -= SEGMENT;
    } while (has_entries() && p.block_mask.entries[++entry].visible == 0);
    flags =
        (flags & ~(Job::CONTINUES | Job::FOLLOWS | Job::LEADS)) | (flags & Job::LEADS ? Job::FOLLOWS : Job::RESUMES);
  }

  // What a group takes of the segment's blocks: all from its first visible one to its last.
  FV_INLINE GroupBlocks blocks_of_group(BlockBits bits, int group, bool listed) const {
    const StoredEntry* entries = p.schedule.stored.entries;
    const StoredEntry stored =
        HAS_MASK_FUNCTION && listed && entries ? entries[u64(entry) * GROUPS + group] : StoredEntry{};
    const u64 shown = bits.visible & ~stored.hidden, some = shown ? shown : bits.visible & -bits.visible;
    const u64 below = bits.visible & ((some & -some) - 1);
    return {{(bits.visible ^ below) & ~u64(0) >> __clzll(some), bits.partial},
            __popcll(bits.visible),
            __popcll(below),
            stored.slot == 0 ? 0 : int(stored.slot) + __popcll(below & bits.partial)};
  }

  // Tells the loader a segment's keys, and gives each group its job and its queries.
  FV_INLINE void hand_out() {
    const int keys = min(t.keys, SEGMENT);
    BlockBits bits = {};
    if (has_entries() && keys > 0) bits = p.block_mask.entries[entry];
    const bool listed = bits.visible != 0;
    // A tile that shows nothing takes one block, or it would need a path of its own.
    if (HAS_BLOCK_MASK && !listed) bits = {Blocks<true>::of(keys, has_entries() ? 1 : ~u64(0)).bits, ~u64(0)};
    send(sm.keys(), {t.first_k + t.first_key, keys, kv_head(), t.batch});
    send(sm.keys() + 16, bits);
    sm.keys_full().arrive();

    summed = (flags & Job::FOLLOWS ? summed : 0) + __popcll(bits.visible);
    const bool has_room = HAS_BLOCK_MASK && (summed + kSegmentBlocks) * BLOCK_N <= SEGMENT_KEYS;
    if (t.keys > SEGMENT) flags |= has_room ? Job::LEADS : Job::CONTINUES;
    const int4 scales = {__float_as_int(scale_of(p.paging.k, kv_head())),
                         __float_as_int(scale_of(p.paging.v, kv_head()))};
    const auto stage = ring.take();
#pragma unroll 1
    for (int group = 0; group < GROUPS; ++group) {
      const int buffer = stage.slot * GROUPS + group, row = t.row + 64 * group;
      const RowSpan rows = {t.first_q + max(row, 0), row < 0 ? 0 : min(t.rows - row, 64), t.head_group, t.batch};
      const GroupBlocks blocks = HAS_BLOCK_MASK ? blocks_of_group(bits, group, listed) : GroupBlocks{};
      sm.q_empty(buffer).wait(stage.parity ^ 1);
      send(sm.job(buffer), rows);
      store_shared(sm.job(buffer) + 16, {row + t.offset - t.first_key, t.first_key, keys, flags});
      if (Job::HAS_MORE) store_shared(sm.job(buffer) + 32, {row, blocks.of_tile, blocks.trailing, blocks.slot});
      send(sm.job(buffer) + 48, blocks.bits);
      if (SCALED) store_shared(sm.job(buffer) + Job::SCALES_AT, scales);
      sm.q_full(buffer).arrive_expecting(keys != Job::NONE ? Q_BYTES : 0);
      if (keys != Job::NONE) Mapped<64, QK_PANELS>{q_map, p.q}.load(sm.q(buffer), rows, sm.q_full(buffer));
    }
  }

  FV_INLINE void run() {
    for (u32 index = blockIdx.x, parity = 0;; parity ^= 1) {
      if (flags & (Job::LEADS | Job::CONTINUES)) {
        start_next_segment();
      } else {
        start_tile(index);
      }
      hand_out();
      if (t.keys == Job::NONE) return;

      // Taking the next tile late balances the CTAs. The counter goes up once for each tile, so it wraps to zero after
      // the last.
      const u32 last = tiles_per_head(p) * p.batch_heads * splits() - 1;
      sm.keys_wanted().wait(parity);
      if (t.keys <= SEGMENT) index = p.counter ? gridDim.x + atomicInc(p.counter, last) : last + 1;
    }
  }
};

// Stores the outputs that the groups stage. Groups that share a staging buffer use it one after another.
FV_INLINE void store_outputs(const HopperParams& p, Shared sm, const TensorMap& o_map) {
  if (blockIdx.x >= tiles_per_head(p) * p.batch_heads) return;
  for (Ring<GROUPS> ring;;) {
    const auto group = ring.take();
    sm.o_full(group.slot).wait(group.parity);
    const RowSpan rows = receive_rows(sm.o_rows(group.slot));
    const bool more = load_shared(sm.o_rows(group.slot) + 16).x;
    if (rows.count > 0) Mapped<64, V_PANELS>{o_map, p.out}.store(rows, sm.o(group.slot));
    sm.o_empty((group.slot + O_RING) % GROUPS).arrive();
    if (!more && group.slot == GROUPS - 1) return;
  }
}
