// Reading the key lists of a call with chosen keys, which key_lists.metal makes.
//
// A work tile's *key list* is the union of its queries' entries. The tile's columns are then not the sequence's keys
// but the list's, entry after entry, so a key that several of its queries chose is loaded once. Each word of a list is
// an entry and its *choosers*: a bit for each query of the tile. A header comes first.
//
// Macros:
//   CHOSEN_KEYS  defined if the call has them
#pragma once

#include "work_tile.h"

#ifdef CHOSEN_KEYS
FV_CONSTANT bool kChoosesKeys = true;
#else
FV_CONSTANT bool kChoosesKeys = false;
#endif

enum ListField : int32_t { kEntry, kChoosers };
enum HeaderField : int32_t { kEntries, kBadQueries };  // the latter have an entry out of range

// Those of a word's bits that lie in the range.
FV_INLINE uint bits_between(int first, int end) {
  first = max(first, 0);
  end = min(end, int(kLanes));
  return first < end ? ~0u >> (kLanes - (end - first)) << first : 0u;
}

// The bit of a row's query among the choosers.
FV_INLINE int chooser_of(constant AttentionParams& p, WorkTile tile, int row) {
  return row_at(p, tile, row).token - row_at(p, tile, 0).token;
}

// The queries that have a row in an MMA row tile.
FV_INLINE uint choosers_in(constant AttentionParams& p, WorkTile tile, int row_tile) {
  if (8 * row_tile >= tile.rows) return 0u;
  return bits_between(chooser_of(p, tile, 8 * row_tile), chooser_of(p, tile, 8 * row_tile + 7) + 1);
}

struct KeyList {
  const device uint2* words;
  int columns;
  uint bad_queries;
  uint block;          // keys in an entry
  int first_position;  // of the tile's queries
  Range keys;          // the sequence's key range
};

// For threadgroup `index`.
FV_INLINE KeyList list_of(constant AttentionParams& p, const device uint2* lists, uint index, WorkTile tile) {
  if (!kChoosesKeys) return KeyList{};
  const uint head = (p.first_tile + index) / p.tiles_per_head / (p.head_groups / p.lists.heads);
  const uint place = reorder(p, (p.first_tile + index) % p.tiles_per_head);
  lists += ulong(head * p.lists.per_head + place / p.lists.tiles_each) * p.lists.pitch;
  const uint2 header = lists[0];
  const uint block = min(p.lists.block, uint(tile.sequence.key_end));
  return KeyList{lists + 1, int(header[kEntries] * block), header[kBadQueries],
                 block,     row_at(p, tile, 0).position,   Range{tile.sequence.key_start, tile.sequence.key_end}};
}

// The columns that stream past a tile of queries.
FV_INLINE Range columns_of(constant AttentionParams& p, KeyList list, WorkTile tile, int tile_rows) {
  return kChoosesKeys ? Range{0, list.columns} : columns_of(p, tile, tile_rows);
}

// The bits of a float to add to a row's results; see Sequence::poison.
FV_INLINE uint poison_of(constant AttentionParams& p, KeyList list, WorkTile tile, int row) {
  return kChoosesKeys && (list.bad_queries >> chooser_of(p, tile, row) & 1) != 0 ? kNanBits : tile.sequence.poison;
}

struct ListedKey {
  int key;        // negative if no query sees it, and then it must not be read
  uint choosers;  // those from which neither the window nor the key range hides it
};

FV_INLINE ListedKey key_at(constant AttentionParams& p, KeyList list, int column, int end) {
  if (!kChoosesKeys || column >= end) return ListedKey{-1, 0u};
  const uint place = uint(column) / list.block;
  const uint2 word = list.words[place];
  const int key = int((word[kEntry] - place) * list.block) + column, ahead = key - list.first_position;
  const uint choosers = word[kChoosers] & bits_between(ahead - p.window_right, ahead + p.window_left + 1);
  return choosers != 0 && key >= list.keys.first && key < list.keys.end ? ListedKey{key, choosers} : ListedKey{-1, 0u};
}

// The keys of one block: those from `first` on, or with chosen keys those that the lanes have, one each.
struct BlockKeys {
  int first, end;  // the block's first column, and the end of the threadgroup's
  ListedKey own;
};

FV_INLINE BlockKeys keys_of_block(constant AttentionParams& p, KeyList list, Range columns, int block_rows, uint lane) {
  return BlockKeys{columns.first, columns.end,
                   key_at(p, list, columns.first + int(lane), min(columns.end, columns.first + block_rows))};
}
