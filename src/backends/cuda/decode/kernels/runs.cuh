// Finding a lane's run of neighbouring keys.
//
// Macros, beside those of stored.cuh:
//   RUN        keys in a run: a power of two that divides the page size
//   PAGE_SIZE  optional; it spares the loop a division
#pragma once

#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"
#include "backends/cuda/common/kernels/stored.cuh"

#ifdef PAGE_SIZE
FV_INLINE u32 page_size(const Paging&) { return PAGE_SIZE; }
#else
FV_INLINE u32 page_size(const Paging& paging) { return paging.page_size; }
#endif

struct Run {
  const char *k, *v;
  int count;  // of its keys that are there

  FV_INLINE Run of_lane(int lane) const {
    const auto take = [&](const char* own) {
      return reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(own), lane));
    };
    return {take(k), take(v), __shfl_sync(ALL_LANES, count, lane)};
  }
};

// Finds this lane's run in one block after another. The table is read a block ahead, so that no load waits for it.
struct RunFinder {
  TableEntry entry;
  int slot, count;
  bool bad = false;

  // The run starts at `key`, numbered from the tile's first. There is none if it is not `wanted`.
  FV_INLINE void look_up(const AttentionParams& p, const Tile& t, int key, bool wanted) {
    count = wanted ? max(min(t.keys - key, RUN), 0) : 0;
    slot = t.first_k + t.first_key + key;
    if (!PAGED) return;
    const u32 logical_page = u32(slot) / page_size(p.paging);
    slot -= logical_page * page_size(p.paging);
    entry.load(p.paging, t.batch, logical_page, count > 0);
  }

  FV_INLINE Run take(const AttentionParams& p, const Tile& t, u32 head) {
    const i64 page = PAGED ? entry.value(p.paging) : t.batch;
    const bool good = !PAGED || is_page(p.paging, page);
    bad |= count > 0 && !good;
    return {address_of<STORED_BITS>(p.k, page, slot, head), address_of<STORED_BITS>(p.v, page, slot, head),
            good ? count : 0};
  }

  // Whether the warp has met a bad page.
  FV_INLINE bool report(const AttentionParams& p, const Tile& t) const {
    const bool any = any_lane(bad);
    if (any) report_bad_pages(p, t);
    return any;
  }
};
