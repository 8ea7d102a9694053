// The backward pass over chosen keys, for sm_80 and later, and for every dtype, head size and stride.
//
// Keys that are neighbours are chosen by unrelated queries, so there is no pass over keys. A CTA holds a tile of
// queries by the heads of a group, as the forward pass does, and goes through its list. Each step has three parts:
//
//   1. The warps divide the scores, and leave P and dS in shared memory.
//   2. They divide the rows and columns of dQ, and add dS K to it in their registers.
//   3. They divide the columns of dS^T Q and P^T dO, and add those to the sums of dK and dV atomically. Meanwhile the
//      next keys are copied.
//
// On wgmma it is bound by the rate at which L2 adds. That is shared by all SMs, so one need not add all the time.
//
// Macros, beside those of scores.cuh, dropout.cuh, chosen/block.cuh, operands.cuh and turns.cuh:
//   MASK_GRADIENT  whether it is wanted
//   PAIRED_DQ      whether two neighbouring elements of dQ can be stored at once
#include "backends/cuda/chosen/kernels/key_sums.cuh"
#include "backends/cuda/chosen/kernels/turns.cuh"
#include "backends/cuda/common/kernels/backward/epilogue.cuh"
#include "backends/cuda/common/kernels/backward/recompute.cuh"
#include "backends/cuda/common/kernels/chosen/block.cuh"
#if WGMMA
#include "backends/cuda/chosen/kernels/wgmma_products.cuh"
#else
#include "backends/cuda/chosen/kernels/mma_products.cuh"
#endif

struct Warp {
  const ScatterParams& params;
  const Tile t;
  const Products products;
  const AttentionParams& p = params.pass.view;
  const u32 kv_head = t.head_group * p.pack / p.heads_per_kv;
  const KeyList list = KeyList::of(p, params.lists, t, kv_head, OWN_ROWS).opened();
  const int lane = threadIdx.x % 32;

  Recompute recompute;
  OwnStatistics statistics;
  int members[2];
  u32 next_units[ceil_div(STEP_KEYS, ROWS_AT_ONCE)];  // of the keys that this thread copies next
  Accumulator<DQ_COLUMNS> dq[DQ_ROW_TILES] = {};

  struct Row {
    int query, head;
    bool present;
  };
  FV_INLINE Row row_at(int row) const {
    const u32 packed = t.row + row;
    return {int(packed / p.pack), int(t.head_group * p.pack + packed % p.pack), int(packed) < t.rows};
  }

