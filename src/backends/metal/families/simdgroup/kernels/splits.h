// Split-KV: how the threadgroups of one work tile divide its columns.
//
// Each split gets the same number of visible blocks. That number depends on the tile alone, so in a paged call neither
// the batch nor the table's width changes a result. The grid has room for the longest tile that there can be, and the
// threadgroups that a shorter one does not need return at once.
#pragma once

#include "block_map.h"
#include "tiles.h"

struct Splits {
  Range columns;  // of them all
  MapRows map;
  uint count;  // If there are several, each leaves a partial result.
  uint each;   // visible blocks in a split
};

// For threadgroup `index`. Every lane of the SIMD group must come here.
FV_INLINE Splits splits_of(constant AttentionParams& p, const device uint2* map, uint index, WorkTile tile,
                           Range columns, uint lane) {
  const uint all_blocks = divide_up(uint(columns.end - columns.first), BLOCK_ROWS);
  const MapRows rows = rows_of(p, map, index, tile);
  if (p.splits == 1) return Splits{columns, rows, 1, all_blocks};
  const uint blocks = max(kSkipsBlocks ? count_visible(rows, all_blocks, lane) : all_blocks, 1u);
  constant Splitting& rule = p.splitting;
  const uint filling = min(blocks / (rule.shortest / BLOCK_ROWS), rule.aimed);
  const uint each = divide_up(blocks, min(max(filling, divide_up(blocks, rule.longest / BLOCK_ROWS)), p.splits));
  return Splits{columns, rows, divide_up(blocks, each), each};
}

// For a tile of queries.
FV_INLINE uint count_splits(constant AttentionParams& p, const device uint2* map, uint index, WorkTile tile,
                            uint lane) {
  return splits_of(p, map, index, tile, columns_of(p, list_of(p, map, index, tile), tile, kTileRows), lane).count;
}

// The columns of one split. Every lane of the SIMD group must come here.
FV_INLINE Range columns_in(Splits splits, uint split, uint lane) {
  if (splits.count == 1) return splits.columns;
  uint first = split * splits.each, end = first + splits.each;
  if (kSkipsBlocks) {
    const uint all_blocks = divide_up(uint(splits.columns.end - splits.columns.first), BLOCK_ROWS);
    first = find_visible(splits.map, all_blocks, first, lane);
    end = find_visible(splits.map, all_blocks, end, lane);
  }
  return Range{splits.columns.first + int(first * BLOCK_ROWS),
               min(splits.columns.first + int(end * BLOCK_ROWS), splits.columns.end)};
}
