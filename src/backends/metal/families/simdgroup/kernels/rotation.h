// The rotation of an integer cache, which problem/integer_rows.h defines, on rows that are spread over lanes. A cache
// holds H D x / 64, so queries are rotated to match, and the output is rotated back.
//
// A group of columns is two slabs: two quads in each of the four lanes of a row.
#pragma once

#include "dialect.h"
#include "tiles.h"
// After the dialect, which it needs.
#include "problem/integer_rows.h"

static_assert(KEY_SLABS % 2 == 0 && VALUE_SLABS % 2 == 0, "a head slice has whole groups");

// Queries become H D q / 32, which cannot overflow. Their products with the stored keys then lack this factor.
FV_CONSTANT float kRotatedScoreFactor = 64.0f;

// The steps of H within one slab: two within a lane's quad, and two between lanes. See matrix_pair for their bits.
FV_INLINE float4 hadamard_of_slab(float4 x, ThreadId tid) {
  x = float4(x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]);
  x = float4(x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]);
  x = simd_shuffle_xor(x, ushort(1)) + ((tid.pair & 1) != 0 ? -x : x);
  return simd_shuffle_xor(x, ushort(8)) + ((tid.pair & 2) != 0 ? -x : x);
}

// Multiplies by H the group whose slabs are group[0] and group[1].
FV_INLINE void hadamard_of_group(thread float4* group, ThreadId tid) {
  const float4 low = hadamard_of_slab(group[0], tid), high = hadamard_of_slab(group[1], tid);
  group[0] = low + high;
  group[1] = low - high;
}

// Multiplies a lane's quad of one slab by D.
FV_INLINE float4 flip_signs(float4 x, int slab, ThreadId tid) {
  FV_UNROLL
  for (int i = 0; i < 4; ++i) x[i] = flipped(x[i], slab % 2 * 16 + 4 * tid.pair + i);
  return x;
}

// Like load_tile.
FV_INLINE void load_rotated(thread OperandTile<KeyWidth>& to, const device Element* row, constant Array& a, int columns,
                            ThreadId tid) {
  FV_UNROLL
  for (int first = 0; first < KEY_SLABS; first += 2) {
    float4 group[2];
    FV_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float4 quad = float4(load_quad(row, a.column_stride, 4 * own_quad<KeyWidth>(tid, first + i), columns));
      group[i] = flip_signs(quad * (2.0f / kRotatedScoreFactor), i, tid);
    }
    hadamard_of_group(group, tid);
    to.slabs[first] = Quad(group[0]);
    to.slabs[first + 1] = Quad(group[1]);
  }
}

// Turns a weighted sum of stored values into one of ordinary values: 2 D H y. Partial results combine as usual after
// it.
FV_INLINE void rotate_back(thread Accumulator<ValueWidth>& o, ThreadId tid) {
  FV_UNROLL
  for (int first = 0; first < VALUE_SLABS; first += 2) hadamard_of_group(o.slabs + first, tid);
  FV_UNROLL
  for (int slab = 0; slab < VALUE_SLABS; ++slab) o.slabs[slab] = flip_signs(2.0f * o.slabs[slab], slab, tid);
}

// The codes' error may take a result past the output's largest number, to which this brings it back. A NaN stays one.
FV_INLINE float4 clamp_to_element(float4 x) {
  const uint largest = ELEMENT_DTYPE == kFloat16 ? 0x477fe000u : ELEMENT_DTYPE == kBfloat16 ? 0x7f7f0000u : 0x7f7fffffu;
  FV_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint sign = bits_of(x[i]) & 0x80000000u, size = bits_of(x[i]) ^ sign;
    if (size > largest && size <= 0x7f800000u) x[i] = float_of(sign | largest);
  }
  return x;
}
