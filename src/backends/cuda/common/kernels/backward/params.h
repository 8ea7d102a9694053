// What the host passes to the backward pass's kernels. Both sides compile this file.
#pragma once

#include "backends/cuda/common/kernels/params.h"

namespace foveal::cuda::abi {

// The backward's scratch for queries comes in MMA row tiles of kMmaRows, numbered head by head, and each sequence
// starts a new one. A row tile's statistics are three fields of kMmaRows floats. See backward/statistics.cuh.
constexpr int kRowTileFloats = 3 * kMmaRows;
// After the last head's row tiles come these, of queries that see nothing, to stand in for those past a sequence's end.
constexpr int kIdleRowTiles = 8;
// Of a row tile. See backward/addends.cuh.
constexpr int kRowTileAddendBytes = 2 * 16 * kMmaRows;

struct RowTiles {
  float* statistics;
  char* addends;  // if the pass over keys takes them
  float* sums;    // of dQ, if the pass over keys adds to it; see backward/query_sums.cuh
  u32 per_head;
  u32 per_batch_row;  // if dense
  u32 idle;           // the first idle row tile
  int sum_columns;
};

constexpr int kQueryTile = 64, kRowThreads = 4 * kQueryTile;

struct RowParams {
  AttentionParams view;  // in tiles of kQueryTile queries
  RowTiles row_tiles;
  Array grad_out, grad_lse, grad_q, grad_sinks;
  Array grad_out_copy;  // optional; aligned
  float* sink_terms;    // if grad_sinks is wanted: one for each tile
};

// What a read of a captured tensor adds its gradient to. CTAs take the copies in turn.
struct GradientCopies {
  float* first;
  u32 stride;  // 0 if there is only the gradient itself
};

constexpr int kGradientCopies = 128;

// A pass holds a tile of one side's rows, its own, and streams the other side's past them.
//
//                       own      streamed   results
//   pass over queries   q, dO    k, v       dQ
//   pass over keys      k, v     q, dO      dK, dV
struct PassParams {
  // The pass over keys sees the problem transposed: the lengths, the window's sides and the mask's strides have changed
  // places, and the heads are the key heads. The key range and the offset keep their meaning.
  AttentionParams view;
  RowTiles row_tiles;
  Array own[2], streamed[2], results[2];
  Array grad_lse, grad_q;  // for a tile that has all the keys
  // Whether the results are float32 scratch, with an even number of columns and a copy for each split
  int partial;
  u32 splits;       // CTAs that divide the streamed rows of a tile
  u32 heads_apart;  // If not 0, the view has query heads, and so many have the same keys and add to the same results.
  i64 split_strides[2];
  BlockMask block_mask;  // by query head, in either pass
  GradientCopies captured[kMaxDifferentiatedReads];
};

constexpr int kSumThreads = 256;

// Adds up `count` float32 arrays, which may be none.
struct SumParams {
  Array parts, result;
  i64 part_stride;
  u64 vectors;
  u32 count, rows, heads, columns;
};

constexpr int kMergeBackwardThreads = 256;

struct MergeBackwardParams {
  MergePart parts[kMergeParts], gradients[kMergeParts], upstream;
  float* totals;  // three for each row
  u64 all_rows;
  u32 count, rows, heads, columns;
  int resumes;  // whether the totals have earlier parts in them
};

}  // namespace foveal::cuda::abi
