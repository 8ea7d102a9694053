// 8-bit attention forward for sm_80 and later: both products in int8 on mma.sync, on the blocks of
// common/kernels/eight_bit.
//
// A CTA computes one tile, and copies the next block while it works on this one. Every block has its own row maxima,
// from which its weights are rounded to uint8, and its P V is added to O in float32. So a block far below a row's
// highest score keeps its precision.
//
// Macros, beside those of eight_bit/blocks.cuh, eight_bit/rows.cuh, scores.cuh, block_mask.cuh and tile.cuh:
//   ELEMENT, OUTPUT   dtypes
//   WARPS, ROW_TILES  each warp has ROW_TILES MMA row tiles
//   SHARED_BYTES      the shared memory that the launch will ask for
#include "backends/cuda/common/kernels/async_copy.cuh"
#include "backends/cuda/common/kernels/block_mask.cuh"
#include "backends/cuda/common/kernels/eight_bit/epilogue.cuh"
#include "backends/cuda/common/kernels/eight_bit/softmax.cuh"
#include "backends/cuda/common/kernels/function_mask.cuh"
#include "backends/cuda/general/kernels/params.h"

constexpr int THREADS = 32 * WARPS, BLOCK_M = 16 * ROW_TILES * WARPS;
static_assert(BLOCK_N == 64, "P V must stay within SCORE_BOUND, and ldmatrix takes 64 bytes");
using QueryTile = ByteTile<BLOCK_M, DIM>;
constexpr bool Q_IN_REGS = DIM + DIM_V <= 128 && !HAS_MASK_FUNCTION;

// A row's top weight is 240, which these bits are in float16. On the line that they end, the weights are on average as
// large as if it were 244.
constexpr int TOP_BITS = 0x5b80;
constexpr float LOG2_TOP_WEIGHT = 7.932f;

// The integers of P V are read as subnormal floats, which their factors bring back to this unit.
constexpr float UNIT = 0x1p-35f, FROM_SUBNORMAL = 0x1p114f;
// They also come on top of SCORE_BOUND. Its share of O is taken away after so many blocks, before it costs precision.
constexpr int BLOCKS_IN_RUN = 32;

struct Memory {
  Block stages[2];
  u8 queries[QueryTile::BYTES];
  float query_rates[BLOCK_M], centre_scores[BLOCK_M];
  alignas(128) Job job;
};
static_assert(sizeof(Memory) == SHARED_BYTES, "the plan");

// d = a b + (first ? SCORE_BOUND : d), for 16 rows, 8 columns and 32 bytes.
template <bool SIGNED>
FV_INLINE void integer_mma(int* d, const u32 (&a)[4], const u32* b, bool first) {
#pragma unroll
  for (int i = 0; first && i < 4; ++i) d[i] = SCORE_BOUND;
#define FV_INTEGER_MMA(type)                                   \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type            \
      ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                      \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if (SIGNED) FV_INTEGER_MMA("s8");
  if (!SIGNED) FV_INTEGER_MMA("u8");
}

// The codes of two weights, given as float16 bits and divided by their keys' gains, in the low byte of each half.
FV_INLINE u32 round_weights(int first, int second, u32 inverse_gains) {
  constexpr u32 ROUNDERS = 0x64006400;  // 1,024
  u32 pair = __byte_perm(first, second, 0x5410);
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(inverse_gains), "r"(ROUNDERS));
  return pair;
}

struct Warp {
  const GeneralEightBitParams& p;
  Memory& memory;
  const int first_row;
  const u32 lane;

  u32 q[DIM / 32][ROW_TILES][4];
  Accumulator<DIM_V> o[ROW_TILES];
  float base[ROW_TILES][2];  // O and the sums are in the unit 2^base.
  // Of one of the quad's rows, which spares registers: its weights' sum, and what SCORE_BOUND has added to its O.
  float sum, excess;

