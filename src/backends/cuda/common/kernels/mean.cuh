// From a weighted sum of values to their mean, at the top of a dtype's range.
//
// A mean of finite values is finite. But the weights that multiply the values are rounded and those in the divisor are
// not, so a mean of the largest values can come out a little too large, and would round to infinity.
#pragma once

#include "backends/cuda/common/kernels/prelude.cuh"

template <int DTYPE>
constexpr float LARGEST_OF = DTYPE == kFloat16    ? 0x1.ffcp15f
                             : DTYPE == kBfloat16 ? 0x1.fep127f
                                                  : 0x1.fffffep127f;

// total * factor. What only rounding errors took past the largest value is brought back. Infinities, NaN and true
// overflows, as dropout's or a cache's scale can cause, stay.
template <int DTYPE>
FV_INLINE float normalise(float total, float factor) {
  constexpr float LARGEST = LARGEST_OF<DTYPE>;
  constexpr float ERROR = DTYPE == kFloat16 ? 0x1p-9f : DTYPE == kBfloat16 ? 0x1p-7f : 0x1p-16f;
  // Half the mean cannot overflow. Nor is it a product that the compiler would keep from an epilogue's first pass.
  const float half = total * (factor / 2);
  return 2 * (fabsf(half) <= LARGEST / 2 * (1 + ERROR) ? fminf(fmaxf(half, -LARGEST / 2), LARGEST / 2) : half);
}

// For a mean of an integer cache's values, which are finite, but have a larger error. A NaN stays one.
template <int DTYPE>
FV_INLINE float saturate(float mean) {
  return fabsf(mean) > LARGEST_OF<DTYPE> ? copysignf(LARGEST_OF<DTYPE>, mean) : mean;
}

// Lets an epilogue store plain products, and call `normalise` only in the rare case that one was not finite. It sums
// products of the stored words, which takes one instruction for two words. That sum can also overflow by itself, which
// only costs the second pass.
template <int DTYPE>
struct OverflowCheck {
  u32 sum = 0;

  // A word is a float32, or a pair of 16-bit numbers.
  FV_INLINE void add(u32 a, u32 b) {
    if (DTYPE == kFloat32) asm("fma.rn.f32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    if (DTYPE == kFloat16) asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    if (DTYPE == kBfloat16) asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  }

  FV_INLINE bool failed() const {
    constexpr u32 EXPONENT = DTYPE == kFloat16 ? 0x7c00 : 0x7f80;
    return (~sum & EXPONENT << 16) == 0 || (DTYPE != kFloat32 && (~sum & EXPONENT) == 0);
  }
};
