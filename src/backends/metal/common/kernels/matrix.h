// 8x8 matrices, each spread over a SIMD group. A lane holds two neighbouring elements of one row.
//
// Apple leaves the layout unspecified; lane_layout.metal checks this one. Between products a matrix is kept as a plain
// pair of numbers, which the compiler holds in registers more readily than it does a simdgroup_matrix.
#pragma once

#include "prelude.h"

// With the lane's bits written b4 b3 b2 b1 b0, its row is b4 b2 b1 and its place in the row is b3 b0.
FV_INLINE int matrix_row(uint lane) { return int((lane >> 2 & 4) | (lane >> 1 & 3)); }
FV_INLINE int matrix_pair(uint lane) { return int((lane >> 2 & 2) | (lane & 1)); }
FV_INLINE ushort first_lane_of(int row) { return ushort((row & 4) << 2 | (row & 3) << 1); }

// Over the four lanes that hold a row.
FV_INLINE float reduce_row_max(float x) {
  x = fmax(x, simd_shuffle_xor(x, ushort(1)));
  return fmax(x, simd_shuffle_xor(x, ushort(8)));
}

FV_INLINE float reduce_row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

FV_INLINE uint reduce_row_or(uint x) {
  x |= simd_shuffle_xor(x, ushort(1));
  return x | simd_shuffle_xor(x, ushort(8));
}

// Over the eight lanes that hold a column.
FV_INLINE float reduce_column_sum(float x) {
  x += simd_shuffle_xor(x, ushort(2));
  x += simd_shuffle_xor(x, ushort(4));
  return x + simd_shuffle_xor(x, ushort(16));
}

// This lane's part of a * b + c, given its parts of each. Products and sums are float32.
template <typename Left, typename Right>
FV_INLINE float2 multiply_add(Left a0, Left a1, Right b0, Right b1, float2 c) {
  simdgroup_matrix<Left, 8, 8> left;
  simdgroup_matrix<Right, 8, 8> right;
  simdgroup_matrix<float, 8, 8> sum;
  left.thread_elements()[0] = a0;
  left.thread_elements()[1] = a1;
  right.thread_elements()[0] = b0;
  right.thread_elements()[1] = b1;
  sum.thread_elements()[0] = c[0];
  sum.thread_elements()[1] = c[1];
  simdgroup_multiply_accumulate(sum, left, right, sum);
  return float2(sum.thread_elements()[0], sum.thread_elements()[1]);
}
