// The passes before and after attention over an integer cache, whose keys and values are stored rotated. See
// problem/integer_rows.h. A thread takes one vector of a head's columns.
//
// Macros:
//   ELEMENT  the dtype of the caller's q and output
#include "backends/cuda/common/kernels/mean.cuh"
#include "backends/cuda/common/kernels/rotation.cuh"

// The grid has a column for each token. Threads past a token's last vector have no columns, and only take part in their
// warp's shuffles.
struct Vector {
  Place place;
  int column, columns, padded_columns;

  FV_INLINE static Vector of_thread(const RotationParams& p) {
    const u32 per_head = count_groups(p.columns) * (kGroupColumns / VECTOR);
    const u32 index = blockIdx.y * blockDim.x + threadIdx.x, head = index / per_head;
    const bool present = head < p.heads;
    return {{blockIdx.x / p.rows, blockIdx.x % p.rows, head},
            int(index % per_head * VECTOR),
            present ? p.columns : 0,
            present ? int(per_head * VECTOR) : 0};
  }
};

extern "C" __global__ void rotate_queries(const __grid_constant__ RotationParams p) {
  const Vector own = Vector::of_thread(p);
  float x[VECTOR];
  load_rotated<ELEMENT>(x, p.from, own.place, own.column, own.columns);
  store_vector<kBfloat16>(p.to, own.place, own.column, own.padded_columns, x);
}

extern "C" __global__ void restore_output(const __grid_constant__ RotationParams p) {
  const Vector own = Vector::of_thread(p);
  float y[VECTOR];
  load_vector<kBfloat16>(y, p.from, own.place, own.column, own.padded_columns);
  restore(y);
#pragma unroll
  for (float& value : y) value = saturate<ELEMENT>(value);
  store_vector<ELEMENT>(p.to, own.place, own.column, own.columns, y);
}
