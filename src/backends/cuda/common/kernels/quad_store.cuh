// Storing a 16-bit row of an accumulator in vectors of 16 bytes.
//
// A lane has two of every eight columns, so plain stores fill half a sector each. Short sequences, which are bound by
// memory, notice that.
#pragma once

#include "backends/cuda/common/kernels/prelude.cuh"

// Afterwards lane t of a quad has word t of each of its lanes.
FV_INLINE void transpose_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 taken = __shfl_xor_sync(ALL_LANES, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? taken : words[low];
      words[low + bit] = upper ? words[low + bit] : taken;
    }
  }
}

// Narrower rows do not repay the shuffles.
FV_INLINE bool takes_vectors(const Array& array, int columns) {
  return array.aligned && columns % 8 == 0 && columns >= 64;
}

// For a whole warp. Stores the first `count` columns of row r, times `factor`; none if the quad has no such row.
template <int DTYPE, int M>
FV_INLINE void store_row_in_vectors(char* to, const float (&x)[M], int r, float factor, int count) {
#pragma unroll
  for (int first = 0; first < M; first += 16) {
    u32 words[4] = {};
#pragma unroll
    for (int j = 0, i = first + 2 * r; j < 4 && i < M; ++j, i += 4)
      words[j] = pack<DTYPE>(x[i] * factor, x[i + 1] * factor);
    transpose_quad(words);
    const int column = 2 * first + threadIdx.x % 4 * 8;
    if (column < min(count, 2 * M))
      *reinterpret_cast<uint4*>(to + 2 * column) = {words[0], words[1], words[2], words[3]};
  }
}
