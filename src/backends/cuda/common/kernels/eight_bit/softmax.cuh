// From a block's int32 scores to the bits of its weights, with no exponential.
//
// The bits of a float are nearly its own logarithm: between powers of two they are a straight line, which is within 3%
// of the curve. So a weight's bits are a linear function of its score. The scores come on top of SCORE_BOUND, and are
// positive. Read as floats they are subnormal, and so is a small integer. One multiply-add therefore scales, shifts and
// rounds. Subnormals must not be flushed. A hidden score is any negative one.
#pragma once

#include "backends/cuda/common/kernels/eight_bit/job.cuh"

constexpr int SCORES = BLOCK_N / 2;
constexpr float NO_SHIFT = -1e30f;  // of a row that sees none of the block

// Hides what lies outside the window of the job's `row`, and of that 8 further, in the block at `key`. It caps the
// scores by ramps that are above them all within the window and negative outside, which takes one instruction for each.
FV_INLINE void mask_by_position(int (&s)[SCORES], const AttentionParams& p, const Job& job, int row, int key) {
  static_assert(BLOCK_N <= 256, "a ramp must fit 32 bits");
  const auto ramp = [&](int end, int most) { return u32(min(max(end - key - first_column(), 0), most)) << 23; };
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int position = job.position + row + 8 * r;
    const u32 falling = ramp(min(position + p.window_right + 1, job.keys), BLOCK_N) - 1;
    const u32 rising = (1u << 23) - 1 - ramp(position - p.window_left, BLOCK_N - 6);
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      if (row_of(i) != r) continue;
      s[i] = min(s[i], int(falling - (u32(column_of(i)) << 23)));
      if (WINDOW) s[i] = min(s[i], int(rising + (u32(column_of(i)) << 23)));
    }
  }
}

// The line for a thread's two rows. A power of two has STEPS patterns of bits, and a row's top score gets TOP_BITS.
template <int STEPS, int TOP_BITS, bool MAY_HIDE>
struct WeightLine {
  float slope[2], intercept[2];
  float shift[2];  // the top score, in the unit of exp2, plus the logarithm of the values' step

  // See quantize_queries for `rates`.
  FV_INLINE WeightLine(const int (&s)[SCORES], const float (&rates)[2], float key_step, float value_log2) {
    constexpr float SUBNORMAL_UNIT = 0x1p-149f;  // the float whose bits are the integer 1
    int highest[2] = {};
#pragma unroll
    for (int i = 0; i < SCORES; i += 2) highest[row_of(i)] = max(max(highest[row_of(i)], s[i]), s[i + 1]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      highest[r] = max(highest[r], __shfl_xor_sync(ALL_LANES, highest[r], 1));
      highest[r] = max(highest[r], __shfl_xor_sync(ALL_LANES, highest[r], 2));
      const float top = __int_as_float(highest[r]) * 0x1p126f;  // over 2^23
      shift[r] = fmaf(top - SCORE_BOUND * 0x1p-23f, rates[r] * (key_step * 0x1p23f), value_log2);
      if (MAY_HIDE && highest[r] == 0) shift[r] = NO_SHIFT;
      // Without the floor, a hidden score could get a weight. Past the cap the intercept would be too coarse, and there
      // one step of a score is already 2% of a weight or more.
      constexpr float CAP = STEPS > 32 ? STEPS / 32 : 1;
      slope[r] = CAP * __saturatef(fmaf(rates[r], key_step * (STEPS / CAP), 0x1p-21f));
      if (STEPS <= 32) {
        // The intercept is whole steps, so the slope is bent until the top score is too. SCORE_BOUND makes that slight.
        const float whole = fmaf(top, slope[r], 1) - 1;
        slope[r] = fmaf(fmaf(top, -slope[r], whole), 0x1p23f / SCORE_BOUND, slope[r]);
      }
      intercept[r] = fmaf(__int_as_float(highest[r]), -slope[r], TOP_BITS * SUBNORMAL_UNIT);
    }
  }

  // It is negative for a weight too small to have bits, unless the line MAY_HIDE.
  FV_INLINE int bits(const int (&s)[SCORES], int i) const {
    const float x = fmaf(__int_as_float(s[i]), slope[row_of(i)], intercept[row_of(i)]);
    return __float_as_int(MAY_HIDE ? __saturatef(x) : x);  // A negative score may read as NaN.
  }
};
