// Stream-K: dividing the keys of a paged batch evenly among CTAs, however uneven its sequences are. The grid does not
// depend on their lengths, so the host never reads them and a CUDA graph can be replayed as they change.
//
// For one group of heads and chunk of columns, the blocks of keys of all tiles are laid end to end in a line. Grid
// column x has such a line, and its teams each take an equal range of it. All lines are divided alike, so neighbours in
// a grid row read the same keys of different heads, which in the flash layout are neighbours in memory.
//
// Macros:
//   WARPS     of a team
//   TEAMS     that a CTA has, each of which works by itself; 1 if absent
//   LINES     that those teams are of, in turn; 1 if absent. Grid column x then has the lines from x * LINES on.
//   STREAM_K  whether the launch is under it. A kernel that has the registers for both kinds may leave this out.
#pragma once

#include "backends/cuda/common/kernels/chosen/splits.cuh"
#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"

#ifndef TEAMS
#define TEAMS 1
#endif
#ifndef LINES
#define LINES 1
#endif
static_assert(LINES == 1 || !PREFIXES, "the plan");

FV_INLINE bool is_under_stream_k(const SplitKvParams& p) {
#ifdef STREAM_K
  return STREAM_K;
#else
  return PREFIXES || p.split_tiles;
#endif
}

// As a kernel starts. That for the own keys admits the next one later, once the lists that both read are ready.
FV_INLINE void admit_combine() {
  if (PREFIXES != kOwnKeys) admit_next_kernel();
}

struct Line {
  const SplitKvParams& p;
  u32 number = blockIdx.x;
  bool has_groups = false;  // of sequences that share a prefix
  const u32 per_head = tiles_per_head(p), tiles = p.batch_heads / p.head_groups * per_head;

  FV_INLINE WorkTile work_tile(u32 tile) const {
    const u32 batch = tile / per_head, place = per_head - 1 - tile % per_head;
    return {tile_of<BLOCK_M>(p, batch, number / p.chunks, place, p.pack), int(number % p.chunks * DIM_V)};
  }

  // A tile's first blocks, which the shared tiles take in its place.
  FV_INLINE u32 shared_blocks(const WorkTile& work) const {
    if (!PREFIXES || !has_groups || work.tile.keys <= 0) return 0;
    return u32(p.prefixes.sequences[work.tile.batch].shared_keys) / BLOCK_N;
  }
};

#if PREFIXES == 2
#include "backends/cuda/common/kernels/split_kv/shared_tiles.cuh"
using StreamK = SharedTiles;
#elif CHOSEN
using StreamK = ListedSplits;
#else
// Goes through a team's range of its line, which is the blocks from `from` up to `to`. The plan keeps a line within 31
// bits.
struct StreamK {
  // In blocks: a gap after each tile stands for the time to start and finish it.
  static constexpr u32 GAP = ceil_div(64, BLOCK_N);
  static constexpr u32 SHORTEST = ceil_div(BLOCK_M > 64 ? 1024 : BLOCK_M > 16 ? 256 : 128, BLOCK_N);

  Line line;
  // A range's length has `shift` bits of fraction. Rounded to whole blocks, it would drift past the ends of equally
  // long sequences, and leave the last teams idle.
  u32 length, shift;
  u32 from, to;
  u32 tile = 0;  // the next,
  u32 start;     // and where it starts

  FV_INLINE u32 room_for(const WorkTile& work) const { return max(work.blocks() - line.shared_blocks(work), 1u); }

  // The launch may overlap that of a kernel which lists the tiles. With shared prefixes, that one has long ended.
  FV_INLINE static Line await_line(const SplitKvParams& p) {
    if (!PREFIXES) await_earlier_kernel();
    return {p, blockIdx.x * LINES + team_in_cta() % LINES};
  }

  // The CTAs of a line that take keys. The others end at once, and leave their SMs to a kernel that runs beside this
  // one: that for the shared tiles, or a prefill. The latter is bound by arithmetic, and about half the SMs are enough
  // to read at the memory's speed.
  FV_INLINE u32 count_ctas(u32 blocks) const {
    const SplitKvParams& p = line.p;
    if (PREFIXES && line.has_groups) return min(gridDim.y, p.prefixes.counts[kPrefixOwnPlaces]);
    if (p.prefill_cost == 0) return gridDim.y;
    constexpr float kLeastShare = 0.44f;
    const float prefill = p.prefill_cost * __uint_as_float(p.tile_limit[kUnlistedScores]);
    return max(__float2uint_rn(gridDim.y * fmaxf(kLeastShare, __fdividef(blocks, blocks + prefill))), 1u);
  }

