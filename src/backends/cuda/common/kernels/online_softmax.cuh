// The online softmax of the two rows that a thread holds a part of.
//
// A key's weight, its unnormalised probability, is 2^(rate * (score - row_max) + BIAS). `row_max` may lag behind the
// true maximum, which saves rescaling the accumulator: any score of the row serves as long as no weight grows too
// large, and being no more than the maximum it loses nothing more to underflow. The families differ in how they find
// out that it must rise.
#pragma once

#include "backends/cuda/common/kernels/prelude.cuh"

// A row with no visible key yet has a row max of -inf, and -inf minus -inf is NaN.
FV_INLINE float finite_or_zero(float row_max) { return row_max == -infinity() ? 0.0f : row_max; }

// The maximum of this thread's scores in row r.
template <int N>
FV_INLINE float thread_max(const float (&s)[N], int r) {
  float even = s[2 * r], odd = s[2 * r + 1];
#pragma unroll
  for (int i = 4 + 2 * r; i < N; i += 4) {
    even = fmaxf(even, s[i]);
    odd = fmaxf(odd, s[i + 1]);
  }
  return fmaxf(even, odd);
}

FV_INLINE float max_across_quads(float x) {
#pragma unroll
  for (int bit = 4; bit < 32; bit *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}

template <int BIAS>
struct OnlineSoftmax {
  float row_max[2], row_sum[2];  // The sum covers this thread's columns only

  // BIAS - rate * row_max
  struct Shift {
    float by_row[2];
  };

  FV_INLINE void reset() {
    row_max[0] = row_max[1] = -infinity();
    row_sum[0] = row_sum[1] = 0;
  }

  // One multiply-add gives a weight's exponent, rate * score + shift, but keeps the shift's rounding error. That is
  // harmless in 16-bit while the shift is small, and past 2^31 would overflow the exponential.
  FV_INLINE static bool is_small(float row_max, float rate) { return fabsf(row_max * rate) < 0x1p12f; }
  FV_INLINE bool shift_is_unsafe(float rate) const {
    return any_lane(!is_small(row_max[0], rate) || !is_small(row_max[1], rate));
  }
  FV_INLINE Shift shift(float rate) const { return {{fmaf(row_max[0], -rate, BIAS), fmaf(row_max[1], -rate, BIAS)}}; }

  // Raises `row_max` to the true maximum, and rescales the row sum and the accumulator. Returns the shift for these
  // scores. Where no shift would be accurate, it subtracts the row max from the scores themselves. A row lies
  // in a quad, or if the scores are TRANSPOSED in one lane of each quad.
  template <bool TRANSPOSED = false, int N, int M>
  FV_INLINE Shift raise(float (&s)[N], float (&o)[M], float rate) {
    float base[2], factor[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float raised = fmaxf((TRANSPOSED ? max_across_quads : quad_max)(thread_max(s, r)), row_max[r]);
      base[r] = finite_or_zero(raised);
      factor[r] = fast_exp2((row_max[r] - base[r]) * rate);
      row_sum[r] *= factor[r];
      row_max[r] = raised;
    }
#pragma unroll
    for (int i = 0; i < M; ++i) o[i] *= factor[row_of(i)];
    if (ELEMENT == kFloat32 || any_lane(!is_small(base[0], rate) || !is_small(base[1], rate))) {
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] -= base[row_of(i)];
      base[0] = base[1] = 0;
    }
    return {{fmaf(base[0], -rate, BIAS), fmaf(base[1], -rate, BIAS)}};
  }

  // Calls keep(i, weight i, weight i + 1) for each even i, and gives each row's total.
  template <int N, class Keep>
  FV_INLINE static void exponentiate(const float (&s)[N], float rate, Shift shift, float (&total)[2], Keep keep) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int r = row_of(i);
      const float a = fast_exp2(fmaf(s[i], rate, shift.by_row[r]));
      const float b = fast_exp2(fmaf(s[i + 1], rate, shift.by_row[r]));
      total[r] = i < 4 ? a + b : total[r] + (a + b);
      keep(i, a, b);
    }
  }

  FV_INLINE void add(const float (&total)[2]) {
    row_sum[0] += total[0];
    row_sum[1] += total[1];
  }
};
