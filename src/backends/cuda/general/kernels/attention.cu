// Attention forward for sm_80 and later, for every dtype, head size and stride.
//
// It is FlashAttention-2's loop. A CTA computes one work tile, or one split of its keys; under stream-K, perhaps
// several. With two stages it copies the next block during this one's softmax, and its warps meet once a block. With
// one, it copies the next keys during P V and the values during Q K^T, and they meet twice. Query heads that have the
// same keys are packed into one tile, so that decoding reads each key once.
//
// Macros, beside those of scores.cuh, dropout.cuh, block_mask.cuh, tile.cuh, split_kv/work_tile.cuh and key_pages.cuh:
//   ELEMENT, OUTPUT  dtypes
//   DIM, DIM_V       the head size and a work tile's value columns, rounded up to whole slices of 32 bytes
//   WARPS, ROW_TILES each warp has ROW_TILES MMA row tiles
//   RESIDENTS        the CTAs that must fit the registers of an SM
//   STAGES           buffers for a block; 2 only for keys that are neither paged nor chosen
//   Q_IN_REGS        hold Q in registers
//   ALIGNED          every row of q, and unless PAGED of k and v, is contiguous and starts on 16 bytes
//   SHARED_BYTES     the shared memory that the launch will ask for
#if PREFIXES == 2
#undef BLOCK_MASK  // A shared tile has none, so the mask function is applied to all its blocks.
#endif

#include "backends/cuda/common/kernels/block_mask.cuh"
#include "backends/cuda/common/kernels/carry.cuh"
#include "backends/cuda/common/kernels/chosen/block.cuh"
#include "backends/cuda/common/kernels/dropout.cuh"
#include "backends/cuda/common/kernels/epilogue.cuh"
#include "backends/cuda/common/kernels/function_mask.cuh"
#include "backends/cuda/common/kernels/lazy_softmax.cuh"
#include "backends/cuda/common/kernels/sm80/products.cuh"
#include "backends/cuda/common/kernels/split_kv/combine.cuh"
#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"
#if PAGED || CHOSEN
#include "backends/cuda/general/kernels/key_pages.cuh"
#else
#include "backends/cuda/general/kernels/key_rows.cuh"
#endif

constexpr bool DENSE_KEYS = !PAGED && !CHOSEN;

using Output = Accumulator<DIM_V>[ROW_TILES];

constexpr int K_AT = BLOCK_M * PITCH<DIM>, V_AT = K_AT + BLOCK_N * PITCH<DIM>;
constexpr int STAGE_BYTES = BLOCK_N * (PITCH<DIM> + PITCH<DIM_V>);
static_assert(K_AT + STAGES * STAGE_BYTES == SHARED_BYTES && BLOCK_N % 16 == 0 && BLOCK_M == 16 * ROW_TILES * WARPS,
              "the plan");

struct Warp {
  const SplitKvParams& p;
  const WorkTile work;
  const u32 memory;
  const int first_row;

  KeySource source;
  SharedRows<SLICES<DIM>, PITCH<DIM>, Q_IN_REGS> q;
  ScoreRow rows[ROW_TILES][2];
#if CHOSEN
  int members[ROW_TILES][2];
#endif
  DropoutMask<> dropout[ROW_TILES];
  LazySoftmax softmax[ROW_TILES];
  Output o;
  u32 stage = 0;  // the offset of the one in use

  FV_INLINE int own_row(int row_tile, int r) const { return first_row + 16 * row_tile + threadIdx.x % 32 / 4 + 8 * r; }
  FV_INLINE int position(int row) const { return work.place(p, row).position; }

  FV_INLINE void copy_queries() const {
    using Copy = TileCopy<BLOCK_M, DIM>;
    const Tile& t = work.tile;
    Copy::run<false>(memory, t.rows - t.row, p.dim, p.q.column_stride, [&](int pass) {
      const WorkTile::Place place = work.place(p, Copy::first_row() + pass * Copy::DOWN);
      return address_of<ELEMENT>(p.q, t.batch, t.first_q + place.query, place.head);
    });
  }

