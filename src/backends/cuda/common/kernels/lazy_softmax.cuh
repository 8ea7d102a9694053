// An online softmax with conditional rescaling: it takes the maximum of every block, but in 16-bit leaves the row max
// where it is until a score passes it by SLACK. That saves most of the rescaling, and keeps no second copy of the
// scores.
#pragma once

#include "backends/cuda/common/kernels/online_softmax.cuh"

// The largest weight is 2^(SLACK + WEIGHT_BIAS) in 16-bit, and 2^WEIGHT_BIAS in float32.
//   float16   uses the top of its range, so that small weights survive.
//   bfloat16  keeps the weights of even 2^28 keys under 1/2 in all, so that no sum of values overflows.
//   float32   would lose digits to so large a bias. Its bias covers one segment, and `value_shrink` their number.
constexpr int SLACK = 8;
constexpr int WEIGHT_BIAS = ELEMENT == kFloat16 ? 15 - SLACK : ELEMENT == kBfloat16 ? -29 - SLACK : -12;
static_assert(kFloat32Segment == 1 << 11, "the bias");

struct LazySoftmax : OnlineSoftmax<WEIGHT_BIAS> {
  bool unsafe_shift;  // shift_is_unsafe, as of the last rescale

  // Whether this thread needs `rescale` before the scores are exponentiated.
  template <int N>
  FV_INLINE bool needs_rescale(const float (&s)[N], float rate) const {
    return unsafe_shift | (fmaxf(thread_max(s, 0) - row_max[0], thread_max(s, 1) - row_max[1]) * rate > SLACK);
  }

  template <bool TRANSPOSED = false, int N, int M>
  FV_INLINE Shift rescale(float (&s)[N], float (&o)[M], float rate) {
    const Shift raised = raise<TRANSPOSED>(s, o, rate);
    unsafe_shift = shift_is_unsafe(rate);
    return raised;
  }

  // Gives the shifts for a warp's row tiles, and rescales all their outputs if one must be.
  template <bool TRANSPOSED = false, int TILES, int N, int M>
  FV_INLINE static void prepare(LazySoftmax (&tiles)[TILES], float (&s)[TILES][N], float (&o)[TILES][M], float rate,
                                Shift (&shifts)[TILES]) {
    bool stale = false;
#pragma unroll
    for (int m = 0; m < TILES; ++m) {
      stale |= tiles[m].needs_rescale(s[m], rate);
      shifts[m] = tiles[m].shift(rate);
    }
    if (ELEMENT == kFloat32 || any_lane(stale)) {
#pragma unroll
      for (int m = 0; m < TILES; ++m) shifts[m] = tiles[m].template rescale<TRANSPOSED>(s[m], o[m], rate);
    }
  }

  // The whole step for a block in 16-bit: turns the scores into probabilities, and rescales the output if it must.
  template <int N, int M>
  FV_INLINE void step(float (&s)[N], float (&o)[M], float rate, u32 (&probs)[N / 8][4]) {
    Shift by = shift(rate);
    if (any_lane(needs_rescale(s, rate))) by = rescale(s, o, rate);
    float total[2];
    exponentiate(s, rate, by, total, [&](int i, float a, float b) { pair_at(probs, i) = pack<ELEMENT>(a, b); });
    add(total);
  }
};
