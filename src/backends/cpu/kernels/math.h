// The exponential and tanh, on vectors.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace foveal::cpu {

constexpr float kLog2E = 1.44269504f;

/// Minimax fits of 2^x from -1/2 to 1/2 that are exact at 0, with relative errors below 3e-7 and 2e-3.
constexpr float kExp2[] = {0.00132647424f, 0.00967151765f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f};
constexpr float kRoughExp2[] = {0.239864f, 0.702942f, 1.0f};

/// Replaces each x <= 0 by 2^x. It gives 0 for -inf and NaN for NaN. The vectors go through each operation together,
/// because the dependency chain is too long for the processor to overlap them by itself.
template <class V, const auto& kTerms = kExp2, int kCount>
FOVEAL_INLINE void exp2(Float<V> (&x)[kCount]) {
  // Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr bool kNative = requires { V::fraction(x[0]); };
  Float<V> whole[kCount], y[kCount];
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kNative) {
      const Float<V> fraction = V::fraction(x[i]);
      whole[i] = x[i] - fraction;
      x[i] = fraction;
    } else {
      x[i] = V::max(V::splat(-127.0f), x[i]);
      whole[i] = x[i] + kRounder;
      x[i] -= whole[i] - kRounder;
    }
    y[i] = V::splat(kTerms[0]);
  }
  FOVEAL_UNROLL
  for (unsigned term = 1; term < sizeof kTerms / sizeof(float); ++term) {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) y[i] = V::fma(y[i], x[i], V::splat(kTerms[term]));
  }
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kNative) {
      x[i] = V::scale(y[i], whole[i]);
    } else {
      x[i] = y[i] * as_float<V>(as_bits<V>(whole[i]) << 23);
    }
  }
}

/// Fits of 2^x from 0 to 1 that are exact at 0, with relative errors below 2.1e-3 and 9e-5.
constexpr float kRoughExp2AboveFloor[] = {0.329932f, 0.665961f, 1.0f};
constexpr float kBfloat16Exp2AboveFloor[] = {0.0770672f, 0.22764482f, 0.69511682f, 1.0f};

/// exp2 in one step less, since V::scale rounds its power down by itself.
template <class V, const auto& kTerms, int kCount>
FOVEAL_INLINE void exp2_above_floor(Float<V> (&x)[kCount]) {
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Float<V> fraction = V::above_floor(x[i]);
    Float<V> y = V::splat(kTerms[0]);
    FOVEAL_UNROLL
    for (unsigned term = 1; term < sizeof kTerms / sizeof(float); ++term)
      y = V::fma(y, fraction, V::splat(kTerms[term]));
    x[i] = V::scale(y, x[i]);
  }
}

/// exp2 with a relative error of about 2e-3.
template <class V, int kCount>
FOVEAL_INLINE void rough_exp2(Float<V> (&x)[kCount]) {
  if constexpr (requires { V::above_floor(x[0]); }) {
    exp2_above_floor<V, kRoughExp2AboveFloor>(x);
  } else {
    exp2<V, kRoughExp2>(x);
  }
}

template <class V>
FOVEAL_INLINE Float<V> exp2(Float<V> x) {
  Float<V> one[] = {x};
  exp2<V>(one);
  return one[0];
}

/// With a relative error below 4e-7.
template <class V>
FOVEAL_INLINE Float<V> tanh(Float<V> x) {
  const Float<V> size = magnitude<V>(x), square = x * x;
  // Far from zero tanh(x) is (1 - e) / (1 + e), with e = exp(-2 x).
  // Near zero 1 - e cancels, so a minimax fit of tanh(x) / x takes over.
  Float<V> near = V::fma(V::splat(-0.00570493331f), square, V::splat(0.0206390414f));
  near = V::fma(near, square, V::splat(-0.0537397005f));
  near = V::fma(near, square, V::splat(0.133314416f));
  near = V::fma(near, square, V::splat(-0.333332807f));
  near = V::fma(near * square, x, x);
  const Float<V> e = exp2<V>(size * (-2 * kLog2E));
  const Float<V> far = (1.0f - e) / (1.0f + e);
  return size < 0.625f ? near : as_float<V>(as_bits<V>(far) | (as_bits<V>(x) & 0x80000000U));
}

/// 1 - tanh(x)^2, in a form that does not cancel.
template <class V>
FOVEAL_INLINE Float<V> tanh_slope(Float<V> x) {
  const Float<V> e = exp2<V>(magnitude<V>(x) * (-2 * kLog2E));
  return 4.0f * e / ((1.0f + e) * (1.0f + e));
}

}  // namespace foveal::cpu
