// Which rows and columns of the scores a work tile covers.
#pragma once

#include "backends/metal/common/kernels/prelude.h"
#include "params.h"

struct WorkTile {
  Sequence sequence;
  uint head_group;
  int row, rows;  // its first row, and the sequence's rows from there on; see AttentionParams::pack
};

enum SequencePart : int32_t { kTile, kMapWord };

// Binary search for the sequence that has a tile, or a word of a ragged block map. One that has none starts where the
// next does, so it takes the last match.
FV_INLINE uint find_sequence(const device Sequence* sequences, uint count, SequencePart part, uint number) {
  uint low = 0, high = count;
  while (high - low > 1) {
    const uint middle = low + (high - low) / 2;
    if ((part == kTile ? sequences[middle].first_tile : sequences[middle].first_word) <= number) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// From a tile's place among those of its head to its place in the grid, or back. Under a causal mask the last tile of
// queries and the first of keys have the most work, so they start first.
FV_INLINE uint reorder(constant AttentionParams& p, uint place) {
  return p.transposed != 0 ? place : p.tiles_per_head - 1 - place;
}

// The work tile of threadgroup `index`. Tiles go head after head, so that threadgroups that run together find their
// keys in the GPU's cache. The grid of a packed batch has tiles to spare, which get no rows.
FV_INLINE WorkTile work_tile_at(constant AttentionParams& p, const device Sequence* sequences, uint index,
                                uint tile_rows) {
  const uint list = (p.first_tile + index) / p.tiles_per_head, batch = list / p.head_groups;
  const uint place = reorder(p, (p.first_tile + index) % p.tiles_per_head);
  WorkTile tile;
  if (p.lookup == kUnlisted) {
    tile.sequence =
        Sequence{int(batch), 0, 0, p.whole.queries, 0, p.whole.key_end, p.whole.offset, 0, 0, 0, p.whole.queries, 0, 0};
  } else {
    tile.sequence = sequences[p.lookup == kListedRows ? batch : find_sequence(sequences, p.listed, kTile, place)];
  }
  const uint rows = uint(tile.sequence.queries) * p.pack;
  tile.head_group = list - batch * p.head_groups;
  tile.row = int(min(place - tile.sequence.first_tile, divide_up(rows, tile_rows)) * tile_rows);
  tile.rows = int(rows) - tile.row;
  return tile;
}

struct Row {
  int batch, token;  // in the tensors
  uint head;
  int position;  // the column on which it sits, which centres its window
};

// Rows past the sequence's end repeat its last, so that all their reads are in range.
FV_INLINE Row row_at(constant AttentionParams& p, WorkTile tile, int row) {
  const uint packed = uint(tile.row + min(row, tile.rows - 1)), query = packed / p.pack;
  return Row{tile.sequence.batch, tile.sequence.first_q + int(query), (tile.head_group - query) * p.pack + packed,
             int(query) + tile.sequence.offset};
}

FV_INLINE long offset_of(constant Array& a, Row row) { return offset_of(a, row.batch, row.token, row.head); }

struct Range {
  int first, end;
};

// The columns of `range` from the left edge of one position's window to the right edge of another's.
FV_INLINE Range within(constant AttentionParams& p, Range range, int left_position, int right_position) {
  return Range{max(range.first, left_position - p.window_left), min(range.end, right_position + p.window_right + 1)};
}

// The columns that some row of the tile sees, from where its first block starts.
FV_INLINE Range columns_of(constant AttentionParams& p, WorkTile tile, int tile_rows) {
  const Range seen = within(p, Range{tile.sequence.key_start, tile.sequence.key_end}, row_at(p, tile, 0).position,
                            row_at(p, tile, tile_rows - 1).position);
  return seen.first < seen.end ? Range{seen.first & -p.alignment, seen.end} : Range{0, 0};
}

// Where the keys of a tile of queries start in k or v.
FV_INLINE long first_key_offset(constant AttentionParams& p, constant Array& a, WorkTile tile, Range keys) {
  return offset_of(a, tile.sequence.batch, tile.sequence.first_k + keys.first,
                   tile.head_group * p.pack / p.heads_per_kv);
}
