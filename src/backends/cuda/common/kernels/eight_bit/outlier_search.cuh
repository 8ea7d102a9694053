// A block has one step for its keys and one for its values. A few keys that would set either for all the rest are
// outliers, as are those that are not finite. They are left out of the block, and attention takes them in float32.
#pragma once

#include "backends/cuda/common/kernels/eight_bit/rows.cuh"

// A team works on a block, and each of its warps on 16 keys.
constexpr int TEAM_WARPS = BLOCK_N / 16, TEAM_THREADS = 32 * TEAM_WARPS;

FV_INLINE void sync_team(u32 team) { asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(TEAM_THREADS) : "memory"); }

// Of magnitudes, whose bits have the same order.
FV_INLINE float warp_max_or_nan(float x) { return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(x))); }

struct Outliers {
  u32 bits;  // for the warp's keys
  float largest_other;
};

// It lies in shared memory. The team must meet at another barrier between two searches.
struct OutlierSearch {
  // Each outlier costs attention about as much as a block does.
  static constexpr int MOST = BLOCK_N > 128 ? 4 : 2;

  float of_warp[16], of_key[BLOCK_N];

  // An outlier has more than `gap` times the size of every other key. `own` is the largest that this thread knows of,
  // and `size_of_key(key)`, which the whole warp calls, gives that of one of its keys.
  template <class SizeOfKey>
  FV_INLINE Outliers run(u32 team, u32 warp, float own, SizeOfKey size_of_key, float gap, const BlockSource& source) {
    const u32 lane = threadIdx.x % 32;
    of_warp[warp] = warp_max_or_nan(own);
    sync_team(team);
    const float others = lane < TEAM_WARPS ? of_warp[lane] : 0;
    float largest = warp_max_or_nan(others);
    const bool has_peers = __popc(__ballot_sync(ALL_LANES, others >= largest * (1 / gap))) > MOST;
    if (__builtin_expect(has_peers && is_finite(largest), 1)) return {0, largest};

    const float size = size_of_key(lane % 16);
    of_key[16 * warp + lane % 16] = is_finite(size) ? size : 0;
    sync_team(team);
    float limit = infinity();
    for (int near = 0; near <= min(MOST, source.end - source.first - 1);) {
      largest = near = 0;
#pragma unroll 1
      for (u32 key = lane; key < BLOCK_N; key += 32) largest = fmaxf(largest, of_key[key] < limit ? of_key[key] : 0);
      largest = warp_max_or_nan(largest);
      limit = largest * (1 / gap);
#pragma unroll 1
      for (u32 key = lane; key < BLOCK_N; key += 32) near += __popc(__ballot_sync(ALL_LANES, of_key[key] >= limit));
    }
    return {__ballot_sync(ALL_LANES, !(size <= largest)) & 0xffff, largest};
  }
};