  template <class Own>
  FV_INLINE void copy_own(int side, int columns) const {
    const Array& array = params.pass.own[side];
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < OWN_ROWS; row += ROWS_AT_ONCE) {
      const Row own = row_at(row);
      const char* from = own.present ? address_of<ELEMENT>(array, t.batch, t.first_q + own.query, own.head) : nullptr;
      if (OWN_IN_SHARED) products.tile<Own>().copy_row(true, row, from, array, columns);
      if (!OWN_IN_SHARED && threadIdx.x % 8 == 0) products.own_starts(side)[row] = from;
    }
  }

  FV_INLINE void read_list(int position) {
#pragma unroll
    for (int i = 0; i * ROWS_AT_ONCE < STEP_KEYS; ++i)
      next_units[i] = list.unit_at(position + i * ROWS_AT_ONCE + threadIdx.x / 8);
  }

  FV_INLINE void copy_keys() const {
#pragma unroll
    for (int i = 0; i * ROWS_AT_ONCE < STEP_KEYS; ++i) {
      const int row = i * ROWS_AT_ONCE + threadIdx.x / 8, key = KeyList::key_in(t, next_units[i], row);
      const auto start = [&](const Array& array) {
        return key < t.keys ? address_of<ELEMENT>(array, t.batch, t.first_k + t.first_key + key, kv_head) : nullptr;
      };
      const bool exists = STEP_KEYS % ROWS_AT_ONCE == 0 || row < STEP_KEYS;
      products.tile<KTile>().copy_row(exists, row, start(p.k), p.k, p.dim);
      if (!VALUES_IN_KEYS) products.tile<VTile>().copy_row(exists, row, start(p.v), p.v, p.dim_v);
    }
  }

  FV_INLINE void start_rows() {
    const RowTiles& all = params.pass.row_tiles;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Row own = row_at(products.score_row + lane / 4 + 8 * r);
      members[r] = own.present ? own.query - list.first_query : -1;
      recompute.rows[r] =
          ScoreRow::at(p, t.batch, own.head, own.query, own.query + t.offset - t.first_key, t.first_key);
      recompute.dropout.start(p, r, t.batch, own.head, own.query, t.first_key);
      const u32 row_tile =
          own.head * all.per_head + t.first_row_tile + t.batch * all.per_batch_row + own.query / kMmaRows;
      const float* from = statistics_at(all, own.present ? row_tile : all.idle) + place_in_row_tile(own.query);
#pragma unroll
      for (int field = 0; field < 3; ++field) statistics.fields[field].values[r] = from[field * kMmaRows];
    }
    recompute.spare = 16;  // The rows that are not there have weights of 0.
  }

  template <class Weights>
  FV_INLINE void store_weights(const float (&x)[SCORES]) const {
#pragma unroll
    for (int i = 0; i < SCORES; i += 4 / ELEMENT_SIZE) {
      const int chunk = (products.score_key + column_of(i) / 8 * 8) / PER_CHUNK;
      const u32 to = products.tile<Weights>().chunk_at(products.score_row + lane / 4, chunk) +
                     8 * row_of(i) * (WGMMA ? 128 : Weights::ROW_BYTES) + (first_column() + i % 2) * ELEMENT_SIZE;
      store_word(to, ELEMENT == kFloat32 ? __float_as_uint(x[i]) : pack<ELEMENT>(x[i], x[i | 1]));
    }
  }

  FV_INLINE void add_to_mask_gradient(const ListedBlock<SCORES>& block, int i, float gradient) const {
    const ScoreRow& row = recompute.rows[row_of(i)];
    const Array& array = params.grad_mask;
    atomicAdd(float_at(array, t.batch, row.index, row.head) + (t.first_key + block.key_of(i)) * array.column_stride,
              recompute.derivative.through_function(gradient, i));
  }

  // The first part of a step. Returns whether a key may not be finite.
  FV_INLINE bool find_weights(int position) {
    ListedBlock<SCORES> block;
    block.fetch(params.lists, list, members, position + products.score_key);
    float s[SCORES], dp[SCORES];
    products.find_scores(s, dp);
    const bool suspect = !is_first_row_finite(s);
    block.score(s, p, list, t, recompute.rows, &recompute.derivative);
    bool hidden[SCORES];
#pragma unroll
    for (int i = 0; i < SCORES; ++i) hidden[i] = s[i] == -infinity() || members[row_of(i)] < 0;
    recompute.exponentiate(s, p, block, statistics.get(SHIFT), ELEMENT == kFloat32 || statistics.has_row_max(),
                           statistics);
#pragma unroll
    for (int i = 0; i < SCORES; ++i) s[i] = hidden[i] ? 0 : s[i];
    const ByRow minus_delta = statistics.get(MINUS_DELTA);
    recompute.add_captured_gradients(params.pass, block, s, dp, minus_delta);
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      if (MASK_GRADIENT && s[i] != 0) add_to_mask_gradient(block, i, score_gradient(p, s[i], dp[i], minus_delta[i]));
      dp[i] = hidden[i] ? 0 : product_gradient(p, recompute.times_derivative(s[i], i), dp[i], minus_delta[i]);
      s[i] = kept(s[i]);
    }
    store_weights<PTile>(s);
    store_weights<DSTile>(dp);
    return suspect;
  }

  // A dS of 0 would not keep a NaN or an infinity in a key from the dQ of the queries that did not choose it.
  FV_INLINE void clear_what_is_not_finite() const {
#pragma unroll 1
    for (int at = KTile::START + threadIdx.x * ELEMENT_SIZE; at < KTile::END; at += THREADS * ELEMENT_SIZE) {
      char* element = products.memory + at;
      const u32 bits = ELEMENT == kFloat32 ? *reinterpret_cast<u32*>(element) : *reinterpret_cast<u16*>(element);
      if (!(fabsf(widen<ELEMENT>(bits)) < infinity())) store_float<ELEMENT>(element, 0);
    }
    Products::publish();
    __syncthreads();
  }

  // The third part of a step. `units` are those of the keys that this lane adds to; see SumRows.
  FV_INLINE void scatter(const u32 (&units)[4 * PATCH_ROW_TILES]) const {
    SumRows rows[2 * PATCH_ROW_TILES];
#pragma unroll
    for (int i = 0; i < 4 * PATCH_ROW_TILES; ++i) {
      const int key = KeyList::key_in(t, units[i], products.patch_key + SumRows::row_at(i));
      rows[i / 2].starts[i % 2] =
          key < t.keys ? sums_of_key(p, params.sums, t.batch, t.first_k + t.first_key + key, kv_head) : nullptr;
    }
    products.for_each_patch([&](const Accumulator<PATCH_COLUMNS>(&patch)[PATCH_ROW_TILES], int column) {
#pragma unroll
      for (int i = 0; i < 2 * PATCH_ROW_TILES; ++i) {
#pragma unroll
        for (int n = 0; n < PATCH_COLUMNS; n += kSumColumns) rows[i].add(column + n, patch[i / 2] + n / 2, i % 2);
      }
    });
  }

  FV_INLINE void mainloop(const Turns& turns) {
    read_list(0);
    copy_own<QTile>(0, p.dim);
    copy_own<DOTile>(1, p.dim_v);
    copy_keys();
    start_rows();
    Earlier<DQ_COLUMNS / 2> earlier[DQ_ROW_TILES];
    for (int position = 0;;) {
      const bool resumed = position > 0;
      const int stop = min(position + SEGMENT_KEYS, list.length);
#pragma unroll 1
      for (; position < stop; position += STEP_KEYS) {
        read_list(position + STEP_KEYS);
        await_own_copies();
        Products::publish();
        __syncthreads();
        if (position > 0) turns.pass(list, position);
        const bool suspect = (SCORING_WARPS == WARPS || products.warp < SCORING_WARPS) && find_weights(position);
        u32 units[4 * PATCH_ROW_TILES];
#pragma unroll
        for (int i = 0; i < 4 * PATCH_ROW_TILES; ++i)
          units[i] = list.unit_at(position + products.patch_key + SumRows::row_at(i));
        Products::publish();
        if (__syncthreads_or(suspect)) clear_what_is_not_finite();
        products.add_dq(dq);
        turns.await(list, position + STEP_KEYS);
        __syncthreads();
        if (position + STEP_KEYS < list.length) copy_keys();
        scatter(units);
        if (IN_TURNS) __threadfence();
      }
#pragma unroll
      for (int m = 0; m < DQ_ROW_TILES; ++m) earlier[m].end_segment(dq[m], resumed, position < list.length);
      if (position >= list.length) return;
    }
  }

  FV_INLINE void store_dq() const {
    const Array& array = params.pass.results[0];
#pragma unroll
    for (int j = 0; j < 2 * DQ_ROW_TILES; ++j) {
      const Row own = row_at(products.dq_row + 8 * j + lane / 4);
      if (!own.present) continue;
      const float factor = t.bad || list.is_bad(own.query) ? not_a_number() : p.scale;
      char* row = address_of<ELEMENT>(array, t.batch, t.first_q + own.query, own.head);
#pragma unroll
      for (int i = j % 2 * 2; i < DQ_COLUMNS / 2; i += 4) {
        const int column = products.dq_column + first_column() + column_of(i);
        const float low = dq[j / 2][i] * factor, high = dq[j / 2][i + 1] * factor;
        if (ELEMENT != kFloat32 && PAIRED_DQ) {
          if (column < p.dim) *reinterpret_cast<u32*>(row + 2 * column) = pack<ELEMENT>(low, high);
        } else {
          const i64 step = array.column_stride * ELEMENT_SIZE;
          if (column < p.dim) store_float<ELEMENT>(row + column * step, low);
          if (column + 1 < p.dim) store_float<ELEMENT>(row + (column + 1) * step, high);
        }
      }
    }
  }
};

// The tiles go head by head, so that those which run together share their sums in L2. In turns, though, the heads run
// fastest, since only tiles of different heads or sequences are free of each other.
extern "C" __global__ void __launch_bounds__(THREADS, 1) backward_pass(const __grid_constant__ ScatterParams params) {
  extern __shared__ __align__(1024) char memory[];
  const AttentionParams& p = params.pass.view;
  const u32 index = Turns::take_tile(params);
  const u32 batch_head = IN_TURNS ? index % p.batch_heads : index / p.tiles_per_head;
  const u32 place = IN_TURNS ? index / p.batch_heads : index % p.tiles_per_head;
  if (place >= tiles_per_head(p)) return;
  const Tile t = tile_of<OWN_ROWS>(p, batch_head / p.head_groups, batch_head % p.head_groups, place, p.pack);
  const Turns turns(params, t, index);
  Warp warp = {params, t, {{memory}, params.pass}};
  if (warp.list.length > 0) warp.mainloop(turns);
  turns.finish();
  warp.store_dq();
}
