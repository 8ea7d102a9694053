// A warp's place in its team, and what it leaves for the team's epilogue.
#pragma once

#include "backends/cuda/common/kernels/lazy_softmax.cuh"
#include "backends/cuda/common/kernels/split_kv/combine.cuh"

// A warp's partial result for each row.
using WarpResults = float[BLOCK_M][PARTIAL_FLOATS];

struct Member {
  int team, warp, lane;

  FV_INLINE static Member of_thread() {
    const u32 in_cta = uniform(threadIdx.x / 32);
    return {TEAMS == 1 ? 0 : int(in_cta / WARPS), int(in_cta % WARPS), int(threadIdx.x % 32)};
  }

  FV_INLINE void await_team() const {
    if (TEAMS == 1) return __syncthreads();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(32 * WARPS) : "memory");
  }

  // Keeps in step with the warps that have the same keys of the CTA's other lines, so that they share them in L1.
  FV_INLINE void await_other_lines() const {
    if (LINES == 1) return __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + TEAMS + team / LINES * WARPS + warp), "n"(32 * LINES) : "memory");
  }
};

// This lane's columns of a partial result, when a whole warp takes the row.
FV_INLINE Partial partial_at(const float* start) {
  Partial partial = {{}, start + DIM_V};
#pragma unroll
  for (int j = 0; j < COMBINE_VECTORS; ++j) partial.vectors[j] = start + min(threadIdx.x % 32 * 4 + 128 * j, DIM_V - 4);
  return partial;
}
