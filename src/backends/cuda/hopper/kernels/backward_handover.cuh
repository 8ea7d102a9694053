// What the warpgroups of the Hopper backward kernel hand each other: a pair's weights, or dS for the product that gives
// dQ.
#pragma once

#include "backends/cuda/common/kernels/backward/query_sums.cuh"
#include "backends/cuda/common/kernels/backward/recompute.cuh"
#include "backends/cuda/common/kernels/sm90/wgmma.cuh"
#include "backends/cuda/hopper/kernels/backward_layout.cuh"

struct Handover {
  const HopperPassParams& p;
  const Shared sm;
  const int group, warp, lane;  // warp within the group
  const int first_row = PAIRED ? 0 : 64 * group;
  const u32 origin = uniform(sm.base / 16);
  // Where this lane stores its first slice of dS. Coming from a shuffle, it is kept and not worked out in every step.
  const u32 own_ds =
      __shfl_sync(ALL_LANES, sm.handed(0) + swizzled(OWN_ROWS, first_row + 16 * warp + lane % 16, lane / 16), lane);

  Ring<HAND_SLOTS> hand_writes, hand_reads;
  Ring<GROUPS> dq_owner;
  // Of this warp's queries in the dS that waits for its product; negative if they are past the end
  int waiting_row_tile;

  FV_INLINE void release(Barrier barrier) const { barrier.arrive(lane == 0); }

  // ---- The weights, from one group of a pair to the other. Both hold them in the same order. ----

  FV_INLINE u32 handed_at(int i) const { return sm.handed(0) + i * 128 * 4 + (32 * warp + lane) * 16; }

  FV_INLINE void hand_over(const float (&weights)[SCORES], const Recompute& recompute) {
    const auto word = [&](int i) { return __float_as_int(recompute.times_derivative(weights[i], i)); };
    sm.hand_empty(0).wait(hand_writes.take().parity ^ 1);
#pragma unroll
    for (int i = 0; i < SCORES; i += 4) store_shared(handed_at(i), {word(i), word(i + 1), word(i + 2), word(i + 3)});
    sm.hand_full(0).arrive();
  }

  FV_INLINE void take_over(float (&weights)[SCORES]) {
    sm.hand_full(0).wait(hand_reads.take().parity);
#pragma unroll
    for (int i = 0; i < SCORES; i += 4) unpack_floats(weights + i, load_shared(handed_at(i)));
    sm.hand_empty(0).arrive();
  }

  // ---- dQ, a step after its dS. Each group has a panel of it, or if there is one panel they alternate. ----

  FV_INLINE int dq_panel() const { return PANELS<0> == 1 ? 0 : group; }
  FV_INLINE bool owns_dq() { return dq_owner.take().slot == group || PANELS<0> > 1; }

  FV_INLINE void issue_dq(Accumulator<64>& dq, Ring<HAND_SLOTS> from) const {
    sm.hand_full(from.slot).wait(from.parity);
    wgmma_fence();
    const Operand<OWN_ROWS, true> ds(origin + (Offsets::HANDED + from.slot * HAND_BYTES) / 16);
    gemm<OWN_ROWS / 16>(dq, ds, Operand<OWN_ROWS, true>(origin + dq_panel() * OWN_ROWS * 8), false);
  }

  FV_INLINE float* dq_patches() const { return own_sums_at(p.row_tiles, waiting_row_tile, DIM, 8 * dq_panel()); }

  FV_INLINE void add_dq_patch(float* patches, const Accumulator<64>& dq, int i) const {
    if (DIM % 64 == 0 || 8 * dq_panel() + i < DIM / 8) add_to_patch(patches + i * PATCH_FLOATS, dq + 4 * i);
  }

  FV_INLINE void add_dq(Accumulator<64>& dq, Ring<HAND_SLOTS> from) const {
    wgmma_wait<0>();
    pin(dq);
    release(sm.hand_empty(from.slot));
    if (waiting_row_tile < 0) return;
    float* patches = dq_patches();
#pragma unroll
    for (int i = 0; i < 8; ++i) add_dq_patch(patches, dq, i);
  }

  FV_INLINE void store_ds(const OperandA<BLOCK_N>& ds, u32 slot) const {
#pragma unroll
    for (int k = 0; k < BLOCK_N / 16; ++k) store_fragment((own_ds ^ 32 * k) + slot * HAND_BYTES, ds[k]);
  }

  FV_INLINE void publish_ds(u32 slot) const {
    fence_async_proxy();
    sm.hand_full(slot).arrive();
  }
};
