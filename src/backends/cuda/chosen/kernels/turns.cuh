// The deterministic form of the backward pass over chosen keys: a sequence's tiles add to each key's sums in turn.
//
// Lists are sorted, so each tile follows a little behind the one before it. A tile's *progress* is a unit before which
// it, and so every earlier tile, has added all that it will. The words of `progress` start at zero. The first counts
// the tiles that have been taken, so that the one before a CTA's is always running or done.
//
// Macros:
//   IN_TURNS  if 0, nothing here does anything
#pragma once

#include "backends/cuda/chosen/kernels/params.h"
#include "backends/cuda/common/kernels/chosen/key_list.cuh"

struct Turns {
  static constexpr u32 DONE = ~0u;
  u32* const own;
  const u32* const earlier;  // null for a sequence's first tile

  FV_INLINE static u32 take_tile(const ScatterParams& params) {
    if (!IN_TURNS) return blockIdx.x;
    __shared__ u32 taken;
    if (threadIdx.x == 0) taken = atomicAdd(params.progress, 1);
    __syncthreads();
    return taken;
  }

  FV_INLINE Turns(const ScatterParams& params, const Tile& t, u32 index)
      : own(params.progress + 1 + index), earlier(t.row > 0 ? own - params.pass.view.batch_heads : nullptr) {}

  FV_INLINE static u32 unit_after(const KeyList& list, int end) { return list.unit_at(min(end, list.length) - 1) + 1; }

  FV_INLINE void await_progress(u32 least) const {
    for (u32 seen = 0; earlier && seen < least;)
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(earlier) : "memory");
  }
  FV_INLINE void publish(u32 progress) const {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(own), "r"(progress) : "memory");
  }

  // Ahead of a barrier, after which the CTA may add to the keys up to position `end`.
  FV_INLINE void await(const KeyList& list, int end) const {
    if (IN_TURNS && threadIdx.x == 0) await_progress(unit_after(list, end));
  }

  // Behind a barrier, before which each thread had done so and run a fence.
  FV_INLINE void pass(const KeyList& list, int end) const {
    if (IN_TURNS && threadIdx.x == 0) publish(unit_after(list, end));
  }

  FV_INLINE void finish() const {
    if (!IN_TURNS) return;
    __syncthreads();
    if (threadIdx.x != 0) return;
    await_progress(DONE);
    publish(DONE);
  }
};
