// Attention's whole backward in one pass over keys, for sm_80 and later and 16-bit inputs.
//
// Reads of shared memory bound mma.sync unless a warp has many rows, and a warp that summed both dK and dV would have
// the registers for few. So two warps share each run of keys, and sum one result each:
//
//   the value warp   S = K Q^T      P, which it hands over      dV += P dO
//   the key warp     dQ += dS K for the block before      dP = V dO^T      dS      dK += dS Q
//
// The key warps' products keep the tensor cores busy during the exponentials. The two kinds are a CTA's two rows of
// threads. Each copies the tiles of its own first product: Q a block ahead, and dO during dQ.
//
// Macros, beside those of scores.cuh, dropout.cuh and operands.cuh:
//   ELEMENT       the dtype
//   SHARED_BYTES  the shared memory that the launch will ask for
#include "backends/cuda/common/kernels/backward/query_sums.cuh"
#include "backends/cuda/general/kernels/pass.cuh"

// A pair of warps has room for P in float32, whose place its rows of dS then take.
constexpr int PAIR_ROWS = 16 * ROW_TILES, PAIR_BYTES = PAIR_ROWS * BLOCK_N * 4, DS_PITCH = PITCH<BLOCK_N>;
constexpr int PAIRS_AT = Operands<0>::BYTES + Operands<1>::OWN_BYTES + Operands<1>::STAGE_BYTES;
static_assert(PAIRS_AT + WARPS * PAIR_BYTES == SHARED_BYTES && STAGES == 2 && WARPS % (BLOCK_N / 32) == 0, "the plan");

// A named barrier. Those who only arrive do not wait.
template <int FIRST, int COUNT>
struct Meeting {
  FV_INLINE static void arrive(int n = 0) {
    asm volatile("bar.arrive %0, %1;" ::"r"(FIRST + n), "n"(COUNT) : "memory");
  }
  FV_INLINE static void wait(int n = 0) { asm volatile("bar.sync %0, %1;" ::"r"(FIRST + n), "n"(COUNT) : "memory"); }
};
using BlockStarts = Meeting<0, 2 * THREADS>;
// dO has arrived, and nobody reads the last dS any more. The key warps tell each other, and then the value warps.
using KeyWarpsReady = Meeting<1, THREADS>;
using ValueWarpsMayGoOn = Meeting<2, 2 * THREADS>;
using WeightsReady = Meeting<3, 64>;  // for each pair

// RESULT is 0 for a key warp, and 1 for a value warp.
template <int RESULT>
struct Warp {
  const PassParams& p;
  const WorkTile work;
  const u32 memory;
  const int pair;
  const int first_row = pair * PAIR_ROWS, lane = threadIdx.x % 32;

  Operands<0> qk = {p, memory};
  Operands<1> dov = {p, memory + Operands<0>::BYTES};
  Recompute recompute[ROW_TILES];
  Accumulator<RESULT ? DIM_V : DIM> sums[ROW_TILES] = {};
  // The block whose dQ is still to be added: its first row tile, and how many queries lie from its start on
  u32 owed_row_tile = 0;
  int owed_queries = 0;

  FV_INLINE u32 pair_memory(int of_pair) const { return memory + PAIRS_AT + of_pair * PAIR_BYTES; }
  FV_INLINE u32 four_weights(int m, int i) const { return pair_memory(pair) + (m * SCORES + i) * 128 + 16 * lane; }

  FV_INLINE void add_to_values(int head, int block, int stage, bool touches, bool partial, bool full) {
    Scores s;
    if (touches) {
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        recompute[m].run_mask_function(p.view, block, partial);
        recompute[m].fetch(p.view, work, block, partial);
      }
      const auto known = streamed_statistics(p, work, head, block);
      const auto shifts = known.get(SHIFT);
      const bool has_row_max = known.has_row_max();
      qk.multiply(s, stage);
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) recompute[m].score(s[m], p.view, work, block, partial, full);
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) recompute[m].exponentiate(s[m], p.view, block, shifts, has_row_max, known);
      ValueWarpsMayGoOn::wait();
      Pairs weights;
