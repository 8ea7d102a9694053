// A warpgroup of the Hopper backward kernel, which has 64 own rows of each work tile.
#pragma once

#include "backends/cuda/common/kernels/backward/epilogue.cuh"
#include "backends/cuda/hopper/kernels/backward_handover.cuh"

// A group with COMPUTES_P works out P, and from it dV. One with COMPUTES_DS works out dS, and from it dQ or dK. As in
// consumer.cuh, whatever leads to a descriptor or a branch passes through uniform().
template <bool COMPUTES_P, bool COMPUTES_DS>
struct Consumer : Handover {
  static constexpr bool SUMS_V = COMPUTES_P && BY_KEYS;
  // The product adds -delta or starts from it, which spares the registers that would hold it until that is done.
  static constexpr bool DP_HAS_DELTA = BY_KEYS && !DROPOUT;
  static constexpr bool DQ_IN_EVERY_STEP = ADDS_DQ && PANELS<0> == GROUPS;

  const Maps& maps;

  WorkTile work;
  Ring<STAGES> ring;
  Recompute recompute;
  OwnStatistics own_statistics;
  ColumnAdder adder;
  Accumulator<DIM> sums;  // dK in the pass over keys, and otherwise dQ
  Accumulator<DIM_V> sums_v;

  FV_INLINE void ping_pong_wait() const {
    if (PING_PONG) ::ping_pong_wait(group);
  }
  FV_INLINE void ping_pong_pass() const {
    if (PING_PONG) ::ping_pong_pass<GROUPS>(group);
  }
  FV_INLINE void pin_sums() {
    if (COMPUTES_DS) pin(sums);
    if (SUMS_V) pin(sums_v);
  }

  FV_INLINE Operand<OWN_ROWS> own(int side) const {
    return Operand<OWN_ROWS>(origin + Offsets::own(side) / 16 + first_row * 8);
  }
  template <bool TRANSPOSED>
  FV_INLINE Operand<BLOCK_N, TRANSPOSED> streamed(int side, int stage) const {
    return Operand<BLOCK_N, TRANSPOSED>(origin + Offsets::streamed(side) / 16 + stage * (STAGE_BYTES / 16));
  }

  FV_INLINE auto statistics(int stage) const {
    if constexpr (BY_KEYS) {
      const u32 at = sm.statistics(stage);
      return block_statistics<SCORES>([at](int k, int byte) { return load_shared(at + k * ROW_TILE_BYTES + byte); });
    } else {
      return own_statistics;
    }
  }

  // S on side 0, and dP on side 1. An addend comes last, so that until then S has the forward pass's bits.
  template <int SIDE, int N>
  FV_INLINE void issue_scores(float (&d)[N], int stage) const {
    constexpr bool STARTED = SIDE == 1 && DP_HAS_DELTA && !ADDENDS;
    gemm<(SIDE ? DIM_V : DIM) / 16, !ADDENDS>(d, own(SIDE), streamed<false>(SIDE, stage), STARTED);
    if constexpr (ADDENDS) {
      constexpr int FIELD_AT = Offsets::ADDED + (SIDE ? MINUS_DELTA : SHIFT) * ADDEND_FIELD_BYTES;
      adder.issue<ADDEND_GROUP_BYTES>(d, origin + FIELD_AT / 16 + stage * (ADDEND_BYTES / 16));
      wgmma_commit();
    }
  }

