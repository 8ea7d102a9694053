// Dropout's mask for a thread's two rows of scores. src/problem/dropout.h defines the hash.
//
// Macros:
//   DROPOUT  whether there is any
#pragma once

#include "backends/cuda/common/kernels/indices.cuh"

FV_INLINE u64 scramble(u64 x) {
  x += kSplitMixStep;
  x = (x ^ x >> 30) * kSplitMixFirst;
  x = (x ^ x >> 27) * kSplitMixSecond;
  return x ^ x >> 31;
}

// The rows are queries, or keys if TRANSPOSED.
template <bool TRANSPOSED = false>
struct DropoutMask {
  static constexpr u32 ROW_STEP = TRANSPOSED ? kKeyStep : kQueryStep, COLUMN_STEP = TRANSPOSED ? kQueryStep : kKeyStep;
  u32 counter[2], twist[2];

  // `row` and `origin` are numbered within the sequence, and later columns from `origin`.
  FV_INLINE void start(const AttentionParams& p, int r, u32 batch, u32 head, u32 row, u32 origin) {
    if (!DROPOUT) return;
    const u64 seed = p.dropout.seeds.data ? load_index(p.dropout.seeds, 0) : p.dropout.seed;
    const u64 bits = scramble(scramble(seed) ^ (u64(batch) << 32 | head));
    counter[r] = u32(bits) + row * ROW_STEP + (origin + first_column()) * COLUMN_STEP;
    twist[r] = u32(bits >> 32);
  }

  // For element i of the block that starts at `column`.
  FV_INLINE bool drops(const AttentionParams& p, u32 column, int i) const {
    if (!DROPOUT) return false;
    u32 x = counter[row_of(i)] + column * COLUMN_STEP + column_of(i) * COLUMN_STEP;
    x = (x ^ x >> 16 ^ twist[row_of(i)]) * kFirstFactor;
    return (x ^ x >> 15) * kSecondFactor < p.dropout.threshold;
  }

  template <int N, class Block>
  FV_INLINE void apply(float (&weights)[N], const AttentionParams& p, const Block& column) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (drops(p, start_for(column, i), i)) weights[i] = 0;
    }
  }

  template <int N, class Block>
  FV_INLINE void apply(u32 (&pairs)[N][4], const AttentionParams& p, const Block& column) const {
#pragma unroll
    for (int i = 0; i < 8 * N; ++i) {
      if (drops(p, start_for(column, i), i)) pair_at(pairs, i) &= i % 2 ? 0x0000ffffu : 0xffff0000u;
    }
  }
};
