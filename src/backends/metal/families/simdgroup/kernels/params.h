// The parameters of this family's kernels. The host and Metal both compile this file.
#pragma once

#include "backends/metal/common/kernels/array.h"
#include "variant/constants.h"

#ifndef __METAL_VERSION__
namespace foveal::metal::simdgroup::abi {
using namespace metal::abi;
using variant::kMaxPresetNumbers;
#endif

// The value of an option's macro that leaves the choice to the parameters.
enum : int32_t { kAtRunTime = 2 };

// One batch row or one packed sequence. Its queries and keys are numbered from 0.
struct Sequence {
  int32_t batch;
  int32_t first_q, first_k;  // the tensor rows of query 0 and key 0
  int32_t queries, key_start, key_end;
  int32_t offset;              // query i sits on key i + offset
  uint32_t first_tile;         // if packed, the number of its first work tile
  uint32_t poison;             // the bits of a float added to every result: 0, or a NaN if an index was bad
  int32_t row_start, row_end;  // the key range if transposed, and otherwise all the queries
  uint32_t first_word, words;  // if packed, where its rows start in a ragged block map, and the length of each
};

struct ListingParams {
  Array first, second, third;     // key_start, key_end and q_offset, or cu_seqlens_q and cu_seqlens_k
  int32_t queries, keys, offset;  // the defaults, where there is no index tensor
  int32_t batch, bottom_right, transposed;
  uint32_t pack, tile_rows;
  uint32_t word_columns, most_columns;  // those of a word of the block map, and of a tile
  int32_t paged;                        // seq_lens takes the place of key_end or cu_seqlens_k
  int32_t least_queries, most_queries;  // of the packed sequences to list
  uint32_t fault_tag;
};

// Where a tile finds its sequence: in AttentionParams::whole, at its batch row's place in a list, or by a search of it.
// A shared tile has the rows of several, which prefix_lists.h finds.
enum Lookup : int32_t { kUnlisted, kListedRows, kListedSequences, kSharedTiles };

struct Dropout {
  Array seeds;
  uint64_t seed;
  uint32_t row_step, column_step, threshold;
  float keep_scale;
};

// How a cache's quads are loaded: an element at a time, or as four columns of a key, or as four keys of a column.
enum LoadOrder : int32_t { kByElement, kByRow, kByColumn };

// CacheForm and Paging mirror the structs of problem/problem.h. A cache's pages are the batch rows of its Array.
struct CacheForm {
  Array scales;
  int64_t group_stride;
  float scale;
};

struct Paging {
  Array table;
  CacheForm k, v;
  int32_t pages;
  uint32_t page_size;
};

// Split-KV; see splits.h.
struct Splitting {
  uint32_t aimed;              // splits of a tile
  uint32_t shortest, longest;  // visible columns in a split, which override the aim; multiples of a block
};

// Where the lists of shared prefixes start, as in PrefixParams.
struct PrefixStarts {
  int32_t links, sequences, members, groups, tiles;
};

// The block map has a row for each work tile, in the order of the grid, and in it a word for every 32 blocks. A word is
// a uint2 of bits: the blocks in which some key is visible, and those in which the masks alter some score.
//
// A packed batch's map may be *ragged*. Its rows then go sequence after sequence, and each is as long as its own
// sequence needs.
enum : int32_t { kSeenBits = 0, kPartialBits = 1, kMapWordBytes = 8 };

struct BlockMap {
  uint32_t batch, head_groups;  // as in the grid, or 1 where the tiles along that axis share their rows
  uint32_t members;             // rows for each tile: 1, or if transposed one for each query head of its KV head
  uint32_t words;               // in a row, unless the map is ragged
  uint32_t ragged_words;        // in a row of each tile of one group of heads, all together; 0 unless the map is ragged
  uint32_t first_tile;          // of those that it holds
};

// The layout of the key lists, which key_lists.h describes. They go by batch row, then by head, and then by tile.
struct KeyLists {
  uint32_t block;       // keys in an entry
  uint32_t pitch;       // words from one list to the next
  uint32_t heads;       // the KV heads, or 1 if they all choose alike
  uint32_t per_head;    // lists
  uint32_t tiles_each;  // neighbouring tiles that share a list, since they have heads of the same query
};

enum : int32_t { kListWordBytes = 8, kSlotsPerEntry = 2, kMostListThreads = 512 };

// If `transposed`, as for dK and dV, a work tile's rows are keys and its columns are queries. The two then change
// places in the sequences, the window, the mask's strides and dropout's steps, so that one body of code serves both.
// The arrays q, k and v stay as they are.
struct AttentionParams {
  Array q, k, v, out, lse, saved, mask, per_head, sinks;
  Dropout dropout;
  Sequence whole;
  int32_t transposed;
  int32_t lookup;
  uint32_t listed;  // the length of the list

  uint32_t heads_per_kv;
  uint32_t pack;            // query heads that share a tile; row r is query r / pack of head r % pack among them
  uint32_t head_groups;     // heads / pack
  uint32_t tiles_per_head;  // of each group of heads; if packed, the most that there can be
  uint32_t first_tile;      // of this launch
  uint32_t splits;          // split-KV: the most threadgroups that share a tile's columns
  uint32_t first_split;     // of this launch
  Splitting splitting;
  int32_t alignment;  // a tile's first block starts on a multiple of this power of two

  int32_t window_left, window_right;
  float scale, preset_numbers[kMaxPresetNumbers];
  Paging paging;
  PrefixStarts prefixes;
  BlockMap map;
  KeyLists lists;
  uint32_t fault_tag;
};

struct ListParams {
  AttentionParams attention;
  Array indices;
  uint32_t count;  // entries that each query has
  uint32_t tile_rows, threads;
  int32_t own_lengths;  // whether an entry must lie within its own sequence's keys, or only within the tensor's
  uint32_t first_list;  // of this launch
};

struct MapParams {
  AttentionParams attention;
  int32_t tile_rows, block_rows;
  int32_t
      bounded_heads;  // the query heads of a tile, or 1 if the functions do not tell them apart; a shared tile's rows
  // A block is visited a line at a time, with the lanes along the line, where the mask tensor's entries lie closest.
  int32_t lines_are_columns;
  int32_t lines_are_equal;  // so the first stands for all
  uint32_t first_word;      // of this launch
};

struct BackwardParams {
  AttentionParams attention;
  Array grad_out, grad_q, grad_k, grad_v;
  Array stats;               // see row_stats.h; the rows lie side by side
  int32_t recomputes_stats;  // see BackwardPlan
  Array grad_mask;           // transposed
  Array key_sums;            // see listed_key_gradients.h
  uint32_t first_key_tile;   // likewise; of this launch
};

// Sizes for a broadcast gradient. Each axis counts either in `owned`, if the gradient has entries along it, or in
// `summed`, and is 1 in the other.
struct Axes {
  uint32_t batch, heads, rows;
};

struct MaskParams {
  BackwardParams backward;    // transposed
  Axes owned, summed;         // their rows are blocks of queries
  uint32_t summed_key_tiles;  // all of them if the gradient is broadcast along the keys, and otherwise 1
  uint32_t first_owner, first_step, end_step;  // of this launch
};

struct PreprocessParams {
  Array stats, copy, out, saved, grad_out, grad_lse;
  uint32_t rows, dim;
};

struct RowSumParams {
  Array result, stats, sinks;
  Axes summed;
  int32_t for_mask;
  uint32_t first_term, end_term;  // of this launch
};

#ifndef __METAL_VERSION__
}  // namespace foveal::metal::simdgroup::abi
#endif