  // With a panel of dQ in every step, its additions would hold up the next block's products. So dQ comes first, and a
  // patch of it is added beside each slice of dV and dK, at about the rate that an SM can send them.
  FV_INLINE void accumulate_beside_dq(const OperandA<BLOCK_N>& weights, const OperandA<BLOCK_N>& ds, int stage,
                                      u32 slot) {
    constexpr int SLICES = 8, LEAD = 2;  // The first slices keep the tensor cores busy while dQ ends.
    const auto issue_slice = [&](int k) {
      if (k < 4) wgmma<true>(sums_v, weights[k], streamed<true>(1, stage).slice(k), true);
      if (k >= 4) wgmma<true>(sums, ds[k - 4], streamed<true>(0, stage).slice(k - 4), true);
      if (k == LEAD - 1 || k == SLICES - 1) wgmma_commit();
    };
    const auto before = hand_reads.take();
    Accumulator<64> dq;
    issue_dq(dq, before);
    publish_ds(slot);
    float* patches = dq_patches();
#pragma unroll
    for (int k = 0; k < LEAD; ++k) issue_slice(k);
    wgmma_wait<1>();
    pin(dq);
#pragma unroll
    for (int k = LEAD; k < LEAD + SLICES; ++k) {
      if (waiting_row_tile >= 0) add_dq_patch(patches, dq, k - LEAD);
      if (k >= SLICES) continue;
      wgmma_fence();  // ptxas wants one after a branch.
      issue_slice(k);
      if (k == SLICES - 1) ping_pong_pass();
    }
    release(sm.hand_empty(before.slot));
    wgmma_wait<0>();
    release(sm.empty(stage));
  }

  // ---- A block ----

  // Every group keeps up the ping-pong and releases every stage, even of a block that is hidden from its rows.
  FV_INLINE void skip_block() {
    const auto stage = ring.take();
    sm.full(stage.slot).wait(stage.parity);
    release(sm.empty(stage.slot));
    for (int i = 0; i < 2; ++i) {
      ping_pong_wait();
      ping_pong_pass();
    }
  }

  // One block: S and dP, then P and dS, then dV and dK or dQ. `waiting` is whether the block before has left its dS for
  // a product with K. `slot_of_mask` has the block's stored mask, unless it is 0.
  FV_INLINE void step(int block, bool partial, bool full, bool waiting, int slot_of_mask) {
    if (COMPUTES_P && slot_of_mask != 0) {
      recompute.function_mask.load(p.stored, slot_of_mask);
    } else if (COMPUTES_P) {
      recompute.run_mask_function(p.view, block, partial);
    }
    const auto stage = ring.take();
    const auto known = statistics(stage.slot);
    Accumulator<BLOCK_N> s, dp;
    OperandA<BLOCK_N> weights, ds;

    // Shared loads are slow while wgmma runs, so they are made here.
    sm.full(stage.slot).wait(stage.parity);
    if (COMPUTES_DS && DP_HAS_DELTA && !ADDENDS) {
      const auto minus_delta = known.get(MINUS_DELTA);
#pragma unroll
      for (int i = 0; i < SCORES; ++i) dp[i] = minus_delta[i];
      pin(dp);
    }
    decltype(known.get(SHIFT)) shifts;
    bool has_row_max = false;
    if (COMPUTES_P && BY_KEYS) has_row_max = known.has_row_max();
    if (COMPUTES_P && !ADDENDS) shifts = known.get(SHIFT);
    ping_pong_wait();
    wgmma_fence();
    if (COMPUTES_P) issue_scores<0>(s, stage.slot);
    if (COMPUTES_DS) issue_scores<1>(dp, stage.slot);
    ping_pong_pass();

    if (COMPUTES_P) {
      recompute.fetch(p.view, work, block, partial);
      wgmma_wait<COMPUTES_DS>();
      pin(s);
      recompute.score(s, p.view, work, block, partial, full);
      recompute.exponentiate<ADDENDS>(s, p.view, block, shifts, BY_KEYS ? has_row_max : known.has_row_max(), known);
    } else {
      take_over(s);
    }

    const auto slot = ADDS_DQ ? hand_writes.take() : hand_writes;
    if (ADDS_DQ) sm.hand_empty(slot.slot).wait(slot.parity ^ 1);
    decltype(shifts) minus_delta;
    if (COMPUTES_DS) {
      if (!DP_HAS_DELTA) minus_delta = known.get(MINUS_DELTA);
      wgmma_wait<0>();
      pin(dp);
    }
    if (!BY_KEYS) recompute.add_captured_gradients(p, block, s, dp, minus_delta);
    const auto gradient = [&](int i) {
      const float weight = COMPUTES_P ? recompute.times_derivative(s[i], i) : s[i];
      return DP_HAS_DELTA ? weight * dp[i] : product_gradient(p.view, weight, dp[i], minus_delta[i]);
    };
#pragma unroll
    for (int i = 0; i < SCORES; i += 2) {
      if (SUMS_V) pair_at(weights, i) = pack<ELEMENT>(kept(s[i]), kept(s[i + 1]));
      if (COMPUTES_DS) pair_at(ds, i) = pack<ELEMENT>(gradient(i), gradient(i + 1));
    }
    if (ADDS_DQ) store_ds(ds, slot.slot);

    if (SUMS_V) pin(weights);
    if (COMPUTES_DS) pin(ds);
    pin_sums();
    ping_pong_wait();
    if constexpr (DQ_IN_EVERY_STEP) {
      if (waiting) {
        accumulate_beside_dq(weights, ds, stage.slot, slot.slot);
        return pin_sums();
      }
    }
    wgmma_fence();
    if (SUMS_V) gemm<BLOCK_N / 16>(sums_v, weights, streamed<true>(1, stage.slot), true);
    if (COMPUTES_DS) gemm<BLOCK_N / 16>(sums, ds, streamed<true>(0, stage.slot), true);
    if (!COMPUTES_DS) hand_over(s, recompute);
    if (ADDS_DQ) publish_ds(slot.slot);  // Here its fence no longer delays those two products.
    const auto before = ADDS_DQ && waiting ? hand_reads.take() : hand_reads;
    if (ADDS_DQ && waiting && owns_dq()) {
      Accumulator<64> dq;
      issue_dq(dq, before);
      ping_pong_pass();
      wgmma_wait<1>();
      release(sm.empty(stage.slot));
      add_dq(dq, before);
    } else {
      ping_pong_pass();
      wgmma_wait<0>();
      release(sm.empty(stage.slot));
    }
    pin_sums();
  }

