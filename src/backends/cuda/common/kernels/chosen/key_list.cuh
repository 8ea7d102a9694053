// Reading a tile's list of chosen keys, which params.h describes. A *position* counts keys along the list.
//
// Macros:
//   UNIT  the keys in a unit, a power of two; absent unless the call has chosen keys
#pragma once

#include "backends/cuda/common/kernels/chosen/params.h"
#include "backends/cuda/common/kernels/tile.cuh"

#ifdef UNIT
#define CHOSEN 1

// Of a thread's part of an accumulator. What is not finite in a product's right operand reaches every row.
template <int N>
FV_INLINE bool is_first_row_finite(const float (&x)[N]) {
  float zero = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (row_of(i) == 0) zero = fmaf(x[i], 0, zero);
  }
  return zero == 0;
}

struct KeyList {
  static constexpr int EVERYONE = -1;
  static constexpr u32 NO_UNIT = 0x7fffffff / UNIT;  // past any tile's keys

  u32* units;
  ListHeader* header;
  int first_query, queries;            // The queries are the list's *members*.
  int length, inner_first, inner_end;  // in positions
  int only;                            // the member whose keys are read, or EVERYONE
  bool has_bad_queries;

  // Where it lies. `head` is the KV head.
  FV_INLINE static KeyList of(const AttentionParams& p, const KeyLists& all, const Tile& t, u32 head, int tile_rows) {
    const u32 first = t.row / p.pack, end = (min(t.row + tile_rows, t.rows) - 1) / p.pack + 1;
    const u32 batch_head = (p.packed_tiles ? 0 : t.batch * all.heads) + min(head, all.heads - 1);
    const u64 room = u64(batch_head) * all.rooms + t.first_q + first + (all.tiles_share_queries ? t.place : 0);
    return {all.words + room * all.words_each, all.headers + batch_head * p.tiles_per_head + t.place, int(first),
            int(end - first)};
  }

  // Once it has been made.
  FV_INLINE KeyList opened() const {
    const uint4 words = *reinterpret_cast<const uint4*>(header);
    KeyList list = *this;
    list.length = words.x * UNIT, list.inner_first = words.y * UNIT, list.inner_end = words.z * UNIT;
    list.has_bad_queries = words.w != 0;
    list.only = EVERYONE;
    return list;
  }

  FV_INLINE u32* word_at(const KeyLists& all, u32 member, u32 word) const {
    return units + u64(all.units_each + word) * queries + member;
  }

  // The membership word that has the unit at `position`.
  FV_INLINE u32 word_of(const KeyLists& all, int member, int position) const {
    const u32 word = u32(position) / (32 * UNIT);
    const int left = length / UNIT - 32 * word;
    if (left <= 0 || member < 0) return 0;
    return queries > 1 ? *word_at(all, member, word) : ~0u >> max(32 - left, 0);
  }

  // NO_UNIT if the list has no such position. Nothing waits for the load until `key_in` is called.
  FV_INLINE u32 unit_at(int position) const { return u32(position) < length ? units[u32(position) / UNIT] : NO_UNIT; }

  // Likewise, but also if the unit is not to be read.
  FV_INLINE u32 unit_to_read(const KeyLists& all, int position) const {
    if (__builtin_expect(only != EVERYONE, 0)) {
      if (position < 0 || (word_of(all, only, position) >> u32(position) / UNIT % 32 & 1) == 0) return NO_UNIT;
    }
    return unit_at(position);
  }

  // Numbered from the tile's first key. It is `t.keys` for one that the tile may not see.
  FV_INLINE static int key_in(const Tile& t, u32 unit, int position) {
    return min(unit * UNIT + u32(position) % UNIT - t.first_key, u32(t.keys));
  }

  FV_INLINE bool is_inner(int position, int count) const {
    return UNIT == 1 || (position >= inner_first && min(position + count, length) <= inner_end);
  }

  FV_INLINE bool is_bad(int query) const {
    return has_bad_queries && (header->bad_queries >> (query - first_query) % 64u & 1) != 0;
  }
};

#else
#define CHOSEN 0
#endif
