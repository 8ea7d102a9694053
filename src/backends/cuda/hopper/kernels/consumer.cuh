// A warpgroup of the Hopper attention kernel, which computes 64 query rows of each tile.
#pragma once

#include "backends/cuda/common/kernels/carry.cuh"
#include "backends/cuda/common/kernels/dropout.cuh"
#include "backends/cuda/common/kernels/epilogue.cuh"
#include "backends/cuda/common/kernels/function_mask.cuh"
#include "backends/cuda/common/kernels/sm90/wgmma.cuh"
#include "backends/cuda/hopper/kernels/layout.cuh"
#include "backends/cuda/hopper/kernels/optimistic_softmax.cuh"

constexpr bool Q_AHEAD = Q_STAGES == 2 || Q_IN_REGS;  // the next tile's Q can be loaded before this one's last product

enum Products { NO_PRODUCT, PV_ONLY, QK_ONLY, PV_AND_QK };
// A plain block is a later one that nothing masks.
enum BlockKind { FIRST_BLOCK, LATER_BLOCK, PLAIN_BLOCK };

// Two groups have no time to spare for asking whether each block is masked, so plain ones get a loop of their own.
constexpr bool HAS_PLAIN_RUNS = GROUPS == 2 && HAS_MASK_FUNCTION && !POSITIONAL && !DROPOUT && Q_AHEAD;

// Descriptors live in uniform registers, so whatever leads to them or to a branch passes through uniform(). When ptxas
// gives up on that, which spills also provoke, the machine code has R2UR between the HGMMAs.
struct Consumer {
  const HopperParams& p;
  const Shared sm;
  const int group, warp, lane;  // warp within the group
  // The start of shared memory over 16. Coming from a shuffle, it is kept and not worked out again in every step.
  const u32 origin = uniform(sm.base / 16);

  Ring<STAGES> kv_ring;
  OptimisticSoftmax softmax;
  Accumulator<BLOCK_N> s;
  OperandA<BLOCK_N> probs;
  Accumulator<DIM_V> o;
  OperandA<DIM> q;
  MaskFragment<BLOCK_N / 2> mask;
  FunctionMask<BLOCK_N / 2> stored_mask;  // of the next partial block, which has job.blocks.slot
  Job job;
  Run plain_run;  // after the block whose scores are being computed
  ScoreRow rows[2];
  DropoutMask<> dropout;
  int q_buffer;
  u32 o_parity;
  float factors[2];  // see RowEnd

  FV_INLINE int own_row(int r) const { return 16 * warp + lane / 4 + 8 * r; }
  FV_INLINE u32 fragment_offset(int k) const { return swizzled(64, 16 * warp + lane % 16, 2 * k + lane / 16); }
  FV_INLINE void release_q(bool now) const { sm.q_empty(q_buffer).arrive(now && lane == 0); }

