// A warpgroup of the 8-bit Hopper kernel, which computes 64 query rows of each tile.
#pragma once

#include "backends/cuda/common/kernels/eight_bit/epilogue.cuh"
#include "backends/cuda/common/kernels/eight_bit/softmax.cuh"
#include "backends/cuda/common/kernels/function_mask.cuh"
#include "backends/cuda/common/kernels/sm90/wgmma_8bit.cuh"
#include "backends/cuda/hopper/kernels/eight_bit/layout.cuh"

constexpr int SLAB = DIM_V < 128 ? DIM_V : 128, SLABS = DIM_V / SLAB;  // channels in one P V
// The keys whose scores are under way while P V is added to O. The scores of the rest take over P V's registers.
constexpr int EARLY_KEYS = SLABS > 1 ? 0 : BLOCK_N == 128 ? 128 : DIM_V == 64 ? 192 : 112;
constexpr bool PING_PONG = SLABS == 1, Q_IN_REGS = DIM == 64 && DIM_V == 64;
// The highest byte that is not NaN, which is 448.
constexpr int TOP_BYTE = 126;
constexpr float LOG2_TOP_WEIGHT = 8.807355f;

// Each is clamped to 0..255.
FV_INLINE u32 pack_bytes(int a, int b, int c, int d) {
  u32 bytes;
  asm("{.reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0; cvt.pack.sat.u8.s32.b32 %0, %2, %1, high;}"
      : "=r"(bytes)
      : "r"(a), "r"(b), "r"(c), "r"(d));
  return bytes;
}

struct Consumer {
  const HopperEightBitParams& p;
  const int group, warp;  // warp within the group
  u32 lane;

  Ring<STAGES> ring;
  u32 number;  // of the job
  u32 q[DIM / 32][4];
  float query_rates[2];
  int s[SCORES];
  u32 weights[BLOCK_N / 32][4];
  Accumulator<DIM_V> o;
  float sum[2], base[2];          // O and the sums are in the unit 2^base. A quad's first lane has the sums.
  float shift[2], value_inverse;  // The weights' P V is in the unit 2^shift, and their sums in that times this.
  float factor[2];                // 2^(shift - base)
  // With a mask function
  BlockNote note;
  FunctionMask<SCORES> function_mask;

  FV_INLINE int own_row(int r) const { return 64 * group + 16 * warp + lane / 4 + 8 * r; }
  FV_INLINE u32 own_slot() const { return group == 0 ? note.slots[0] : note.slots[1]; }

  FV_INLINE u32 await_stage() {
    Shared::full(ring.slot).wait(ring.parity);
    if (BLOCK_MASK) {
      const int4 words = load_shared(Shared::note(ring.slot));
      note = {words.x, uniform(words.y), u32(words.z), u32(words.w)};
      if (own_slot() != 0) function_mask.load(p.schedule.stored, own_slot());
    }
    return ring.take().slot;
  }

