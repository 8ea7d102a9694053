// The accumulators of a backward pass: carrying them across segments, and the epilogue.
#pragma once

#include "backends/cuda/common/kernels/backward/work_tile.cuh"
#include "backends/cuda/common/kernels/quad_store.cuh"

// The sums of earlier segments. Being volatile keeps them in local memory, out of the main loop's registers.
// Spilled would do that too, but costs a wgmma kernel 3% at heads of 64.
template <int M>
struct Earlier {
  volatile float values[M];

  // Ends a segment. After the last, `sums` has them all.
  FV_INLINE void end_segment(float (&sums)[M], bool resumed, bool goes_on) {
    if (resumed) {
#pragma unroll
      for (int i = 0; i < M; ++i) sums[i] += values[i];
    }
    if (goes_on) {
#pragma unroll
      for (int i = 0; i < M; ++i) {
        values[i] = sums[i];
        sums[i] = 0;
      }
    }
  }
};

// `result` is 0 for dQ or dK, and 1 for dV.
FV_INLINE float result_factor(const AttentionParams& p, const WorkTile& work, int result) {
  return work.bad ? not_a_number() : result == 0 ? p.scale : p.dropout.keep_scale;
}

// For a whole warp. Stores the first `rows` rows and `count` columns of a row tile, times `factor`. `start` is where
// its first element goes in `array`, which has `columns` and takes pairs. With HEADS_APART, they are added to it.
template <int DTYPE, int M>
FV_INLINE void store_sums(const Array& array, int columns, char* start, int rows, int count, const float (&sums)[M],
                          float factor) {
  constexpr int SIZE = size_of(DTYPE);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = threadIdx.x % 32 / 4 + 8 * r, present = row < rows ? count : 0;
    char* to = start + row * array.row_stride * SIZE;
    if (SIZE == 2 && takes_vectors(array, columns)) {
      store_row_in_vectors<DTYPE>(to, sums, r, factor, present);
      continue;
    }
    to += first_column() * SIZE;
#pragma unroll
    for (int i = 2 * r; i < M; i += 4) {
      if (first_column() + column_of(i) >= present) continue;
      if constexpr (HEADS_APART) {
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to + column_of(i) * SIZE), "f"(sums[i] * factor),
                     "f"(sums[i + 1] * factor));
      } else if (DTYPE == kFloat32) {
        *reinterpret_cast<float2*>(to + column_of(i) * SIZE) = {sums[i] * factor, sums[i + 1] * factor};
      } else {
        *reinterpret_cast<u32*>(to + column_of(i) * SIZE) = pack<DTYPE>(sums[i] * factor, sums[i + 1] * factor);
      }
    }
  }
}

// Stores the row tile that starts at own row `row`. Its column 0 is the result's `column`, and it has `count`.
template <int DTYPE, int M>
FV_INLINE void store_row_tile(const PassParams& p, const WorkTile& work, int result, int row, int column, int count,
                              const float (&sums)[M]) {
  const Array& array = p.results[result];
  char* start = address_of<DTYPE>(array, work.batch, work.first_row + row, own_head(p, work)) +
                (work.split * p.split_strides[result] + column) * size_of(DTYPE);
  store_sums<DTYPE>(array, column + count, start, work.stored - row, count, sums, result_factor(p.view, work, result));
}
