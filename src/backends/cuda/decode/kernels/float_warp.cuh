// A warp of attention.cu, for keys and values in 16 bits or fp8, and a tile of 16 rows. They go straight to registers,
// and it loads the next as soon as it has used those before.
//
// A long decode runs near the speed of a kernel that only reads the pages. What a paged one loses to an unpaged one
// comes from reading the lengths first, from the combine, and from scattered pages. These were tried, and do not pay:
//   - Prefetching keys into L2 gains a paged cache nothing measurable, and slows fp8 and unpaged ones.
//   - An evict-first hint only seems to help, after a benchmark has flushed L2 by writing.
//   - Loading whole pages by TMA is at most 2% faster.
//   - On half of the SMs, beside a prefill, prefetching into L2 does not raise an SM's rate of about 40 GB/s.
#pragma once

#include "backends/cuda/common/kernels/carry.cuh"
#include "backends/cuda/common/kernels/mma.cuh"
#include "backends/cuda/common/kernels/scores.cuh"
#include "backends/cuda/decode/kernels/key_runs.cuh"
#include "backends/cuda/decode/kernels/team.cuh"

using Scores = Accumulator<4 * RUN>;
using Probabilities = OperandA<4 * RUN>;
static_assert(BLOCK_M == 16 && BLOCK_N == 4 * RUN * WARPS && DIM * 2 <= PARTIAL_FLOATS * 4, "the plan");

struct TeamMemory {
  struct {
    WarpResults results;
  } warps[WARPS];
};

struct Warp {
  const SplitKvParams& p;
  const WorkTile work;
  const Member member;
  TeamMemory& memory;

  const int warp = member.warp, lane = member.lane;
  // Where this lane keeps its A operands of Q K^T, until the warp's results take their place
  const u32 q = shared_address(memory.warps[warp].results) + 16 * lane;

  RunFinder finder;
  Keys keys;
  Values values;
  ScoreRow rows[2];
  LazySoftmax softmax;
  Accumulator<DIM_V> o;

  FV_INLINE void reset() {
    softmax.reset();
    softmax.unsafe_shift = true;
#pragma unroll
    for (float& value : o) value = 0;
  }

  // `meanwhile` runs while the loads are in flight.
  template <class Action>
  FV_INLINE void load_queries(Action meanwhile) {
    const Tile& t = work.tile;
    u32 words[2][DIM / 32][4] = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const WorkTile::Place place = work.place(p, lane / 4 + 8 * r);
      const char* row = address_of<ELEMENT>(p.q, t.batch, t.first_q + place.query, place.head);
      rows[r] = ScoreRow::at(p, t.batch, place.head, place.index, place.position, t.first_key);
#pragma unroll
      for (int k = 0; k < DIM / 16; k += 2) {
        const int column = Keys::query_column(k);
        load_words(words[r][k / 2], row + 2 * column, place.present && column < p.dim);
      }
    }
    meanwhile();
#pragma unroll
    for (int k = 0; k < DIM / 16; ++k) {
      const u32 *upper = words[0][k / 2] + k % 2 * 2, *lower = words[1][k / 2] + k % 2 * 2;
      store_shared(q + k * 32 * 16, {int(upper[0]), int(lower[0]), int(upper[1]), int(lower[1])});
    }
  }

  FV_INLINE void mma_QKt(Scores& s) const {
#pragma unroll
    for (float& score : s) score = 0;
#pragma unroll
    for (int k = 0; k < DIM / 16; ++k) {
      const int4 words = load_shared(q + k * 32 * 16);
      const u32 a[4] = {u32(words.x), u32(words.y), u32(words.z), u32(words.w)};
#pragma unroll
      for (int n = 0; n < Keys::TILES; ++n) {
        u32 b[2];
        keys.operand(b, n, k);
        mma(s + 4 * n, a, b);
      }
    }
  }

  // This lane's run starts at `key`.
  FV_INLINE void score(Scores& s, int key, float key_scale) const {
#pragma unroll
    for (int i = 0; FP8 && i < 2 * RUN; ++i) s[i] *= key_scale;

#pragma unroll
    for (int n = 0; n < Keys::TILES; ++n) {
      auto& tile = reinterpret_cast<Accumulator<8>&>(s[4 * n]);
      const int start = key + 2 * n - first_column();  // undoes the order of keys in key_runs.cuh
      apply_score_steps(tile, p, rows, start, {});
      mask_by_position(tile, p, rows, start, {work.tile.keys, work.tile.keys});
    }
  }

  FV_INLINE void accumulate_PV(const Probabilities& probs) {
#pragma unroll
    for (int k = 0; k < RUN / 4; ++k) {
#pragma unroll
      for (int n = 0; n < DIM_V / 8; ++n) {
        const u32 b[2] = {values.pair(n, 4 * k), values.pair(n, 4 * k + 2)};
        mma(o + 4 * n, probs[k], b);
      }
    }
  }

  // Goes through the blocks from `end` down to `first`.
  FV_INLINE void mainloop(int first, int end) {
    const Tile& t = work.tile;
    const u32 head = work.kv_head(p);
    const int offset = (4 * warp + lane % 4) * RUN;
    const auto look_up = [&](int block) { finder.look_up(p, t, block * BLOCK_N + offset, block >= first); };
    int block = end - 1;
    look_up(block);
    const float key_scale = scale_of(p.paging.k, head);
    Run run;
    const auto find_block = [&](int next) {
      run = finder.take(p, t, head);
      look_up(next - 1);
    };
    load_queries([&] {
      find_block(block);
      keys.load(p, run);
      values.load(p, run);
    });

    Carry<DIM_V / 2> carry;
    for (bool resumed = false;; resumed = true) {
      const int stop = max(first, block + 1 - SEGMENT_KEYS / (4 * RUN));
#pragma unroll 1
      for (; block >= stop; --block) {
        Scores s;
        Probabilities probs;
        const int count = run.count;
        mma_QKt(s);
        find_block(block - 1);
        keys.load(p, run);
        score(s, block * BLOCK_N + offset, key_scale);
        softmax.step(s, o, p.rate, probs);
        // A weight of 0 would not hide a NaN.
        if (any_lane(count < RUN)) values.clear_from(count);
        accumulate_PV(probs);
        values.load(p, run);
      }
      if (resumed) carry.add_to(softmax, o, p.rate);
      if (block < first) return;
      carry.keep(softmax, o);
      reset();
    }
  }

  FV_INLINE void write_partial(WarpResults& results) const {
    const bool bad_page = finder.report(p, work.tile);
    const bool bad = !check_scales(p, work.kv_head(p)) || bad_page;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = lane / 4 + 8 * r;
      const float sum = quad_sum(softmax.row_sum[r]);
      if (work.tile.row + row >= work.tile.rows) continue;
      float* to = results[row];
#pragma unroll
      for (int i = 0; i < DIM_V / 4; ++i)
        to[Values::column(i / 2, first_column() + i % 2)] = o[i / 2 * 4 + 2 * r + i % 2];
      to[DIM_V] = softmax.row_max[r];
      to[DIM_V + 1] = bad ? not_a_number() : sum;
    }
  }
};
