// From the codes of an int8 or int4 cache to pairs of bfloat16, as the products take them. See problem/integer_rows.h.
//
// A code is put into the mantissa of a constant, which is then subtracted. That is exact, so a pair is rounded once, by
// its scale. The two codes of a pair lie in bytes 0 and 2 of a word, or in bytes 1 and 3. They may be of different
// keys.
//
// It takes fewer instructions to leave a code where it is, as a subnormal number, and multiply that by 2^127 or so.
// The pairs are then SHRUNK: they are 2^SHRINK_BITS times too small.
#pragma once

#include "backends/cuda/common/kernels/stored.cuh"

static_assert(ELEMENT == kBfloat16, "the codes become bfloat16");

constexpr u32 BOTH_HALVES = 0x10001, SIGNS = 0x8000 * BOTH_HALVES, ONES = 0x3f80 * BOTH_HALVES;

constexpr int SHRINK_BITS = 6;

// Two of 2^n.
FV_INLINE constexpr u32 powers_of_two(int n) { return (u32(127 + n) << 7) * BOTH_HALVES; }

// sm_80 has no other arithmetic in bfloat16.
FV_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (word & mask) ^ other. Given two constants, the compiler would take two instructions.
FV_INLINE u32 masked_xor(u32 word, u32 mask, u32 other) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(other));
  return word;
}

FV_INLINE u32 low_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x5410); }
FV_INLINE u32 high_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x7632); }

// What a pair's scale words say, given their `low` halves and their `high` ones. Each of its two codes lies at a
// `column` of its group, and `pair` adds to both a constant that has no bit in common with either.
template <int FORMAT, bool SHRUNK = false>
struct PairScales;

template <bool SHRUNK>
struct PairScales<kInt8Rows, SHRUNK> {
  u32 scales;

  FV_INLINE PairScales(u32 /*low*/, u32 high, int /*first_column*/, int /*second_column*/) : scales(high) {}

  FV_INLINE static u32 levels(u32 codes) {
    constexpr u32 TOP_BITS = 0x80 * BOTH_HALVES, BASE = 0x4300 * BOTH_HALVES;
    if (SHRUNK) {  // 128 plus the code, in units of 2^-133, less 128
      return fma_pairs(masked_xor(codes, 0xff * BOTH_HALVES, TOP_BITS), powers_of_two(133 - SHRINK_BITS),
                       powers_of_two(7 - SHRINK_BITS) | SIGNS);
    }
    // 128 plus the low seven bits, less 128 or, with the sign bit, 256
    return fma_pairs(masked_xor(codes, 0x7f * BOTH_HALVES, BASE), ONES, masked_xor(codes, TOP_BITS, BASE | SIGNS));
  }

  FV_INLINE u32 pair(u32 codes, int byte, int /*column*/) const {
    return fma_pairs(levels(codes >> 8 * byte), scales, SIGNS);
  }
};

template <bool SHRUNK>
struct PairScales<kInt4Rows, SHRUNK> {
  u32 scales, peaks;
  u32 flips[5];  // in their sign bits, each bit of the peaks' columns

  FV_INLINE PairScales(u32 low, u32 high, int first_column, int second_column)
      : scales(high), peaks(low), flips{peaks << 15, peaks << 14, scales << 15, scales << 14, scales} {
#pragma unroll
    for (int bit = 0; bit < 5; ++bit)
      peaks ^= flips[bit] & ((first_column >> bit & 1) << 15 | u32(second_column >> bit & 1) << 31);
    if (SHRUNK) peaks = fma_pairs(peaks, powers_of_two(-SHRINK_BITS), SIGNS);
  }

  FV_INLINE static u32 levels(u32 codes, int byte, int nibble) {
    if (SHRUNK) {  // the code, in units of 2^-133 or 2^-129, less 7.5
      constexpr u32 MIDDLE = (0xc0f0 - (SHRINK_BITS << 7)) * BOTH_HALVES;
      return fma_pairs(codes >> 8 * byte & 0xf * BOTH_HALVES << 4 * nibble,
                       powers_of_two(133 - 4 * nibble - SHRINK_BITS), MIDDLE);
    }
    // 64 plus the code, less 71.5
    const int shift = 8 * byte + 4 * nibble - 1;
    const u32 raised = masked_xor(shift < 0 ? codes << 1 : codes >> shift, 0x1e * BOTH_HALVES, 0x4280 * BOTH_HALVES);
    return fma_pairs(raised, ONES, 0xc28f * BOTH_HALVES);
  }

  FV_INLINE u32 pair(u32 codes, int byte, int column) const {
    // Pairs whose columns begin alike share these steps.
    u32 signed_peaks = peaks;
#pragma unroll
    for (int bit = 4; bit >= 0; --bit) {
      if (column >> bit & 1) signed_peaks = masked_xor(flips[bit], SIGNS, signed_peaks);
    }
    return fma_pairs(levels(codes, byte, column / 16), scales, signed_peaks);
  }
};

// For pairs within one key's group.
template <int FORMAT, bool SHRUNK = false>
FV_INLINE PairScales<FORMAT, SHRUNK> scales_of_word(u32 word, int first_column, int second_column) {
  return {low_halves(word, word), high_halves(word, word), first_column, second_column};
}
