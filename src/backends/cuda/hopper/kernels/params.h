// What the host passes to the Hopper family's kernels. Both sides compile this file.
#pragma once

#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/common/kernels/eight_bit/params.h"
#include "backends/cuda/common/kernels/split_kv/params.h"

namespace foveal::cuda::abi {

constexpr int kLentRegisters = 8;  // see attention.cu

// A tile, and the first and last of its segments that show anything.
struct alignas(16) TileEntry {
  u32 place, first_segment, last_segment;
  u32 cost;  // its visible blocks, and one for its start and end
};

// What the forward pass takes beside a block mask. See schedule.cu.
struct Schedule {
  TileEntry *by_place, *by_rank;  // for each batch row and head of the block mask, its tiles; may be null
  u32* tail;                      // takes the place of AttentionParams::tail
  u32 ctas;                       // of the attention kernel
  StoredMasks stored;
};

// The CTAs are persistent, and take their next work tiles from `counter`. It is zero before and after a launch, and
// null if there is a CTA for each work tile.
struct HopperParams : AttentionParams {
  u32* counter;
  BlockMask block_mask;
  Schedule schedule;
  u32 splits;       // CTAs that divide a tile's keys
  float* partials;  // if there are several; see common/kernels/split_kv/work_tile.cuh
};

struct HopperEightBitParams : HopperParams {
  Quantized quantized;
};

struct HopperPassParams : PassParams {
  u32* counter;
  StoredMasks stored;
};

}  // namespace foveal::cuda::abi
