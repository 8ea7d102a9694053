// Chosen keys: the lists that lists.cu makes of the caller's indices. Both sides compile this file.
//
// A tile's list is the sorted union of its queries' keys, in *units*: runs of keys that an entry shows all or none of.
// It is followed by its *membership* bits, which say who chose each unit. For each 32 units there is a word for each
// query of the tile. A tile of one query has none.
#pragma once

#include "backends/cuda/common/kernels/params.h"

namespace foveal::cuda::abi {

constexpr int kMostUnitKeys = 16;  // divides every block of keys

struct alignas(16) ListHeader {
  u32 units;
  u32 inner_first, inner_end;  // No rule of position hides a part of the units from the first up to the end.
  u32 has_bad_queries;
  u64 bad_queries;  // a bit for each that has an index past the keys
  u32 tainted;      // Set by attention; see splits.cuh.
};

// Each query has room for its own units and its share of the bits, and a list lies in that of its tile's queries.
struct KeyLists {
  ListHeader* headers;  // by batch row, head and tile
  u32* words;
  u32 heads;                   // the KV heads, or 1 if they share their lists
  u32 units_each, words_each;  // for a query
  u32 rooms;                   // of a batch row's head
  int tiles_share_queries;     // Then each tile has one room more.
  int repairs;                 // whether this launch is the one for tainted tiles
};

// A decoding step waits for its few lists, so each of those gets more threads.
constexpr int kListThreads = 256, kMostListThreads = 1024;

struct ListParams {
  AttentionParams view;
  KeyLists lists;
  Array indices;
  Indices cu_seqlens_q;
  int batch;
  u32 count, index_block;
  u32 window_words, member_words;  // of shared memory; see lists.cu
};

}  // namespace foveal::cuda::abi
