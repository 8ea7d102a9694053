// dK and dV as float32 sums, to which every tile of queries adds.
//
// Eight neighbouring lanes add to kSumColumns of a key at a time, four sums each, and those are in the order that makes
// each atomic cover whole sectors. From sm_90 on one atomic adds all four.
#pragma once

#include "backends/cuda/chosen/kernels/params.h"
#include "backends/cuda/common/kernels/backward/query_sums.cuh"

// Where a lane's sum j lies, which is of column 16 (lane / 4) + 8 (j / 2) + 2 (lane % 4) + j % 2.
FV_INLINE constexpr int place_of_sum(int lane, int j) { return ADDS_FOUR ? 4 * lane + j : 8 * j + lane; }

// `key` is the tensor's row.
FV_INLINE float* sums_of_key(const AttentionParams& p, const KeySums& sums, u32 batch, u32 key, u32 head) {
  const u64 row = (u64(p.packed_tiles ? 0 : batch) * p.seq_k + key) * sums.heads + head;
  return sums.rows + row * (sums.columns + sums.columns_v);
}

// Two neighbouring rows of an accumulator. Their lanes exchange halves, so that all eight can add to each in turn.
struct SumRows {
  float* starts[2];  // null for a row that has no key

  // The accumulator's row that is number i among those that this lane adds to.
  FV_INLINE static int row_at(int i) { return i / 2 * 8 + threadIdx.x % 32 / 8 * 2 + i % 2; }

  // `x` has kSumColumns from `column` on, and these are its rows r.
  FV_INLINE void add(int column, const float* x, int r) const {
    const bool second = threadIdx.x % 8 >= 4;
    float sums[2][4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float low = x[j / 2 * 4 + 2 * r + j % 2], high = x[8 + j / 2 * 4 + 2 * r + j % 2];
      const float taken = __shfl_xor_sync(ALL_LANES, second ? low : high, 4);
      sums[0][j] = second ? taken : low;
      sums[1][j] = second ? high : taken;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float* to = starts[row] + column + place_of_sum(threadIdx.x % 8, 0);
      const float(&four)[4] = sums[row];
      if constexpr (ADDS_FOUR) {
        asm volatile("{.reg .pred p; setp.ne.b64 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
                     "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "l"(starts[row]));
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          asm volatile(
              "{.reg .pred p; setp.ne.b64 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(to + place_of_sum(0, j)),
              "f"(four[j]), "l"(starts[row]));
        }
      }
    }
  }
};
