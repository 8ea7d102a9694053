// The blocks of keys that the Hopper attention kernel takes of a segment. It goes from the last to the first.
#pragma once

#include "backends/cuda/common/kernels/carry.cuh"
#include "backends/cuda/common/kernels/functions.cuh"
#include "backends/cuda/hopper/kernels/params.h"

constexpr int BLOCK_M = 64 * GROUPS;

// See common/kernels/block_mask.cu. A small call with a dense mask has no entries in it.
constexpr bool HAS_BLOCK_MASK = MASK != kAbsent || HAS_MASK_FUNCTION;
constexpr int SEGMENT = HAS_BLOCK_MASK ? kSegmentBlocks * BLOCK_N : SEGMENT_KEYS;
static_assert(SEGMENT <= SEGMENT_KEYS, "macros");

// There is at least one block, so that rows with no keys take the same path as others.
FV_INLINE int blocks_for(int keys) { return u32(max(keys, 1) + BLOCK_N - 1) / BLOCK_N; }

// Some visible blocks that follow one another.
struct Run {
  int count;
  u64 left;  // those that remain once they are taken, with the one before them
};

template <bool = HAS_BLOCK_MASK>
struct Blocks {
  int last;

  FV_INLINE static Blocks of(int keys, u64) { return {blocks_for(keys) - 1}; }
  FV_INLINE int count() const { return last + 1; }
  FV_INLINE int count_among(u64) const { return 0; }
  // False once there are none left.
  FV_INLINE bool advance() { return --last >= 0; }
  FV_INLINE Run run_among(u64) const { return {}; }
  FV_INLINE void pass_over(Run) {}
};

// With a block mask: the visible blocks among the first `keys` keys, or else the first visible one. The set for fewer
// keys is a prefix of that for more, so the loader and every consumer agree on the order.
template <>
struct Blocks<true> {
  u64 bits;
  int last;

  FV_INLINE static Blocks of(int keys, u64 visible) {
    const u64 within = visible & ~u64(0) >> (kSegmentBlocks - blocks_for(keys));
    Blocks blocks = {within ? within : visible & -visible};
    blocks.last = 63 - __clzll(blocks.bits);
    return blocks;
  }
  FV_INLINE int count() const { return __popcll(bits); }
  FV_INLINE int count_among(u64 others) const { return __popcll(bits & others); }
  FV_INLINE bool advance() {
    bits ^= u64(1) << last;
    last = 63 - __clzll(bits);
    return bits != 0;
  }
  // The blocks after this one, for as long as they are `wanted`.
  FV_INLINE Run run_among(u64 wanted) const {
    const u64 own = u64(1) << last, others = (bits ^ own) & ~wanted;
    const u64 left = (others ? bits & ~u64(0) >> __clzll(others) : 0) | own;
    return {__popcll(bits ^ left), left};
  }
  FV_INLINE void pass_over(Run run) { bits = run.left; }
};
