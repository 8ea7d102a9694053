// Copying to shared memory with cp.async.
#pragma once

#include "backends/cuda/common/kernels/prelude.cuh"

// Starts to copy 16 bytes, or to write `zeros` there without reading.
FV_INLINE void copy_or_zero(u32 to, const char* from, bool zeros, bool when = true) {
  asm volatile(
      "{.reg .pred p, z; setp.ne.b32 p, %3, 0; setp.ne.b32 z, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16, "
      "z;}" ::"r"(to),
      "l"(from), "r"(int(zeros)), "r"(int(when))
      : "memory");
}

FV_INLINE void await_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
