// Copying blocks of keys and values from dense or packed tensors. key_pages.cuh does the same for a paged cache.
#pragma once

#include "backends/cuda/common/kernels/sm80/products.cuh"
#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"

constexpr bool VALUES_BY_COLUMN = false;

// Keys are numbered from the tile's first. Blocks are copied last to first, so only the first copy of keys, and of
// values, can be short. The others are FULL.
struct KeySource {
  const char *k, *v;  // the tile's first key

  FV_INLINE void start(const AttentionParams& p, const WorkTile& work) {
    const Tile& t = work.tile;
    k = address_of<ELEMENT>(p.k, t.batch, t.first_k + t.first_key, work.kv_head(p));
    v = address_of<ELEMENT>(p.v, t.batch, t.first_k + t.first_key, work.kv_head(p)) +
        work.column * p.v.column_stride * ELEMENT_SIZE;
  }

  template <bool FULL>
  FV_INLINE void copy_keys(const AttentionParams& p, const WorkTile& work, u32 to, int key, bool when = true) const {
    TileCopy<BLOCK_N, DIM>::run<FULL>(to, p.k, k, key, work.tile.keys, p.dim, when);
  }
  template <bool FULL>
  FV_INLINE void copy_values(const AttentionParams& p, const WorkTile& work, u32 to, int key, bool when = true) const {
    TileCopy<BLOCK_N, DIM_V>::run<FULL>(to, p.v, v, key, work.tile.keys, p.dim_v - work.column, when);
  }
  FV_INLINE void await_keys(u32) const { await_copies(); }
  FV_INLINE void await_values(u32) const { await_copies(); }

  // A paged cache applies its fp8 scales and reports bad pages in these.
  FV_INLINE void correct_scores(float (&)[BLOCK_N / 2]) const {}
  FV_INLINE void correct_results(float (&)[DIM_V / 2], float (&)[2]) const {}
  FV_INLINE void report_faults(const AttentionParams&, const WorkTile&) const {}
};
