// The rows of an int8 or int4 cache: where their bytes lie, and the rotation that is part of the format.
// docs/reference/cache.md is the specification. The CPU, CUDA and Metal all compile this file.
//
// A *group* is 32 columns, which are rotated together. A *section* is up to four groups: first their codes, and then
// their scales. `format` is kInt8Rows or kInt4Rows.
#pragma once

#include "problem/shared_code.h"

#ifndef FV_KERNEL
namespace foveal::gpu {
#endif

enum : int32_t { kGroupColumns = 32, kSectionGroups = 4 };
// The columns of a group whose sign the rotation flips. They keep a constant part from falling on one code.
enum : uint32_t { kFlippedColumns = 0x78887888u };

FV_SHARED_INLINE constexpr int count_groups(int dim) { return (dim + kGroupColumns - 1) / kGroupColumns; }
FV_SHARED_INLINE constexpr int group_code_bytes(int format) { return format == kInt8Rows ? 32 : 16; }

// A whole section of int8 ends in four zeros, so that rows of them start on 8 bytes.
FV_SHARED_INLINE constexpr int section_bytes(int format, int groups) {
  const int words = format == kInt4Rows ? groups : groups == kSectionGroups ? 2 : groups > 0 ? 1 : 0;
  return groups * group_code_bytes(format) + 4 * words;
}

// The next three are for a row of `groups` groups, and count bytes from its start.
FV_SHARED_INLINE constexpr int row_bytes(int format, int groups) {
  return groups / kSectionGroups * section_bytes(format, kSectionGroups) +
         section_bytes(format, groups % kSectionGroups);
}

FV_SHARED_INLINE constexpr int codes_at(int format, int group) {
  return group / kSectionGroups * section_bytes(format, kSectionGroups) +
         group % kSectionGroups * group_code_bytes(format);
}

// A word whose high half is a bfloat16 scale. For int8 its low half is zero, and the word serves the whole section. For
// int4 that half is the group's bfloat16 peak, and the code in column i stands for
//   scale * (code - 7.5) + peak * H[i][peak_column]
FV_SHARED_INLINE constexpr int scale_at(int format, int groups, int group) {
  const int first = group - group % kSectionGroups;
  const int count = groups - first < kSectionGroups ? groups - first : int(kSectionGroups);
  return codes_at(format, first) + count * group_code_bytes(format) + (format == kInt4Rows ? 4 * (group - first) : 0);
}

// Keys often have one column that is far louder than the rest, so int4 keeps it out of the codes. Its number is five
// bits of the scale word, which count as part of the scale and the peak too.
FV_SHARED_INLINE int peak_column(uint32_t word) { return int((word & 3) | (word >> 14 & 12) | (word >> 27 & 16)); }

// x times H[row][column].
FV_SHARED_INLINE float times_hadamard(float x, int row, int column) {
  const uint32_t odd_counts = 0x96696996u;  // Bit n says whether n has an odd number of ones.
  return float_of(bits_of(x) ^ odd_counts >> (row & column) << 31);
}

// Replaces each two columns that lie STEP apart by their sum and their difference.
template <int STEP>
FV_SHARED_INLINE void butterflies(FV_THREAD float* x) {
  FV_UNROLL
  for (int first = 0; first < kGroupColumns; first += 2 * STEP) {
    FV_UNROLL
    for (int i = 0; i < STEP; ++i) {
      const float a = x[first + i], b = x[first + i + STEP];
      x[first + i] = a + b;
      x[first + i + STEP] = a - b;
    }
  }
}

// Multiplies a group by the Hadamard matrix H of order 32, whose elements are 1 and -1.
FV_SHARED_INLINE void hadamard(FV_THREAD float* x) {
  butterflies<1>(x);
  butterflies<2>(x);
  butterflies<4>(x);
  butterflies<8>(x);
  butterflies<16>(x);
}

// What the diagonal matrix D does to one column of a group.
FV_SHARED_INLINE float flipped(float x, int column) { return (uint32_t(kFlippedColumns) >> column & 1) != 0 ? -x : x; }

// A cache stores H D x / 64, which is at most half as large as x. This turns a group of a query into 2 H D q, whose dot
// product with a stored key is that of the two as they were given.
FV_SHARED_INLINE void rotate_query(FV_THREAD float* q) {
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) q[i] = flipped(q[i] + q[i], i);
  hadamard(q);
}

// Turns a group of stored values, or of their weighted mean, back into ordinary ones: 2 D H y. Those that the codes'
// error took past `largest`, the output dtype's, are brought back to it. A NaN stays one.
FV_SHARED_INLINE void restore_values(FV_THREAD float* y, float largest) {
  hadamard(y);
  const float half_of_largest = 0.5f * largest;
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i)
    y[i] = flipped(y[i] > half_of_largest ? largest : y[i] < -half_of_largest ? -largest : y[i] + y[i], i);
}

#ifndef FV_KERNEL
}  // namespace foveal::gpu
#endif
