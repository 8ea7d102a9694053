// What the host passes to the forward kernels that split keys among CTAs. Both sides compile this file.
#pragma once

#include "backends/cuda/common/kernels/chosen/params.h"
#ifdef __CUDACC__
#include "prefix_params.h"
#else
#include "backends/gpu_common/kernels/prefix_params.h"
#endif

namespace foveal::cuda::abi {

#ifndef __CUDACC__
using gpu::abi::PrefixGroup, gpu::abi::PrefixMember, gpu::abi::PrefixSequence, gpu::abi::PrefixTile;
#endif

// Stream-K: a tile whose rows are left to the combine. It has `splits` partial results; 0 if there is no such tile.
struct alignas(16) SplitTile {
  u32 splits;
  u32 first_partial;                   // within its line
  int batch, row, rows, first_q, bad;  // see Tile
};

// The PREFIXES macro of a call that shares prefixes: the kernel takes each sequence's own keys, or the shared tiles.
constexpr int kOwnKeys = 1, kSharedKeys = 2;

// See src/backends/gpu_common/kernels/prefix_params.h.
struct Prefixes {
  const u32* counts;  // the first words of the scratch buffer
  const PrefixTile* tiles;
  const PrefixMember* members;
  const PrefixSequence* sequences;
  const PrefixGroup* groups;
  u32 batch;
  int prefetched_keys;  // of each sequence; see decode/kernels/prefetch.cuh

  // For the combine: these fields of the kernel that takes the shared tiles, and its DIM_V.
  const float* partials;
  u32 line_partials, pack, chunks, columns;
};

struct SplitKvParams : AttentionParams {
  u32 chunks, splits;  // CTAs that divide a tile's value columns, and its keys
  float* partials;     // if a tile's keys may be split, unless a cluster combines them
  BlockMask block_mask;

  // Stream-K; see stream_k.cuh
  SplitTile* split_tiles;  // One for each team of a line, or with shared prefixes for each tile. Null without stream-K.
  u32 line_partials;       // the partial results that a line has room for
  float prefill_cost;      // If not 0, a score of the prefill that runs beside takes as long as so many blocks.
  Prefixes prefixes;

  KeyLists lists;  // with chosen keys
};

constexpr int kCombineThreads = 128, kCombineResidents = 8;
// The most warps that divide a row in the combine.
constexpr int kCombineWays = 4;
constexpr int kMostClusterSplits = 8;  // the largest cluster that every GPU with clusters can run
// A partial result is a row's accumulator, then its row max and its row sum, padded to 16 bytes.
constexpr int kPartialExtra = 4;

}  // namespace foveal::cuda::abi