  FV_INLINE bool keeps(int m, int r) const { return lane % (2 * ROW_TILES) == 2 * m + r; }
  FV_INLINE static float from_keeper(float x, int m, int r) { return __shfl_sync(ALL_LANES, x, 2 * m + r, 4); }

  FV_INLINE int own_row(int m, int r) const { return first_row + 16 * m + lane / 4 + 8 * r; }

  // A negative key has none.
  FV_INLINE void copy_block(int stage, int first_block, int key) const {
    constexpr int CHUNKS = sizeof(Block) / 16;
    const char* from =
        reinterpret_cast<const char*>(&block_at(p.quantized, first_block + u32(key) / BLOCK_N)) + 16 * threadIdx.x;
    u32 to = shared_address(&memory.stages[stage]) + 16 * threadIdx.x;
    asm("" : "+l"(from), "+r"(to));  // keeps the compiler from working out each address anew
#pragma unroll
    for (int i = 0; i < CHUNKS; i += THREADS) {
      copy_or_zero(to + 16 * i, from + 16 * i, false, key >= 0 && (i + THREADS <= CHUNKS || threadIdx.x < CHUNKS - i));
    }
  }

  FV_INLINE void prepare_queries() {
    const Calibration& calibration = calibration_of(p.quantized, memory.job.quantized_head);
    RowPair queries[ROW_TILES];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES * VECTORS; ++i) {
      const int m = i / VECTORS / 2, r = i / VECTORS % 2, v = i % VECTORS;
      queries[m].lane = lane;
      queries[m].rows[r][v] = Vector::load(p.q, memory.job.query(p, own_row(m, r)), channel_of(lane, v), p.dim);
    }
    const auto factors = [&](int v) { return Vector::at(calibration.query_factors + channel_of(lane, v)); };
    const auto centre = [&](int v) { return Vector::at(calibration.key_centre + channel_of(lane, v)); };
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (needs_centre(p)) memory.centre_scores[own_row(m, r)] = score_of_centre(p, queries[m].rows[r], centre);
      }
      float rates[2];
      quantize_queries<QueryTile>(p, queries[m], factors, shared_address(memory.queries), own_row(m, 0), rates);
      memory.query_rates[own_row(m, 0)] = rates[0];
      memory.query_rates[own_row(m, 1)] = rates[1];
    }
  }

  FV_INLINE u32 own_queries() const {
    return shared_address(memory.queries) + QueryTile::at(first_row + lane % 16, lane / 16);
  }

  FV_INLINE void read_queries(u32 first_query, int chunk) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
      load_fragment(q[chunk / 2][m], QueryTile::further(first_query, chunk) + 16 * m * QueryTile::WIDTH);
  }

  FV_INLINE void multiply_keys(int (&s)[ROW_TILES][SCORES], const Block& block) {
    u32 first_query = own_queries();
    u32 first_key = shared_address(block.keys) + KeyTile::at(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    asm("" : "+r"(first_query), "+r"(first_key));
#pragma unroll
    for (int chunk = 0; chunk < DIM / 16; chunk += 2) {
      if (!Q_IN_REGS) read_queries(first_query, chunk);
      const u32 keys = KeyTile::further(first_key, chunk);
#pragma unroll
      for (int key = 0; key < BLOCK_N; key += 16) {
        u32 k[4];
        load_fragment(k, keys + key * KeyTile::WIDTH);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i)
          integer_mma<true>(s[i / 2] + key / 2 + i % 2 * 4, q[chunk / 2][i / 2], k + i % 2 * 2, chunk == 0);
      }
    }
  }

  FV_INLINE void mask(int (&s)[SCORES], int row, const Block& block, int key, bool partial, bool full) const {
    const Job& job = memory.job;
    if (block.header.has_outliers) hide_outliers(s, shared_address(&block.header), -1);
    if (HAS_MASK_FUNCTION && partial) {
      FunctionMask<SCORES> function_mask;
      function_mask.evaluate<false>(p, {job.score_row(row), job.score_row(row + 8)}, key);
      function_mask.apply(s, -1);
    }
    if (!full) mask_by_position(s, p, job, row, key);
  }

  // Rounds a row tile's weights, and gives the unit of their P V.
  FV_INLINE void to_weights(const int (&s)[SCORES], int m, const Block& block, u32 (&weights)[2][4],
                            float (&shift)[2]) const {
    const WeightLine<1024, TOP_BITS, true> line(s,
                                                {memory.query_rates[own_row(m, 0)], memory.query_rates[own_row(m, 1)]},
                                                block.header.key_step, block.header.value_log2);
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      const Vector gains = Vector::at(block.inverse_gains + lane % 4 * 16 + 8 * slice);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto two = [&](int half) {
          const int i = score_in_word(4 * slice + word, 2 * half);
          return round_weights(line.bits(s, i), line.bits(s, i + 1), gains.pairs[word / 2 * 2 + half]);
        };
        weights[slice][word] = __byte_perm(two(0), two(1), 0x6420);
        asm volatile("" : "+r"(weights[slice][word]));  // here, which frees the scores' registers
      }
    }
    shift[0] = line.shift[0];
    shift[1] = line.shift[1];
  }

  // Calls add(m, i, product) for 8 rows of the values. `row` is this lane's.
  template <class Add>
  FV_INLINE void multiply_values(const u32 (&weights)[ROW_TILES][2][4], u32 row, Add add) const {
    u32 v[4];
    load_fragment(v, row);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      int part[4];
      integer_mma<false>(part, weights[m][0], v, true);
      integer_mma<false>(part, weights[m][1], v + 2, false);
#pragma unroll
      for (int i = 0; i < 4; ++i) add(m, i, part[i]);
    }
  }

  // Takes the excess from O, and brings its unit up to `least`.
  FV_INLINE void settle(const float (&least)[ROW_TILES][2]) {
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      const int m = i / 2, r = i % 2;
      const float raised = fmaxf(base[m][r], least[m][r]), shrink = fast_exp2(base[m][r] - raised);
      const float of_row = from_keeper(excess, m, r);
#pragma unroll
      for (int j = 0; j < DIM_V / 2; ++j) {
        if (row_of(j) == r) o[m][j] = (o[m][j] - of_row) * shrink;
      }
      base[m][r] = raised;
      sum *= keeps(m, r) ? shrink : 1;
    }
    excess = 0;
  }

  // It calls `copy_next` where that delays no product.
  template <class Copy>
  FV_INLINE void attend(const Block& block, int key, bool partial, bool full, bool ends_run, Copy copy_next) {
    const bool masks = any_lane((HAS_MASK_FUNCTION && partial) || !full || block.header.has_outliers);
    int s[ROW_TILES][SCORES];
    multiply_keys(s, block);
    copy_next();
    if (masks) {
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) mask(s[m], own_row(m, 0), block, key, partial, full);
    }
    u32 weights[ROW_TILES][2][4];
    float shift[ROW_TILES][2], factor[ROW_TILES][2], lead = 0;
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      to_weights(s[m], m, block, weights[m], shift[m]);
      lead = fmaxf(lead, fmaxf(shift[m][0] - base[m][0], shift[m][1] - base[m][1]));
    }
    if (any_lane(lead > MOST_LEAD || ends_run)) settle(shift);

    const u32 values = shared_address(block.values);
    float own_factor = 0;
    int own_sum = 0;
    multiply_values(weights, values + ValueTile::at(DIM_V, lane / 8), [&](int m, int i, int product) {
      const int r = row_of(i);
      if (i % 2 == 1) return;
      const float of_row = fast_exp2(shift[m][r] - base[m][r]);
      factor[m][r] = of_row * FROM_SUBNORMAL;
      own_factor = keeps(m, r) ? of_row : own_factor;
      own_sum = keeps(m, r) ? product : own_sum;
    });
    sum = fmaf(float(own_sum - SCORE_BOUND) * block.header.value_inverse, own_factor, sum);
    excess = fmaf(__int_as_float(SCORE_BOUND), own_factor * FROM_SUBNORMAL, excess);
