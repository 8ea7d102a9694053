// Reading the block map, in which block_map.metal has marked the blocks that the call's masks hide or leave full.
//
// Macros:
//   BLOCK_MAP  defined if the call has a mask tensor or a mask function, and no chosen keys
#pragma once

#include "key_lists.h"

#ifdef BLOCK_MAP
FV_CONSTANT bool kSkipsBlocks = true;
#else
FV_CONSTANT bool kSkipsBlocks = false;
#endif

// The key lists take the map's place among a kernel's buffers.
#if defined(BLOCK_MAP) || defined(CHOSEN_KEYS)
#define FV_MAP_PARAMS const device uint2 *block_map,
#define FV_MAP block_map
#else
#define FV_MAP_PARAMS
#define FV_MAP nullptr
#endif

// Beside a mask function a bias is added in every block, so that it does not make them all partial.
#ifdef MASK_FUNCTION
FV_CONSTANT bool kHasMaskFunction = true;
#else
FV_CONSTANT bool kHasMaskFunction = false;
#endif

// The map's rows for one work tile: one, or if transposed perhaps one for each query head of its KV head.
struct MapRows {
  const device uint2* words;
  uint count, pitch;
};

// For threadgroup `index`.
FV_INLINE MapRows rows_of(constant AttentionParams& p, const device uint2* words, uint index, WorkTile tile) {
  if (!kSkipsBlocks) return MapRows{words, 0, 0};
  constant BlockMap& map = p.map;
  const uint batch = (p.first_tile + index) / p.tiles_per_head / p.head_groups;
  const uint list = batch % map.batch * map.head_groups + tile.head_group % map.head_groups;
  const uint launched = (p.first_tile + index) % p.tiles_per_head;
  if (map.ragged_words == 0) {
    const uint row = list * p.tiles_per_head + launched - map.first_tile;
    return MapRows{words + row * map.members * map.words, map.members, map.words};
  }
  const uint before = (reorder(p, launched) - tile.sequence.first_tile) * tile.sequence.words;
  return MapRows{words + (list * map.ragged_words + tile.sequence.first_word + before) * map.members, map.members,
                 tile.sequence.words};
}

// A bit for each of 32 blocks that some of the rows see. The tile has so many `blocks` in all.
FV_INLINE uint seen_bits(MapRows rows, uint blocks, uint word) {
  uint seen = 0;
  if (word * kLanes >= blocks) return seen;
  for (uint row = 0; row < rows.count; ++row) seen |= rows.words[row * rows.pitch + word][kSeenBits];
  return seen;
}

// In this and the next, the lanes of a SIMD group take a word each.
FV_INLINE uint count_visible(MapRows rows, uint blocks, uint lane) {
  uint count = 0;
  for (uint word = 0; word * kLanes < blocks; word += kLanes) count += popcount(seen_bits(rows, blocks, word + lane));
  return simd_sum(count);
}

// The visible block that has so many `earlier` ones, or else `blocks`.
FV_INLINE uint find_visible(MapRows rows, uint blocks, uint earlier, uint lane) {
  for (uint word = 0; word * kLanes < blocks; word += kLanes) {
    uint seen = seen_bits(rows, blocks, word + lane);
    const uint before = simd_prefix_exclusive_sum(popcount(seen)), through = before + popcount(seen);
    const uint in_words = simd_broadcast(through, ushort(kLanes - 1));
    if (earlier < in_words) {
      const bool has_it = before <= earlier && earlier < through;
      for (uint i = before; has_it && i < earlier; ++i) seen &= seen - 1;
      return simd_sum(has_it ? (word + lane) * kLanes + ctz(seen) : 0u);
    }
    earlier -= in_words;
  }
  return blocks;
}

// One of the rows. Its blocks count from the tile's first column.
struct TileBlocks {
  const device uint2* words;
  int origin;
};

// For threadgroup `index`. If transposed, `member` is the query head among those of the tile's KV head.
FV_INLINE TileBlocks blocks_of(constant AttentionParams& p, const device uint2* words, uint index, WorkTile tile,
                               int tile_rows, uint member = 0) {
  if (!kSkipsBlocks) return TileBlocks{words, 0};
  const MapRows rows = rows_of(p, words, index, tile);
  return TileBlocks{rows.words + member % rows.count * rows.pitch, columns_of(p, tile, tile_rows).first};
}

// The columns of the hidden blocks that follow one another from `first` on. They may reach past `end`.
FV_INLINE int hidden_columns(TileBlocks blocks, int first, int end, int block_rows) {
  if (!kSkipsBlocks) return 0;
  int column = first;
  while (column < end) {
    const uint block = uint(column - blocks.origin) / uint(block_rows);
    const uint ahead = blocks.words[block / kLanes][kSeenBits] >> block % kLanes;
    column += int(ahead != 0 ? ctz(ahead) : kLanes - block % kLanes) * block_rows;
    if (ahead != 0) break;
  }
  return column - first;
}

FV_INLINE bool is_hidden(TileBlocks blocks, int first, int block_rows) {
  return hidden_columns(blocks, first, first + 1, block_rows) > 0;
}

// Whether the block that starts at column `first` needs the masks.
FV_INLINE bool is_partial(TileBlocks blocks, int first, int block_rows) {
  if (!kSkipsBlocks) return kChoosesKeys;
  const uint block = uint(first - blocks.origin) / uint(block_rows);
  return (blocks.words[block / kLanes][kPartialBits] >> block % kLanes & 1) != 0;
}
