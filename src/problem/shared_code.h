// Lets the CPU compile the functions that it shares with the GPU kernels. A kernel has these words from its dialect.h.
#pragma once

#ifndef FV_KERNEL
#include <cstdint>

#include "problem/constants.h"

// Always inlined, since the CPU's kernels are compiled for several instruction sets and the linker would keep one copy.
#define FV_SHARED_INLINE inline __attribute__((always_inline))
#define FV_THREAD
// A loop over lanes is vectorised only if the loops within it are unrolled.
#define FV_UNROLL _Pragma("GCC unroll 32")

namespace foveal::gpu {
using namespace constants;
FV_SHARED_INLINE uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
FV_SHARED_INLINE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
FV_SHARED_INLINE float quotient(float a, float b) { return a / b; }
}  // namespace foveal::gpu
#else
#define FV_SHARED_INLINE FV_INLINE
#endif
