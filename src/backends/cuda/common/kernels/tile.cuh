// Which rows and keys a tile of attention covers.
//
// Macros:
//   PAGED     k and v are caches
//   KEY_STEP  a power of two that a tile's first key is a multiple of, counted from the start of the key range
#pragma once

#include "backends/cuda/common/kernels/indices.cuh"

#ifndef PAGED
#define PAGED 0
#define KEY_STEP 2  // keeps a mask's pairs aligned
#endif

struct TileIndex {
  u32 batch_head, rank;  // rank 0 is the last tile of that head, which under a causal mask is the longest
};

// The order of tiles. It goes head by head, so that the CTAs running together share keys and values in L2. Only the
// last `tail` heads are interleaved, longest tiles first, which lets all CTAs finish together.
FV_INLINE TileIndex tile_index_at(u32 index, u32 per_head, u32 batch_heads, u32 tail) {
  const u32 first = batch_heads - tail, rest = index - first * per_head;
  return index < first * per_head ? TileIndex{index / per_head, index % per_head}
                                  : TileIndex{first + rest % tail, rest / tail};
}

// The load is volatile so that callers short of registers repeat it and do not keep its value.
FV_INLINE u32 tiles_per_head(const AttentionParams& p) {
  u32 limit = ~0u;
  if (p.tile_limit) asm volatile("ld.global.u32 %0, [%1];" : "=r"(limit) : "l"(p.tile_limit));
  return min(limit, p.tiles_per_head);
}

// Queries and keys are numbered within their sequence.
struct Tile {
  int batch, head_group;
  int row, rows;         // the tile's first row, and how many the sequence has; see AttentionParams::pack
  int first_q, first_k;  // the tensor rows of query 0 and key 0
  int offset;            // query i sits on key i + offset
  int first_key, keys;   // the keys that any of the tile's rows may see, all within the key range
  bool bad;              // an index was out of range: there are no keys, and the results are NaN
  int first_row_tile;    // if packed; see backward/params.h
  u32 place;             // among the tiles of its head
};

struct BadIndex {
  int argument = 0;  // none
  i64 value = 0;

  // Leaves `to` as it is if the tensor is absent or the index is bad.
  FV_INLINE void take(int& to, const Indices& indices, Argument name, u32 batch, i64 least, i64 most) {
    if (!indices.data) return;
    const i64 index = load_index(indices, batch);
    if (index >= least && index <= most) {
      to = int(index);
    } else {
      *this = {name, index};
    }
  }

  FV_INLINE void take_ranges(int& key_start, int& key_end, int& offset, const AttentionParams& p, u32 batch, int keys) {
    take(offset, p.q_offsets, kQOffset, batch, -kMaxOffset, kMaxOffset);
    take(key_end, p.key_end, kKeyEnd, batch, 0, keys);
    take(key_start, p.key_start, kKeyStart, batch, 0, keys);
  }

  // Whether there is one. A single report for all of a row's indices spares a scheduler warp's few registers.
  FV_INLINE bool report(const AttentionParams& p, u32 batch) const {
    if (argument != 0) report_index(p.faults, Argument(argument), batch, value);
    return argument != 0;
  }
};

FV_INLINE bool take_indices(int& key_start, int& key_end, int& offset, const AttentionParams& p, u32 batch, int keys) {
  BadIndex bad;
  bad.take_ranges(key_start, key_end, offset, p, batch, keys);
  return !bad.report(p, batch);
}

// A warp that has met a bad page looks for it again, which keeps the report out of the main loop.
FV_INLINE void report_bad_pages(const AttentionParams& p, const Tile& t) {
  const u32 end = (t.first_key + t.keys + p.paging.page_size - 1) / p.paging.page_size;
#pragma unroll 1
  for (u32 entry = t.first_key / p.paging.page_size + threadIdx.x % 32; entry < end; entry += 32) {
    const i64 page = load_page(p.paging, t.batch, entry);
    if (!is_page(p.paging, page)) report_index(p.faults, kBlockTable, t.batch, page);
  }
}

// UNIT_ROWS are the rows that work or idle together: a warpgroup's. If a sequence's units do not fill its tiles, it is
// the first tile that has the idle ones, and so starts at a negative row, since under a causal mask they then cost
// least.
template <int TILE_ROWS, int UNIT_ROWS = TILE_ROWS>
FV_INLINE Tile tile_of(const AttentionParams& p, u32 batch, u32 head_group, u32 place, u32 pack) {
  Tile t = {int(batch), int(head_group), int(place * TILE_ROWS)};
  t.place = place;
  int queries = p.seq_q, key_start = 0, key_end = p.seq_k;
  if (p.packed_tiles) {
    const PackedTile packed = p.packed_tiles[place];
    t.batch = packed.batch;
    t.row = packed.row;
    t.first_q = packed.first_q;
    t.first_k = packed.first_k;
    t.bad = packed.bad;
    t.first_row_tile = packed.first_row_tile;
    queries = packed.queries;
    key_end = packed.keys;
  } else if (PAGED) {
    BadIndex bad;
    bad.take(key_end, p.paging.seq_lens, kSeqLens, t.batch, 0, p.seq_k);
    t.bad = bad.report(p, t.batch);
  }
  t.rows = queries * pack;
  t.row -= (ceil_div(t.rows, TILE_ROWS) * (TILE_ROWS / UNIT_ROWS) - ceil_div(t.rows, UNIT_ROWS)) * UNIT_ROWS;
  t.offset = p.q_offset + (p.bottom_right ? key_end - queries : 0);
  if (!PAGED) t.bad |= !take_indices(key_start, key_end, t.offset, p, t.batch, p.seq_k);

  const int first_position = u32(max(t.row, 0)) / pack + t.offset;
  const int last_position = u32(min(t.row + TILE_ROWS, t.rows) - 1) / pack + t.offset;
  const int first = max(key_start, first_position - p.window_left);
  const int end = min(key_end, last_position + p.window_right + 1);
  if (first < end && !t.bad) {
    t.first_key = align_first_key(first, key_start, KEY_STEP);
    t.keys = end - t.first_key;
  }
  return t;
}

template <int TILE_ROWS, int UNIT_ROWS = TILE_ROWS>
FV_INLINE Tile tile_at(const AttentionParams& p, u32 index, u32 per_head, u32 pack) {
  const TileIndex at = tile_index_at(index, per_head, p.batch_heads, p.tail);
  return tile_of<TILE_ROWS, UNIT_ROWS>(p, at.batch_head / p.head_groups, at.batch_head % p.head_groups,
                                       per_head - 1 - at.rank, pack);
}
