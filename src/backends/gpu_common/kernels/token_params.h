// What the host passes to the kernels that CUDA and Metal share. The host, CUDA and Metal all compile this file.
#pragma once

#include "problem/constants.h"

#ifndef FV_KERNEL
#include <cstdint>

namespace foveal::gpu::abi {
using namespace constants;
#endif

enum : int32_t { kSimdLanes = 32, kGroupThreads = 128, kTokenAxes = 6, kStreams = 3, kHeadsAtOnce = 4 };
// The values of the ROTATION macro: whether a pair's elements lie half the rotary columns apart, or side by side.
enum : int32_t { kNoRotation, kRotatesHalves, kRotatesInterleaved };

// How an array lies in its buffer, in bytes. A table's rows are its heads, and a 1-D array has only columns.
struct View {
  int64_t origin;  // of the element whose indices are all zero
  int64_t token_strides[kTokenAxes], head_stride, column_stride;
  int32_t dtype;
  int32_t vectorized;  // whether WIDTH neighbouring columns can be moved as one
};

// The heads of q, k or v; see HeadStream. A cache's two token axes are its pages and the slots in one.
struct Stream {
  View from, to, weight, scales, upstream;
  int64_t group_stride;
  int32_t group;  // the columns of a cache that lie column_stride apart, before the next group starts
  int32_t heads, dim;
  int32_t span;  // see TokenProblem::span
  int32_t rotates, cached;
  uint32_t first_task;
  float scale;
  int32_t scale_argument;  // kKScale or kVScale
  float inverse_dim;       // 1 / dim
};

// A task is up to `heads_per_task` heads of one stream. A SIMD group does one task of several tokens, with 2^lane_shift
// lanes for each token.
struct TokenParams {
  Stream streams[kStreams];
  View cos, sin, positions, slots;
  uint32_t sizes[kTokenAxes];
  int32_t axes;
  uint32_t tokens, tasks;
  uint32_t grid_tokens;  // the tokens that the grid has lanes for; the backward pass strides over the rest
  int32_t heads_per_task, lane_shift;
  int32_t rounds;  // over a head, if it has more units than lanes
  int32_t pairs, table_rows, transposed;
  uint32_t slot_count, slot_limit, page;
  float eps, weight_offset;
  uint32_t fault_tag;
};

// For sum_columns, which adds up each run of `each` rows of a float32 matrix, from row `first` on.
struct ColumnSumParams {
  View result;
  uint32_t first, rows, each, columns;
};

enum : int32_t { kBlockAxes = 7, kListedPairs = 192, kVectorsAtOnce = 4, kMetalCaches = 28, kCudaCaches = 256 };

struct BlockSide {
  int64_t origin, block_stride, strides[kBlockAxes];
  int64_t blocks;
};

// See BlockLayout. Sizes count vectors of WIDTH bytes.
struct BlockParams {
  BlockSide from, to;
  View mapping;  // its pairs are its heads; if it is absent, they are listed here
  uint32_t listed[kListedPairs][2];
  uint32_t sizes[kBlockAxes];
  int32_t axes;
  uint32_t run, vectors, groups_per_block, pairs;
  uint32_t to_next;  // 1 if a cache's blocks go to the one after it, and 0 if to itself
  uint32_t fault_tag;
};

// Looks for blocks that a mapping on the device writes twice, or both reads and writes.
struct ClashParams {
  View mapping;
  int64_t blocks;  // of the destination
  uint32_t pairs;
  int32_t within_one;  // whether the sources are blocks of the same cache
  uint32_t fault_tag;
};

// See BlockStatesProblem. A row of blocks is a View's head, and its two token axes are the batch and the heads.
struct ListParams {
  View counts, indices;
  int64_t width;
};

struct StateParams {
  ListParams lists[2];
  uint32_t heads, rows;
  int64_t columns;
  int32_t words;  // in a state
  uint32_t fault_tag;
};

#ifndef FV_KERNEL
}  // namespace foveal::gpu::abi
#endif