  FV_INLINE void receive_job(Ring<Q_STAGES> stage) {
    q_buffer = stage.slot * GROUPS + group;
    sm.q_full(q_buffer).wait(stage.parity);
    const int4 a = load_shared(sm.job(q_buffer)), b = load_shared(sm.job(q_buffer) + 16);
    const int4 c = Job::HAS_MORE ? load_shared(sm.job(q_buffer) + 32) : int4{};
    const BlockBits bits = receive_block_bits(sm.job(q_buffer) + 48);
    const int4 scales = SCALED ? load_shared(sm.job(q_buffer) + Job::SCALES_AT) : int4{};
    if (Q_IN_REGS) {
#pragma unroll
      for (int k = 0; k < DIM / 16; ++k) load_fragment(q[k], sm.q(q_buffer) + fragment_offset(k));
    }
    job = {{uniform(a.x), uniform(a.y), uniform(a.z), uniform(a.w)},
           uniform(b.x),
           uniform(b.y),
           uniform(b.z),
           uniform(b.w)};
    if (HAS_BLOCK_MASK) job.blocks = {{uniform_bits(bits.visible), uniform_bits(bits.partial)}, uniform(c.y)};
    if (HAS_MASK_FUNCTION) {
      job.blocks.trailing = uniform(c.z);
      job.blocks.slot = uniform(c.w);
    }
    job.key_scale = SCALED ? __int_as_float(uniform(scales.x)) : 1;
    job.value_scale = SCALED ? __int_as_float(uniform(scales.y)) : 1;
    if (Q_IN_REGS) pin(q);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rows[r] = ScoreRow::at(p, job.rows.batch, job.rows.head, job.rows.first + own_row(r), job.position + own_row(r),
                             job.first_key);
      rows[r].index = c.x + own_row(r);  // In a packed batch, it is not the tensor's row.
      dropout.start(p, r, job.rows.batch, job.rows.head, rows[r].index, job.first_key);
    }
  }

  // Turns this warp's part of the next stage from fp8 into elements. A loader's warp alone would take twice a step's
  // time.
  FV_INLINE void widen_next_stage() const {
    constexpr int STRIPES = STAGE_BYTES / 1024, WARPS = 4 * GROUPS, EACH = ceil_div(STRIPES, WARPS);  // of 8 rows
    const int first = 4 * group + warp;
    const u32 at = sm.v(kv_ring.slot) + first * 1024 + PanelRow::place(0);
    const auto is_own = [&](int i) { return (i + 1) * WARPS <= STRIPES || first + i * WARPS < STRIPES; };
    const auto widened = [](int a, int b) {
      return int4{int(fp8_to_elements(a, false)), int(fp8_to_elements(a, true)), int(fp8_to_elements(b, false)),
                  int(fp8_to_elements(b, true))};
    };
    sm.kv_copied(kv_ring.slot).wait(kv_ring.parity);
    int4 codes[EACH] = {};
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (is_own(i)) codes[i] = load_shared(at + i * WARPS * 1024);
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (!is_own(i)) continue;
      store_shared(at + i * WARPS * 1024, widened(codes[i].x, codes[i].y));
      store_shared((at ^ 16) + i * WARPS * 1024, widened(codes[i].z, codes[i].w));
    }
    fence_async_proxy();
    __syncwarp();
    sm.kv_full(kv_ring.slot).arrive(lane == 0);
  }

  FV_INLINE FullKeys full_keys() const { return FullKeys::of(p, job.position, job.position + 63, job.keys); }

  FV_INLINE void find_plain_run(const Blocks<>& blocks) {
    const auto before = [](int block) { return block <= 0 ? 0 : ~u64(0) >> max(kSegmentBlocks - block, 0); };
    const FullKeys full = full_keys();
    const u64 covered = before(full.end / BLOCK_N) & ~before(WINDOW ? ceil_div(full.first, BLOCK_N) : 0);
    plain_run = blocks.run_among(covered & ~job.blocks.bits.partial);
    asm volatile("" : "+r"(plain_run.count), "+l"(plain_run.left));  // here, and not after the wait that follows
  }

  FV_INLINE void fetch_mask(int block, bool exists = true) {
    mask = {};  // adds nothing
    if (exists && job.is_partial(block)) mask.fetch(p, rows, block * BLOCK_N, job.keys);
  }

  // One step of the ping-pong: O (+)= P V for the block before, and S = Q K^T for the last of `blocks`. Every group
  // takes every step and releases every stage, even one that it has no use for.
  template <Products PRODUCTS, BlockKind KIND = LATER_BLOCK>
  FV_INLINE void mma_step(bool add, const Blocks<>& blocks) {
    constexpr bool PV = PRODUCTS & PV_ONLY, QK = PRODUCTS & QK_ONLY;
    const auto stage = kv_ring.take();
    const u32 stage_at = origin + Shared{0}.v(0) / 16 + stage.slot * (STAGE_BYTES / 16);
    const Operand<BLOCK_N, true> values(stage_at);
    const Operand<BLOCK_N> keys(stage_at + V_BYTES / 16);
    if (PV) {
      pin(o);
      pin(probs);
    }
    sm.kv_full(stage.slot).wait(stage.parity);
    if (COPIES_ROWS && !FP8) fence_async_proxy();  // The loaders cannot, as they do not wait for their copies.
    ping_pong_wait(group);
    wgmma_fence();
    if (PV) gemm<BLOCK_N / 16>(o, probs, values, add);
    if (QK && Q_IN_REGS) gemm<DIM / 16>(s, q, keys, false);
    if (QK && !Q_IN_REGS) gemm<DIM / 16>(s, Operand<64>(origin + q_buffer * (Q_BYTES / 16)), keys, false);
    ping_pong_pass<GROUPS>(group);
    if (FP8) widen_next_stage();  // while the tensor cores work
    if (QK && KIND == FIRST_BLOCK) fetch_mask(blocks.last);
    if (HAS_PLAIN_RUNS && QK && KIND != PLAIN_BLOCK) find_plain_run(blocks);
    wgmma_wait<0>();
    sm.kv_empty(stage.slot).arrive(lane == 0);
    if (QK && !Q_AHEAD) release_q(blocks.count() == 1);
    if (PV) pin(o);
    if (QK) pin(s);
  }

  FV_INLINE void apply_mask_function(int block) {
    if (job.blocks.slot == 0) return mask_by_function(s, p, rows, block * BLOCK_N);
    stored_mask.apply(s);
    stored_mask.load(p.schedule.stored, --job.blocks.slot);
  }

  template <BlockKind KIND>
  FV_INLINE void online_softmax(Blocks<> blocks, FullKeys full) {
    const int block = blocks.last;
#pragma unroll
    for (int i = 0; SCALED && i < BLOCK_N / 2; ++i) s[i] *= job.key_scale;
    apply_score_steps(s, p, rows, block * BLOCK_N, mask, job.is_partial(block));
    if (MASK != kAbsent) {  // A step is too short to hide the loads, so the next block's start here.
      const bool more = blocks.advance();
      fetch_mask(blocks.last, more);
    }
    if (KIND != PLAIN_BLOCK) {
      if (HAS_MASK_FUNCTION && job.is_partial(block)) apply_mask_function(block);
      if (!full.cover(block * BLOCK_N, BLOCK_N)) mask_by_position(s, p, rows, block * BLOCK_N, {job.keys, job.keys});
    }
    if (KIND == FIRST_BLOCK && !job.follows()) softmax.start(s, p.rate);
    softmax.step<KIND == FIRST_BLOCK || (KIND == LATER_BLOCK && CAUTIOUS)>(s, probs, o, p.rate);
    dropout.apply(probs, p, block * BLOCK_N);
  }

  // Nothing in these blocks depends on which they are.
  FV_INLINE void take_plain_run(Blocks<>& blocks, bool& add) {
    blocks.pass_over(plain_run);
#pragma unroll 1
    for (int left = plain_run.count; left > 0; --left, add = true) {
      mma_step<PV_AND_QK, PLAIN_BLOCK>(add, blocks);
      online_softmax<PLAIN_BLOCK>({}, {});
    }
  }

  // The rows' normalising factors and log-sum-exps. Unless there are segments to combine, this comes before the last P
  // V, where the group has more time than after it.
  FV_INLINE void end_rows(const Job& done) {
    const RowSpan span = done.rows;
    const float sums[2] = {quad_sum(softmax.row_sum[0]), quad_sum(softmax.row_sum[1])};
    RowEnd ends[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      ends[r] = finish_row<WEIGHT_BIAS>(p, span.head, softmax.row_max[r], sums[r], done.flags & Job::BAD);
      factors[r] = ends[r].factor;
    }
    const int r = lane % 2;
    if (lane % 4 < 2 && own_row(r) < span.count) {
      const RowEnd end = {0, r ? ends[1].row_max : ends[0].row_max, r ? ends[1].log_sum : ends[0].log_sum};
      store_statistics(p, span.batch, span.first + own_row(r), span.head, end);
    }
    __syncwarp();  // Without it, ptxas gives up on uniform registers.
  }

  // Writes scale(accumulator, its row's factor) to the staging buffer. Returns whether any may not be finite.
  template <class Scale>
  FV_INLINE bool write_output(Scale scale) const {
    const auto pair = [&](int i) {
      return pack<OUTPUT>(scale(o[i], factors[row_of(i)]), scale(o[i + 1], factors[row_of(i)]));
    };
    OverflowCheck<OUTPUT> check;
#pragma unroll
    for (int k = 0; k < DIM_V / 16; ++k) {
      const u32 pairs[4] = {pair(8 * k), pair(8 * k + 2), pair(8 * k + 4), pair(8 * k + 6)};
      store_fragment(sm.o(group) + fragment_offset(k), pairs);
      check.add(pairs[0], pairs[1]);
      check.add(pairs[2], pairs[3]);
    }
    return any_lane(check.failed());
  }

  FV_INLINE void stage_output(RowSpan span) {
    sm.o_empty(group).wait(o_parity ^= 1);
    if (warp == 0 && lane == 0) {
      send(sm.o_rows(group), span);
      store_shared(sm.o_rows(group) + 16, {job.keys != Job::NONE});
    }
    if (__builtin_expect(write_output([](float total, float factor) { return total * factor; }), 0)) {
      write_output([](float total, float factor) { return normalise<OUTPUT>(total, factor); });
    }
    fence_async_proxy();
    sm.o_full(group).arrive();
  }

  // For combine.cu, which numbers a head's tiles from the last.
  FV_INLINE void store_partial(const Job& done) const {
    const RowSpan span = done.rows;
    const u32 tile = (span.batch * p.head_groups + span.head + 1) * ceil_div(p.seq_q, 64) - 1 - span.first / 64;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = quad_sum(softmax.row_sum[r]);
      const u64 partial = (u64(tile) * 64 + own_row(r)) * p.splits + (done.flags >> Job::SPLIT_SHIFT);
      if (own_row(r) < span.count)
        store_partial_row(p.partials + partial * (DIM_V + kPartialExtra), o, r, softmax.row_max[r], sum);
    }
    __syncwarp();
  }

  FV_INLINE void epilogue(const Job& done, Carry<DIM_V / 2>& carry) {
    const RowSpan span = done.rows;
    if (__builtin_expect(done.is_segment(), SPLITS_KEYS)) {
      if (ELEMENT == kBfloat16) softmax.make_room(o, p.rate);
      if (done.flags & Job::RESUMES) carry.add_to(softmax, o, p.rate);
      if (done.flags & Job::CONTINUES) return carry.keep(softmax, o);
      if (SPLITS_KEYS) return store_partial(done);
      end_rows(done);
    }
    if (SCALED) {  // The product of the factor and the scale could overflow.
#pragma unroll
      for (int i = 0; i < DIM_V / 2; ++i) o[i] *= factors[row_of(i)];
      factors[0] = factors[1] = done.value_scale;
    }
    if (STAGED_OUTPUT) stage_output(span);
#pragma unroll
    for (int r = 0; !STAGED_OUTPUT && r < 2; ++r) {
      if (own_row(r) < span.count) store_row(p, span.batch, span.first + own_row(r), span.head, 0, o, r, factors[r]);
    }
  }

  FV_INLINE void sit_out(int steps) {
#pragma unroll 1
    for (int i = 0; i < steps; ++i) mma_step<NO_PRODUCT>(false, {});
  }

  FV_INLINE void run() {
    Carry<DIM_V / 2> carry;
    Ring<Q_STAGES> q_ring;
    Job last = {{}, 0, 0, Job::NONE};  // the job whose epilogue is still to come
    bool add = false;                  // whether O holds anything yet
    o_parity = group >= O_RING;
    if (group == GROUPS - 1) ping_pong_pass<GROUPS>(group);
    if (FP8) widen_next_stage();

    for (;;) {
      receive_job(q_ring.take());
      const bool pending = last.keys != Job::NONE, more = job.keys != Job::NONE;
      const bool owes_product = pending && last.blocks.trailing == 0;  // the final P V

      // Blocks come last to first. This group sits out those at either end that only other groups can see.
      const int visible_end = job.rows.count > 0 ? min(job.keys, job.position + job.rows.count + p.window_right) : 0;
      Blocks<> blocks = Blocks<>::of(visible_end, job.blocks.bits.visible);
      const int of_tile = HAS_BLOCK_MASK ? job.blocks.of_tile : blocks_for(job.keys);
      const int skipped = of_tile - job.blocks.trailing - blocks.count();
      if (job.blocks.slot != 0) {
        job.blocks.slot += blocks.count_among(job.blocks.bits.partial) - 1;
        stored_mask.load(p.schedule.stored, job.blocks.slot);
      }
      const bool overlapped = owes_product && more && skipped == 0;  // the last P V and the first Q K^T share a step
      if (overlapped) {
        mma_step<PV_AND_QK, FIRST_BLOCK>(add, blocks);
      } else if (owes_product) {
        mma_step<PV_ONLY>(add, blocks);
      }
      if (pending && !last.leads()) epilogue(last, carry);
      if (!more) return sit_out(pending && !owes_product);
      if (!overlapped) {
        sit_out(skipped - owes_product);
        mma_step<QK_ONLY, FIRST_BLOCK>(false, blocks);
      }
      if (Q_IN_REGS) release_q(true);

      const FullKeys full = full_keys();
      online_softmax<FIRST_BLOCK>(blocks, full);
      for (add = job.follows();; add = true) {
        if (HAS_PLAIN_RUNS) take_plain_run(blocks, add);
        if (!blocks.advance()) break;
        mma_step<PV_AND_QK>(add, blocks);
        online_softmax<LATER_BLOCK>(blocks, full);
      }
      if (Q_AHEAD && !Q_IN_REGS) release_q(true);
      factors[0] = factors[1] = 0;  // frees their registers in the loop
      if (!job.is_segment() && !job.leads()) end_rows(job);
      if (job.blocks.trailing > 0) {
        mma_step<PV_ONLY>(add, blocks);
        sit_out(job.blocks.trailing - 1);
      }
      last = job;
    }
  }
};
