// Loading a warp's keys and values from global memory straight into the operands of its products.
//
// A product does not mind the order of what it sums over, nor of its result's columns. So both orders are chosen to let
// every lane load whole vectors of a row, and each lane of a quad has the scores of a run of neighbouring keys.
//
// Macros, beside those of runs.cuh:
//   KEY_ORDER, VALUE_ORDER  see params.h; neither is kByElement
#pragma once

#include "backends/cuda/decode/kernels/runs.cuh"

// `words` stay as they are unless `when`. Each byte is read once, but a hint to keep it out of L1 or L2 slows a long
// stream.
#define FV_LOAD_WORDS(when) "{.reg .pred p; setp.ne.b32 p, " when ", 0; @p ld.global.nc.L2::128B"
FV_INLINE void load_words(u32 (&words)[1], const char* from, bool when) {
  asm volatile(FV_LOAD_WORDS("%2") ".b32 %0, [%1];}" : "+r"(words[0]) : "l"(from), "r"(int(when)));
}
FV_INLINE void load_words(u32 (&words)[2], const char* from, bool when) {
  asm volatile(FV_LOAD_WORDS("%3") ".v2.b32 {%0, %1}, [%2];}"
               : "+r"(words[0]), "+r"(words[1])
               : "l"(from), "r"(int(when)));
}
FV_INLINE void load_words(u32 (&words)[4], const char* from, bool when) {
  asm volatile(FV_LOAD_WORDS("%5") ".v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(from), "r"(int(when)));
}

// The B operands of Q K^T. Tile n has keys 2n and 2n + 1 of every run, and lane l of a quad has vectors l, l + 4 and so
// on.
struct Keys {
  static constexpr int TILES = RUN / 2, VECTORS = DIM / (4 * PER_VECTOR), SLICES_EACH = PER_VECTOR / 4;
  u32 words[TILES][VECTORS][4] = {};  // Columns past the head size stay zero.

  FV_INLINE static int column(int vector) { return (4 * vector + threadIdx.x % 4) * PER_VECTOR; }

  // The first of this lane's four columns of q for a slice.
  FV_INLINE static int query_column(int slice) { return column(slice / SLICES_EACH) + slice % SLICES_EACH * 4; }

  FV_INLINE void load(const AttentionParams& p, const Run& own) {
    const int lane = threadIdx.x % 32, first = lane / 4 % 2, count = __shfl_sync(ALL_LANES, own.count, lane / 8);
    const i64 down = p.k.row_stride * STORED_SIZE;
    const i64 over = KEY_ORDER == kByRow ? 16 : p.paging.k.group_stride * STORED_SIZE;
    const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(own.k), lane / 8)) +
                       first * down + lane % 4 * over;
#pragma unroll
    for (int n = 0; n < TILES; ++n, from += 2 * down) {
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        load_words(words[n][i], from + 4 * i * over, first + 2 * n < count && column(i) < p.dim);
      }
    }
  }

  FV_INLINE void operand(u32 (&b)[2], int tile, int slice) const {
    const u32* vector = words[tile][slice / SLICES_EACH];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      b[i] = FP8 ? fp8_to_elements(vector[slice % SLICES_EACH], i) : vector[slice % 2 * 2 + i];
  }
};

// The B operands of P V, where a key's values lie together. A lane has its run's rows, and a quad the same WIDTH
// columns.
struct ValueRows {
  static constexpr int WIDTH = PER_VECTOR < DIM_V / 8 ? PER_VECTOR : DIM_V / 8, VECTORS = DIM_V / (8 * WIDTH);
  u32 words[RUN][VECTORS][WIDTH * STORED_SIZE / 4] = {};

  // The output column that column n of a tile of the product is.
  FV_INLINE static int column(int tile, int n) { return (tile / WIDTH * 8 + n) * WIDTH + tile % WIDTH; }

  FV_INLINE void load(const AttentionParams& p, const Run& run) {
    const int first = column(0, threadIdx.x % 32 / 4);
    const char* from = run.v + first * STORED_SIZE;
#pragma unroll
    for (int key = 0; key < RUN; ++key, from += p.v.row_stride * STORED_SIZE) {
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        load_words(words[key][i], from + 8 * WIDTH * i * STORED_SIZE,
                   key < run.count && first + 8 * WIDTH * i < p.dim_v);
      }
    }
  }

  FV_INLINE void clear_from(int count) {
#pragma unroll
    for (int key = 0; key < RUN; ++key) {
#pragma unroll
      for (auto& vector : words[key]) {
#pragma unroll
        for (u32& word : vector) word = key < count ? word : 0;
      }
    }
  }

  // Keys `key` and `key + 1`.
  FV_INLINE u32 pair(int tile, int key) const {
    const int byte = tile % WIDTH * STORED_SIZE;
    const u32 a = words[key][tile / WIDTH][byte / 4], b = words[key + 1][tile / WIDTH][byte / 4];
    if (FP8) return fp8_to_elements(__byte_perm(a, b, byte % 4 < 2 ? 0x5140 : 0x7362), byte % 2);
    return __byte_perm(a, b, byte % 4 < 2 ? 0x5410 : 0x7632);
  }
};

// Likewise, where a column's keys lie together.
struct ValueColumns {
  static constexpr int PER_WORD = 4 / STORED_SIZE;
  u32 words[DIM_V / 8][RUN / PER_WORD] = {};

  FV_INLINE static int column(int tile, int n) { return 8 * tile + n; }

  FV_INLINE void load(const AttentionParams& p, const Run& run) {
    const i64 step = p.v.column_stride * STORED_SIZE;
    const char* from = run.v + threadIdx.x % 32 / 4 * step;
#pragma unroll
    for (int i = 0; i < DIM_V / 8; ++i, from += 8 * step) load_words(words[i], from, run.count > 0 && 8 * i < p.dim_v);
  }

  FV_INLINE void clear_from(int count) {
#pragma unroll
    for (int i = 0; i < RUN / PER_WORD; ++i) {
      const u32 kept = __funnelshift_lc(~0u, 0, 8 * STORED_SIZE * max(count - i * PER_WORD, 0));
#pragma unroll
      for (auto& column : words) column[i] &= kept;
    }
  }

  FV_INLINE u32 pair(int tile, int key) const {
    const u32 word = words[tile][key / PER_WORD];
    return FP8 ? fp8_to_elements(word, key % 4 != 0) : word;
  }
};

template <int ORDER>
struct ValuesIn : ValueRows {};
template <>
struct ValuesIn<kByColumn> : ValueColumns {};
using Values = ValuesIn<VALUE_ORDER>;
