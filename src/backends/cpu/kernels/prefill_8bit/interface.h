// What the 8-bit prefill kernel adds to kernels/interface.h. It too holds only plain data.
#pragma once

#include "backends/cpu/kernels/interface.h"

namespace foveal::cpu {

/// The most keys in a block
constexpr int kMaxByteKeys = 256;
/// The row max may lag behind the scores until a block's P adds up to this.
constexpr float kMaxByteWeight = 0x1p20f;

/// How one KV head of one sequence is prepared for rounding, as padded rows. Any calibration leaves the exact result
/// as it is, and a good one makes the rounding errors small.
struct alignas(64) Calibration {
  float key_centre[kMaxHeadColumns];  ///< Taken from every key. Its product with a query is added back in float32.
  /// Each channel's two factors have a product of 1. They even out the sizes of q and k, and flip some signs.
  float key_factors[kMaxHeadColumns], query_factors[kMaxHeadColumns];
  float value_factors[kMaxHeadColumns];  ///< At most 1. They turn down loud channels, and the output turns them up.
};

struct EightBitKernel {
  /// Its pack_queries does nothing, its pack_block needs KvBlock::calibration, and it has no part in the backward pass.
  AttentionKernel attention;
  /// Takes the place of pack_queries.
  void (*quantize_queries)(const Rows& queries, float scale, const Calibration& calibration, float* packed);
  /// Undoes the value factors in a panel's accumulator. Rounding may take no output beyond `largest`.
  void (*restore_acc)(const Panel& panel, int columns, const Calibration& calibration, float largest);
  /// For the calibration: each token's largest magnitude, or NaN if it is not finite.
  void (*measure_tokens)(const FloatRows& tokens, float* sizes);
  /// A padded row: the sum of each token times its factor, or of the squares of that. A factor of 0 leaves it out.
  void (*sum_tokens)(const FloatRows& tokens, const float* factors, bool squares, float* sums);
};

extern const EightBitKernel kAmx8BitPrefill, kAvx512VnniPrefill, kAvxVnniPrefill, kNeonDotPrefill;

}  // namespace foveal::cpu
