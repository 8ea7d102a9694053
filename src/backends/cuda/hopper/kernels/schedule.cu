// Runs between the block mask's builder and the Hopper attention kernel, and has its macros.
//
// The first CTAs each put the tiles of one batch row and head of the block mask in order, longest first, so that
// attention's CTAs finish together. The others store the mask function's results; see stored_masks.cuh.
#include "backends/cuda/common/kernels/stored_masks.cuh"
#include "backends/cuda/common/kernels/tile.cuh"
#include "backends/cuda/hopper/kernels/blocks.cuh"

// Tiles are sorted only into classes, each of half the cost of the one before, and with the mean in the middle of one.
// Within a class they go from the last to the first. So neighbours, which share keys in L2, mostly stay together.
constexpr int CLASSES = 8, MEAN_CLASS = 4;
static_assert(CLASSES <= kStoringThreads / 32, "a warp takes each");

FV_INLINE int class_of(u32 cost, float mean) {
  return min(max(MEAN_CLASS - __float2int_rn(fast_log2(cost * fast_rcp(mean))), 0), CLASSES - 1);
}

FV_INLINE Tile tile_numbered(const HopperParams& p, u32 tile) {
  const u32 batch_head = tile / p.tiles_per_head;
  return tile_of<BLOCK_M, TILE_UNIT>(p, batch_head / p.block_mask.heads, batch_head % p.block_mask.heads,
                                     tile % p.tiles_per_head, 1);
}

FV_INLINE TileEntry measure_tile(const HopperParams& p, u32 tile) {
  const Tile t = tile_numbered(p, tile);
  const BlockBits* entries = p.block_mask.entries + tile * p.block_mask.segments;
  TileEntry entry = {t.place, 0, 0, 1};
#pragma unroll 4
  for (int segment = 0; segment < ceil_div(t.keys, SEGMENT); ++segment) {
    const int blocks = __popcll(entries[segment].visible);
    if (blocks > 0 && entry.cost == 1) entry.first_segment = segment;
    if (blocks > 0) entry.last_segment = segment;
    entry.cost += blocks;
  }
  return entry;
}

FV_INLINE void order_tiles(const HopperParams& p, u32 batch_head) {
  __shared__ float total;
  __shared__ u32 longest, counts[CLASSES];
  const u32 first = batch_head * p.tiles_per_head, tiles = tiles_per_head(p);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (threadIdx.x == 0) total = longest = 0;
  __syncthreads();
  float sum = 0;
  u32 most = 0;
  for (u32 place = threadIdx.x; place < tiles; place += kStoringThreads) {
    const TileEntry entry = p.schedule.by_place[first + place] = measure_tile(p, first + place);
    sum += entry.cost;
    most = max(most, entry.cost);
  }
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, bit);
  most = __reduce_max_sync(ALL_LANES, most);
  if (lane == 0 && most > 0) {
    atomicAdd(&total, sum);
    atomicMax(&longest, most);
  }
  __syncthreads();

  // Goes through the tiles of this warp's class, numbering them from `rank`, and returns the next number.
  const auto rank_own = [&](u32 rank, bool writes) {
#pragma unroll 4
    for (u32 done = 0; warp < CLASSES && done < tiles; done += 32) {
      const TileEntry entry = p.schedule.by_place[first + tiles - 1 - min(done + lane, tiles - 1)];
      const bool own = done + lane < tiles && class_of(entry.cost, total / tiles) == warp;
      const u32 owned = __ballot_sync(ALL_LANES, own);
      if (own && writes) p.schedule.by_rank[first + rank + __popc(owned & ~(~0u << lane))] = entry;
      rank += __popc(owned);
    }
    return rank;
  };
  const u32 count = rank_own(0, false);
  if (warp < CLASSES && lane == 0) counts[warp] = count;
  __syncthreads();
  u32 before = 0;
  for (int i = 0; i < min(warp, CLASSES); ++i) before += counts[i];
  rank_own(before, true);

  // The interleaved heads must keep all CTAs busy for as long as the longest tile takes.
  if (threadIdx.x == 0 && batch_head == p.block_mask.batches * p.block_mask.heads - 1) {
    const u32 heads = u32(ceilf(float(longest) * p.schedule.ctas / fmaxf(total, 1)));
    *p.schedule.tail = min(max(heads, p.tail), p.batch_heads);
  }
}

extern "C" __global__ void __launch_bounds__(kStoringThreads, 2) make_schedule(const __grid_constant__ HopperParams p) {
  admit_next_kernel();
  const u32 batch_heads = p.block_mask.batches * p.block_mask.heads;
  if (!HAS_MASK_FUNCTION || blockIdx.x < batch_heads) {
    await_earlier_kernel();
    if (blockIdx.y == 0) order_tiles(p, blockIdx.x);
    return;
  }
  const u32 tile = (blockIdx.x - batch_heads) / GROUPS, group = (blockIdx.x - batch_heads) % GROUPS;
  if (tile % p.tiles_per_head >= tiles_per_head(p)) return;
  const Tile t = tile_numbered(p, tile);
  await_earlier_kernel();
  store_masks<false, BLOCK_N>(p, p.block_mask, p.schedule.stored, tile, group, GROUPS,
                              {t.batch, t.head_group, t.row + 64 * int(group), t.first_key}, t.keys);
}
