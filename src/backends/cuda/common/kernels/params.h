// What the host passes to the kernels of every family. Both sides compile this file.
#pragma once

#include "problem/constants.h"
#include "variant/constants.h"

#ifdef FUNCTIONS
using int64_t = long long;
#include "variant_params.h"
#endif

#ifdef __CUDACC__
#define FV_BOTH_SIDES __device__ __forceinline__ constexpr
#else
#define FV_BOTH_SIDES constexpr
#endif

namespace foveal::cuda::abi {

using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;

#ifndef __CUDACC__
using namespace constants;
using variant::kMaxDifferentiatedReads, variant::kMaxPresetNumbers;
#endif

// The MASK_LAYOUT macro: a mask's columns have any stride, are contiguous, are contiguous and can be loaded two at a
// time, or are all one element. A padding mask is the last to a pass over keys; to others its rows are all the same,
// which adds kMaskSameRows.
constexpr int kMaskStrided = 0, kMaskContiguous = 1, kMaskPaired = 2, kMaskByRow = 3, kMaskSameRows = 4;

// The bits of the FUNCTIONS macro. The last says that the score function's derivative differs within a block.
constexpr int kScoreFunction = 1, kMaskFunction = 2, kVaryingDerivative = 4;
// The bits of the PRESETS macro. See src/variant/presets.h.
constexpr int kHasPresets = 1, kPresetsHaveSlope = 2, kPresetsArePositional = 4;

// Strides count elements. `data` is null for an absent argument.
struct Array {
  void* data;
  i64 batch_stride, row_stride, head_stride, column_stride;
  int dtype;
  int aligned;  // whether each row is contiguous and starts on 16 bytes
};

struct Indices {
  const void* data;
  i64 stride;
  int wide;  // int64, not int32
};

// See src/backends/gpu_common/kernels/fault_params.h.
struct FaultTarget {
  void* log;
  u32 tag;
};

// The strides of a tensor map's last two axes, as powers of two. See src/backends/cuda/common/tensor_map.h.
constexpr int kMapLowShift = 4, kMapHighShift = 34;

struct Dropout {
  Indices seeds;
  u64 seed;
  u32 threshold;
  float keep_scale;
};

// How a page is loaded: the KEY_ORDER and VALUE_ORDER macros. All but the first move vectors of 16 bytes.
//   kByElement  one element at a time, for any layout
//   kByRow      a key's row is contiguous, as in the flash layout
//   kByGroup    a vector of a key's columns is followed by the next key's, as in vLLM's split key cache
//   kByColumn   a vector holds neighbouring keys of one column, as in vLLM's split value cache
constexpr int kByElement = 0, kByRow = 1, kByGroup = 2, kByColumn = 3;

// These two mirror problem/problem.h. The pages of a cache are the batch rows of its Array.
struct CacheForm {
  i64 group_stride;
  Array scales;
  float scale;
};

struct Paging {
  Indices table, seq_lens;
  i64 table_row_stride;
  u32 pages, page_size;
  CacheForm k, v;
};

// Where a tile's keys start, if `key` is the first that it may see. `step` is a power of two.
FV_BOTH_SIDES int align_first_key(int key, int key_start, int step) { return key_start + ((key - key_start) & -step); }

// A tile of one packed sequence's rows.
struct alignas(16) PackedTile {
  int batch, row, first_q, queries;
  int first_k, keys, bad;
  int first_row_tile;  // see backward/params.h
};

// A tile's block mask over one segment of its blocks, with a bit for each. See block_mask.cu.
struct alignas(16) BlockBits {
  u64 visible;  // The masks do not hide the whole block.
  u64 partial;  // The masks must be applied. A visible block that is not partial is full.
};

constexpr int kSegmentBlocks = 64, kBlockMaskThreads = 256;

// The entries go by batch row, head, tile and segment. One batch row or head may stand for all.
struct BlockMask {
  BlockBits* entries;  // null if every block is to be taken as partial
  u32 batches, heads, segments;
};

// Where a warpgroup of a tile has the mask function's results for one segment. See stored_masks.cuh.
struct alignas(16) StoredEntry {
  u64 hidden;  // the partial blocks that show this warpgroup nothing
  u32 slot;    // of the first partial block, which the others follow; 0 if they are not stored
};

// Slot 0 holds nothing, so that a kernel that goes down through the slots may load one too many.
constexpr u32 kFirstSlot = 1;
constexpr int kStoringThreads = 512;

struct StoredMasks {
  StoredEntry* entries;  // by entry of the block mask, and warpgroup; null if nothing is stored
  u32* slots;
  u32 slots_each;  // for a warpgroup of a tile
};

// The problem and its tiles. Each family adds its own parameters to these.
struct AttentionParams {
#ifdef FUNCTIONS
  FunctionArguments functions;  // see launch_with_functions in common/functions.h
#endif
  Array q, k, v, out, lse, mask, per_head, sinks;
  Indices key_start, key_end, q_offsets;
  Array score_tables;              // from distance 0; see score_tables.cuh
  const PackedTile* packed_tiles;  // null if the batch is dense
  const u32* tile_limit;           // if present, the most tiles that a head has: those listed, or none if not selected
  FaultTarget faults;

