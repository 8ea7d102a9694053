// An online softmax that takes no maxima until it has to. The row sums, needed anyway, show whether the row max was
// high enough. If not, the warp raises it and exponentiates the block again, for which the scores must still be there.
#pragma once

#include "backends/cuda/common/kernels/carry.cuh"
#include "backends/cuda/common/kernels/online_softmax.cuh"
#include "backends/cuda/common/kernels/presets.cuh"
#include "backends/cuda/common/kernels/sm90/wgmma.cuh"

// SUM_LIMIT bounds a thread's weights in one block. bfloat16 weights start far down their range, and stop where a whole
// segment's could reach 3/4, so that no sum of values overflows. float16 has no such room, and its values need none.
constexpr int WEIGHT_BIAS = ELEMENT == kFloat16 ? 0 : -56;
constexpr float SUM_LIMIT = ELEMENT == kFloat16 ? 0x1p15f : 0.75f / (4 * ceil_div(SEGMENT_KEYS, BLOCK_N));

// Whether a score may depend on its position, other than by being hidden by the mask function or a window.
constexpr bool POSITIONAL = MASK != kAbsent || PRESETS_ARE_POSITIONAL || HAS_SCORE_FUNCTION;
// A mask, ALiBi or a function can leave a row without a usable row max for many blocks. A warp then skips the
// optimistic attempt, at the price of a branch in each block.
constexpr bool CAUTIOUS = POSITIONAL || HAS_MASK_FUNCTION;
// bfloat16 has the range for a poor guess, so its first row max is only the highest of a few scores.
constexpr int GUESSED_KEYS = BLOCK_N < 32 ? BLOCK_N : 32;
constexpr bool GUESSES = !POSITIONAL && ELEMENT == kBfloat16;

struct OptimisticSoftmax : OnlineSoftmax<WEIGHT_BIAS> {
  Shift next;         // infinite if it is unsafe, so that the attempt fails
  bool unsafe_shift;  // whether the next block takes its maximum without an attempt

  FV_INLINE void prepare(float rate) {
    next = shift(rate);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!is_small(row_max[r], rate)) next.by_row[r] = infinity();
    }
    unsafe_shift = shift_is_unsafe(rate);
  }

  // For the first block's scores.
  template <int N>
  FV_INLINE void start(const float (&s)[N], float rate) {
    reset();
    unsafe_shift = true;
    if (GUESSES) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        row_max[r] = quad_max(thread_max(reinterpret_cast<const float(&)[GUESSED_KEYS / 2]>(s), r));
      prepare(rate);
    }
  }

  // With SKIPS, there is no attempt if it is known to fail.
  template <bool SKIPS, int N, int M>
  FV_INLINE void step(float (&s)[N], u32 (&probs)[N / 8][4], float (&o)[M], float rate) {
    const auto keep = [&](int i, float a, float b) { pair_at(probs, i) = pack<ELEMENT>(a, b); };
    float total[2];
    bool again = SKIPS && unsafe_shift;
    if (__builtin_expect(!again, 1)) {
      exponentiate(s, rate, next, total, keep);
      pin(probs);
      // A NaN in one row counts as too large, or it would hide an overflow in the other.
      again = any_lane(!(total[0] + total[1] <= SUM_LIMIT));
    }
    if (__builtin_expect(again, 0)) {
      exponentiate(s, rate, raise(s, o, rate), total, keep);
      prepare(rate);
    }
    add(total);
  }

  // Before segments are combined: raises `row_max` until this one's weights sum to 2^-20 at most, so that those of all
  // stay under 1. A row max too large to be raised by so little is the row's true maximum, and its weights are small
  // already.
  template <int M>
  FV_INLINE void make_room(float (&o)[M], float rate) {
    float factor[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float excess = fmaxf(fast_log2(quad_sum(row_sum[r])) + 20, 0),
                  raised = fmaf(excess, fast_rcp(rate), row_max[r]);
      factor[r] = excess > 0 ? fast_exp2((row_max[r] - raised) * rate) : 1;
      row_sum[r] *= factor[r];
      row_max[r] = raised;
    }
#pragma unroll
    for (int i = 0; i < M; ++i) o[i] *= factor[row_of(i)];
  }
};
