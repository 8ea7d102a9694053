// Combining a tile's splits without a second launch, where their CTAs make a cluster. Row r falls to the CTA of split
// r % splits, and the others write their partial results into its shared memory.
#pragma once

#include "backends/cuda/decode/kernels/team.cuh"

#if __CUDA_ARCH__ == 900 && !(PAGED && STREAM_K)
#include "backends/cuda/common/kernels/sm90/clusters.cuh"

struct ClusterCombine {
  const SplitKvParams& p;

  FV_INLINE bool is_on() const { return p.splits > 1 && !p.partials; }

  FV_INLINE float* own_place(u32 row, u32 split) const {
    __shared__ __align__(16) float inbox[BLOCK_M + kMostClusterSplits][PARTIAL_FLOATS];
    return inbox[row / p.splits * p.splits + split];
  }
  FV_INLINE float* place(u32 row, u32 split) const { return in_cta(own_place(row, split), row % p.splits); }

  // A CTA must have started before another writes there. All threads call these two, and `finish`.
  FV_INLINE void announce() const {
    if (is_on()) arrive_at_cluster();
  }
  FV_INLINE void await_start() const {
    if (is_on()) await_arrivals();
  }

  // A warp takes a row.
  FV_INLINE void finish(const Split& split) const {
    if (!is_on()) return;
    __syncwarp();
    arrive_at_cluster();
    await_arrivals();
    const int rows = min(split.work.tile.rows - split.work.tile.row, BLOCK_M), column = threadIdx.x % 32 * 4;
#pragma unroll 1
    for (int row = split.number + threadIdx.x / 32 * p.splits; row < rows; row += WARPS * p.splits) {
      const float* first = own_place(row, 0);
      const auto at = [&](u32 number) { return partial_at(first + number * PARTIAL_FLOATS); };
      Combined combined;
      combined.add_batch<kMostClusterSplits>(at, 0, 1, p.splits, p.rate);
      combined.store(p, split.work, split.work.place(p, row), column);
    }
  }
};
#else
struct ClusterCombine {
  const SplitKvParams& p;

  FV_INLINE bool is_on() const { return false; }
  FV_INLINE float* place(u32, u32) const { return nullptr; }
  FV_INLINE void announce() const {}
  FV_INLINE void await_start() const {}
  FV_INLINE void finish(const Split&) const {}
};
#endif
