// Split-KV: what one CTA computes, and the partial results that it leaves when a tile's keys are split.
//
// Macros, beside those of chosen/key_list.cuh:
//   BLOCK_M, BLOCK_N  rows in a tile, and keys in a block
//   PREFIXES          see params.h; 0 if absent
#pragma once

#include "backends/cuda/common/kernels/chosen/key_list.cuh"
#include "backends/cuda/common/kernels/split_kv/params.h"

#ifndef PREFIXES
#define PREFIXES 0
#endif
static_assert(kOwnKeys == 1 && kSharedKeys == 2, "the preprocessor's tests of PREFIXES");

// A tile's rows, by a chunk of DIM_V value columns from `column` on.
//
// The rows of a shared tile are of several sequences. Its `batch` is only the row of the table, and q is one batch row.
struct WorkTile {
  Tile tile;
  int column;
  int first_member;  // of a shared tile's group
#if CHOSEN
  KeyList list;  // ListedSplits sets it. The blocks are of this, and not of the tile's keys.
#endif

  struct Place {
    int query, head;  // The row of q is `query` after the tile's `first_q`.
    bool present;
    int batch, index, position;  // see ScoreRow
  };

  // False if `index` is past the last work tile, since the grid for a packed batch can only bound their number.
  FV_INLINE bool find(const SplitKvParams& p, u32 index) {
    const u32 per_head = tiles_per_head(p);
    if (index / p.chunks >= per_head * p.batch_heads) return false;
    tile = tile_at<BLOCK_M>(p, index / p.chunks, per_head, p.pack);
    column = index % p.chunks * DIM_V;
    return true;
  }

#if CHOSEN
  FV_INLINE u32 blocks() const { return ceil_div(list.length, BLOCK_N); }
#else
  FV_INLINE u32 blocks() const { return ceil_div(tile.keys, BLOCK_N); }
#endif
  FV_INLINE u32 kv_head(const AttentionParams& p) const { return tile.head_group * p.pack / p.heads_per_kv; }

  FV_INLINE Place place(const SplitKvParams& p, int row) const {
    const u32 packed = tile.row + row, query = p.pack == 1 ? packed : packed / p.pack;
    const int head = tile.head_group * p.pack + packed - query * p.pack;
    const bool present = int(packed) < tile.rows;
    if (PREFIXES == kSharedKeys) {
      const PrefixMember member = p.prefixes.members[first_member + (present ? query : 0)];
      return {member.token, head, present, member.sequence, member.query, member.position - tile.first_key};
    }
    return {int(query), head, present, tile.batch, int(query), int(query) + tile.offset - tile.first_key};
  }
};

// The row max and the row sum stay apart, since a log-sum-exp would lose the sum beside a very large max.
constexpr int PARTIAL_FLOATS = DIM_V + kPartialExtra;

// The partial results of a work tile's splits. Those of one row are contiguous.
struct Partials {
  u64 first;
  u32 splits;
  u32 count;  // One more than that if another kernel has some of the rows' keys. If it is 1, the results are final.

  FV_INLINE static Partials of_splits(const SplitKvParams& p) {
    return {u64(blockIdx.x) * p.splits * BLOCK_M, p.splits, p.splits};
  }
  // In the room of a line, which is usually this grid column's.
  FV_INLINE static Partials in_line(const SplitKvParams& p, u32 first, u32 splits, bool has_other_keys = false,
                                    u32 line = blockIdx.x) {
    return {u64(line) * p.line_partials + first, splits, splits + has_other_keys};
  }

  FV_INLINE float* at(const SplitKvParams& p, int row, u32 split) const {
    return p.partials + (first + row * splits + split) * PARTIAL_FLOATS;
  }
};

// One split: a work tile's blocks of keys from `first` up to `end`; perhaps none.
struct Split {
  WorkTile work;
  u32 first, end, number;
  Partials partials;

  FV_INLINE static u32 blocks_each(const SplitKvParams& p, const WorkTile& work) {
    return (work.blocks() + p.splits - 1) / p.splits;
  }

  // The splits of a work tile lie a grid row apart. Neighbours then read the same keys of different heads, which in the
  // usual layout are neighbours in memory.
  FV_INLINE void take_share(const SplitKvParams& p) {
    const u32 each = blocks_each(p, work);
    number = blockIdx.y;
    first = number * each;
    end = min(first + each, work.blocks());
    partials = Partials::of_splits(p);
  }

  FV_INLINE bool find(const SplitKvParams& p) {
    if (!work.find(p, blockIdx.x)) return false;
    take_share(p);
    return true;
  }
};
