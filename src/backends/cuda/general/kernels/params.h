// What the host passes to the general family's 8-bit kernel and mask gradient. Both sides compile this file. The
// family's forward takes SplitKvParams, and its backward PassParams.
#pragma once

#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/common/kernels/eight_bit/params.h"

namespace foveal::cuda::abi {

struct GeneralEightBitParams : AttentionParams {
  BlockMask block_mask;
  Quantized quantized;
};

// The mask's gradient sums a pass over queries along some of its axes: batch rows, heads, tiles and blocks of keys.
constexpr int kMaskAxes = 4;

struct MaskGradientParams {
  PassParams pass;
  u32 sizes[kMaskAxes];
  int summed[kMaskAxes];
  u64 terms;  // in each sum
};

}  // namespace foveal::cuda::abi
