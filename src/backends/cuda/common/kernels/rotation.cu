// The passes before and after attention over an integer cache, whose keys and values are stored rotated. See
// problem/integer_rows.h. A thread takes one group of a head's columns.
//
// Macros:
//   ELEMENT  the dtype of the caller's q and output
#include "backends/cuda/common/kernels/mean.cuh"
#include "backends/cuda/common/kernels/vectors.cuh"
#include "dialect.h"
// This counts on the dialect.
#include "problem/integer_rows.h"

template <int FROM, int TO, class Action>
FV_INLINE void transform_group(const RotationParams& p, int from_columns, int to_columns, Action transform) {
  const u32 groups = count_groups(p.columns);
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= p.groups) return;
  const Place place = Place::at(index / groups, p.rows, p.heads);
  const int first = index % groups * kGroupColumns;
  float x[kGroupColumns];
  auto& vectors = reinterpret_cast<float(&)[kGroupColumns / VECTOR][VECTOR]>(x);
#pragma unroll
  for (int i = 0; i < kGroupColumns / VECTOR; ++i)
    load_vector<FROM>(vectors[i], p.from, place, first + i * VECTOR, from_columns);
  transform(x);
#pragma unroll
  for (int i = 0; i < kGroupColumns / VECTOR; ++i)
    store_vector<TO>(p.to, place, first + i * VECTOR, to_columns, vectors[i]);
}

extern "C" __global__ void rotate_queries(const __grid_constant__ RotationParams p) {
  transform_group<ELEMENT, kBfloat16>(p, p.columns, count_groups(p.columns) * kGroupColumns,
                                      [](float* q) { rotate_query(q); });
}

extern "C" __global__ void restore_output(const __grid_constant__ RotationParams p) {
  transform_group<kBfloat16, ELEMENT>(p, count_groups(p.columns) * kGroupColumns, p.columns,
                                      [](float* y) { restore_values(y, LARGEST_OF<ELEMENT>); });
}
