// Each query's SHIFT and MINUS_DELTA in a form that the tensor cores add to its column of S and of dP.
//
// In a pass over keys every thread needs both for 16 queries of a block, and loading them takes a tenth of shared
// memory's time. As one more slice of each product they take a quarter of that, and no registers.
//
// A number is split exactly into three bfloat16 parts, in a row of 16 bytes. Eight queries have 128 bytes for each
// field in turn, which is an operand without a swizzle.
#pragma once

#include "backends/cuda/common/kernels/backward/statistics.cuh"

constexpr int ADDEND_FIELD_BYTES = 8 * 16, ADDEND_GROUP_BYTES = 2 * ADDEND_FIELD_BYTES;

// For query `row` from the start of a row tile.
FV_INLINE void store_addend(const RowTiles& row_tiles, u32 row_tile, int row, int field, float x) {
  const auto high_part = [](float y) { return __uint_as_float(__float_as_uint(y) & 0xffff0000u); };
  const float rest = fabsf(x) < infinity() ? x - high_part(x) : 0, last = rest - high_part(rest);
  char* to = row_tiles.addends + u64(row_tile) * kRowTileAddendBytes + row / 8 * ADDEND_GROUP_BYTES +
             field * ADDEND_FIELD_BYTES + row % 8 * 16;
  *reinterpret_cast<uint4*>(to) = {__byte_perm(__float_as_uint(x), __float_as_uint(rest), 0x7632),
                                   __float_as_uint(last) >> 16, 0, 0};
}

// The shift is added to q . k, before the rate multiplies that. A query with a ROW_MAX gets its shift later, as usual.
FV_INLINE float addend_of(const SavedRow& saved, int field, float dot, float rate) {
  if (field == MINUS_DELTA) return saved.field(MINUS_DELTA, dot);
  return saved.field(ROW_MAX, dot) == 0 ? saved.field(SHIFT, dot) / rate : 0;
}
