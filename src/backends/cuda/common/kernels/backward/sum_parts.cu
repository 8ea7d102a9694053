// Adds up float32 arrays, always in the same order. With none, it clears the result. A thread does one vector.
//
// Macros:
//   OUTPUT  the result's dtype
#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/common/kernels/vectors.cuh"

extern "C" __global__ void __launch_bounds__(kSumThreads) sum_parts(const __grid_constant__ SumParams p) {
  const u64 vector = u64(blockIdx.x) * kSumThreads + threadIdx.x;
  admit_next_kernel();
  await_earlier_kernel();
  if (vector >= p.vectors) return;
  const u32 per_row = ceil_div(p.columns, VECTOR);
  const u64 row = vector / per_row;
  const Place place = Place::at(row, p.rows, p.heads);
  const int column = int(vector - row * per_row) * VECTOR;

  float sum[VECTOR] = {};
  const auto* part = reinterpret_cast<const int4*>(place.in<kFloat32>(p.parts, column));
#pragma unroll 4
  for (u32 i = 0; i < p.count; ++i, part += p.part_stride / 4) {
    float x[VECTOR];
    unpack_floats(x, part[0]);
    unpack_floats(x + 4, column + 4 < p.columns ? part[1] : int4{});
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) sum[j] += x[j];
  }
  store_vector<OUTPUT>(p.result, place, column, p.columns, sum);
}
