// Choosing the codes and scales of an int8 or int4 cache, a group at a time. integer_rows.h has the terms.
//
// Every back end compiles this file, and must get the same bytes from it. So sums are of integers, no rounded product
// feeds a sum, which a compiler might fuse, and no result depends on whether subnormals are flushed.
#pragma once

#include "problem/integer_rows.h"

#ifndef FV_KERNEL
namespace foveal::gpu {
#endif

// The scale word of a group that holds a NaN or an infinity. As an integer it exceeds every other.
enum : uint32_t { kNanScale = 0x7fc00000u };

// H D x / 64 in fixed point.
struct RotatedGroup {
  float y[kGroupColumns];  // whole numbers, of at most 2^19
  float unit;              // what 1 stands for: a normal power of two
  int loudest;             // the first column of x that none exceeds
  bool finite;             // If x is not, y is zero.
};

struct GroupCodes {
  uint32_t words[8];  // int4 has four
  uint32_t scale;     // see scale_at
};

// The whole number nearest to half of `twice`. A tie goes away from zero.
FV_SHARED_INLINE int nearest_to_half(float twice) {
  const int whole = int(twice);
  return (whole + 1 + (whole >> 31)) >> 1;
}

FV_SHARED_INLINE uint32_t packed_bytes(const FV_THREAD uint32_t* four) {
  return four[0] | four[1] << 8 | four[2] << 16 | four[3] << 24;
}

FV_SHARED_INLINE RotatedGroup rotate_group(const FV_THREAD float* x) {
  uint32_t top = 20u << 23;  // keeps the unit normal
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) {
    const uint32_t exponent = bits_of(x[i]) & 0x7f800000u;
    top = exponent > top ? exponent : top;
  }
  RotatedGroup group;
  group.finite = top != 0x7f800000u;
  group.unit = float_of(top - (19u << 23));
  const float twice = float_of((268u << 23) - top);  // takes the largest element to below 2^15
  const uint32_t kept = group.finite ? ~0u : 0u;
  int ranked = 0;  // a size, above 31 minus its column
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) {
    const int whole = nearest_to_half(float_of(bits_of(x[i]) & kept) * twice);
    const int rank = (whole < 0 ? -whole : whole) * kGroupColumns + 31 - i;
    ranked = rank > ranked ? rank : ranked;
    group.y[i] = float(whole);
  }
  group.loudest = 31 - ranked % kGroupColumns;
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) group.y[i] = flipped(group.y[i], i);
  hadamard(group.y);
  return group;
}

struct GroupRange {
  int least, most;
};

FV_SHARED_INLINE GroupRange range_of(const FV_THREAD float* wholes) {
  GroupRange range = {int(wholes[0]), int(wholes[0])};
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) {
    const int y = int(wholes[i]);
    range.least = y < range.least ? y : range.least;
    range.most = y > range.most ? y : range.most;
  }
  return range;
}

// ---- int8 ----

// The least scale word that covers a group. A section takes the greatest of its groups', as integers.
FV_SHARED_INLINE uint32_t int8_scale(const FV_THREAD RotatedGroup& group) {
  const GroupRange range = range_of(group.y);
  const float scale = quotient(float(range.most > -range.least ? range.most : -range.least), 127.0f);
  return group.finite ? (bits_of((scale > 1.0f ? scale : 1.0f) * group.unit) + 0xffffu) & 0xffff0000u
                      : uint32_t(kNanScale);
}

FV_SHARED_INLINE GroupCodes encode_int8(const FV_THREAD RotatedGroup& group, uint32_t scale) {
  const float twice = scale == kNanScale ? 0.0f : 2.0f * quotient(group.unit, float_of(scale));
  GroupCodes codes = {{}, scale};
  uint32_t bytes[kGroupColumns];
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) bytes[i] = uint32_t(nearest_to_half(group.y[i] * twice)) & 0xffu;
  FV_UNROLL
  for (int i = 0; i < 8; ++i) codes.words[i] = packed_bytes(bytes + 4 * i);
  return codes;
}

// ---- int4 ----
//
// With the signs of one column of H taken out, that column of x is a constant in y. So the peak is the middle of a grid
// of sixteen levels. The grid from the least element to the greatest is not the best: four near it are tried, a line is
// fitted to each one's codes by least squares, and the line that fits best is taken. That leaves 80% of the squared
// error.