  FV_INLINE void prepare_queries() {
    const Job& job = Shared::job(number);
    const Calibration& calibration = calibration_of(p.quantized, job.quantized_head);
    const auto factors = [&](int v) {
      return STAGES_QUERIES ? Vector::from_shared(Shared::calibration() + 2 * channel_of(lane, v))
                            : Vector::at(calibration.query_factors + channel_of(lane, v));
    };
    const auto centre = [&](int v) {
      return STAGES_QUERIES ? Vector::from_shared(Shared::calibration() + 2 * (DIM + channel_of(lane, v)))
                            : Vector::at(calibration.key_centre + channel_of(lane, v));
    };
    RowPair queries = {lane};
#pragma unroll
    for (int i = 0; i < 2 * VECTORS; ++i) {
      const int r = i / VECTORS, v = i % VECTORS;
      const u32 staged = Shared::raw_queries(group) + swizzled(64, own_row(0) % 64, 4 * v + lane % 4) + 8 * r * 128;
      queries.rows[r][v] = STAGES_QUERIES ? Vector::from_shared(staged)
                                          : Vector::load(p.q, job.query(p, own_row(r)), channel_of(lane, v), p.dim);
    }
    if (needs_centre(p)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        store_word(Shared::centre_score(number, own_row(r)),
                   __float_as_uint(score_of_centre(p, queries.rows[r], centre)));
      }
    }
    quantize_queries<QueryTile>(p, queries, factors, Shared::queries(group), own_row(0) % 64, query_rates);
    __syncwarp();
    Shared::job_empty().arrive_once();
    if (Q_IN_REGS) {
#pragma unroll
      for (int k = 0; k < DIM / 32; ++k) {
        load_fragment(q[k], Shared::queries(group) + QueryTile::at(16 * warp + lane % 16, 2 * k + lane / 16));
      }
      pin(q);
    } else {
      fence_async_proxy();
      await_group(group);
    }
  }

  // The scores of N keys. A descriptor whose strides are zero repeats its 128 bytes, which presets them to SCORE_BOUND.
  template <int FIRST, int N>
  FV_INLINE void issue_qk(u32 slot) {
    if constexpr (N > 0) {
      const auto keys = ByteOperand<KeyTile>::at<Shared::STAGE>(Shared::keys(0) + FIRST * KeyTile::WIDTH, slot);
      const auto queries = ByteOperand<QueryTile>::at<QueryTile::BYTES>(Shared::queries(0), group);
      IntegerMma<N>::set(s + FIRST / 2, Shared::all_255() >> 4, Shared::all_255() >> 4);
#pragma unroll
      for (int k = 0; k < DIM / 32; ++k) {
        if (Q_IN_REGS) IntegerMma<N>::add(s + FIRST / 2, q[k], keys.slice(k));
        if (!Q_IN_REGS) IntegerMma<N>::add(s + FIRST / 2, queries.slice(k), keys.slice(k));
      }
      wgmma_commit();
    }
  }

  template <int I, int N, class Combine>
  FV_INLINE void add_part(const float (&part)[N], Combine combine) {
#pragma unroll
    for (int i = 0; i < SLAB / 2; ++i) {
      float& total = o[I * SLAB / 2 + i];
      total = combine(total, part[i], row_of(i));
      asm volatile("" : "+f"(total)::"memory");
    }
    if constexpr (I == SLABS - 1) {
#pragma unroll
      for (int r = 0; r < 2; ++r) sum[r] = combine(sum[r], part[SLAB / 2 + 2 * r] * value_inverse, r);
    }
  }

  // Adds slab I of P V to O. The last slab brings the row sums, and the EARLY next scores are issued behind it.
  //
  // The branch also keeps ptxas from putting off the additions until their registers are needed, which spills.
  template <int I, int EARLY>
  FV_INLINE void add_slab(u32 slot) {
    constexpr bool LAST = I == SLABS - 1;
    using Mma = E4m3Mma<SLAB + 8 * LAST>;
    const auto values =
        ByteOperand<StagedValues>::at<Shared::STAGE>(Shared::values(0) + I * SLAB * StagedValues::WIDTH, slot);
    float part[SLAB / 2 + 4 * LAST];
    wgmma_fence();
    Mma::set(part, weights[0], values.slice(0));
#pragma unroll
    for (int k = 1; k < BLOCK_N / 32; ++k) Mma::add(part, weights[k], values.slice(k));
    wgmma_commit();
    issue_qk<0, EARLY>(slot);
    const bool rescales = any_lane(fmaxf(factor[0], factor[1]) > MOST_FACTOR);
    wgmma_wait<(EARLY > 0)>();
    if (LAST) Shared::values_empty(slot).arrive_once();
    pin(part);

    if (__builtin_expect(!rescales, 1)) {
      add_part<I>(part, [&](float total, float term, int r) { return fmaf(term, factor[r], total); });
    } else {
      float shrink[2], lower[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float raised = fmaxf(base[r], shift[r]);
        shrink[r] = fast_exp2(base[r] - raised);
        lower[r] = fast_exp2(shift[r] - raised);
        if (LAST) base[r] = raised;
      }
      add_part<I>(part, [&](float total, float term, int r) { return fmaf(total, shrink[r], term * lower[r]); });
    }
  }

  template <int EARLY>
  FV_INLINE void add_pv(u32 slot) {
    if constexpr (SLABS == 2) add_slab<0, 0>(slot);
    add_slab<SLABS - 1, EARLY>(slot);
  }

  // One step on the tensor cores: O += P V for the block before, and the start of S = Q K^T.
  FV_INLINE void mma_step(u32 slot) {
    if (PING_PONG) ping_pong_wait(group);
    add_pv<EARLY_KEYS>(slot);
    wgmma_fence();
    issue_qk<EARLY_KEYS, BLOCK_N - EARLY_KEYS>(slot);
    if (PING_PONG) ping_pong_pass<GROUPS>(group);
  }

  FV_INLINE void apply_mask_function() {
    if (own_slot() == 0) {
      const Job& job = Shared::job(number);
      const ScoreRow rows[2] = {job.score_row(own_row(0)), job.score_row(own_row(1))};
      function_mask.evaluate<false>(p, rows, note.block * BLOCK_N);
    }
    function_mask.apply(s, -1);
  }

  template <bool FIRST, bool MAY_HIDE>
  FV_INLINE void softmax(u32 slot, int block, bool by_position) {
    const int4 header = load_shared(Shared::header(slot));
    const bool has_outliers = MAY_HIDE && any_lane(header.w != 0);
    wgmma_wait<0>();
    pin(s);
    if (__builtin_expect(has_outliers, 0)) hide_outliers(s, Shared::header(slot), -1);
    Shared::keys_empty(slot).arrive_once();
    if (BLOCK_MASK && note.flags & BlockNote::PARTIAL) apply_mask_function();
    if (MAY_HIDE && by_position) mask_by_position(s, p, Shared::job(number), own_row(0), block * BLOCK_N);
    const WeightLine<8, TOP_BYTE, MAY_HIDE> line(s, query_rates, __int_as_float(header.x), __int_as_float(header.y));
#pragma unroll
    for (int word = 0; word < SCORES / 4; ++word) {
      const auto byte = [&](int b) { return line.bits(s, score_in_word(word, b)); };
      weights[word / 4][word % 4] = pack_bytes(byte(0), byte(1), byte(2), byte(3));
    }
    pin(weights);
    shift[0] = line.shift[0];
    shift[1] = line.shift[1];
    if (FIRST) {
#pragma unroll
      for (int i = 0; i < DIM_V / 2; ++i) o[i] = 0;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        sum[r] = 0;
        base[r] = shift[r];
      }
    }
    value_inverse = __int_as_float(header.z);
