// Masking by position and by choice: the causal rule, the window, the key range and chosen keys. Columns are keys, or
// queries if transposed.
#pragma once

#include "key_lists.h"
#include "tiles.h"

static_assert(!kChoosesKeys || (kTileRows <= kLanes && BLOCK_ROWS <= kLanes), "a word has a bit for each");

// Whether a score depends on which key it is for, beyond being hidden or not.
#if defined(PRESET_FUNCTION) || defined(FUNCTIONS)
FV_CONSTANT bool kUsesColumnNumbers = true;
#else
FV_CONSTANT bool kUsesColumnNumbers = MASK_DTYPE != kAbsent || DROPOUT != 0;
#endif

// Which of its threadgroup's columns a lane's row sees.
struct Visibility {
  int end;           // of the threadgroup's columns
  int row_tile_end;  // of the columns that some row of the MMA row tile sees; the products stop there
  Range full;        // the columns that all rows of the MMA row tile see; a block within them needs no masking
  Range own;         // the columns that this row sees
  // With chosen keys, these take the place of the ranges. They are sets of queries: the row's own and those of its MMA
  // row tile, or, if the row is a key, those that chose it.
  uint own_queries, row_tile_queries;
};

FV_INLINE Visibility visibility_of(constant AttentionParams& p, WorkTile tile, Range columns, ThreadId tid) {
  if (kChoosesKeys) {
    return Visibility{
        columns.end, 0, Range{}, Range{}, 1u << chooser_of(p, tile, tid.row), choosers_in(p, tile, tid.row_tile)};
  }
  const int own = row_at(p, tile, tid.row).position, first_row = 8 * tid.row_tile;
  const int first = row_at(p, tile, first_row).position, last = row_at(p, tile, first_row + 7).position;
  const int row_tile_end = first_row < tile.rows ? max(within(p, columns, first, last).end, 0) : 0;
  return Visibility{columns.end, row_tile_end, within(p, columns, last, first), within(p, columns, own, own), 0u, 0u};
}

// The columns of one block, as a lane's row sees them.
struct Columns {
  Visibility visible;
  int first;
  int multiplied;  // those that the MMA row tile needs; it may lie past the block, or below 0
  // Only with chosen keys:
  uint shown;                    // a bit for each that the row sees
  int numbers[2 * kScorePairs];  // of the key or query of each of the lane's scores; always within the sequence
};

// For a block of neighbouring columns. With chosen keys they are queries, and the threadgroup has no other block.
FV_INLINE Columns columns_at(Visibility visible, int first, ThreadId tid) {
  Columns columns = {visible, first, visible.row_tile_end - first, visible.own_queries, {}};
  if (!kChoosesKeys) return columns;
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) columns.numbers[n] = min(score_column(first, tid, n), visible.end - 1);
  return columns;
}

// For a block of keys. Every lane of the SIMD group must come here.
FV_INLINE Columns columns_at(Visibility visible, BlockKeys keys, ThreadId tid) {
  Columns columns = columns_at(visible, keys.first, tid);
  if (!kChoosesKeys) return columns;
  columns.multiplied = kLanes - int(clz(lanes_where((keys.own.choosers & visible.row_tile_queries) != 0)));
  uint shown = 0;
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const ushort lane = ushort(score_column(0, tid, n));
    if ((simd_shuffle(keys.own.choosers, lane) & visible.own_queries) != 0) shown |= 1u << lane;
    if (kUsesColumnNumbers) columns.numbers[n] = max(simd_shuffle(keys.own.key, lane), 0);
  }
  columns.shown = reduce_row_or(shown);
  return columns;
}

// The key or query of a lane's score n. Without chosen keys, it may lie past the threadgroup's columns.
FV_INLINE int column_at(Columns columns, ThreadId tid, int n) {
  return kChoosesKeys ? columns.numbers[n] : score_column(columns.first, tid, n);
}

FV_INLINE bool is_chosen(Columns columns, ThreadId tid, int n) {
  return (columns.shown >> score_column(0, tid, n) & 1) != 0;
}

// Masking replaces a score and does not add to it, so that a NaN in a masked key goes no further.
FV_INLINE float mask_if(bool masked, float score) { return masked ? as_type<float>(kMinusInfinityBits) : score; }

// A full block is left as it is.
FV_INLINE void mask_partial_block(thread ScoreTile& s, Columns columns, ThreadId tid) {
  const Range full = columns.visible.full, own = columns.visible.own;
  if (!kChoosesKeys && columns.first >= full.first && columns.first + BLOCK_ROWS <= full.end) return;
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const int column = column_at(columns, tid, n);
    const bool hidden = kChoosesKeys ? !is_chosen(columns, tid, n) : column < own.first || column >= own.end;
    s.pairs[n / 2][n % 2] = mask_if(hidden, s.pairs[n / 2][n % 2]);
  }
}

// For P and dS, which a NaN in a query or a key can spoil even where the one did not choose the other.
FV_INLINE void zero_unchosen(thread ScoreTile& tile, Columns columns, ThreadId tid) {
  if (!kChoosesKeys) return;
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    if (!is_chosen(columns, tid, n)) tile.pairs[n / 2][n % 2] = 0.0f;
  }
}
