// dK and dV as float32 sums, to which every tile of queries adds.
//
// The columns of each 16 are in the order that lets the four lanes of an accumulator's row add to neighbours. From
// sm_90 on one atomic adds all four sums that a lane has there.
#pragma once

#include "backends/cuda/chosen/kernels/params.h"
#include "backends/cuda/common/kernels/backward/query_sums.cuh"

// Where a lane's sum j lies, which is of column 8 (j / 2) + 2 lane + j % 2.
FV_INLINE constexpr int place_of_sum(int lane, int j) { return ADDS_FOUR ? 4 * lane + j : 4 * j + lane; }

// `key` is the tensor's row.
FV_INLINE float* sums_of_key(const AttentionParams& p, const KeySums& sums, u32 batch, u32 key, u32 head) {
  const u64 row = (u64(p.packed_tiles ? 0 : batch) * p.seq_k + key) * (p.head_groups * p.pack / p.heads_per_kv) + head;
  return sums.rows + row * (sums.columns + sums.columns_v);
}

// Adds row r of an accumulator of 16 columns.
FV_INLINE void add_to_sums(float* sixteen, const float* x, int r, bool when) {
  const float four[4] = {x[2 * r], x[2 * r + 1], x[2 * r + 4], x[2 * r + 5]};
  float* to = sixteen + place_of_sum(threadIdx.x % 4, 0);
  if constexpr (ADDS_FOUR) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
                 "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(int(when)));
  } else {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      asm volatile(
          "{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(to + place_of_sum(0, j)),
          "f"(four[j]), "r"(int(when)));
    }
  }
}
