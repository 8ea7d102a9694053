// What the host passes to the kernels of precision="8bit". Both sides compile this file.
#pragma once

#include "backends/cuda/common/kernels/params.h"

namespace foveal::cuda::abi {

constexpr int kPlacingThreads = 256;
constexpr int kCalibratingThreads = 128;  // for each of q, k and v

// The sizes of a quantised block. See blocks.cuh.
struct BlockShape {
  int dim, dim_v, keys;

  FV_BOTH_SIDES int value_bytes() const { return ((dim_v + 1) * keys + 127) / 128 * 128; }
  FV_BOTH_SIDES int bytes() const { return value_bytes() + keys * dim + 256; }
  FV_BOTH_SIDES int calibration_bytes() const { return 8 * dim + 4 * dim_v; }
  // The shared memory of a team of the quantising kernel
  FV_BOTH_SIDES int team_bytes() const {
    return 2 * keys * (dim > dim_v ? dim : dim_v) + value_bytes() + 4 * (dim + dim_v + keys) + 256;
  }
};

// The keys that any query of a sequence may see.
struct KeyRange {
  int first, end;
  int origin;  // the key that the first block starts with
  int offset;  // Query i sits on key i + offset.

  FV_BOTH_SIDES static KeyRange of(int key_start, int key_end, int queries, int offset, int window_left,
                                   int window_right, int block) {
    const int first = offset - window_left > key_start ? offset - window_left : key_start;
    const int end = queries + offset + window_right < key_end ? queries + offset + window_right : key_end;
    return first < end ? KeyRange{first, end, align_first_key(first, key_start, block), offset} : KeyRange{};
  }
  FV_BOTH_SIDES int blocks(int block) const { return (end - origin + block - 1) / block; }
};

// What 8 bits gain and cost, all in scores of one query head.
struct Tradeoff {
  float score_gain;  // under 1 where a head is padded
  float query_cost, key_cost, call_cost;
  float heads, kv_heads;
  float window_left, window_right;

  // From a few evenly spaced rows
  FV_BOTH_SIDES float visible_scores(float queries, const KeyRange& keys) const {
    constexpr int kRows = 8;
    const auto count = static_cast<float>(keys.end - keys.first);
    float visible = 0, position = static_cast<float>(keys.offset - keys.first) + queries / (2 * kRows);
    for (int row = 0; row < kRows; ++row, position += queries / kRows) {
      const float first = position > window_left ? position - window_left : 0;
      const float end = position + window_right + 1 < count ? position + window_right + 1 : count;
      visible += end > first ? end - first : 0;
    }
    return visible * queries / kRows;
  }
  // Before the call's own cost
  FV_BOTH_SIDES float gain(float queries, const KeyRange& keys, float scores) const {
    const auto count = static_cast<float>(keys.end - keys.first);
    return heads * (scores * score_gain - queries * query_cost) - kv_heads * count * key_cost;
  }
};

// A sequence that takes 8 bits. Its rank is its place among them.
struct Placed {
  int batch, first_block;  // the blocks are those of one KV head
};

// Which sequences take 8 bits, where only the device can tell. See place.cu.
struct Placement {
  struct Totals {
    u32 tile_limits[2];  // in 16 bits and in 8; see AttentionParams::tile_limit
    int sequences, blocks;
  } * totals;  // null if all do, and each has `blocks_each`
  int* marks;  // by batch row; see Selection in problem/problem.h
  int* ranks;  // likewise
  Placed* placed;
  int most_sequences, most_blocks, blocks_each;
};

// A KV head of a sequence. Its keys are counted from the first of its first block.
struct alignas(16) QuantizedHead {
  int first_block, blocks;
  int origin;  // that key's index in the sequence
  u32 ready;   // how many of the blocks have been written
  int first_outlier, last_outlier;
};

// The keys that a block is made from.
struct alignas(16) BlockSource {
  int head;                       // the QuantizedHead
  int batch, kv_head, first_row;  // The block's key 0 is this row of k, or this slot of its table.
  int first, end;                 // those of its keys that are present
  int key;                        // key 0, as its head counts
};

struct Quantized {
  Placement placement;
  QuantizedHead* heads;  // by rank and KV head
  char* calibrations;    // likewise
  BlockSource* sources;
  char* blocks;
  int kv_heads;
};

struct QuantizeParams : AttentionParams {
  Quantized quantized;
  Indices cu_seqlens_q, cu_seqlens_k;
  int batch, few_queries;  // A sequence needs more than those.
  Tradeoff tradeoff;
};

}  // namespace foveal::cuda::abi
