// The splits that a CTA of a forward kernel takes, in a call with chosen keys.
//
// A tile multiplies every row by all of its list's values, so a NaN or an infinity in one spoils the rows of queries
// that did not choose it. A tile whose results are not all finite is therefore marked as *tainted*. A second launch of
// the kernel *repairs* those tiles: it takes each of their queries alone, and reads only the keys that it chose.
#pragma once

#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"

#if CHOSEN

struct ListedSplits {
  const SplitKvParams& p;
  u32 index = blockIdx.x;  // of the next work tile
  int member = 0;          // to be repaired next

  FV_INLINE explicit ListedSplits(const SplitKvParams& p) : p(p) {}

  // The launch overlaps that of the kernel which makes the lists, or of the one that it repairs.
  FV_INLINE bool next(Split& split) {
#pragma unroll 1
    while (split.work.find(p, index)) {
      KeyList& list = split.work.list;
      list = KeyList::of(p, p.lists, split.work.tile, split.work.kv_head(p), BLOCK_M);
      await_earlier_kernel();
      list = list.opened();
      split.take_share(p);
      const bool repairs = p.lists.repairs && list.header->tainted && member < list.queries;
      if (repairs) {
        Tile& t = split.work.tile;
        const int first_row = (list.first_query + member) * p.pack;
        t.rows = min(min(t.rows, t.row + BLOCK_M), first_row + int(p.pack));
        t.row = max(t.row, first_row);
        list.only = member++;
        return true;
      }
      index += gridDim.x;
      member = 0;
      if (!p.lists.repairs) return true;
    }
    await_earlier_kernel();
    return false;
  }
};

// The member whose query a row is, or -1 if the row is not there.
FV_INLINE int member_of(const SplitKvParams& p, const WorkTile& work, int row) {
  const WorkTile::Place place = work.place(p, row);
  return place.present ? place.query - work.list.first_query : -1;
}

// Before the epilogue of a thread's two rows, of which the first is `row`.
template <int M>
FV_INLINE void check_results(const SplitKvParams& p, const WorkTile& work, int row, const float (&o)[M],
                             float (&row_sum)[2]) {
  if (work.list.queries > 1 && !is_first_row_finite(o)) work.list.header->tainted = true;
  if (__builtin_expect(!work.list.has_bad_queries, 1)) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (work.list.is_bad(work.place(p, row + 8 * r).query)) row_sum[r] = not_a_number();
  }
}

#endif
