// The keys and values of key_runs.cuh, from an int8 or int4 cache. A head has one section, and its size is a multiple
// of 32.
#pragma once

#include "backends/cuda/common/kernels/integer_pairs.cuh"
#include "backends/cuda/decode/kernels/runs.cuh"

// In vectors of up to ALIGNMENT bytes.
template <int ALIGNMENT, int WORDS>
FV_INLINE void load_codes(u32 (&words)[WORDS], const char* from, bool when) {
  constexpr int EACH = ALIGNMENT / 4 < WORDS ? ALIGNMENT / 4 : WORDS;
#pragma unroll
  for (int i = 0; i < WORDS; i += EACH) load_words(reinterpret_cast<u32(&)[EACH]>(words[i]), from + 4 * i, when);
}

// One lane's part of a row of COLUMNS columns, which LANES lanes divide. In int8 they take vectors of 8 columns in
// turn. In int4 each has one vector, within one group.
template <int FORMAT, int COLUMNS, int LANES, int ALIGNMENT>
struct RowPart {
  static constexpr bool NIBBLES = FORMAT == kInt4Rows;
  static constexpr int OWN = COLUMNS / LANES, VECTORS = NIBBLES ? 1 : OWN / 8, WORDS = NIBBLES ? OWN / 8 : 2;
  u32 words[VECTORS][WORDS] = {}, scale[1] = {};  // Columns past the head size stay zero.

  // A lane's element i is at the sum of these two.
  FV_INLINE static int first_column(int lane) {
    return NIBBLES ? lane * OWN / 32 * 32 + lane * OWN % 32 / 2 : 8 * lane;
  }
  FV_INLINE static constexpr int column(int i) {
    return NIBBLES ? i / (OWN / 2) * 16 + i % (OWN / 2) : i / 8 * 8 * LANES + i % 8;
  }
  // The word that has element i, in its byte i % 4.
  FV_INLINE u32 word(int i) const { return NIBBLES ? words[0][i / 4 % WORDS] : words[i / 8][i / 4 % 2]; }

  FV_INLINE void load(const char* row, int lane, int columns, bool present) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      load_codes<ALIGNMENT>(words[i], row + 4 * WORDS * (LANES * i + lane),
                            present && first_column(lane) + column(8 * i) < columns);
    }
    load_words(scale, row + (NIBBLES ? columns / 2 + first_column(lane) / 32 * 4 : columns),
               present && first_column(lane) < columns);
  }
};

// The B operands of Q K^T. Tile n has keys 2n and 2n + 1 of every run, and a quad divides a key's row. A slice has four
// of a lane's elements, in the order 0, 2, 1, 3.
struct Keys {
  using Part = RowPart<STORED, DIM, 4, KEY_ALIGNMENT>;
  static constexpr int TILES = RUN / 2;
  Part parts[TILES];

  FV_INLINE static int query_column(int slice) { return Part::first_column(threadIdx.x % 4) + Part::column(4 * slice); }
  FV_INLINE static u32 query_pair(const u32* four, int i) {
    return i == 0 ? low_halves(four[0], four[1]) : high_halves(four[0], four[1]);
  }

  FV_INLINE void load(const AttentionParams& p, const Run& own) {
    const int lane = threadIdx.x % 32, first = lane / 4 % 2, count = __shfl_sync(ALL_LANES, own.count, lane / 8);
    const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(own.k), lane / 8)) +
                       first * p.k.row_stride;
#pragma unroll
    for (int n = 0; n < TILES; ++n, from += 2 * p.k.row_stride)
      parts[n].load(from, lane % 4, p.dim, first + 2 * n < count);
  }

  FV_INLINE void operand(u32 (&b)[2], int tile, int slice) const {
    const Part& part = parts[tile];
    const int first = Part::first_column(threadIdx.x % 4);
    const PairScales<STORED> scales(part.scale[0], part.scale[0], first, first + 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) b[i] = scales.pair(part.word(4 * slice), i, Part::column(4 * slice + i));
  }
};

// The B operands of P V. A lane has its run's rows, and the eight lanes with that run divide each row.
struct Values {
  using Part = RowPart<STORED_VALUES, DIM_V, 8, VALUE_ALIGNMENT>;
  Part parts[RUN];

  // The output column that column n of a tile of the product is.
  FV_INLINE static int column(int tile, int n) { return Part::first_column(n) + Part::column(tile); }

  FV_INLINE void load(const AttentionParams& p, const Run& run) {
    const char* from = run.v;
#pragma unroll
    for (int key = 0; key < RUN; ++key, from += p.v.row_stride)
      parts[key].load(from, threadIdx.x % 32 / 4, p.dim_v, key < run.count);
  }

  FV_INLINE void clear_from(int count) {
#pragma unroll
    for (int key = 0; key < RUN; ++key) parts[key].scale[0] = key < count ? parts[key].scale[0] : 0;
  }

  // Keys `key` and `key + 1`.
  FV_INLINE u32 pair(int tile, int key) const {
    const Part &a = parts[key], &b = parts[key + 1];
    const int first = Part::first_column(threadIdx.x % 32 / 4);
    const PairScales<STORED_VALUES> scales(a.scale[0], b.scale[0], first, first);
    const u32 codes = tile % 4 < 2 ? low_halves(a.word(tile), b.word(tile)) : high_halves(a.word(tile), b.word(tile));
    return scales.pair(codes, tile % 2, Part::column(tile));
  }
};
