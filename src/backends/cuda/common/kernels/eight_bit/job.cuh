// A tile of 8-bit attention, as its warps find it in shared memory, and the rounding of its queries.
#pragma once

#include "backends/cuda/common/kernels/eight_bit/rows.cuh"
#include "backends/cuda/common/kernels/scores.cuh"

// Its keys are counted from its `first_key`, with which a block starts.
struct alignas(16) Job {
  static constexpr int NONE = -1;  // as `keys`: there is no more work

  int keys, position;  // that of the first row
  int batch, head;
  int first_q, rows, index;  // its rows in q, and the first one's number within the sequence
  int first_key, first_k;    // as in Tile
  int bad;
  int quantized_head, first_block;
  int first_outlier, outliers_end;  // no outlier lies outside these keys
  u32 first_entry;                  // of the block mask

  // `await` is given the tile's QuantizedHead, and returns when its blocks are written.
  template <int TILE_ROWS, class Await>
  FV_INLINE void describe(const AttentionParams& p, const Quantized& all, const Tile& t, Await await) {
    keys = t.keys;
    position = t.row + t.offset - t.first_key;
    batch = t.batch;
    head = t.head_group;
    first_q = t.first_q + t.row;
    rows = min(t.rows - t.row, TILE_ROWS);
    index = t.row;
    first_key = t.first_key;
    first_k = t.first_k;
    bad = t.bad;
    quantized_head = first_outlier = outliers_end = 0;
    if (t.keys == 0) return;
    const int rank = all.placement.totals ? __ldcg(all.placement.ranks + t.batch) : t.batch;
    quantized_head = rank * all.kv_heads + t.head_group / p.heads_per_kv;
    const QuantizedHead& quantized = all.heads[quantized_head];
    await(quantized);
    const int skipped = t.first_key - __ldcg(&quantized.origin);
    first_block = __ldcg(&quantized.first_block) + skipped / BLOCK_N;
    first_outlier = max(__ldcg(&quantized.first_outlier) - skipped, 0);
    outliers_end = min(__ldcg(&quantized.last_outlier) + 1 - skipped, t.keys);
    if (!has_outliers()) outliers_end = 0;
  }

  FV_INLINE bool has_outliers() const { return first_outlier < outliers_end; }
  // A row past the last repeats it.
  FV_INLINE const char* query(const AttentionParams& p, int row) const {
    return address_of<ELEMENT>(p.q, batch, first_q + min(row, rows - 1), head);
  }
  FV_INLINE ScoreRow score_row(int row) const { return {batch, head, index + row, first_key, position + row}; }
};

// The magnitude that no product of a query's codes with a key's reaches. It is what a uint8 wgmma of all 255 gives.
constexpr int SCORE_BOUND = 32 * 255 * 255;

// Whether the rows' scores are needed as they are, and not only up to what the keys' centre adds to all of them.
FV_INLINE bool needs_centre(const AttentionParams& p) { return p.lse.data || p.saved.data || p.sinks.data; }

// The quad's product of a query with the keys' centre, in the unit of exp2. `centre(v)` gives the centre's vector v.
template <class Centre>
FV_INLINE float score_of_centre(const AttentionParams& p, const Vector (&query)[VECTORS], Centre centre) {
  float sum = 0;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const Vector of_centre = centre(v);
#pragma unroll
    for (int c = 0; c < 8; ++c) sum = fmaf(query[v][c], of_centre[c], sum);
  }
  return quad_sum(sum) * (p.scale * LOG2_E);
}

// Writes the codes of the quad's queries to `row` and `row + 8` of a ByteTile. A query's rate, times a key's step,
// turns the product of their codes into a score in the unit of exp2. It is NaN unless the query is finite.
template <class QueryTile, class Factors>
FV_INLINE void quantize_queries(const AttentionParams& p, RowPair& queries, Factors factors, u32 tile, int row,
                                float (&rates)[2]) {
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const Vector of_vector = factors(v);
    queries.rows[0][v].multiply_add(of_vector, {});
    queries.rows[1][v].multiply_add(of_vector, {});
  }
  // In a wide head, only the sum of the codes keeps a score within its bound. Ordinary queries are well within it.
  constexpr bool IS_WIDE = DIM * 127 * 128 >= SCORE_BOUND;
  float largest[2], totals[2] = {}, inverses[2];
  queries.find_largest(largest);
  if (IS_WIDE) queries.fold(totals, [](float a, float b) { return a + b; });
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float step = quad_max_or_nan(largest[r]) * (1.0f / 127);
    if (IS_WIDE) step = max_or_nan(step, quad_sum(totals[r]) * (1.0f / (SCORE_BOUND / 128 - DIM)));
    inverses[r] = copysignf(fast_rcp(step), p.scale);
    rates[r] = fmaf(step, 0, step) * (fabsf(p.scale) * (LOG2_E / 32 / HEADROOM / HEADROOM));
  }
  queries.round<(DIM > 128)>(inverses, [&](int r, int chunk, int4 codes) {
    store_shared(tile + QueryTile::at(row, chunk) + 8 * r * QueryTile::WIDTH, codes);
  });
}
