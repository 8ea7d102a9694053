// Copying blocks of keys and values from a paged cache. key_rows.cuh describes the interface.
//
// Macros, beside those of stored.cuh:
//   KEY_ORDER, VALUE_ORDER  see params.h
//   KEY_GROUP               the x of vLLM's split key cache, or 0
#pragma once

#include "backends/cuda/common/kernels/block_mask.cuh"
#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"
#include "backends/cuda/general/kernels/page_copy.cuh"
#include "backends/cuda/general/kernels/products.cuh"
#ifdef STORED_VALUES
#include "backends/cuda/general/kernels/integer_copy.cuh"
#endif

constexpr bool VALUES_BY_COLUMN = VALUE_ORDER == kByColumn;

// Each copies the tile's columns of a block that has `rows`. `first_value` is where a row of values is held to start.
#ifdef STORED_VALUES
struct KeyCopy : IntegerCopy<DIM, STORED, KEY_ALIGNMENT> {
  FV_INLINE static void copy(const AttentionParams& p, u32 to, const RowStarts& starts, int /*rows*/) {
    start(to, starts, 0, DIM);
  }
};
struct ValueCopy : IntegerCopy<DIM_V, STORED_VALUES, VALUE_ALIGNMENT> {
  FV_INLINE static i64 first_value(const AttentionParams&, const WorkTile&) { return 0; }
  FV_INLINE static void copy(const AttentionParams& p, const WorkTile& work, u32 to, const RowStarts& starts,
                             int /*rows*/) {
    start(to, starts, work.column, p.dim_v);
  }
};
#else
struct KeyCopy : PageCopy<DIM, KEY_ORDER, KEY_GROUP> {
  FV_INLINE static void copy(const AttentionParams& p, u32 to, const RowStarts& starts, int rows) {
    start(to, starts, rows, p.dim, p.k.column_stride, p.paging.k.group_stride);
  }
};
struct ValueCopy : PageCopy<DIM_V, VALUE_ORDER, 0> {
  FV_INLINE static i64 first_value(const AttentionParams& p, const WorkTile& work) {
    return work.column * p.v.column_stride * STORED_SIZE;
  }
  FV_INLINE static void copy(const AttentionParams& p, const WorkTile& work, u32 to, const RowStarts& starts,
                             int rows) {
    start(to, starts, rows, p.dim_v - work.column, p.v.column_stride, 0);
  }
};
#endif

struct KeySource {
  static constexpr int HELD = RowStarts::HELD;

  // Of this lane's keys in the next block. Unless blocks may be skipped, the table is read a block ahead, so that no
  // copy waits for it.
  TableEntry entries[HELD];
  int slots[HELD];  // negative if there is no such key
  RowStarts values;
  float key_scale, value_scale;
  bool bad;

  FV_INLINE void start(const AttentionParams& p, const WorkTile& work) {
    key_scale = scale_of(p.paging.k, work.kv_head(p));
    value_scale = scale_of(p.paging.v, work.kv_head(p));
    bad = !check_scales(p, work.kv_head(p));
  }

  FV_INLINE void look_up(const Paging& paging, const Tile& t, int key) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int row = 32 * i + threadIdx.x % 32;
      const bool present = key >= 0 && row < min(t.keys - key, BLOCK_N);
      const u32 number = t.first_key + key + row, logical_page = number / paging.page_size;
      entries[i].load(paging, t.batch, logical_page, present);
      slots[i] = present ? int(number - logical_page * paging.page_size) : -1;
    }
  }

  template <bool FULL>
  FV_INLINE void copy_keys(const AttentionParams& p, const WorkTile& work, u32 to, int key) {
    if (!FULL || BLOCK_MASK) look_up(p.paging, work.tile, key);
    RowStarts keys;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const i64 page = entries[i].value(p.paging);
      const bool present = slots[i] >= 0, good = present && is_page(p.paging, page);
      bad |= present && !good;
      keys.held[i] = good ? address_of<STORED_BITS>(p.k, page, slots[i], work.kv_head(p)) : nullptr;
      const char* value = address_of<STORED_BITS>(p.v, page, slots[i], work.kv_head(p));
      values.held[i] = good ? value + ValueCopy::first_value(p, work) : nullptr;
    }
    KeyCopy::copy(p, to, keys, work.tile.keys - key);
    if (!BLOCK_MASK) look_up(p.paging, work.tile, key - BLOCK_N);
  }

  template <bool FULL>
  FV_INLINE void copy_values(const AttentionParams& p, const WorkTile& work, u32 to, int key) const {
    ValueCopy::copy(p, work, to, values, FULL ? BLOCK_N : work.tile.keys - key);
  }

  FV_INLINE void await_keys(u32 at) const { KeyCopy::finish(at); }
  FV_INLINE void await_values(u32 at) const { ValueCopy::finish(at); }

  FV_INLINE void correct_scores(float (&s)[BLOCK_N / 2]) const {
#pragma unroll
    for (int i = 0; FP8 && i < BLOCK_N / 2; ++i) s[i] *= key_scale;
  }

  FV_INLINE void correct_results(float (&o)[DIM_V / 2], float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; FP8 && i < DIM_V / 2; ++i) o[i] *= value_scale;
    if (any_lane(bad)) sums[0] = sums[1] = not_a_number();
  }

  FV_INLINE void report_faults(const AttentionParams& p, const WorkTile& work) const {
    if (any_lane(bad)) report_bad_pages(p, work.tile);
  }
};
