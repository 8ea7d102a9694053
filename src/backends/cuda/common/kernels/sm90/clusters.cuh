// Clusters: CTAs that run side by side, and can reach each other's shared memory.
#pragma once

#include "backends/cuda/common/kernels/sm90/barriers.cuh"

FV_INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A barrier for all of a cluster's threads. It orders nothing but fence_barrier_init.
FV_INLINE void await_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same barrier in two halves, which orders memory too.
FV_INLINE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
FV_INLINE void await_arrivals() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The same place in the shared memory of CTA `rank`.
template <class T>
FV_INLINE T* in_cta(T* own, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

// Arrives at the barrier that has the same place in CTA `rank`.
FV_INLINE void arrive_in_cluster(Barrier barrier, u32 rank, bool when) {
  asm volatile(
      "{.reg .pred p; .reg .b32 at; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 at, %0, %1;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(barrier.at),
      "r"(rank), "r"(int(when))
      : "memory");
}
