// The numbers on which the host and the GPU kernels must agree. The host, CUDA and Metal all compile this file, so it
// includes nothing.
#pragma once

#ifdef __METAL_VERSION__
#define FV_SHARED constant constexpr
#else
#define FV_SHARED constexpr
#endif

#if !defined(__METAL_VERSION__) && !defined(__CUDACC__)
namespace foveal::constants {
#endif

// The values of foveal::DType, in which kernels' parameters and macros give dtypes. kAbsent is that of no array.
FV_SHARED int kAbsent = -1, kFloat32 = 0, kFloat16 = 1, kBfloat16 = 2, kBoolean = 3, kInt32 = 4, kInt64 = 5,
              kFloat8E4m3 = 7, kFloat8E5m2 = 8;
// The operand formats that are no dtype. See problem/format.h.
FV_SHARED int kInt8Rows = 9, kInt4Rows = 10;

// Bounds lengths and the size of q_offset, so that a position plus or minus a window side fits in 32 bits.
FV_SHARED int kMaxOffset = 1 << 28;

// Dropout's hash; see problem/dropout.h. The last three are those of SplitMix64.
FV_SHARED unsigned kQueryStep = 0xc13fa9a9, kKeyStep = 0x91e10da5;
FV_SHARED unsigned kFirstFactor = 0x21f0aaad, kSecondFactor = 0x735a2d97;
FV_SHARED unsigned long kSplitMixStep = 0x9e3779b97f4a7c15UL, kSplitMixFirst = 0xbf58476d1ce4e5b9UL,
                        kSplitMixSecond = 0x94d049bb133111ebUL;

#if !defined(__METAL_VERSION__) && !defined(__CUDACC__)
}  // namespace foveal::constants
#endif
#undef FV_SHARED
