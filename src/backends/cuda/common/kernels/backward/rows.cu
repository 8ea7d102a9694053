// The backward's preprocess and postprocess: each query's statistics before the passes, and dQ and the sinks' gradient
// after them. A CTA has a tile of one head's queries.
//
// Macros:
//   ELEMENT  the dtype
#include "backends/cuda/common/kernels/backward/addends.cuh"
#include "backends/cuda/common/kernels/backward/query_sums.cuh"
#include "backends/cuda/common/kernels/tile.cuh"
#include "backends/cuda/common/kernels/vectors.cuh"

struct QueryTile {
  Tile tile;
  int rows;
  u32 row_tile;  // its first

  // False if the CTA is past the last tile, since the grid for a packed batch can only bound their number.
  FV_INLINE bool find(const RowParams& p) {
    const u32 per_head = tiles_per_head(p.view);
    if (blockIdx.x >= per_head * p.view.batch_heads) return false;
    tile = tile_at<kQueryTile>(p.view, blockIdx.x, per_head, 1);
    rows = min(tile.rows - tile.row, kQueryTile);
    row_tile = tile.head_group * p.row_tiles.per_head + tile.first_row_tile + tile.batch * p.row_tiles.per_batch_row +
               tile.row / kMmaRows;
    return true;
  }
  FV_INLINE int row_tiles() const { return ceil_div(rows, kMmaRows); }
  FV_INLINE Place place(int row) const {
    return {u32(tile.batch), u32(tile.first_q + tile.row + row), u32(tile.head_group)};
  }
};

// The total reaches thread 0, always summed in the same order.
FV_INLINE float sum_over_cta(float x) {
  __shared__ float by_warp[kRowThreads / 32];
  for (int step = 16; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = x;
  __syncthreads();
  float total = 0;
  for (const float part : by_warp) total += part;
  return total;
}

FV_INLINE void copy_row(const RowParams& p, Place place) {
  for (int column = first_vector(); column < p.view.dim_v; column += VECTOR_STEP) {
    float x[VECTOR];
    load_vector<ELEMENT>(x, p.grad_out, place, column, p.view.dim_v);
    store_aligned<ELEMENT>(place.in<ELEMENT>(p.grad_out_copy, column), x);
  }
}

// For query `row` from the start of a row tile. There is no field past ROW_MAX.
FV_INLINE void store_field(const RowParams& p, u32 row_tile, int row, int field, const SavedRow& saved, float dot) {
  if (field > ROW_MAX) return;
  statistics_at(p.row_tiles, row_tile + row / kMmaRows)[field * kMmaRows + place_in_row_tile(row)] =
      saved.field(field, dot);
  if (p.row_tiles.addends && field != ROW_MAX)
    store_addend(p.row_tiles, row_tile, row, field, addend_of(saved, field, dot, p.view.rate));
}

// Writes the tile's statistics, and returns this thread's part of the sink's gradient. Four threads share a query.
FV_INLINE float prepare_tile(const RowParams& p, const QueryTile& t) {
  const int row = threadIdx.x / 4, field = threadIdx.x % 4;
  const Place place = t.place(row);
  SavedRow saved;
  float dot = 0;
  if (row < t.rows) {
    saved = SavedRow::at(p.view.saved, p.grad_lse, place.batch, place.row, place.head);
    if (t.tile.keys > 0) dot = partial_dot<ELEMENT>(p.view.out, p.grad_out, place, p.view.dim_v);
    if (p.grad_out_copy.data) copy_row(p, place);
  }
  dot = quad_sum(dot);
  if (row / kMmaRows < t.row_tiles()) store_field(p, t.row_tile, row, field, saved, dot);

  if (p.row_tiles.sums) {
    const float start = t.tile.bad ? not_a_number() : 0;
    const auto sums = reinterpret_cast<float4*>(patch_at(p.row_tiles, t.row_tile, p.row_tiles.sum_columns, 0));
    for (int i = threadIdx.x; i < t.row_tiles() * kMmaRows * p.row_tiles.sum_columns / 4; i += kRowThreads) {
      sums[i] = {start, start, start, start};
    }
  }
  if (!p.sink_terms || saved.sees_nothing() || field != 0) return 0;
  const float weight = expf(load_per_head(p.view.sinks, 0, place.head) - saved.row_max - saved.log_sum);
  return t.tile.bad ? not_a_number() : weight * saved.field(MINUS_DELTA, dot);
}

extern "C" __global__ void __launch_bounds__(kRowThreads) prepare_rows(const __grid_constant__ RowParams p) {
  admit_next_kernel();
  for (int i = threadIdx.x; blockIdx.x == 0 && i < 4 * kIdleRowTiles * kMmaRows; i += kRowThreads)
    store_field(p, p.row_tiles.idle, i / 4, i % 4, {}, 0);
  QueryTile tile;
  const float term = tile.find(p) ? prepare_tile(p, tile) : 0;
  if (!p.sink_terms) return;
  const float total = sum_over_cta(term);
  if (threadIdx.x == 0) p.sink_terms[blockIdx.x] = total;
}

// A CTA for each head. The heads run fastest among prepare_rows' CTAs.
extern "C" __global__ void __launch_bounds__(kRowThreads) sum_sink_terms(const __grid_constant__ RowParams p) {
  const u32 count = p.view.batch_heads * p.view.tiles_per_head / gridDim.x;
  double sum = 0;
  for (u32 i = threadIdx.x; i < count; i += kRowThreads) sum += p.sink_terms[i * gridDim.x + blockIdx.x];
  const float total = sum_over_cta(float(sum));
  if (threadIdx.x == 0) *float_at(p.grad_sinks, 0, 0, blockIdx.x) = total;
}

// Scales the sums of dQ and rounds them. A thread takes two rows of a patch.
extern "C" __global__ void __launch_bounds__(kRowThreads) finish_rows(const __grid_constant__ RowParams p) {
  QueryTile t;
  const bool found = t.find(p);
  await_earlier_kernel();
  if (!found) return;
  const u32 patches = ceil_div(p.view.dim, VECTOR);
  for (u32 i = threadIdx.x; i < t.row_tiles() * 8 * patches; i += kRowThreads) {
    const int patch = i % patches, row = i / patches % 8, row_tile = i / patches / 8;
    float x[2][VECTOR];
    read_patch(x, patch_at(p.row_tiles, t.row_tile + row_tile, p.row_tiles.sum_columns, patch), row);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (float& value : x[r]) value *= p.view.scale;
      const int own = kMmaRows * row_tile + row + 8 * r;
      if (own < t.rows) store_vector<ELEMENT>(p.grad_q, t.place(own), patch * VECTOR, p.view.dim, x[r]);
    }
  }
}