#pragma unroll
    for (int r = 0; r < 2; ++r) factor[r] = fast_exp2(shift[r] - base[r]);
  }

  template <bool MAY_HIDE>
  FV_INLINE void take_block(int block, bool by_position) {
    const u32 slot = await_stage();
    mma_step(slot);
    softmax<false, MAY_HIDE>(slot, block, by_position);
  }

  // The first block's scores have been issued.
  FV_INLINE void take_blocks(u32 slot, int keys) {
    const int position = uniform(Shared::job(number).position) + 64 * group;
    const FullKeys full = FullKeys::of(p, position, position + 63, keys);
    const auto is_cut = [&](int block) { return !full.cover(block * BLOCK_N, BLOCK_N); };
    int block = BLOCK_MASK ? uniform(note.block) : last_block(keys);
    softmax<true, true>(slot, block, is_cut(block));
    if (BLOCK_MASK) {
#pragma unroll 1
      while (!(note.flags & BlockNote::LAST)) {
        slot = await_stage();
        block = uniform(note.block);
        mma_step(slot);
        softmax<false, true>(slot, block, is_cut(block));
      }
      return;
    }
    // From this block up to the diagonal, nothing is hidden.
    const int outliers_end = uniform(Shared::job(number).outliers_end);
    const int first_plain = ceil_div(max(WINDOW ? max(full.first, outliers_end) : outliers_end, 0), BLOCK_N);
#pragma unroll 1
    while (block > 0) {
#pragma unroll 1
      for (; block > 0 && (block <= first_plain || is_cut(block - 1)); --block)
        take_block<true>(block - 1, is_cut(block - 1));
#pragma unroll 1
      for (; block > first_plain; --block) take_block<false>(0, false);
    }
  }

  // Of the job before this one. Only an ordinary job has keys and no outliers.
  template <bool ORDINARY>
  FV_INLINE void epilogue() {
    const Job& job = Shared::job(number - 1);
    float sums[2] = {__shfl_sync(ALL_LANES, sum[0], lane & ~3), __shfl_sync(ALL_LANES, sum[1], lane & ~3)};
    if (!ORDINARY && job.keys == 0) {
      sums[0] = sums[1] = 0;
#pragma unroll
      for (int i = 0; i < DIM_V / 2; ++i) o[i] = 0;
    }
    RowResults results = {p, p.quantized, job, own_row(0), lane, o};
    results.start(sums, {base[0] - LOG2_TOP_WEIGHT, base[1] - LOG2_TOP_WEIGHT});
    if (!ORDINARY && job.has_outliers()) results.add_outliers();
    results.store([&](int r) { return __uint_as_float(load_word(Shared::centre_score(number - 1, own_row(r)))); });
    __syncwarp();
  }

  // The P V before the first job and the Q K^T after the last work on whatever the stage holds, and are dropped.
  FV_INLINE void run() {
    if (PING_PONG && group == GROUPS - 1) ping_pong_pass<GROUPS>(group);
    for (bool joins = false;; ++number) {
      const int keys = Shared::await_job(number);
      // Reading it anew keeps what is worked out from it from holding registers throughout.
      asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
      if (JOINS_TILES && keys != Job::NONE) prepare_queries();
      const u32 slot = await_stage();
      if (JOINS_TILES && joins) {
        mma_step(slot);
        epilogue<true>();
      } else {
        add_pv<0>(slot);
        if (number > 0) epilogue<false>();
        if (!JOINS_TILES && keys != Job::NONE) prepare_queries();
        wgmma_fence();
        issue_qk<0, EARLY_KEYS>(slot);
        issue_qk<EARLY_KEYS, BLOCK_N - EARLY_KEYS>(slot);
      }
      if (keys == Job::NONE) return wgmma_wait<0>();
      take_blocks(slot, keys);
      joins = uniform(Shared::job(number).keys > 0 && !Shared::job(number).has_outliers());
    }
  }
};
