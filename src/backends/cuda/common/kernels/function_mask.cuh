// Applying the mask function to a thread's part of an accumulator.
#pragma once

#include "backends/cuda/common/kernels/scores.cuh"

// Hides the scores that the mask function does. A full block does not need it.
template <int N, class Block>
FV_INLINE void mask_by_function(float (&s)[N], const AttentionParams& p, const ScoreRow (&rows)[2],
                                const Block& column) {
#pragma unroll
  for (int i = 0; HAS_MASK_FUNCTION && i < N; ++i) {
    if (!mask_function(p, index_in_block<false>(rows, column, i)).at[0].truth) s[i] = -infinity();
  }
}

// The same in two steps, with a bit for each score. The backward pass has the registers for the function only before
// its products, and bits that are stored serve many heads.
template <int N>
struct FunctionMask {
  static constexpr int WORDS = (N + 31) / 32;
  u32 hidden[WORDS];

  template <bool TRANSPOSED>
  FV_INLINE void evaluate(const AttentionParams& p, const ScoreRow (&rows)[2], int column) {
    *this = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!mask_function(p, index_in_block<TRANSPOSED>(rows, column, i)).at[0].truth) hidden[i / 32] |= 1u << i % 32;
    }
  }

  template <class Score>
  FV_INLINE void apply(Score (&s)[N], Score of_hidden = -infinity()) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (hidden[i / 32] & 1u << i % 32) s[i] = of_hidden;
    }
  }

  FV_INLINE bool shows_any() const {
    int count = 0;
#pragma unroll
    for (const u32 word : hidden) count += __popc(word);
    return count < N;
  }

  // A slot holds a warpgroup's bits for one block.
  FV_INLINE static u32* word_at(const StoredMasks& all, u32 slot, int word) {
    return all.slots + (slot * (WORDS * 128) + threadIdx.x % 128) + word * 128;
  }
  FV_INLINE void store(const StoredMasks& all, u32 slot) const {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) *word_at(all, slot, i) = hidden[i];
  }
  // It is volatile so that it is made here, a block ahead of its use.
  FV_INLINE void load(const StoredMasks& all, u32 slot) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i)
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(hidden[i]) : "l"(word_at(all, slot, i)));
  }
};
