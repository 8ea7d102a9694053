// A prefix scan and a sum over the threads of a CTA.
#pragma once

#include "backends/cuda/common/kernels/prelude.cuh"

struct Scan {
  int before, through, total;  // without this thread's value, with it, and of all threads
};

// Each includes `carried`. Zero must be the identity of `combine`.
template <int WARPS_IN_CTA, class Combine>
FV_INLINE Scan scan(int value, int carried, Combine combine) {
  __shared__ int totals[WARPS_IN_CTA];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int step = 1; step < 32; step *= 2) {
    const int other = __shfl_up_sync(ALL_LANES, value, step);
    if (lane >= step) value = combine(value, other);
  }
  const int before = __shfl_up_sync(ALL_LANES, value, 1);
  __syncthreads();
  if (lane == 31) totals[warp] = value;
  __syncthreads();
  int earlier = carried;
  for (int w = 0; w < WARPS_IN_CTA; ++w) {
    if (w == warp) earlier = carried;
    carried = combine(carried, totals[w]);
  }
  return {combine(earlier, lane ? before : 0), combine(earlier, value), carried};
}

template <int WARPS_IN_CTA>
FV_INLINE float sum_of_threads(float value) {
  __shared__ float totals[WARPS_IN_CTA];
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  __syncthreads();
  if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0;
  for (const float total : totals) value += total;
  return value;
}