  FV_INLINE void reset() {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      softmax[m].reset();
      softmax[m].unsafe_shift = true;
#pragma unroll
      for (int i = 0; i < DIM_V / 2; ++i) o[m][i] = 0;
    }
  }

  FV_INLINE void start() {
    reset();
    const Tile& t = work.tile;
    source.start(p, work);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const WorkTile::Place place = work.place(p, own_row(m, r));
        rows[m][r] = ScoreRow::at(p, place.batch, place.head, place.index, place.position, t.first_key);
        dropout[m].start(p, r, t.batch, place.head, place.query, t.first_key);
#if CHOSEN
        members[m][r] = member_of(p, work, own_row(m, r));
#endif
      }
    }
  }

  // Turns scores into probabilities, which float32 leaves in `s`, and rescales the output if it must.
  template <class Block>
  FV_INLINE void online_softmax(Scores& s, OperandA<BLOCK_N> (&probs)[ROW_TILES], const Block& key) {
    LazySoftmax::Shift shifts[ROW_TILES];
    LazySoftmax::prepare(softmax, s, o, p.rate, shifts);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      float total[2];
      LazySoftmax::exponentiate(s[m], p.rate, shifts[m], total, [&](int i, float a, float b) {
        s[m][i] = a;
        s[m][i + 1] = b;
        pair_at(probs[m], i) = pack<ELEMENT>(a, b);
      });
      softmax[m].add(total);
      if (ELEMENT == kFloat32) {
        dropout[m].apply(s[m], p, key);
      } else {
        dropout[m].apply(probs[m], p, key);
      }
    }
  }

  FV_INLINE void copy_to_other_stage(int key, bool when) {
#if STAGES == 2
    source.copy_keys<true>(p, work, memory + K_AT + (stage ^ STAGE_BYTES), key, when);
    source.copy_values<true>(p, work, memory + V_AT + (stage ^ STAGE_BYTES), key, when);
#endif
  }

  // Adds the block of keys from `key` on to the output, and starts to copy that at `next` if there is `more`. A warp
  // that is `idle` sees none of the block, and only helps to copy.
  FV_INLINE void attend(int key, int next, bool more, bool idle, bool partial, bool full) {
    Scores s;
#if CHOSEN
    static_assert(ROW_TILES == 1, "the plan");
    ListedBlock<BLOCK_N / 2> block;
#else
    const int block = key;
    MaskFragment<BLOCK_N / 2> mask[ROW_TILES];
#endif
    if (STAGES == 2 && idle) return copy_to_other_stage(next, more);
    if (!idle) {
#if CHOSEN
      block.fetch(p.lists, work.list, members[0], key);
#else
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) mask[m].fetch(p, rows[m], key, partial ? work.tile.keys : 0);
#endif
      mma_ABt<SLICES<DIM>, PITCH<DIM>>(s, q, memory + K_AT + stage);
    }
    if (STAGES == 1) {
      source.await_values(memory + V_AT);
      if (more) source.copy_keys<true>(p, work, memory + K_AT, next);
    }
    if (idle) return;

#if CHOSEN
    source.correct_scores(s[0]);
    block.score(s[0], p, work.list, work.tile, rows[0]);
#else
      // The row tiles share each branch, since few instructions lie between them.
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      source.correct_scores(s[m]);
      apply_score_steps(s[m], p, rows[m], key, mask[m], partial);
    }
    if (HAS_MASK_FUNCTION && partial) {
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) mask_by_function(s[m], p, rows[m], key);
    }
    if (!full) {
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) mask_by_position(s[m], p, rows[m], key, {work.tile.keys, work.tile.keys});
    }