  // While the groups are being found, the line is divided as if there were none, and then again if there are.
  FV_INLINE explicit StreamK(const SplitKvParams& p) : line(await_line(p)) {
    if (!is_under_stream_k(p)) return;
#pragma unroll 1
    for (;;) {
      find_range();
      if (!PREFIXES || line.has_groups) break;
      await_earlier_kernel();
      admit_next_kernel();
      line.has_groups = __syncthreads_or(p.prefixes.counts[kPrefixTileCount] > 0);
      if (!line.has_groups) break;
      if (blockIdx.y >= p.prefixes.counts[kPrefixOwnPlaces]) {  // The shared tiles are waiting for this SM.
        tile = line.tiles;
        break;
      }
    }
    if (!PREFIXES) record(team(), {});
  }

  // A prefix sum over the tiles' lengths, in which each thread measures a few, finds where the team's range begins.
  FV_INLINE void find_range() {
    tile = start = 0;
    constexpr int ALL_WARPS = TEAMS * WARPS;
    __shared__ u32 throughs[ALL_WARPS][32];
    const u32 lane = threadIdx.x % 32, each = (line.tiles + 32 * ALL_WARPS - 1) / (32 * ALL_WARPS);
    u32 through = 0;
#pragma unroll 1
    for (u32 i = threadIdx.x * each; i < min((threadIdx.x + 1) * each, line.tiles); ++i)
      through += room_for(line.work_tile(i)) + GAP;
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, through, step);
      if (lane >= step) through += earlier;
    }
    throughs[threadIdx.x / 32][lane] = through;
    __syncthreads();

    u32 total = 0;
#pragma unroll
    for (const auto& warp : throughs) total += warp[31];
    const u32 teams = TEAMS / LINES * count_ctas(total);
    shift = min(__clz(total) - 1, 8);
    length = max(((total << shift) + teams - 1) / teams, SHORTEST << shift);
    from = min(team(), teams) * length >> shift;
    to = team() < teams ? (team() + 1) * length >> shift : from;
    u32 passed = 32;
#pragma unroll 1
    for (int warp = 0; warp < ALL_WARPS && passed == 32; ++warp) {
      passed = __popc(__ballot_sync(ALL_LANES, start + throughs[warp][lane] <= from));
      tile += passed * each;
      if (passed > 0) start += throughs[warp][passed - 1];
    }
  }

  FV_INLINE u32 team_with(u32 block) const { return (((block + 1) << shift) - 1) / length; }

  FV_INLINE static u32 team_in_cta() { return TEAMS == 1 ? 0 : threadIdx.x / (32 * WARPS); }
  // Within the line.
  FV_INLINE static u32 team() { return blockIdx.y * (TEAMS / LINES) + team_in_cta() / LINES; }

  FV_INLINE void record(u32 place, SplitTile split_tile) const {
    if (line.number == 0 && threadIdx.x % (32 * WARPS) == 0) line.p.split_tiles[place] = split_tile;
  }

  // Says where the results of a tile go, which `splits` teams from `first_team` on work on. Only the first and the last
  // tile of a range can be split, so each team accounts for two tiles of partial results. A whole tile that has a
  // shared prefix leaves its results in its sequence's slots, which come after those.
  FV_INLINE Partials place_results(const Tile& t, u32 first_team, u32 splits, bool has_prefix) const {
    const SplitKvParams& p = line.p;
    u32 first = 2 * first_team * BLOCK_M;
    if (has_prefix && splits == 1)
      first = 2 * gridDim.y * TEAMS * BLOCK_M + p.prefixes.sequences[t.batch].own_slot * p.pack + t.row;
    const bool combined = has_prefix || splits > 1;
    if (first_team == team() && (PREFIXES || combined)) {
      record(PREFIXES ? tile - 1 : first_team,
             {combined ? splits : 0, first, t.batch, t.row, t.rows, t.first_q, t.bad});
    }
    return Partials::in_line(p, first, splits, has_prefix, line.number);
  }

  // Gives the next split, if there is one. Without stream-K, the CTA has the one that its place in the grid gives.
  FV_INLINE bool next(Split& split) {
    if (!is_under_stream_k(line.p)) return tile++ == 0 && split.find(line.p);
    while (tile < line.tiles && start < to) {
      split.work = line.work_tile(tile);
      const u32 begin = start, end = begin + room_for(split.work);
      start = end + GAP;
      ++tile;
      if (end <= from) continue;
      const u32 first_team = team_with(begin), splits = team_with(end - 1) - first_team + 1;
      const u32 skipped = line.shared_blocks(split.work);
      split.first = skipped + max(from, begin) - begin;
      split.end = min(skipped + to - begin, split.work.blocks());
      split.number = team() - first_team;
      split.partials = place_results(split.work.tile, first_team, splits, skipped > 0);
      return true;
    }
    return false;
  }
};
#endif

// Calls `compute` with each of the CTA's splits. Only with a paged cache or chosen keys may it have several.
template <class Compute>
FV_INLINE void for_each_split(const SplitKvParams& p, Compute compute) {
  Split split;
  if constexpr (PAGED || CHOSEN) {
    for (StreamK stream(p); stream.next(split);) compute(split);
  } else if (split.find(p)) {
    compute(split);
  }
}