  int seq_q, seq_k, dim, dim_v;
  u32 heads_per_kv;
  u32 pack;            // GQA packing: query heads that share a tile. Row r is query r / pack of head r % pack.
  u32 head_groups;     // heads / pack
  u32 batch_heads;     // (batch row, head group) pairs, each with its own tiles. A packed batch is one row.
  u32 tiles_per_head;  // if dense
  u32 tail;            // see tile_index_at

  int q_offset, bottom_right;  // query i sits on key i + q_offset, plus seq_k - seq_q if bottom_right
  int window_left, window_right;
  float scale, preset_numbers[kMaxPresetNumbers];
  float unit, rate;  // see scores.cuh; rate is unit * log2(e)
  int paired_out;    // whether two neighbouring output elements can be stored at once

  float value_shrink;  // a power of two that float32 scales its accumulators by; see lazy_softmax.cuh

  // Training
  Array saved;
  Dropout dropout;

  // Serving
  Paging paging;
};

constexpr int kReadsTables = 1, kFillsTables = 2, kTableThreads = 256;
// The distances past either end that a table has, for the rows and columns that only fill up a tile.
constexpr int kTablePadding = 1024;

struct TableParams {
  AttentionParams view;
  int distances;
  u32 heads;
};

constexpr int kFloat32Segment = 2048;  // keys; see carry.cuh
constexpr int kListingThreads = 256;

// The word after a list's count is a float: the scores of the sequences that have too many queries to be listed.
constexpr int kUnlistedScores = 1;

struct TileList {
  PackedTile* tiles;
  u32* count;
  u32 pack, tile_rows;
  int of_keys;  // the tiles divide the keys, and queries and keys change places in each PackedTile
};

constexpr int kTileLists = 3;
constexpr int kMmaRows = 16;  // the rows of an MMA row tile

struct PackedTileParams {
  Indices cu_seqlens_q, cu_seqlens_k;
  TileList lists[kTileLists];
  FaultTarget faults;
  int batch, seq_q, seq_k;
  int owns_keys;  // a sequence is bad if it shares keys with an earlier one, since it writes their gradients

  // If there is no cu_seqlens_k
  Paging paging;
  int least_queries, most_queries;  // of the sequences to list
  int checks_table, window_left;    // whether to check the table entries of the pages that the queries may see

  const int* marks;  // see Selection in problem/problem.h
  int selected_mark;
};

constexpr int kGatherThreads = 256, kGatherResidents = 5;
constexpr int kGatheredPage = 128;  // the slots of a page of the scratch cache

struct GatherParams {
  Array k, v, to_k, to_v;
  Paging paging;
  Indices cu_seqlens_q;
  FaultTarget faults;
  const int* taken_already;  // if present, for each sequence, whether another kernel has it
  int* gathered;             // for each sequence, whether it was; 2 if it is taken already
  int* table;                // Of the scratch cache. Only the entries for keys that some query may see are written.
  int table_columns, pages;
  int batch, seq_q, seq_k, kv_heads, dim, dim_v;
  int window_left, least_queries;
};

// Rounds float32 to contiguous float16 rows, which zeros pad to a multiple of 8 columns.
struct RoundingJob {
  Array from;
  void* to;
  u64 vectors;  // of 8 columns, in all
  u32 rows, heads, columns;
  int aligned;
};

struct RoundingParams {
  RoundingJob jobs[3];
};

// See rotation.cu.
struct RotationParams {
  Array from, to;
  u32 rows, heads;
  int columns;  // the caller's
};

struct MergePart {
  Array out, lse;
};

constexpr int kMergeParts = 16;

struct MergeParams {
  MergePart parts[kMergeParts];
  MergePart carried;  // the float32 result of earlier launches, if there are more parts than one launch takes
  MergePart result;
  u64 vectors;
  u32 count, rows, heads, vectors_per_row;
};

}  // namespace foveal::cuda::abi
