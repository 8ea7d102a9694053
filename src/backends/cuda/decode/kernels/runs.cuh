// Finding a lane's run of neighbouring keys, and loading from it.
//
// Macros, beside those of stored.cuh:
//   RUN        keys in a run, 4 or 8; it divides the page size
//   PAGE_SIZE  optional; it spares the loop a division
#pragma once

#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"
#include "backends/cuda/common/kernels/stored.cuh"

// `words` stay as they are unless `when`. Each byte is read once, but a hint to keep it out of L1 or L2 slows a long
// stream.
#ifdef STORED_VALUES
#define FV_FETCH ".L2::256B"  // These rows straddle lines, which the neighbouring heads then find in L2.
#else
#define FV_FETCH ".L2::128B"
#endif
#define FV_LOAD_WORDS(when) "{.reg .pred p; setp.ne.b32 p, " when ", 0; @p ld.global.nc" FV_FETCH
FV_INLINE void load_words(u32 (&words)[1], const char* from, bool when) {
  asm volatile(FV_LOAD_WORDS("%2") ".b32 %0, [%1];}" : "+r"(words[0]) : "l"(from), "r"(int(when)));
}
FV_INLINE void load_words(u32 (&words)[2], const char* from, bool when) {
  asm volatile(FV_LOAD_WORDS("%3") ".v2.b32 {%0, %1}, [%2];}"
               : "+r"(words[0]), "+r"(words[1])
               : "l"(from), "r"(int(when)));
}
FV_INLINE void load_words(u32 (&words)[4], const char* from, bool when) {
  asm volatile(FV_LOAD_WORDS("%5") ".v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(from), "r"(int(when)));
}

#ifdef PAGE_SIZE
FV_INLINE u32 page_size(const Paging&) { return PAGE_SIZE; }
#else
FV_INLINE u32 page_size(const Paging& paging) { return paging.page_size; }
#endif

struct Run {
  const char *k, *v;
  int count;  // of its keys that are there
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
};