  // ---- A work tile ----

  // Where the stored mask of the first visible and partial block of a run's word is, or 0.
  FV_INLINE int first_slot(const Run& run) const {
    if (!HAS_MASK_FUNCTION || !COMPUTES_P || !p.stored.entries) return 0;
    const u32 slot = __ldg(&p.stored.entries[u64(run.word / 2) * (OWN_ROWS / 64) + first_row / 64].slot);
    const BlockWord low = BlockWord::load(p.block_mask, run.word & ~1u);
    return uniform(slot != 0 && run.word % 2 != 0 ? slot + __popc(low.visible & low.partial) : slot);
  }

  FV_INLINE void mainloop(u32 message) {
    const int row = first_row + 16 * warp;
    const Reach reach = Reach::of(p.view, work, first_row, 64);
    if (!BY_KEYS) {
      own_statistics.load(p.row_tiles, work.head * p.row_tiles.per_head + work.row_tile + row / kMmaRows,
                          row < work.live);
    }
    Earlier<DIM / 2> earlier;
    Earlier<DIM_V / 2> earlier_v;
    bool resumed = false, waiting = false;
    for (Walk walk(work); walk.goes_on();) {
      // What the blocks do not need is read again, as there are no registers to keep it in.
      const WorkTile whole = receive_work_tile(message);
      const Run run = walk.take(p, whole);
      walk.step = uniform(walk.step);
      const int first = uniform(run.first), end = uniform(run.end);
      const BlockWord blocks =
          BLOCK_MASK ? BlockWord{u32(uniform(run.blocks.visible)), u32(uniform(run.blocks.partial))} : BlockWord{};
      const int row_tile = uniform(run.head * p.row_tiles.per_head + whole.row_tile + warp);
      const int slot = first_slot(run);
      if (COMPUTES_P) recompute.start(p.view, whole, run.head, row);
#pragma unroll 1
      for (int block = first; block < end; block = blocks.after(block)) {
        if (ADDS_DQ || reach.touches(block)) {
          const bool partial = blocks.is_partial(block);
          step(block, partial, reach.covers(block), waiting,
               slot != 0 && partial ? slot + blocks.masked_before(block) : 0);
        } else {
          skip_block();
        }
        waiting = true;
        waiting_row_tile = block + 16 * warp < work.streamed ? row_tile + int(u32(block) / kMmaRows) : -1;
      }

      if (walk.goes_on() && !walk.pauses()) continue;
      if (COMPUTES_DS) earlier.end_segment(sums, resumed, walk.goes_on());
      if (SUMS_V) earlier_v.end_segment(sums_v, resumed, walk.goes_on());
      resumed = true;
    }
    if (!ADDS_DQ || (BLOCK_MASK && !waiting)) return;
    if (const auto last = hand_reads.take(); owns_dq()) {
      Accumulator<64> dq;
      issue_dq(dq, last);
      add_dq(dq, last);
    }
  }