#endif
    copy_to_other_stage(next, more);  // Here it delays no product.
    OperandA<BLOCK_N> probs[ROW_TILES];
    online_softmax(s, probs, block);
    if (ELEMENT == kFloat32) {
      mma_AB<PITCH<DIM_V>>(o, s, memory + V_AT + stage);
    } else {
      mma_AB<PITCH<DIM_V>, VALUES_BY_COLUMN>(o, probs, memory + V_AT + stage);
    }
  }

  // Goes through the visible blocks from `end` down to `first`, in segments (see carry.cuh). Only the tile's last block
  // can be short.
  FV_INLINE void mainloop(int first, int end) {
    const Tile& t = work.tile;
    const TileBlocks blocks = {p.block_mask, 2 * first_entry(p.block_mask, p, t.batch, t.head_group, t.place)};
    const int lowest = first * BLOCK_N;
    int key = BLOCK_MASK ? blocks.before(end * BLOCK_N, lowest) : (end - 1) * BLOCK_N;
    if (BLOCK_MASK && key < lowest) return;
    copy_queries();
    source.copy_keys<false>(p, work, memory + K_AT, key);
    if (DENSE_KEYS) source.copy_values<false>(p, work, memory + V_AT, key);  // A short row waits for memory once.
    const int last_position = position(min(first_row + 16 * ROW_TILES, t.rows - t.row) - 1);
    const int reach = CHOSEN ? end * BLOCK_N : last_position + p.window_right + 1;
    const int visible_end = uniform(t.row + first_row < t.rows ? reach : 0);
    const FullKeys full = FullKeys::of(p, uniform(position(first_row)), uniform(last_position), t.keys);
    source.await_keys(memory + K_AT);
    if (!DENSE_KEYS) source.copy_values<false>(p, work, memory + V_AT, key);
    q.start(memory + first_row * PITCH<DIM>);

    Carry<DIM_V / 2> carry[ROW_TILES];
    for (bool resumed = false;; resumed = true) {
      const int stop = max(lowest, key + BLOCK_N - SEGMENT_KEYS);
      do {
        const int next = blocks.before(key, lowest);
        const bool more = BLOCK_MASK ? next >= lowest : key > lowest;
        attend(key, next, more, key >= visible_end, blocks.is_partial(key), full.cover(key, BLOCK_N));
        key = next;
        if (more) {
          source.await_keys(memory + K_AT);
          if (STAGES == 1) source.copy_values<true>(p, work, memory + V_AT, key);
          if (STAGES == 2) stage ^= STAGE_BYTES;
        }
      } while (key >= stop);
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
#pragma unroll
        for (int i = 0; ELEMENT == kFloat32 && i < DIM_V / 2; ++i) o[m][i] *= p.value_shrink;
        if (resumed) carry[m].add_to(softmax[m], o[m], p.rate);
        if (key >= lowest) carry[m].keep(softmax[m], o[m]);
      }
      if (key < lowest) return;
      reset();
    }
  }

  FV_INLINE void epilogue(const Partials& partials, u32 split) {
    const Tile& t = work.tile;
    const bool leads = threadIdx.x % 4 == 0;
    source.report_faults(p, work);
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      const int m = i / 2, r = i % 2;
      if (r == 0) source.correct_results(o[m], softmax[m].row_sum);
#if CHOSEN
      if (r == 0) check_results(p, work, own_row(m, 0), o[m], softmax[m].row_sum);
#endif
      const float row_max = softmax[m].row_max[r], sum = quad_sum(softmax[m].row_sum[r]);
      const WorkTile::Place place = work.place(p, own_row(m, r));
      if (PREFIXES == kSharedKeys || partials.count > 1) {
        if (place.present) store_partial_row(partials.at(p, own_row(m, r), split), o[m], r, row_max, sum);
      } else {
        const RowEnd end = finish_row<WEIGHT_BIAS>(p, place.head, row_max, sum, t.bad);
        const int row = t.first_q + place.query;
        const bool stored = DENSE_KEYS && try_to_store_vectors(p, place.present, t.batch, row, place.head, work.column,
                                                               o[m], r, end.factor);
        if (!place.present) continue;
        if (!stored) store_row(p, t.batch, row, place.head, work.column, o[m], r, end.factor);
        if (leads && work.column == 0) store_statistics(p, t.batch, row, place.head, end);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS) attention(const __grid_constant__ SplitKvParams p) {
  extern __shared__ __align__(128) char memory[];
  admit_combine();
  // A split's first copies go to Q and K, which no warp reads after the last barrier of the split before.
  for_each_split(p, [&](const Split& split) {
    Warp warp = {p, split.work, shared_address(memory), uniform(threadIdx.x / 32) * 16 * ROW_TILES};
    warp.start();
    if (split.first < split.end) warp.mainloop(split.first, split.end);
    warp.epilogue(split.partials, split.number);
  });
}
