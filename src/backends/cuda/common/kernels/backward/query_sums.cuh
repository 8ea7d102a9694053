// dQ as float32 sums, to which every tile of keys adds.
//
// They are laid out as accumulators are, so that a warp adds to 512 contiguous bytes. A row tile is a series of patches
// of 16 rows and 8 columns, in each of which a lane has four sums. From sm_90 on one atomic adds all four, so they are
// neighbours.
#pragma once

#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/common/kernels/prelude.cuh"

constexpr int PATCH_FLOATS = kMmaRows * 8;
constexpr bool ADDS_FOUR = __CUDA_ARCH__ >= 900;

FV_INLINE float* patch_at(const RowTiles& row_tiles, u32 row_tile, int columns, int patch) {
  return row_tiles.sums + u64(row_tile) * (kMmaRows * columns) + patch * PATCH_FLOATS;
}

// Where this lane's first sum lies in that patch.
FV_INLINE float* own_sums_at(const RowTiles& row_tiles, u32 row_tile, int columns, int patch) {
  // The asm statements keep the compiler from holding the lane's offset in two registers, and from working out each
  // later patch's address anew.
  u32 lane = threadIdx.x % 32;
  asm volatile("" : "+r"(lane));
  float* first = patch_at(row_tiles, row_tile, columns, patch) + lane * (ADDS_FOUR ? 4 : 1);
  asm volatile("" : "+l"(first));
  return first;
}

FV_INLINE void add_to_patch(float* first, const float* four) {
  if constexpr (ADDS_FOUR) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(first), "f"(four[0]), "f"(four[1]), "f"(four[2]),
                 "f"(four[3])
                 : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(first + 32 * i), "f"(four[i]) : "memory");
  }
}

// Rows `row` and `row + 8`.
FV_INLINE void read_patch(float (&rows)[2][8], const float* patch, int row) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float4 x = reinterpret_cast<const float4*>(patch)[ADDS_FOUR ? 4 * row + j : 8 * j + row];
    const float four[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lane = ADDS_FOUR ? j : i, element = ADDS_FOUR ? i : j;
      rows[row_of(element)][2 * lane + element % 2] = four[i];
    }
  }
}