#pragma unroll
    for (int row = 0; row < DIM_V; row += 8) {
      // The grid has one layer. Without a branch, ptxas starts many products ahead of their additions, and spills.
      if (DIM_V > 64 && row % 64 == 0 && gridDim.z == row + 2) return;
      multiply_values(weights, values + ValueTile::at(lane % 8, lane / 8) + row * ValueTile::WIDTH,
                      [&](int m, int i, int product) {
                        o[m][row / 2 + i] = fmaf(__int_as_float(product), factor[m][row_of(i)], o[m][row / 2 + i]);
                      });
    }
  }

  // From the last visible block to the first.
  FV_INLINE void mainloop() {
    const Job& job = memory.job;
    const TileBlocks blocks = {p.block_mask, 2 * job.first_entry};
    const int keys = uniform(job.keys), first_block = uniform(job.first_block);
    int key = blocks.before(ceil_div(keys, BLOCK_N) * BLOCK_N, 0);
    copy_block(0, first_block, key);
    prepare_queries();
    __syncwarp();
#pragma unroll
    for (int chunk = 0; Q_IN_REGS && chunk < DIM / 16; chunk += 2) read_queries(own_queries(), chunk);
    const int position = uniform(job.position) + first_row, last_position = position + 16 * ROW_TILES - 1;
    const int visible_end = first_row < uniform(job.rows) ? last_position + p.window_right + 1 : 0;
    const FullKeys full = FullKeys::of(p, position, last_position, keys);
#pragma unroll 1
    for (u32 count = 0; key >= 0; ++count) {
      const int stage = count % 2;
      const int next = blocks.before(key, 0);
      await_async_copies();
      __syncthreads();
      const auto copy_next = [&] { copy_block(stage ^ 1, first_block, next); };
      if (key < visible_end) {
        attend(memory.stages[stage], key, blocks.is_partial(key), full.cover(key, BLOCK_N), count % BLOCKS_IN_RUN == 0,
               copy_next);
      } else {
        copy_next();
      }
      key = next;
    }
  }

  FV_INLINE void run() {
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) base[i / 2][i % 2] = NO_SHIFT;
    if (memory.job.keys > 0) mainloop();
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      const float of_rows[2] = {from_keeper(excess, m, 0), from_keeper(excess, m, 1)};
#pragma unroll
      for (int i = 0; i < DIM_V / 2; ++i) o[m][i] = (o[m][i] - of_rows[row_of(i)]) * (1 / UNIT);
      RowResults results = {p, p.quantized, memory.job, own_row(m, 0), lane, o[m]};
      results.start({from_keeper(sum, m, 0), from_keeper(sum, m, 1)},
                    {base[m][0] - LOG2_TOP_WEIGHT, base[m][1] - LOG2_TOP_WEIGHT});
      if (memory.job.has_outliers()) results.add_outliers();
      results.store([&](int r) { return memory.centre_scores[own_row(m, r)]; });
      __syncwarp();
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS)
    attention(const __grid_constant__ GeneralEightBitParams p) {
  extern __shared__ __align__(128) char bytes[];
  Memory& memory = *reinterpret_cast<Memory*>(bytes);
  const u32 per_head = tiles_per_head(p);
  if (blockIdx.x >= per_head * p.batch_heads) return;
  if (threadIdx.x == 0) {
    const Tile t = tile_at<BLOCK_M>(p, blockIdx.x, per_head, 1);
    memory.job.describe<BLOCK_M>(p, p.quantized, t, [](const QuantizedHead&) {});
    if (BLOCK_MASK) memory.job.first_entry = first_entry(p.block_mask, p, t.batch, t.head_group, t.place);
  }
  __syncthreads();
  Warp{p, memory, uniform(threadIdx.x / 32) * 16 * ROW_TILES, threadIdx.x % 32}.run();
}
