// Recomputing the probabilities P from q . k, and the score gradients dS from dO . v, for an MMA row tile of own rows.
#pragma once

#include "backends/cuda/common/kernels/backward/captured.cuh"
#include "backends/cuda/common/kernels/backward/statistics.cuh"
#include "backends/cuda/common/kernels/backward/work_tile.cuh"
#include "backends/cuda/common/kernels/dropout.cuh"
#include "backends/cuda/common/kernels/function_mask.cuh"

constexpr int SCORES = BLOCK_N / 2;  // that a thread holds

// The streamed rows that any of a range of own rows can see, and those that all of them can.
struct Reach {
  int first, end;
  FullKeys full;

  // For the `count` own rows from `row` on.
  FV_INLINE static Reach of(const AttentionParams& p, const WorkTile& work, int row, int count) {
    const int live = min(work.live - row, count), low = work.position + row, high = low + live - 1;
    Reach reach = {low - p.window_left, live > 0 ? high + p.window_right + 1 : 0,
                   FullKeys::of(p, low, high, work.streamed)};
    // The statistics hide queries that are not there, but nothing else hides such keys.
    if (BY_KEYS && live < count) reach.full.end = 0;
    return reach;
  }
  FV_INLINE bool touches(int block) const { return block < end && (!WINDOW || block + BLOCK_N > first); }
  FV_INLINE bool covers(int block) const { return full.cover(block, BLOCK_N); }
};

// From `exponentiate` on, a probability that dropout has dropped is marked by its sign.
FV_INLINE bool is_dropped(float weight) { return DROPOUT && __float_as_int(weight) < 0; }
FV_INLINE float kept(float weight) { return is_dropped(weight) ? 0 : weight; }

// dS = P (dP - delta)
FV_INLINE float score_gradient(const AttentionParams& p, float weight, float dp, float minus_delta) {
  if (!DROPOUT) return weight * (dp + minus_delta);
  return fabsf(weight) * fmaf(dp, is_dropped(weight) ? 0 : p.dropout.keep_scale, minus_delta);
}

// A score function's derivative may be negative, so a weight that has been multiplied by it is marked as dropped by its
// lowest bit instead.
constexpr bool MARKS_LOWEST_BIT = DROPOUT && HAS_SCORE_FUNCTION;

// The gradient of q . k, but for the scale. `weight` is from Recompute::times_derivative.
FV_INLINE float product_gradient(const AttentionParams& p, float weight, float dp, float minus_delta) {
  if (!MARKS_LOWEST_BIT) return score_gradient(p, weight, dp, minus_delta);
  const u32 bits = __float_as_uint(weight);
  return __uint_as_float(bits & ~1u) * fmaf(dp, bits & 1 ? 0 : p.dropout.keep_scale, minus_delta);
}

struct Recompute {
  ScoreRow rows[2];
  DropoutMask<BY_KEYS> dropout;
  MaskFragment<SCORES> mask;
  FunctionMask<SCORES> function_mask;
  ScoreDerivative<SCORES> derivative;
  int spare;  // how many live rows there are from this thread's first on

  // The row tile starts at own row `row`.
  FV_INLINE void start(const AttentionParams& p, const WorkTile& work, int head, int row) {
    row += threadIdx.x % 32 / 4;
    spare = work.live - row;
#pragma unroll
    for (int r = 0; r < 2; ++r, row += 8) {
      rows[r] = ScoreRow::at(p, work.batch, head, work.index + row, work.position + row, work.streamed_index);
      dropout.start(p, r, work.batch, head, work.index + row, work.streamed_index);
    }
  }

  // These two come before `score`. `partial` is what the block mask says of the block.
  FV_INLINE void run_mask_function(const AttentionParams& p, int block, bool partial) {
    function_mask = {};
    if (HAS_MASK_FUNCTION && partial) function_mask.evaluate<BY_KEYS>(p, rows, block);
  }
  FV_INLINE void fetch(const AttentionParams& p, const WorkTile& work, int block, bool partial) {
    if (BLOCK_MASK) mask = {};  // adds nothing
    if (partial) mask.fetch(p, rows, block, work.streamed);
  }

  // Repeats the forward pass's arithmetic, so that the highest score comes out as its row's row max.
  FV_INLINE void score(float (&s)[SCORES], const AttentionParams& p, const WorkTile& work, int block, bool partial,
                       bool full) {
    apply_score_steps<BY_KEYS>(s, p, rows, block, mask, partial, &derivative);
    if (HAS_MASK_FUNCTION && partial) function_mask.apply(s);
    if (full) return;
    const int ends[2] = {!BY_KEYS || spare > 0 ? work.streamed : 0, !BY_KEYS || spare > 8 ? work.streamed : 0};
    mask_by_position(s, p, rows, block, ends);
  }

  // SHIFTED scores have had their addends, and `shifts` is not read.
  template <bool SHIFTED = false, class Block, class Shifts, class Statistics>
  FV_INLINE void exponentiate(float (&s)[SCORES], const AttentionParams& p, const Block& block, const Shifts& shifts,
                              bool has_row_max, const Statistics& statistics) const {
    if (__builtin_expect(has_row_max, ELEMENT == kFloat32)) {
      // No weight passes 1, even if the forward pass rounded a huge score differently.
#pragma unroll
      for (int k = 0; k < SCORES / 8; ++k) {
        const auto row_maxes = statistics.part(ROW_MAX, k),
                   own_shifts = SHIFTED ? statistics.part(SHIFT, k) : row_maxes;
#pragma unroll
        for (int i = 8 * k; i < 8 * k + 8; ++i) {
          const float shift = !SHIFTED ? shifts[i] : row_maxes[i % 8] == 0 ? 0 : own_shifts[i % 8];
          const float exponent = fmaf(__fmul_rn(s[i], p.unit) - row_maxes[i % 8], LOG2_E, shift);
          s[i] = exponent > 0 ? 0 : exponent;
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < SCORES; ++i) s[i] = SHIFTED ? s[i] * p.rate : fmaf(s[i], p.rate, shifts[i]);
    }
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      s[i] = fast_exp2(s[i]);
      if (dropout.drops(p, start_for(block, i), i)) s[i] = -s[i];
    }
  }

  FV_INLINE float times_derivative(float weight, int i) const {
    if (!MARKS_LOWEST_BIT) return derivative.times(weight, i);
    return __uint_as_float((__float_as_uint(derivative.times(fabsf(weight), i)) & ~1u) | is_dropped(weight));
  }

  // Does nothing unless this is the pass that adds to the gradients of captured tensors.
  template <class Block, class Deltas>
  FV_INLINE void add_captured_gradients(const PassParams& pass, const Block& block, const float (&weights)[SCORES],
                                        const float (&dp)[SCORES], const Deltas& minus_delta) const {
    const AttentionParams& p = pass.view;
    add_to_captured<SCORES>(
        pass, [&](int i) { return score_function(p, index_in_block<BY_KEYS>(rows, block, i), derivative.given[i]); },
        [&](int i) { return weights[i] != 0 && spare > 8 * row_of(i); },
        [&](int i) { return score_gradient(p, weights[i], dp[i], minus_delta[i]); });
  }
};
