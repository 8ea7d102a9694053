// The combine step of split-KV: merges the partial results of a row, always in the same order.
//
// It is a launch of its own, because combining in whichever split ends last takes just as long. It is bound by the
// latency of its loads, so a warp takes a whole row where one batch of loads covers that. With more partial results,
// several warps divide the row's columns, and the lanes of each divide the partial results in as many *ways*.
//
// Its code runs once, from a cold instruction cache, so each instruction on the usual path costs several nanoseconds.
//
// The softmax that made the partial results is included first, for its WEIGHT_BIAS.
#pragma once

#include "backends/cuda/common/kernels/epilogue.cuh"
#include "backends/cuda/common/kernels/split_kv/row_partials.cuh"
#include "backends/cuda/common/kernels/split_kv/stream_k.cuh"

FV_INLINE float mean_of(float total, float factor) {
#ifdef QUERY  // The values are an integer cache's, and have been restored; see decode/kernels/integer_warp.cuh.
  return saturate<OUTPUT>(total * factor);
#else
  return normalise<OUTPUT>(total, factor);
#endif
}

// What a lane has combined of a row.
struct Combined {
  static constexpr int BATCH = COMBINE_VECTORS == 1 ? 6 : COMBINE_VECTORS == 2 ? 3 : 2;
  float row_max = -infinity(), sum = 0, o[COMBINE_VECTORS][4] = {};

  FV_INLINE void raise(float highest, float rate) {
    const float kept = fast_exp2((row_max - finite_or_zero(highest)) * rate);
    row_max = highest;
    sum *= kept;
#pragma unroll
    for (int i = 0; i < 4 * COMBINE_VECTORS; ++i) o[i / 4][i % 4] *= kept;
  }

  // Adds partial results `first`, `first + ways` and so on, below `count`. Their loads are in flight together.
  template <int N = BATCH, class At>
  FV_INLINE void add_batch(At at, u32 first, u32 ways, u32 count, float rate) {
    float2 ends[N];
    float4 values[N][COMBINE_VECTORS];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool present = first + i * ways < count;
      const Partial partial = at(first + i * ways);
      ends[i] = present ? *reinterpret_cast<const float2*>(partial.statistics) : float2{-infinity(), 0};
#pragma unroll
      for (int j = 0; j < COMBINE_VECTORS; ++j)
        values[i][j] = present ? *reinterpret_cast<const float4*>(partial.vectors[j]) : float4{};
    }
    float highest = row_max;
#pragma unroll
    for (const float2& end : ends) highest = fmaxf(highest, end.x);
    raise(highest, rate);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float factor = fast_exp2((ends[i].x - finite_or_zero(row_max)) * rate);
      sum = fmaf(ends[i].y, factor, sum);
#pragma unroll
      for (int j = 0; j < COMBINE_VECTORS; ++j) {
        o[j][0] = fmaf(values[i][j].x, factor, o[j][0]);
        o[j][1] = fmaf(values[i][j].y, factor, o[j][1]);
        o[j][2] = fmaf(values[i][j].z, factor, o[j][2]);
        o[j][3] = fmaf(values[i][j].w, factor, o[j][3]);
      }
    }
  }

  // Adds what the lane has whose number differs in `bit`.
  FV_INLINE void add_lane(u32 bit, float rate) {
    raise(fmaxf(row_max, __shfl_xor_sync(ALL_LANES, row_max, bit)), rate);
    sum += __shfl_xor_sync(ALL_LANES, sum, bit);
#pragma unroll
    for (int i = 0; i < 4 * COMBINE_VECTORS; ++i) o[i / 4][i % 4] += __shfl_xor_sync(ALL_LANES, o[i / 4][i % 4], bit);
  }

  // False if a result may not be finite.
  FV_INLINE bool store_vectors(char* to, int count, float factor) const {
    OverflowCheck<OUTPUT> check;
#pragma unroll
    for (int j = 0; j < COMBINE_VECTORS; ++j) {
      const float4 four = {o[j][0] * factor, o[j][1] * factor, o[j][2] * factor, o[j][3] * factor};
      if constexpr (OUTPUT == kFloat32) {
        check.add(__float_as_uint(four.x), __float_as_uint(four.y));
        check.add(__float_as_uint(four.z), __float_as_uint(four.w));
        if (128 * j < count) reinterpret_cast<float4*>(to)[32 * j] = four;
      } else {
        const uint2 pairs = {pack<OUTPUT>(four.x, four.y), pack<OUTPUT>(four.z, four.w)};
        check.add(pairs.x, pairs.y);
        if (128 * j < count) reinterpret_cast<uint2*>(to)[32 * j] = pairs;
      }
    }
    return !check.failed();
  }

  // The lane's first column is `column` of the work tile's.
  FV_INLINE void store(const SplitKvParams& p, const WorkTile& work, WorkTile::Place place, int column) const {
    const Tile& t = work.tile;
    const RowEnd end = finish_row<WEIGHT_BIAS>(p, place.head, row_max, sum, t.bad);
    const i64 step = p.out.column_stride * size_of(OUTPUT);
    char* to = address_of<OUTPUT>(p.out, t.batch, t.first_q + place.query, place.head) + (work.column + column) * step;
    const int count = min(DIM_V, p.dim_v - work.column) - column;
    const bool stored = p.out.aligned && p.dim_v % 4 == 0 && store_vectors(to, count, end.factor);
    if (__builtin_expect(!stored, 0)) {
#pragma unroll
      for (int i = 0; i < 4 * COMBINE_VECTORS; ++i) {
        const int at = i / 4 * 128 + i % 4;
        if (at < count) store_float<OUTPUT>(to + at * step, mean_of(o[i / 4][i % 4], end.factor));
      }
    }
    if (work.column + column == 0) store_statistics(p, t.batch, t.first_q + place.query, place.head, end);
  }
};

