// Loading eight columns of a row from a cache of any layout and format, as 16-bit elements. fp8 comes without its
// scale.
//
// Macros, beside those of stored.cuh:
//   ELEMENT                 the dtype to give
//   KEY_ORDER, VALUE_ORDER  see params.h
//   KEY_GROUP               the x of vLLM's split key cache, or 0
#pragma once

#include "backends/cuda/common/kernels/stored.cuh"

constexpr int COLUMNS = 8;

#ifdef STORED_VALUES
#include "backends/cuda/common/kernels/integer_pairs.cuh"

template <int FORMAT>
struct IntegerColumns {
  const Array& array;
  const CacheForm& form;
  const int columns;  // a multiple of 32

  FV_INLINE uint4 load(u32 page, u32 slot, u32 head, int column) const {
    if (column >= columns) return {};
    const char* row = address_of<STORED_BITS>(array, page, slot, head);
    const u32 group = column / kGroupColumns, within = column % kGroupColumns;
    const u32 scale = load_bits<kFloat32>(row + scale_at(FORMAT, columns / kGroupColumns, group));
    const auto scales = scales_of_word<FORMAT>(scale, within, within + 1);
    const char* from = row + codes_at(FORMAT, group) + within % group_code_bytes(FORMAT);
    // With its middle bytes exchanged, a word gives pairs of neighbouring columns.
    const auto codes = [&](int byte) {
      return __byte_perm(load_bits<kFloat32>(from + byte), 0, 0x3120) >> within / group_code_bytes(FORMAT) * 4;
    };
    const u32 low = codes(0), high = codes(4);
    return {scales.pair(low, 0, 0), scales.pair(low, 1, 2), scales.pair(high, 0, 4), scales.pair(high, 1, 6)};
  }
};

using KeyColumns = IntegerColumns<STORED>;
using ValueColumns = IntegerColumns<STORED_VALUES>;
#else
template <int ORDER, int GROUP>
struct PlainColumns {
  const Array& array;
  const CacheForm& form;
  const int columns;

  FV_INLINE const char* column_at(const char* row, u32 column) const {
    const i64 step = ORDER == kByRow ? 1 : array.column_stride;
    if constexpr (GROUP != 0) return row + (column / GROUP * form.group_stride + column % GROUP * step) * STORED_SIZE;
    return row + column * step * STORED_SIZE;
  }

  // Columns past the head size are zeros.
  FV_INLINE uint4 load(u32 page, u32 slot, u32 head, int column) const {
    const char* row = address_of<STORED_BITS>(array, page, slot, head);
    u32 words[4] = {};
    if ((ORDER == kByRow || ORDER == kByGroup) && column + COLUMNS <= columns) {
      if (!FP8) return __ldg(reinterpret_cast<const uint4*>(column_at(row, column)));
      const uint2 codes = __ldg(reinterpret_cast<const uint2*>(column_at(row, column)));
      words[0] = codes.x, words[1] = codes.y;
    } else {
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i) {
        const u32 bits = column + i < columns ? load_bits<STORED_BITS>(column_at(row, column + i)) : 0;
        words[i * STORED_SIZE / 4] |= bits << i * STORED_SIZE % 4 * 8;
      }
    }
    if (!FP8) return {words[0], words[1], words[2], words[3]};
    return {fp8_to_elements(words[0], false), fp8_to_elements(words[0], true), fp8_to_elements(words[1], false),
            fp8_to_elements(words[1], true)};
  }
};

using KeyColumns = PlainColumns<KEY_ORDER, KEY_GROUP>;
using ValueColumns = PlainColumns<VALUE_ORDER, 0>;
#endif