  // Stores this warp's rows a panel at a time. USED panels of this work tile's results have gone before.
  template <int RESULT, int USED, int M>
  FV_INLINE void store(const WorkTile& done, const float (&x)[M]) const {
    const int row = first_row + 16 * warp;
    if (p.partial) return store_row_tile<kFloat32>(p, done, RESULT, row, 0, RESULT ? p.view.dim_v : p.view.dim, x);
    const Mapped<16, PANELS<RESULT>> result = {maps.results[RESULT], p.results[RESULT]};
    const RowSpan rows = {done.first_row + row, min(done.stored - row, 16), done.head, done.batch};
    const float factor = result_factor(p.view, done, RESULT);
    const auto pair = [&](int i) { return pack<ELEMENT>(x[i] * factor, x[i + 1] * factor); };
#pragma unroll
    for (int panel = 0; panel < PANELS<RESULT>; ++panel) {
      constexpr int SLOTS = STAGING > 0 ? STAGING : PANELS<0>;
      const u32 staging = STAGING > 0 ? sm.staging(4 * group + warp) + (USED + panel) % SLOTS * ROW_TILE_PANEL_BYTES
                                      : sm.own(0) + (panel * OWN_ROWS + row) * 128;
      if (USED + panel == 0) await_stores<0>();
      if (USED + panel >= SLOTS) await_stores<SLOTS - 1>();
      __syncwarp();
#pragma unroll
      for (int k = 4 * panel; k < 4 * panel + 4 && k < M / 8; ++k) {
        store_fragment(staging + swizzled(16, lane % 16, k % 4 * 2 + lane / 16),
                       {pair(8 * k), pair(8 * k + 2), pair(8 * k + 4), pair(8 * k + 6)});
      }
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) {
        if (rows.count > 0) result.store_panel(result.corner(rows), panel, staging);
        commit_stores();
      }
    }
  }

  FV_INLINE void epilogue(const WorkTile& done) {
    if (STAGING > 0) {
      release(sm.own_empty());
    } else {
      await_group(group);  // No warp's product still reads the rows that become the staging buffer.
    }
    if (SUMS_V) store<1, 0>(done, sums_v);
    if (COMPUTES_DS) store<0, SUMS_V ? PANELS<1> : 0>(done, sums);
    if (STAGING > 0) return;
    await_stores<0>();
    __syncwarp();
    release(sm.own_empty());
  }

  FV_INLINE void run() {
    if (group == GROUPS - 1) ping_pong_pass();
    if (ADDENDS) adder.start();
    for (u32 parity = 0;; parity ^= 1) {
      sm.own_full().wait(parity);
      work = receive_work_tile(sm.work_tile(parity));
      work.steps = uniform(work.steps);
      work.first_step = uniform(work.first_step);
      work.streamed = uniform(work.streamed);
      work.position = uniform(work.position);
      work.live = uniform(work.live);
      if (work.steps == NO_MORE_WORK) break;
#pragma unroll
      for (float& sum : sums) sum = 0;
#pragma unroll
      for (float& sum : sums_v) sum = 0;
      if (work.steps > 0) mainloop(sm.work_tile(parity));
      const WorkTile done = receive_work_tile(sm.work_tile(parity));
      __syncwarp();
      epilogue(done);
    }
    await_stores<0>();
  }
};
