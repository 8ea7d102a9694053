// One pass of attention's backward for sm_80 and later, for every dtype, head size and stride. PassParams tells the
// passes apart.
//
// A CTA has one work tile. For each block of streamed rows its warps recompute their own rows' probabilities P and
// score gradients dS, which in either pass are A operands as they stand. The accumulators stay in registers. Heads too
// wide for that are done in chunks of columns, each by a CTA of its own.
//
// With ADDS_DQ the pass over keys is the only one: dS goes through shared memory to a fifth product, whose result is
// added to the sums of dQ. With ALL_KEYS too, that result is the whole of dQ and is stored, and the kernel needs no
// launch before or after it. Short sequences are bound by memory, and this halves their traffic.
//
// Macros, beside those of scores.cuh, dropout.cuh and operands.cuh:
//   ELEMENT       the dtype
//   CHUNKS        which divide WIDTH and WIDTH_V
//   ADDS_DQ       only in 16-bit, in one chunk, with the own rows in shared memory
//   RESIDENTS     the CTAs that must fit the registers of an SM
//   SHARED_BYTES  the shared memory that the launch will ask for
#include "backends/cuda/common/kernels/backward/query_sums.cuh"
#include "backends/cuda/general/kernels/fresh_statistics.cuh"
#include "backends/cuda/general/kernels/pass.cuh"

constexpr int CHUNK = WIDTH / CHUNKS, CHUNK_V = BY_KEYS ? WIDTH_V / CHUNKS : 16;
constexpr int DS_PITCH = PITCH<BLOCK_N>;
constexpr int FRESH_AT = OPERAND_BYTES + (ADDS_DQ ? OWN_ROWS * DS_PITCH : 0);
static_assert(FRESH_AT + (ALL_KEYS ? FreshStatistics::BYTES : 0) == SHARED_BYTES && (ADDS_DQ || !ALL_KEYS), "the plan");

FV_INLINE void pack_pairs(Pairs& pairs, const Scores& x) {
#pragma unroll
  for (int i = 0; i < ROW_TILES * SCORES; i += 2) {
    pair_at(pairs[i / SCORES], i % SCORES) = pack<ELEMENT>(x[i / SCORES][i % SCORES], x[i / SCORES][i % SCORES + 1]);
  }
}

struct Warp {
  const PassParams& p;
  const WorkTile work;
  const u32 memory;
  const int warp, chunk;
  const int first_row = warp * 16 * ROW_TILES;

  Operands<0> qk = {p, memory};
  Operands<1> dov = {p, memory + Operands<0>::BYTES};
  FreshStatistics fresh = {p, memory + FRESH_AT};
  Recompute recompute[ROW_TILES];
  OwnStatistics own_statistics[ROW_TILES];
  Accumulator<CHUNK> sums[ROW_TILES] = {};  // dK in the pass over keys, and otherwise dQ
  Accumulator<CHUNK_V> sums_v[ROW_TILES] = {};

  FV_INLINE u32 row_tile_of(int head) const { return head * p.row_tiles.per_head + work.row_tile; }

  FV_INLINE auto statistics(int row_tile, int head, int block) const {
    if constexpr (ALL_KEYS) {
      return fresh.get();
    } else if constexpr (BY_KEYS) {
      return streamed_statistics(p, work, head, block);
    } else {
      return own_statistics[row_tile];
    }
  }

  FV_INLINE void copy_streamed(const Run& run, int block, int stage, bool when = true) {
    qk.copy_streamed(work, run.streamed_head, block, stage, when);
    dov.copy_streamed(work, run.streamed_head, block, stage, when);
    if constexpr (ALL_KEYS) fresh.fetch(work, run.head, block);
  }

