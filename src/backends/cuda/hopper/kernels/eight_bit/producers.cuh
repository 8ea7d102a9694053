// The warps that hand out the 8-bit Hopper kernel's tiles, and fill its ring of blocks.
#pragma once

#include "backends/cuda/common/kernels/block_mask.cuh"
#include "backends/cuda/hopper/kernels/eight_bit/layout.cuh"

// Returns once the head's blocks are written. If that takes long it waits for the whole quantising kernel to end, so
// that it never depends on the two running side by side.
FV_INLINE void await_blocks(const QuantizedHead& head) {
  constexpr int MOST_POLLS = 4096;
  const u32 blocks = __ldcg(&head.blocks);
#pragma unroll 1
  for (int polls = 0; polls < MOST_POLLS; ++polls, __nanosleep(200)) {
    u32 ready;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(ready) : "l"(&head.ready) : "memory");
    if (ready == blocks) return;
  }
  await_earlier_kernel();
}

FV_INLINE void describe_job(const HopperEightBitParams& p, u32 index, Job& job) {
  const u32 per_head = tiles_per_head(p);
  job.keys = Job::NONE;
  if (index >= per_head * p.batch_heads) return;
  const TileEntry* by_rank = BLOCK_MASK ? p.schedule.by_rank : nullptr;
  const TileIndex at = tile_index_at(index, per_head, p.batch_heads, by_rank ? *p.schedule.tail : p.tail);
  const u32 batch = at.batch_head / p.head_groups, head = at.batch_head % p.head_groups;
  const u32 place =
      by_rank ? by_rank[tile_number(p.block_mask, p, batch, head, at.rank)].place : per_head - 1 - at.rank;
  if (BLOCK_MASK) job.first_entry = first_entry(p.block_mask, p, batch, head, place);
  job.describe<BLOCK_M>(p, p.quantized, tile_of<BLOCK_M>(p, batch, head, place, 1), await_blocks);
}

// Announces a job, and starts to bring its queries closer.
FV_INLINE void hand_out(const HopperEightBitParams& p, const TensorMap& q_map, const Job& job) {
  const bool stages = STAGES_QUERIES && job.keys > 0;
  const Mapped<64, DIM / 64> q = {q_map, p.q};
  Shared::job_full().arrive_expecting(stages ? GROUPS * Shared::RAW_QUERIES + 4 * DIM : 0);
  if (stages)
    load_bytes(Shared::calibration(), &calibration_of(p.quantized, job.quantized_head), 4 * DIM, Shared::job_full());
#pragma unroll 1
  for (int group = 0; MAPS_QUERIES && job.keys > 0 && group < GROUPS; ++group) {
    const RowSpan rows = {job.first_q + 64 * group, min(max(job.rows - 64 * group, 0), 64), job.head, job.batch};
    stages ? q.load(Shared::raw_queries(group), rows, Shared::job_full()) : q.prefetch(rows);
  }
}

// For one thread.
FV_INLINE void pick_tiles(const HopperEightBitParams& p, const TensorMap& q_map) {
  for (u32 number = 0, index = blockIdx.x;; ++number) {
    Job& job = Shared::job(number);
    describe_job(p, index, job);
    asm volatile("fence.proxy.async.global;" ::: "memory");
    hand_out(p, q_map, job);
    // The next kernel waits only for this one, which must therefore outlast the quantising.
    if (job.keys == Job::NONE) return await_earlier_kernel();
    // The counter goes up once for each tile, so it wraps to zero after the last.
    const u32 last = tiles_per_head(p) * p.batch_heads - 1;
    Shared::job_empty().wait(number % 2);
    index = p.counter ? gridDim.x + atomicInc(p.counter, last) : last + 1;
  }
}

// Blocks go last to first, so that those on the diagonal come first.
struct Loader {
  // The next tile is picked when this one has so many blocks to go. Taking it late balances the CTAs.
  static constexpr int NOTICE = 1024 / BLOCK_N;

  const HopperEightBitParams& p;
  Ring<STAGES> ring;
  const Block* before;