// The search measures in ticks from the least element. This many make a step of the plain grid.
enum : int32_t { kTicksInStep = 128, kTicksInRange = 15 * kTicksInStep };

// A line through a grid's codes. Its slope and its value at 7.5 are in 256ths of a tick.
struct FittedGrid {
  float merit;
  int step, middle;
};

// The grid's ends lie `low` and `high` ticks within the range, or outside it if they are negative.
FV_SHARED_INLINE FittedGrid fit_grid(const FV_THREAD int* ticks, int low, int high) {
  const int width = kTicksInRange - low - high;
  const int start = width / 30 - low, rate = (15 << 16) / width;
  int tick_sum = 0, code_sum = 0, squares = 0, products = 0;
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) {
    const int code = (ticks[i] + start) * rate >> 16;  // Neither end cuts off half a step.
    tick_sum += ticks[i];
    code_sum += code;
    squares += code * code;
    products += code * ticks[i];
  }
  const int variance = kGroupColumns * squares - code_sum * code_sum;
  const float covariance = float(kGroupColumns * products - code_sum * tick_sum);
  const float slope = quotient(covariance, float(variance > 0 ? variance : 1));
  const int step = int(256.0f * slope);
  return FittedGrid{covariance * slope, step,
                    (256 * tick_sum + step * (15 * kGroupColumns / 2 - code_sum)) / kGroupColumns};
}

FV_SHARED_INLINE FittedGrid best_grid(const FV_THREAD int* ticks) {
  FittedGrid best = {-1.0f, 0, 0};
  FV_UNROLL
  for (int i = 0; i < 4; ++i) {
    const FittedGrid grid = fit_grid(ticks, i / 2 == 0 ? -19 : 45, i % 2 == 0 ? -19 : 45);
    if (grid.merit > best.merit) best = grid;
  }
  return best;
}

// The nearest bfloat16 whose last two bits are `bits`, as a float. Below 2 units it is 0, so that none is subnormal.
FV_SHARED_INLINE float nearest_ending_in(uint32_t bits, float units) {
  const float near = float_of(((bits_of(units) - (bits << 16) + 0x20000u) & 0xfffc0000u) + (bits << 16));
  return units > -2.0f && units < 2.0f ? 0.0f : near;
}

FV_SHARED_INLINE GroupCodes encode_int4(const FV_THREAD RotatedGroup& group) {
  float signs[kGroupColumns], level[kGroupColumns];
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) signs[i] = times_hadamard(1.0f, i, group.loudest);
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) level[i] = group.y[i] * signs[i];
  const GroupRange range = range_of(level);
  const float width = float(range.most > range.least ? range.most - range.least : 1);
  const float ticks_in_unit = quotient(float(int(kTicksInRange)), width);
  int ticks[kGroupColumns];
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) ticks[i] = int((level[i] - float(range.least)) * ticks_in_unit);
  const FittedGrid grid = best_grid(ticks);

  const uint32_t column = uint32_t(group.loudest);
  const float fine = quotient(width, float(256 * kTicksInRange));
  const float size = nearest_ending_in(column >> 2 & 3, float(grid.step) * fine);
  const float peak = nearest_ending_in(column & 3, float(range.least + int(float(grid.middle) * fine)));
  const uint32_t word = bits_of(size * group.unit) | bits_of(peak * group.unit) >> 16 | (column & 3) |
                        (column & 12) << 14 | (column & 16) << 27;
  GroupCodes codes = {{}, group.finite ? word : uint32_t(kNanScale)};

  const float inverse = size == 0.0f ? 0.0f : quotient(column < 16 ? 1.0f : -1.0f, size);
  uint32_t nibbles[kGroupColumns];
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; ++i) {
    const float steps = (level[i] - peak) * inverse * signs[i];
    const int code = int(steps) + 8 - int(steps < 0.0f);
    nibbles[i] = uint32_t(code < 0 ? 0 : code > 15 ? 15 : code);
  }
  FV_UNROLL
  for (int i = 0; i < 4; ++i) codes.words[i] = packed_bytes(nibbles + 4 * i) | packed_bytes(nibbles + 4 * i + 16) << 4;
  return codes;
}

#ifndef FV_KERNEL
}  // namespace foveal::gpu
#endif