#pragma unroll
      for (int i = 0; i < ROW_TILES * SCORES; i += 4) {
        const int m = i / SCORES, j = i % SCORES;
        const auto word = [&](int k) { return __float_as_int(recompute[m].times_derivative(s[m][j + k], j + k)); };
        store_shared(four_weights(m, j), {word(0), word(1), word(2), word(3)});
#pragma unroll
        for (int k = j; k < j + 4; k += 2) pair_at(weights[m], k) = pack<ELEMENT>(kept(s[m][k]), kept(s[m][k + 1]));
      }
      WeightsReady::arrive(pair);
      mma_AB<PITCH<DIM_V>>(sums, weights, dov.streamed(0));
    } else {
      ValueWarpsMayGoOn::arrive();
    }
  }

  // dQ += dS K. Each warp takes two row tiles of the block's queries, and a part of the columns, 64 at a time.
  FV_INLINE void add_owed_dq() const {
    constexpr int PARTS = WARPS / (BLOCK_N / 32), EACH = ceil_div(DIM / 16, PARTS), AT_ONCE = EACH < 4 ? EACH : 4;
    const int row_tile = pair / PARTS * 2, part = pair % PARTS * EACH;
    if (row_tile * kMmaRows >= owed_queries || part >= DIM / 16) return;
    const u32 left = pair_memory(0) + (lane % 8 + lane / 16 * 8) * DS_PITCH + row_tile * 32 + lane / 8 % 2 * 16;
    const u32 right = qk.own + lane % 16 * PITCH<DIM> + lane / 16 * 16;
#pragma unroll 1
    for (int first = part; first < part + EACH; first += AT_ONCE) {
      constexpr bool IS_EVEN = PARTS * EACH == DIM / 16 && EACH % AT_ONCE == 0;
      const int count = IS_EVEN ? AT_ONCE : min(part + EACH, DIM / 16) - first;
      float dq[2][AT_ONCE][8] = {};
#pragma unroll
      for (int k = 0; k < OWN_ROWS / 16; ++k) {
        u32 a[2][4], b[4];
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          load_transposed(a[m], left + k / ROW_TILES * PAIR_BYTES + k % ROW_TILES * 16 * DS_PITCH + m * 32);
        }
#pragma unroll
        for (int n = 0; n < AT_ONCE; ++n) {  // What lies past the last column is read, and dropped.
          load_transposed(b, right + k * 16 * PITCH<DIM> + (first + n) * 32);
#pragma unroll
          for (int i = 0; i < 4; ++i) mma(dq[i / 2][n] + i % 2 * 4, a[i / 2], b + i % 2 * 2);
        }
      }
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        if ((row_tile + m) * kMmaRows >= owed_queries) break;
        float* patches = own_sums_at(p.row_tiles, owed_row_tile + row_tile + m, DIM, 2 * first);
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; ++i) {
          if (i / 2 < count) add_to_patch(patches + i * PATCH_FLOATS, dq[m][i / 2] + i % 2 * 4);
        }
      }
    }
  }

  FV_INLINE void add_to_keys(const Run& run, int block, int stage, bool touches) {
    dov.copy_streamed(work, run.streamed_head, block, 0);
    add_owed_dq();
    owed_row_tile = run.head * p.row_tiles.per_head + work.row_tile + u32(block) / kMmaRows;
    owed_queries = work.streamed - block;
    const auto minus_delta = streamed_statistics(p, work, run.head, block).get(MINUS_DELTA);
    if (ALIGNED) await_own_copies();
    ValueWarpsMayGoOn::arrive();
    KeyWarpsReady::wait();

    Pairs ds = {};
    if (touches) {
      Scores dp;
      dov.multiply(dp, 0);
      WeightsReady::wait(pair);
#pragma unroll
      for (int i = 0; i < ROW_TILES * SCORES; i += 4) {
        const int m = i / SCORES, j = i % SCORES;
        float weights[4];
        unpack_floats(weights, load_shared(four_weights(m, j)));
        const auto gradient = [&](int k) {
          return product_gradient(p.view, weights[k], dp[m][j + k], minus_delta[j + k]);
        };
#pragma unroll
        for (int k = 0; k < 4; k += 2) pair_at(ds[m], j + k) = pack<ELEMENT>(gradient(k), gradient(k + 1));
      }
      __syncwarp();
    }
    const u32 to = pair_memory(pair) + lane / 4 * DS_PITCH + lane % 4 * 4;
#pragma unroll
    for (int i = 0; i < ROW_TILES * SCORES / 2; ++i) {
      const int m = i / (SCORES / 2), j = i % (SCORES / 2);
      store_word(to + (16 * m + j % 2 * 8) * DS_PITCH + j / 2 * 16, ds[m][j / 4][j % 4]);
    }
    if (touches) mma_AB<PITCH<DIM>>(sums, ds, qk.streamed(stage));
  }

  FV_INLINE void mainloop() {
    RESULT ? qk.copy_own(work, first_row) : dov.copy_own(work, first_row);
    const Reach reach = Reach::of(p.view, work, first_row, PAIR_ROWS);
    Earlier<(RESULT ? DIM_V : DIM) / 2> earlier[ROW_TILES];
    bool resumed = false;
    int stage = 0;
    for (Walk walk(work); walk.goes_on();) {
      const Run run = walk.take(p, work);
      if (RESULT && (!BLOCK_MASK || run.first < run.end)) qk.copy_streamed(work, run.streamed_head, run.first, stage);
#pragma unroll
      for (int m = 0; RESULT && m < ROW_TILES; ++m) recompute[m].start(p.view, work, run.head, first_row + 16 * m);
#pragma unroll 1
      for (int block = run.first; block < run.end; block = run.blocks.after(block), stage ^= 1) {
        if (RESULT && ALIGNED) await_own_copies();
        BlockStarts::wait();
        if constexpr (RESULT) {
          const int next = run.blocks.after(block);
          if (next < run.end) qk.copy_streamed(work, run.streamed_head, next, stage ^ 1);
          add_to_values(run.head, block, stage, reach.touches(block), run.blocks.is_partial(block),
                        reach.covers(block));
        } else {
          add_to_keys(run, block, stage, reach.touches(block));
        }
      }
      if (walk.goes_on() && !walk.pauses()) continue;
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) earlier[m].end_segment(sums[m], resumed, walk.goes_on());
      resumed = true;
    }
    if (BLOCK_MASK && ALIGNED) await_own_copies();  // of the own rows, if no block was visible
    if (RESULT) return;
    KeyWarpsReady::wait();
    add_owed_dq();
  }

  FV_INLINE void run() {
    if (work.steps > 0) mainloop();
    store_row_tiles(p, work, RESULT, first_row, 0, RESULT ? p.view.dim_v : p.view.dim, sums);
  }
};

extern "C" __global__ void __launch_bounds__(2 * THREADS, 1) backward_pass(const __grid_constant__ PassParams p) {
  extern __shared__ __align__(128) char memory[];
  admit_next_kernel();
  await_earlier_kernel();
  const u32 per_head = tiles_per_head(p.view);
  if (blockIdx.x >= per_head * p.view.batch_heads) return;
  const WorkTile work = work_tile_at(p, blockIdx.x, per_head, blockIdx.y);
  if (uniform(threadIdx.y) == 0) {
    Warp<0>{p, work, shared_address(memory), uniform(threadIdx.x / 32)}.run();
  } else {
    Warp<1>{p, work, shared_address(memory), uniform(threadIdx.x / 32)}.run();
  }
}