  FV_INLINE void fill_stage(const Block* block, BlockNote note = {0, BlockNote::LAST}) {
    constexpr int KEY_BYTES = KeyTile::BYTES + sizeof(BlockHeader);
    const auto to = ring.take();
    const Barrier full = Shared::full(to.slot);
    Shared::values_empty(to.slot).wait(to.parity ^ 1);
    if (elect_one()) {
      full.arrive_expecting(before ? ValueTile::BYTES : 0);
#pragma unroll
      for (int i = 0; i < ValueTile::PANELS; ++i) {
        if (!before) continue;
        load_bytes(Shared::values(to.slot) + i * StagedValues::PANEL, before->values + i * ValueTile::PANEL,
                   ValueTile::PANEL, full);
      }
    }
    Shared::keys_empty(to.slot).wait(to.parity ^ 1);
    if (elect_one()) {
      if (BLOCK_MASK)
        store_shared(Shared::note(to.slot), {note.block, note.flags, int(note.slots[0]), int(note.slots[1])});
      full.arrive_expecting(block ? KEY_BYTES : 0);
      if (block) load_bytes(Shared::keys(to.slot), block->keys, KEY_BYTES, full);
    }
    __syncwarp();
    before = block;
  }

  FV_INLINE static void want_job() { Shared::job_empty().arrive(threadIdx.x % 32 == 0); }

  FV_INLINE void load_all(const Block* blocks, int keys) {
    const int last = last_block(keys);
#pragma unroll 1
    for (int block = last; block >= 0; --block) {
      if (block == min(NOTICE, last)) want_job();
      fill_stage(keys > 0 ? blocks + block : nullptr);
    }
  }

  // A tile that shows nothing takes its first block, or it would need a path of its own.
  FV_INLINE void load_visible(const Block* blocks, int keys, u32 first_entry) {
    const BlockBits* entries = p.block_mask.entries + first_entry;
    const int segments = last_block(keys) / kSegmentBlocks + 1;
    int left = 0;
#pragma unroll 1
    for (int i = threadIdx.x % 32; keys > 0 && i < segments; i += 32) left += __popcll(__ldcg(&entries[i].visible));
    left = __reduce_add_sync(ALL_LANES, left);
    if (left <= NOTICE) want_job();
    if (left == 0) return fill_stage(keys > 0 ? blocks : nullptr, {0, BlockNote::PARTIAL | BlockNote::LAST});
#pragma unroll 1
    for (int segment = segments - 1; left > 0; --segment) {
      u64 visible = __ldcg(&entries[segment].visible);
      const u64 partial = __ldcg(&entries[segment].partial);
      const StoredEntry* stored = p.schedule.stored.entries;
      u32 slots[GROUPS];
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        slots[group] = stored ? __ldcg(&stored[u64(first_entry + segment) * GROUPS + group].slot) : 0;
      }
#pragma unroll 1
      while (visible != 0) {
        const int bit = 63 - __clzll(visible);
        visible ^= u64(1) << bit;
        const bool is_partial = partial >> bit & 1;
        BlockNote note = {segment * kSegmentBlocks + bit,
                          is_partial * BlockNote::PARTIAL | (--left == 0) * BlockNote::LAST};
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
          note.slots[group] = is_partial && slots[group] != 0 ? slots[group] + __popcll(visible & partial) : 0;
        }
        if (left == NOTICE) want_job();
        fill_stage(blocks + note.block, note);
      }
    }
  }

  FV_INLINE void run() {
    for (u32 number = 0;; ++number) {
      const int keys = Shared::await_job(number);
      if (keys == Job::NONE) return fill_stage(nullptr);
      asm volatile("fence.proxy.async.global;" ::: "memory");  // lets the copies see what the picker has acquired
      const Job& job = Shared::job(number);
      const Block* blocks = &block_at(p.quantized, uniform(job.first_block));
      BLOCK_MASK ? load_visible(blocks, keys, uniform(job.first_entry)) : load_all(blocks, keys);
    }
  }
};
