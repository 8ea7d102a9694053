// How the warps of an sm_90a kernel divide the registers and wait for each other.
#pragma once

#include "backends/cuda/common/kernels/prelude.cuh"

// True in one lane of a converged warp, the same lane every time.
FV_INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// One warpgroup of producers and `groups` of consumers share the SM's registers.
FV_INLINE constexpr int producer_registers(int groups) { return groups == 2 ? 40 : 32; }
FV_INLINE constexpr int consumer_registers(int groups) { return groups == 2 ? 232 : groups == 3 ? 160 : 112; }

template <int N>
FV_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N>
FV_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}

// Each thread runs this after its own shared stores and before the barrier that lets TMA or wgmma read them.
FV_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
FV_INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Ping-pong: N warpgroups get the tensor cores in a cycle, on named barriers 1 to N. The last group starts it by
// passing once.
FV_INLINE void ping_pong_wait(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
template <int N>
FV_INLINE void ping_pong_pass(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(group == N - 1 ? 1 : 2 + group) : "memory");
}

// Waits for the other warps of a warpgroup.
FV_INLINE void await_group(int group) { asm volatile("bar.sync %0, 128;" ::"r"(8 + group) : "memory"); }

// Parity tells only neighbouring phases apart, so waiters a phase apart need a barrier each.
struct Barrier {
  u32 at;

  FV_INLINE Barrier operator[](int i) const { return {at + 8 * i}; }
  FV_INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
  }
  // The condition stays inside the asm: a branch on the lane can cost the code around it its uniform registers.
  FV_INLINE void arrive(bool when = true) const {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(at),
                 "r"(int(when))
                 : "memory");
  }
  // One arrival for a converged warp.
  FV_INLINE void arrive_once() const {
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(at)
                 : "memory");
  }
  // Arrives, and keeps the phase open until TMA has delivered `bytes` more.
  FV_INLINE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  }
  // Returns once the phase of this parity is complete. On a fresh barrier parity 1 passes at once.
  FV_INLINE void wait(u32 parity) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(at),
        "r"(parity)
        : "memory");
  }
};

// A pipeline's state: a position in a ring of N buffers. Consumers wait on full[slot] with `parity`, the producer on
// empty[slot] with `parity ^ 1`.
template <int N>
struct Ring {
  u32 slot = 0, parity = 0;

  FV_INLINE Ring take() {
    const Ring taken = *this;
    if (++slot == N) {
      slot = 0;
      parity ^= 1;
    }
    return taken;
  }
};
