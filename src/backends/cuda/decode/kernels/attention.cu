// Attention forward for a tile of few rows, which is bound by reading the keys. For sm_80 and later, in 16-bit.
//
// The warps of a team have the same rows and divide each block of keys. They share no keys, so that none waits for
// another until the epilogue. float_warp.cuh and integer_warp.cuh have a warp's part.
//
// Macros, beside those of scores.cuh, tile.cuh, split_kv/stream_k.cuh and the warp's files:
//   ELEMENT, OUTPUT  dtypes
//   DIM, DIM_V       head sizes, rounded up to multiples of 64
//   SHARED_BYTES     the shared memory that the launch will ask for
#include "backends/cuda/decode/kernels/cluster_combine.cuh"
#include "backends/cuda/decode/kernels/prefetch.cuh"
#ifdef STORED_VALUES
#include "backends/cuda/decode/kernels/integer_warp.cuh"
#else
#include "backends/cuda/decode/kernels/float_warp.cuh"
#endif

static_assert(TEAMS * sizeof(TeamMemory) == SHARED_BYTES, "the plan");
static_assert(MASK == kAbsent && !DROPOUT, "macros");

// One warp combines all the warps' results for a row, and stores it as the output or as a partial result.
FV_INLINE void combine_warps(const SplitKvParams& p, const Split& split, const TeamMemory& memory, int row) {
  const int lane = threadIdx.x % 32, column = 4 * lane;
  Combined combined;
  combined.add_batch<WARPS>([&](int warp) { return partial_at(memory.warps[warp].results[row]); }, 0, 1, WARPS, p.rate);
  const float value_scale = scale_of(p.paging.v, split.work.kv_head(p));
#pragma unroll
  for (auto& vector : combined.o) {
#ifdef QUERY
    restore(vector);  // It is linear, so partial results can be restored before they are combined.
#endif
#pragma unroll
    for (float& value : vector) value *= value_scale;
  }
  if (split.partials.count == 1) return combined.store(p, split.work, split.work.place(p, row), column);
  const ClusterCombine cluster = {p};
  float* to = cluster.is_on() ? cluster.place(row, split.number) : split.partials.at(p, row, split.number);
#pragma unroll
  for (int j = 0; j < COMBINE_VECTORS; ++j) {
    const float(&o)[4] = combined.o[j];
    if (column + 128 * j < DIM_V) *reinterpret_cast<float4*>(to + column + 128 * j) = {o[0], o[1], o[2], o[3]};
  }
  if (lane == 0) *reinterpret_cast<float2*>(to + DIM_V) = {combined.row_max, combined.sum};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS * TEAMS, 1) attention(const __grid_constant__ SplitKvParams p) {
  extern __shared__ __align__(16) char all_memory[];
  if (PREFIXES) prefetch_last_keys(p);
  admit_combine();
  for_each_split(p, [&](const Split& split) {
    const Member member = Member::of_thread();
    TeamMemory& memory = reinterpret_cast<TeamMemory*>(all_memory)[member.team];
    Warp warp = {p, split.work, member, memory};
    const ClusterCombine cluster = {p};
    cluster.announce();
#ifndef STORED_VALUES  // whose stages reach as far
    if (cluster.is_on()) prefetch_next_keys(p, split);
#endif
    warp.reset();
    if (split.first < split.end) warp.mainloop(split.first, split.end);
    __syncwarp();
    warp.write_partial(memory.warps[member.warp].results);
    member.await_team();
    cluster.await_start();
    const Tile& t = split.work.tile;
#pragma unroll 1
    for (int row = member.warp; row < min(t.rows - t.row, BLOCK_M); row += WARPS) combine_warps(p, split, memory, row);
    cluster.finish(split);
    if (PAGED) member.await_team();
  });
}