  // Adds one block to the results, and leaves its dS in `ds`. It calls `copy_next` where that delays no product.
  template <class Copy>
  FV_INLINE void backward_block(Pairs& ds, int head, int block, int stage, bool partial, bool full, Copy copy_next) {
    Scores s, dp;
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      recompute[m].run_mask_function(p.view, block, partial);
      recompute[m].fetch(p.view, work, block, partial);
    }
    qk.multiply(s, stage);
    copy_next();
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) recompute[m].score(s[m], p.view, work, block, partial, full);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      const auto known = statistics(m, head, block);
      recompute[m].exponentiate(s[m], p.view, block, known.get(SHIFT), ELEMENT == kFloat32 || known.has_row_max(),
                                known);
    }
    dov.multiply(dp, stage);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      const auto minus_delta = statistics(m, head, block).get(MINUS_DELTA);
      if (chunk == 0) recompute[m].add_captured_gradients(p, block, s[m], dp[m], minus_delta);
#pragma unroll
      for (int i = 0; i < SCORES; ++i) {
        dp[m][i] = product_gradient(p.view, recompute[m].times_derivative(s[m][i], i), dp[m][i], minus_delta[i]);
        s[m][i] = kept(s[m][i]);
      }
    }

    const u32 rows = qk.streamed(stage) + chunk * CHUNK * ELEMENT_SIZE;
    const u32 rows_v = dov.streamed(stage) + chunk * CHUNK_V * ELEMENT_SIZE;
    if constexpr (ELEMENT == kFloat32) {
      if (BY_KEYS) mma_AB<PITCH<WIDTH_V>>(sums_v, s, rows_v);
      mma_AB<PITCH<WIDTH>>(sums, dp, rows);
    } else {
      Pairs weights;
      pack_pairs(weights, s);
      pack_pairs(ds, dp);
      if (BY_KEYS) mma_AB<PITCH<WIDTH_V>>(sums_v, weights, rows_v);
      mma_AB<PITCH<WIDTH>>(sums, ds, rows);
    }
  }

  // dQ += dS K. Each warp takes a row tile of the block's queries and a part of the columns.
  FV_INLINE void add_dq(const Pairs& ds, int head, int block, bool touches) const {
    constexpr int QUERY_ROW_TILES = BLOCK_N / 16, PARTS = WARPS < QUERY_ROW_TILES ? 1 : WARPS / QUERY_ROW_TILES,
                  EACH = ceil_div(DIM, 16 * PARTS);
    static_assert(!ADDS_DQ || WARPS >= QUERY_ROW_TILES, "the plan");
    const int lane = threadIdx.x % 32, row_tile = warp % QUERY_ROW_TILES, part = warp / QUERY_ROW_TILES * EACH;
    const u32 tile = memory + OPERAND_BYTES, to = tile + (first_row + lane / 4) * DS_PITCH + lane % 4 * 4;
#pragma unroll
    for (int i = 0; i < ROW_TILES * SCORES / 2; ++i) {
      const int m = i / (SCORES / 2), j = i % (SCORES / 2);
      store_word(to + (16 * m + j % 2 * 8) * DS_PITCH + j / 2 * 16, ds[m][j / 4][j % 4]);
    }
    // A dS of 0 would not keep a NaN in a key from queries that are only here to have their dQ stored.
    const bool seen = ALL_KEYS ? __syncthreads_or(touches) : (__syncthreads(), true);
    const int query = block + row_tile * kMmaRows;
    if (query >= work.streamed || part >= DIM / 16) return;

    float dq[EACH][8] = {};
    const u32 left = tile + (lane % 8 + lane / 16 * 8) * DS_PITCH + row_tile * 32 + lane / 8 % 2 * 16;
    const u32 right = qk.own + lane % 16 * PITCH<DIM> + lane / 16 * 16;
#pragma unroll
    for (int k = 0; seen && k < OWN_ROWS / 16; ++k) {
      u32 a[4];
      load_transposed(a, left + k * 16 * DS_PITCH);
#pragma unroll
      for (int n = 0; n < EACH; ++n) {
        u32 b[4];
        load_transposed(
            b, right + k * 16 * PITCH<DIM> + (PARTS * EACH == DIM / 16 ? part + n : min(part + n, DIM / 16 - 1)) * 32);
        mma(dq[n], a, b);
        mma(dq[n] + 4, a, b + 2);
      }
    }
    if constexpr (ALL_KEYS) {
      const auto start_of = [&](int row, int column) {
        return address_of<ELEMENT>(p.grad_q, work.batch, work.streamed_row + row, head) +
               (16 * part + column) * ELEMENT_SIZE;
      };
      return store_sums<ELEMENT>(start_of, takes_vectors(p.grad_q, p.view.dim), query, work.streamed,
                                 p.view.dim - 16 * part, reinterpret_cast<const float(&)[8 * EACH]>(dq),
                                 result_factor(p.view, work, 0));
    }
    float* patches = own_sums_at(p.row_tiles, row_tile_of(head) + u32(query) / kMmaRows, DIM, 2 * part);
#pragma unroll
    for (int i = 0; i < 2 * EACH; ++i) {
      if (PARTS * EACH == DIM / 16 || part + i / 2 < DIM / 16)
        add_to_patch(patches + i * PATCH_FLOATS, dq[i / 2] + i % 2 * 4);
    }
  }

  FV_INLINE void mainloop() {
    qk.copy_own(work, first_row);
    dov.copy_own(work, first_row);
    const Reach reach = Reach::of(p.view, work, first_row, 16 * ROW_TILES);
#pragma unroll
    for (int m = 0; !BY_KEYS && m < ROW_TILES; ++m) {
      const int row = first_row + 16 * m;
      own_statistics[m].load(p.row_tiles, row_tile_of(work.head) + row / kMmaRows, row < work.live);
    }

    Earlier<CHUNK / 2> earlier[ROW_TILES];
    Earlier<CHUNK_V / 2> earlier_v[ROW_TILES];
    bool resumed = false;
    int stage = 0;
    for (Walk walk(work); walk.goes_on();) {
      const Run run = walk.take(p, work);
      if (STAGES == 2 && (!BLOCK_MASK || run.first < run.end)) copy_streamed(run, run.first, stage);
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) recompute[m].start(p.view, work, run.head, first_row + 16 * m);
#pragma unroll 1
      for (int block = run.first; block < run.end; block = run.blocks.after(block), stage ^= STAGES - 1) {
        if (STAGES == 1) {
          __syncthreads();
          copy_streamed(run, block, 0);
        }
        await_copies();
        if constexpr (ALL_KEYS) fresh.compute(dov.streamed(stage));
        const int next = run.blocks.after(block);
        // Short sequences are bound by memory, so their copies start at once.
        if (ALL_KEYS && next < run.end) copy_streamed(run, next, stage ^ 1);
        const auto copy_next = [&] {
          if (STAGES == 2 && !ALL_KEYS) copy_streamed(run, next, stage ^ 1, next < run.end);
        };
        Pairs ds = {};
        if (reach.touches(block)) {
          backward_block(ds, run.head, block, stage, run.blocks.is_partial(block), reach.covers(block), copy_next);
        } else {
          copy_next();
        }
        if constexpr (ADDS_DQ) add_dq(ds, run.head, block, reach.touches(block));
      }

      if (walk.goes_on() && !walk.pauses()) continue;
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        earlier[m].end_segment(sums[m], resumed, walk.goes_on());
        if (BY_KEYS) earlier_v[m].end_segment(sums_v[m], resumed, walk.goes_on());
      }
      resumed = true;
    }
    if (BLOCK_MASK) await_copies();  // of the own rows, if no block was visible
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS) backward_pass(const __grid_constant__ PassParams p) {
  extern __shared__ __align__(128) char memory[];
  admit_next_kernel();
  await_earlier_kernel();
  const u32 per_head = tiles_per_head(p.view), index = blockIdx.x / CHUNKS;
  if (index >= per_head * p.view.batch_heads) return;
  Warp warp = {p, work_tile_at(p, index, per_head, blockIdx.y), shared_address(memory), uniform(threadIdx.x / 32),
               int(blockIdx.x % CHUNKS)};
  if (warp.work.steps > 0) warp.mainloop();
  store_row_tiles(p, warp.work, 0, warp.first_row, warp.chunk * CHUNK, p.view.dim, warp.sums);
  if (BY_KEYS) store_row_tiles(p, warp.work, 1, warp.first_row, warp.chunk * CHUNK_V, p.view.dim_v, warp.sums_v);
}
