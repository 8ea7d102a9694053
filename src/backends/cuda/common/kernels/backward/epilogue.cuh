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

// For a whole warp. Stores the row tile that starts at `row`, times `factor`, as far as there are `rows` and `count`
// columns. `start_of(row, column)` is where an element goes. That memory takes pairs, and perhaps `vectors`. With
// HEADS_APART, the sums are added to it.
template <int DTYPE, int M, class Start>
FV_INLINE void store_sums(Start start_of, bool vectors, int row, int rows, int count, const float (&sums)[M],
                          float factor) {
  constexpr int SIZE = size_of(DTYPE);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int own = row + threadIdx.x % 32 / 4 + 8 * r;
    // Other passes write too little to gain, and have no registers to spare.
    if (ALL_KEYS && SIZE == 2 && vectors) {
      store_row_in_vectors<DTYPE>(start_of(own, 0), sums, r, factor, own < rows ? count : 0);
      continue;
    }
    char* to = start_of(own, first_column());
#pragma unroll
    for (int i = 2 * r; i < M; i += 4) {
      if (own >= rows || first_column() + column_of(i) >= count) continue;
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
  const float factor = result_factor(p.view, work, result);
  const auto start_of = [&](int own, int first) {
    return address_of<DTYPE>(p.results[result], work.batch, work.first_row + own, own_head(p, work)) +
           (work.split * p.split_strides[result] + column + first) * size_of(DTYPE);
  };
  store_sums<DTYPE>(start_of, takes_vectors(p.results[result], column + count), row, work.stored, count, sums, factor);
}
