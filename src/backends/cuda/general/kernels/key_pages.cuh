// Copying blocks of keys and values from a paged cache, or chosen keys from anywhere. key_rows.cuh describes the
// interface.
//
// Macros, beside those of stored.cuh:
//   KEY_ORDER, VALUE_ORDER  see params.h
//   KEY_GROUP               the x of vLLM's split key cache, or 0
#pragma once

#include "backends/cuda/common/kernels/block_mask.cuh"
#include "backends/cuda/common/kernels/sm80/products.cuh"
#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"
#include "backends/cuda/general/kernels/page_copy.cuh"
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
#if CHOSEN
  u32 units[HELD];  // of the block after that
#endif
  RowStarts values;
  float key_scale, value_scale;
  bool bad;

  FV_INLINE void start(const AttentionParams& p, const WorkTile& work) {
    key_scale = scale_of(p.paging.k, work.kv_head(p));
    value_scale = scale_of(p.paging.v, work.kv_head(p));
    bad = !check_scales(p, work.kv_head(p));
  }

  // `number` counts within the sequence. A batch row that is not paged is as one page.
  FV_INLINE void find_slot(const Paging& paging, const Tile& t, int i, u32 number, bool present) {
    const u32 logical_page = PAGED ? number / paging.page_size : 0;
    if (PAGED) entries[i].load(paging, t.batch, logical_page, present);
    slots[i] = present ? int(PAGED ? number - logical_page * paging.page_size : t.first_k + number) : -1;
  }

  template <bool FIRST>
  FV_INLINE void look_up(const SplitKvParams& p, const WorkTile& work, int key) {
    const Tile& t = work.tile;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int row = 32 * i + threadIdx.x % 32;
#if CHOSEN
      const auto unit_in = [&](int block) { return work.list.unit_to_read(p.lists, row < BLOCK_N ? block + row : -1); };
      const int listed = KeyList::key_in(t, FIRST ? unit_in(key) : units[i], row);
      units[i] = unit_in(key - BLOCK_N);
      find_slot(p.paging, t, i, t.first_key + listed, listed < t.keys);
#else
      find_slot(p.paging, t, i, t.first_key + key + row, key >= 0 && row < min(t.keys - key, BLOCK_N));
#endif
    }
  }

  template <bool FULL>
  FV_INLINE void copy_keys(const SplitKvParams& p, const WorkTile& work, u32 to, int key) {
    if (!FULL || BLOCK_MASK) look_up<true>(p, work, key);
    RowStarts keys;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const i64 page = PAGED ? entries[i].value(p.paging) : work.tile.batch;
      const bool present = slots[i] >= 0, good = present && (!PAGED || is_page(p.paging, page));
      bad |= present && !good;
      if (CHOSEN && present && !good) report_index(p.faults, kBlockTable, work.tile.batch, page);
      keys.held[i] = good ? address_of<STORED_BITS>(p.k, page, slots[i], work.kv_head(p)) : nullptr;
      const char* value = address_of<STORED_BITS>(p.v, page, slots[i], work.kv_head(p));
      values.held[i] = good ? value + ValueCopy::first_value(p, work) : nullptr;
    }
    KeyCopy::copy(p, to, keys, work.tile.keys - key);
    if (!BLOCK_MASK) look_up<false>(p, work, key - BLOCK_N);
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
    if (!CHOSEN && any_lane(bad)) report_bad_pages(p, work.tile);
  }
};
