// Copying with cp.async behind an mbarrier, for rows that TMA cannot gather.
#pragma once

#include "backends/cuda/common/kernels/async_copy.cuh"
#include "backends/cuda/common/kernels/sm90/barriers.cuh"

// This thread's arrival, which takes place once its copies so far have ended.
FV_INLINE void arrive_after_copies(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.at) : "memory");
}
