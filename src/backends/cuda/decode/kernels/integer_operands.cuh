// From the rows of an int8 or int4 cache in shared memory to the A operands of K Q^T and V^T P^T.
//
// A product does not mind the order of what it sums over, nor of its result's rows. So both orders are chosen to let a
// lane load whole vectors of codes, and use a scale for many of them. The operands are shrunk; see integer_pairs.cuh.
#pragma once

#include "backends/cuda/common/kernels/integer_pairs.cuh"

constexpr int SECTION = kSectionGroups * kGroupColumns;

// In vectors of up to ALIGNMENT bytes.
template <int ALIGNMENT, int WORDS>
FV_INLINE void load_codes(u32 (&words)[WORDS], const char* from) {
  constexpr int EACH = ALIGNMENT / 4 < WORDS ? ALIGNMENT / 4 : WORDS;
  struct alignas(4 * EACH) Vector {
    u32 words[EACH];
  };
#pragma unroll
  for (int i = 0; i < WORDS / EACH; ++i) reinterpret_cast<Vector*>(words)[i] = reinterpret_cast<const Vector*>(from)[i];
}

// One lane's part of the section that starts at column FIRST, in a row of COLUMNS. LANES lanes divide it, as if it had
// 64 columns or 128. In int8 they take vectors of 8 columns in turn. In int4 each has one vector, within one group.
template <int FORMAT, int COLUMNS, int FIRST, int LANES, int ALIGNMENT>
struct RowPart {
  static constexpr bool NIBBLES = FORMAT == kInt4Rows, IS_LAST = FIRST + SECTION >= COLUMNS;
  static constexpr int PRESENT = IS_LAST ? COLUMNS - FIRST : SECTION, WIDTH = PRESENT > 64 ? SECTION : 64;
  static constexpr int OWN = WIDTH / LANES, VECTORS = NIBBLES ? 1 : OWN / 8, WORDS = NIBBLES ? OWN / 8 : 2;
  alignas(16) u32 words[VECTORS][WORDS] = {};
  u32 scale = 0;  // Columns past the head size stay zero.

  // A lane's element i is at the sum of these two, within the section.
  FV_INLINE static int first_column(int lane) {
    return NIBBLES ? lane * OWN / 32 * 32 + lane * OWN % 32 / 2 : 8 * lane;
  }
  FV_INLINE static constexpr int column(int i) {
    return NIBBLES ? i / (OWN / 2) * 16 + i % (OWN / 2) : i / 8 * 8 * LANES + i % 8;
  }
  // The inverse: the lane that has a column, and as which element.
  FV_INLINE static u32 lane_with(u32 column) {
    return NIBBLES ? (column / 32 * 32 + column % 16 * 2) / OWN : column / 8 % LANES;
  }
  FV_INLINE static u32 element_with(u32 column) {
    return NIBBLES ? column / 16 % 2 * (OWN / 2) + column % (OWN / 2) : column / (8 * LANES) * 8 + column % 8;
  }
  // The word that has element i, in its byte i % 4.
  FV_INLINE u32 word(int i) const { return NIBBLES ? words[0][i / 4 % WORDS] : words[i / 8][i / 4 % 2]; }

  FV_INLINE void load(const char* row, int lane) {
    const char* section = row + codes_at(FORMAT, FIRST / kGroupColumns);
    const auto has = [&](int i) { return PRESENT == WIDTH || first_column(lane) + column(i) < PRESENT; };
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      if (has(8 * i)) load_codes<ALIGNMENT>(words[i], section + 4 * WORDS * (lane + LANES * i));
    }
    const int scale_byte = NIBBLES ? PRESENT / 2 + first_column(lane) / kGroupColumns * 4 : PRESENT;
    if (has(0)) scale = *reinterpret_cast<const u32*>(section + scale_byte);
  }
};

// A section of 16 keys. Quad g divides keys 2g and 2g + 1, which are rows g and g + 8 of the operand. A slice has four
// of a lane's elements, in the order 0, 2, 1, 3.
template <int FIRST>
struct KeyOperands {
  using Part = RowPart<STORED, KEY_COLUMNS, FIRST, 4, KEY_ALIGNMENT>;
  Part parts[2];

  // `row_at` gives where one of the keys starts.
  template <class RowAt>
  FV_INLINE void load(RowAt row_at) {
#pragma unroll
    for (int j = 0; j < 2; ++j) parts[j].load(row_at(threadIdx.x % 32 / 4 * 2 + j), threadIdx.x % 4);
  }

  FV_INLINE void operand(u32 (&a)[4], int slice) const {
    const int first = Part::first_column(threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Part& part = parts[i % 2];
      a[i] = scales_of_word<STORED, /*SHRUNK=*/true>(part.scale, first, first + 2)
                 .pair(part.word(4 * slice), i / 2, Part::column(4 * slice + i / 2));
    }
  }
};

// A section of 16 values. Lane t of each quad has keys 4t to 4t + 3, in the order 0, 2, 1, 3, and the eight quads
// divide their columns. Tile n has a lane's elements 2n and 2n + 1.
template <int FIRST>
struct ValueOperands {
  using Part = RowPart<STORED_VALUES, VALUE_COLUMNS, FIRST, 8, VALUE_ALIGNMENT>;
  Part parts[4];

  // The output column of one of this lane's elements.
  FV_INLINE static int column(int i) { return FIRST + Part::first_column(threadIdx.x % 32 / 4) + Part::column(i); }

  template <class RowAt>
  FV_INLINE void load(RowAt row_at) {
#pragma unroll
    for (int j = 0; j < 4; ++j) parts[j].load(row_at(threadIdx.x % 4 * 4 + j), threadIdx.x % 32 / 4);
  }

  FV_INLINE void operand(u32 (&a)[4], int tile) const {
    const int first = Part::first_column(threadIdx.x % 32 / 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Part &low = parts[i / 2], &high = parts[i / 2 + 2];
      const PairScales<STORED_VALUES, /*SHRUNK=*/true> scales(low_halves(low.scale, high.scale),
                                                              high_halves(low.scale, high.scale), first, first);
      const u32 codes = (tile % 2 ? high_halves : low_halves)(low.word(2 * tile), high.word(2 * tile));
      a[i] = scales.pair(codes, i % 2, Part::column(2 * tile + i % 2));
    }
  }
};
