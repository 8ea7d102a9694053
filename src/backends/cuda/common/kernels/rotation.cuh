// The rotation of an integer cache, for a group of columns that neighbouring lanes divide. problem/integer_rows.h has
// the same for one thread.
//
// A lane has N neighbouring columns, and the lanes of a warp have theirs in order. All of them must take part.
#pragma once

#include "backends/cuda/common/kernels/vectors.cuh"
#include "dialect.h"
// This counts on the dialect.
#include "problem/integer_rows.h"

// Multiplies by H.
template <int N>
FV_INLINE void hadamard_across_lanes(float (&x)[N]) {
#pragma unroll
  for (int step = 1; step < N; step *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i & step) continue;
      const float a = x[i], b = x[i + step];
      x[i] = a + b;
      x[i + step] = a - b;
    }
  }
#pragma unroll
  for (int step = 1; step < kGroupColumns / N; step *= 2) {
    const float sign = threadIdx.x & step ? -1 : 1;
#pragma unroll
    for (float& own : x) own = fmaf(own, sign, __shfl_xor_sync(ALL_LANES, own, step));
  }
}

// Multiplies by 2 D.
template <int N>
FV_INLINE void flip_and_double(float (&x)[N]) {
  const u32 flips = kFlippedColumns >> threadIdx.x * N % kGroupColumns;
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] *= flips >> i & 1 ? -2 : 2;
}

// A vector of the rotated q, from a row that has `columns` of DTYPE. It is zero past the row's last group.
template <int DTYPE>
FV_INLINE void load_rotated(float (&x)[VECTOR], const Array& q, Place place, int column, int columns) {
  load_vector<DTYPE>(x, q, place, column, columns);
  flip_and_double(x);
  hadamard_across_lanes(x);
}

// Turns a weighted sum of stored values into that of ordinary ones. Their mean then needs `saturate`.
template <int N>
FV_INLINE void restore(float (&y)[N]) {
  hadamard_across_lanes(y);
  flip_and_double(y);
}
