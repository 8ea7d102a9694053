// The producer of the Hopper backward kernel: one thread, which takes work tiles from the counter and loads them.
#pragma once

#include "backends/cuda/hopper/kernels/backward_layout.cuh"

struct Loader {
  const HopperPassParams& p;
  const Maps& maps;
  const Shared sm;
  Ring<STAGES> ring;
  u32 parity = 0;

  template <int SIDE>
  FV_INLINE Mapped<OWN_ROWS, PANELS<SIDE>> own() const {
    return {maps.own[SIDE], p.own[SIDE]};
  }
  template <int SIDE>
  FV_INLINE Mapped<BLOCK_N, PANELS<SIDE>> streamed() const {
    return {maps.streamed[SIDE], p.streamed[SIDE]};
  }
  FV_INLINE RowSpan own_rows(const WorkTile& work) const {
    return {work.first_row, work.live, own_head(p, work), work.batch};
  }

  FV_INLINE void announce(const WorkTile& work) {
    sm.own_empty().wait(parity ^ 1);
    send(sm.work_tile(parity), work);
    parity ^= 1;
    sm.own_full().arrive_expecting(work.steps > 0 ? OWN_BYTES : 0);
    if (work.steps <= 0) return;
    own<0>().load(sm.own(0), own_rows(work), sm.own_full());
    own<1>().load(sm.own(1), own_rows(work), sm.own_full());
  }

  FV_INLINE void load_streamed(const WorkTile& work, const Run& run, int block) {
    const auto to = ring.take();
    const Barrier full = sm.full(to.slot);
    const RowSpan rows = {work.streamed_row + block, min(work.streamed - block, BLOCK_N), run.streamed_head,
                          work.batch};
    sm.empty(to.slot).wait(to.parity ^ 1);
    full.arrive_expecting(STAGE_BYTES + STATISTICS_BYTES + ADDEND_BYTES);
    streamed<0>().load(sm.streamed(0, to.slot), rows, full);
    streamed<1>().load(sm.streamed(1, to.slot), rows, full);
    if (!BY_KEYS) return;
    const u32 row_tile = run.head * p.row_tiles.per_head + work.row_tile + u32(block) / kMmaRows;
    const u32 present = u32(rows.count + kMmaRows - 1) / kMmaRows, idle = BLOCK_N / kMmaRows - present;
    const auto load_row_tiles = [&](u32 at, const void* all, u32 each) {
      const char* from = static_cast<const char*>(all);
      load_bytes(at, from + u64(row_tile) * each, present * each, full);
      if (idle > 0) load_bytes(at + present * each, from + u64(p.row_tiles.idle) * each, idle * each, full);
    };
    load_row_tiles(sm.statistics(to.slot), p.row_tiles.statistics, ROW_TILE_BYTES);
    if (ADDENDS) load_row_tiles(sm.addends(to.slot), p.row_tiles.addends, kRowTileAddendBytes);
  }

  // The own rows have a single buffer, which is free only at the last moment. So they are prefetched into L2, and the
  // first streamed block is loaded ahead of them.
  FV_INLINE void load_work_tile(const WorkTile& work) {
    if (work.steps <= 0) return announce(work);
    own<0>().prefetch(own_rows(work));
    own<1>().prefetch(own_rows(work));
    bool announced = false;
    for (Walk walk(work); walk.goes_on();) {
      const Run run = walk.take(p, work);
#pragma unroll 1
      for (int block = run.first; block < run.end; block = run.blocks.after(block)) {
        load_streamed(work, run, block);
        if (!announced) announce(work);
        announced = true;
      }
    }
    if (BLOCK_MASK && !announced) announce(work);
  }

  FV_INLINE void run() {
    const u32 splits = p.splits;
    for (u32 index = blockIdx.x;;) {
      const u32 per_head = tiles_per_head(p.view);
      if (index >= per_head * p.view.batch_heads * splits) break;
      load_work_tile(work_tile_at(p, index / splits, per_head, index % splits));
      // The counter goes up once for each work tile, so it wraps to zero after the last.
      const u32 last = tiles_per_head(p.view) * p.view.batch_heads * splits - 1;
      index = p.counter ? gridDim.x + atomicInc(p.counter, last) : last + 1;
    }
    WorkTile end = {};
    end.steps = NO_MORE_WORK;
    announce(end);
  }
};
