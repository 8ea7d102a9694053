// The keys and values of key_runs.cuh, from an int8 or int4 cache. A head has one section, and its size is a multiple
// of 32.
//
// Macros, which turn most addresses and conditions into constants:
//   KEY_ROW_STRIDE, VALUE_ROW_STRIDE  the bytes from one slot of a page to the next
//   KEY_COLUMNS, VALUE_COLUMNS        the head sizes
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

  // Loads a lane's part of the first `count` of N rows, which lie STRIDE bytes apart and have PRESENT columns.
  template <int PRESENT, i64 STRIDE, int N>
  FV_INLINE static void load(RowPart (&parts)[N], const char* row, int lane, int count) {
    const char* codes = row + 4 * WORDS * lane;
    const char* scales = row + (NIBBLES ? PRESENT / 2 + first_column(lane) / 32 * 4 : PRESENT);
    // Otherwise the compiler would keep every load's offset in registers of its own.
    asm("" : "+l"(codes), "+l"(scales));
    const auto has = [&](int i) { return PRESENT == COLUMNS || first_column(lane) + column(i) < PRESENT; };
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int i = 0; i < VECTORS; ++i)
        load_codes<ALIGNMENT>(parts[n].words[i], codes + n * STRIDE + 4 * WORDS * LANES * i, n < count && has(8 * i));
      load_words(parts[n].scale, scales + n * STRIDE, n < count && has(0));
    }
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
                       first * i64(KEY_ROW_STRIDE);
    Part::load<KEY_COLUMNS, 2 * i64(KEY_ROW_STRIDE)>(parts, from, lane % 4, (count - first + 1) >> 1);
  }

  FV_INLINE void operand(u32 (&b)[2], int tile, int slice) const {
    const Part& part = parts[tile];
    const int first = Part::first_column(threadIdx.x % 4);
    const auto scales = scales_of_word<STORED>(part.scale[0], first, first + 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) b[i] = scales.pair(part.word(4 * slice), i, Part::column(4 * slice + i));
  }
};

using ValuePart = RowPart<STORED_VALUES, DIM_V, 8, VALUE_ALIGNMENT>;

// The B operands of P V: a run's values, with the bytes of each two keys side by side.
struct ValuePairs {
  static constexpr int WORDS = ValuePart::VECTORS * ValuePart::WORDS;
  u32 codes[RUN / 2][WORDS][2], scales[RUN / 2][2];  // the low halves of two keys' words, and their high halves

  FV_INLINE void clear_from(int count) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) scales[i / 2][i % 2] &= __funnelshift_lc(~0u, 0, 16 * max(count - i / 2 * 2, 0));
  }

  // Keys `key` and `key + 1`.
  FV_INLINE u32 pair(int tile, int key) const {
    const int first = ValuePart::first_column(threadIdx.x % 32 / 4);
    const PairScales<STORED_VALUES> both(scales[key / 2][0], scales[key / 2][1], first, first);
    return both.pair(codes[key / 2][tile / 4 % WORDS][tile / 2 % 2], tile % 2, ValuePart::column(tile));
  }
};

// A lane has its run's rows, and the eight lanes with that run divide each row.
//
// A warp waits for all its loads at once, at the start of a block. Unpacking takes so long that loads issued after P V
// would leave memory idle. So the values move aside at that start, and the next are loaded during the whole block.
// That gains int4 8%. It costs int8, whose loads are narrow and many, 11%.
struct Values {
  static constexpr bool LOADS_EARLY = STORED == kInt4Rows && STORED_VALUES == kInt4Rows;
  ValuePart parts[RUN];

  // The output column that column n of a tile of the product is.
  FV_INLINE static int column(int tile, int n) { return ValuePart::first_column(n) + ValuePart::column(tile); }

  FV_INLINE void load(const AttentionParams& p, const Run& run) {
    ValuePart::load<VALUE_COLUMNS, VALUE_ROW_STRIDE>(parts, run.v, threadIdx.x % 32 / 4, run.count);
  }

  FV_INLINE ValuePairs take() const {
    ValuePairs pairs;
    const auto interleave = [](u32(&to)[2], u32 a, u32 b) {
      to[0] = low_halves(a, b);
      to[1] = high_halves(a, b);
    };
#pragma unroll
    for (int i = 0; i < RUN / 2; ++i) {
      const ValuePart &a = parts[2 * i], &b = parts[2 * i + 1];
      interleave(pairs.scales[i], a.scale[0], b.scale[0]);
#pragma unroll
      for (int word = 0; word < ValuePairs::WORDS; ++word)
        interleave(pairs.codes[i][word], a.word(4 * word), b.word(4 * word));
    }
    return pairs;
  }
};