// The warps of the CTAs along the grid's third axis divide a tile's rows.
FV_INLINE void combine_tile(const SplitKvParams& p, const WorkTile& work, Partials own,
                            const SharedPartials& shared = {}) {
  constexpr int WARPS_IN_CTA = kCombineThreads / 32;
  static_assert(kCombineWays == 4, "the shift");
  const u32 count = own.count + shared.count, lane = threadIdx.x % 32;
  const u32 shift = (count > Combined::BATCH) + (count > 2 * Combined::BATCH), ways = 1 << shift, width = 32 >> shift;
  const int parts = min(work.tile.rows - work.tile.row, BLOCK_M) << shift;
#pragma unroll 1
  for (int part = blockIdx.z * WARPS_IN_CTA + threadIdx.x / 32; part < parts; part += gridDim.z * WARPS_IN_CTA) {
    const int row = part >> shift, column = 4 * ((part & (ways - 1)) * width + (lane & (width - 1)));
    const WorkTile::Place place = work.place(p, row);
    RowPartials partials = {own.at(p, row, 0), own.count, column};
    if (PREFIXES) partials.find_shared(p, shared, place, work.column);
    const auto at = [&](u32 number) { return partials.at(shared, number); };
    Combined combined;
#pragma unroll 1
    for (u32 first = 0; first < count; first += ways * Combined::BATCH)
      combined.add_batch(at, first + (lane >> (5 - shift)), ways, count, p.rate);
#pragma unroll 1
    for (u32 bit = width; bit < 32; bit *= 2) combined.add_lane(bit, p.rate);
    if (lane < width) combined.store(p, work, place, column);
  }
}

#define FV_COMBINE_KERNEL(residents) extern "C" __global__ void __launch_bounds__(kCombineThreads, residents)

#if !PREFIXES
// Grid column x has work tile x.
FV_COMBINE_KERNEL(kCombineResidents / 2) combine_splits(const __grid_constant__ SplitKvParams p) {
  WorkTile work;
  const bool found = work.find(p, blockIdx.x);
  Partials partials = Partials::of_splits(p);
  // A table may have room for far more keys than there are, and the splits past those have nothing.
  if (PAGED && !CHOSEN && found)
    partials.count = ceil_div(max(work.blocks(), 1u), max(Split::blocks_each(p, work), 1u));
  await_earlier_kernel();
  if (found) combine_tile(p, work, partials);
}
#endif

#if PAGED && !PREFIXES && !CHOSEN
// The grid has a column for each line, and a row for each of its teams.
FV_COMBINE_KERNEL(kCombineResidents) combine_stream_k(const __grid_constant__ SplitKvParams p) {
  await_earlier_kernel();
  const SplitTile split_tile = p.split_tiles[blockIdx.y];
  const WorkTile work = {{split_tile.batch, int(blockIdx.x / p.chunks), split_tile.row, split_tile.rows,
                          split_tile.first_q, 0, 0, 0, 0, split_tile.bad != 0},
                         int(blockIdx.x % p.chunks * DIM_V)};
  combine_tile(p, work, Partials::in_line(p, split_tile.first_partial, split_tile.splits));
}
#elif PREFIXES == 1
// Any tile may have a shared prefix, so the grid's rows take all of a line's tiles in turn. Their lists were ready
// before this kernel was admitted.
FV_COMBINE_KERNEL(kCombineResidents / 2) combine_stream_k(const __grid_constant__ SplitKvParams p) {
  const Line line = {p};
#pragma unroll 1
  for (u32 tile = blockIdx.y; tile < line.tiles; tile += gridDim.y) {
    const WorkTile work = line.work_tile(tile);
    const SharedPartials shared(p.prefixes, work.tile);
    await_earlier_kernel();
    const SplitTile split_tile = p.split_tiles[tile];
    if (split_tile.splits > 0)
      combine_tile(p, work, Partials::in_line(p, split_tile.first_partial, split_tile.splits), shared);
  }
  await_earlier_kernel();
}
#endif
