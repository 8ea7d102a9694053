// Packing rows of the caller's tensors into the operands of the products.
//
// Operands are made of 32-bit words. A word is a float or, if V has dot products, a pair of bfloat16 that are
// neighbours along the axis that the product sums over.
#pragma once

#include "backends/cpu/kernels/rows.h"

namespace foveal::cpu {

template <class V>
concept HasDot = requires(Float<V> x) {
  V::dot(x, x, x);
};

/// Of words.
template <class V>
FOVEAL_INLINE Float<V> multiply_add(Float<V> a, Float<V> b, Float<V> sum) {
  if constexpr (HasDot<V>) {
    return V::dot(a, b, sum);
  } else {
    return V::fma(a, b, sum);
  }
}

template <class V>
constexpr int kElementsPerWord = HasDot<V> ? 2 : 1;

template <class V>
constexpr int words(int elements) {
  return (elements + kElementsPerWord<V> - 1) / kElementsPerWord<V>;
}

/// Whether the rows hold pairs of bfloat16 already, which can be moved without being widened.
template <class V>
FOVEAL_INLINE bool holds_pairs(const Rows& rows) {
  return rows.dtype == DType::bfloat16 && rows.column_stride == 1;
}

template <class V>
FOVEAL_INLINE Float<V> low_of_pairs(Float<V> pairs) {
  return as_float<V>(as_bits<V>(pairs) << 16);
}

template <class V>
FOVEAL_INLINE Float<V> high_of_pairs(Float<V> pairs) {
  return as_float<V>(as_bits<V>(pairs) & 0xffff0000U);
}

/// Rows `stride` words apart, with pairs along the columns, and zeros after those to fill a vector.
template <class V>
void pack_row_pairs(const Rows source, float scale, int64_t stride, float* target) {
  constexpr int kColumns = 2 * V::kLanes;
  if (scale == 1 && holds_pairs<V>(source)) {
    for (int column = 0; column < source.columns; column += kColumns) {
      const BFloat* const from = static_cast<const BFloat*>(source.base) + column;
      for (int row = 0; row < source.count; ++row)
        store<V>(target + row * stride + column / 2,
                 V::load_pairs(from + source.offsets[row], source.columns - column));
    }
    return;
  }
  const int last = (source.columns - 1) / kColumns * V::kLanes;
  for (int row = 0; row < source.count; ++row) store<V>(target + row * stride + last, Float<V>{});
  for_each_vector<V>(
      source, [=](int row, int column, Float<V> x) { V::store_pairs(target + row * stride + column / 2, x * scale); });
}

/// For a product that sums over the columns: padded rows, times `scale`, with pairs along the columns.
template <class V>
void pack_rows(const Rows& source, float scale, float* target) {
  if constexpr (HasDot<V>) {
    pack_row_pairs<V>(source, scale, padded<V>(source.columns), target);
  } else {
    read_scaled_rows<V>(source, scale, target);
  }
}

/// The usual case of what follows, two rows at a time.
template <class V>
void pair_column_tiles(const Rows source, int64_t height, float* target) {
  static_assert(V::kLanes == kMaxLanes);
  const auto* base = static_cast<const BFloat*>(source.base);
  for (int row = 0; row < source.count; row += 2, target += kMaxLanes) {
    const bool alone = row + 1 == source.count;
    const BFloat *first = base + source.offsets[row], *second = base + source.offsets[alone ? row : row + 1];
    for (int column = 0; column < source.columns; column += 2 * kMaxLanes) {
      const int left = source.columns - column;
      Float<V> pairs[2];
      V::zip(V::load_pairs(first + column, left), V::load_pairs(second + column, alone ? 0 : left), pairs);
      store<V>(target + column * height, pairs[0]);
      if (left > kMaxLanes) store<V>(target + (column + kMaxLanes) * height, pairs[1]);
    }
  }
}

/// For a product that sums over the rows: tiles of kMaxLanes columns by `height` words, one after another, with pairs
/// along the rows. The product then reads memory in order.
template <class V>
FOVEAL_INLINE void pack_column_tiles_of_height(const Rows& source, int64_t height, float* target) {
  if constexpr (HasDot<V>) {
    if (holds_pairs<V>(source)) return pair_column_tiles<V>(source, height, target);
  }
  for_each_vector<V>(source, [=](int row, int column, Float<V> x) {
    float* to =
        target + (column & -kMaxLanes) * height + row / kElementsPerWord<V> * kMaxLanes + (column & (kMaxLanes - 1));
    if constexpr (HasDot<V>) {
      x = as_float<V>(row % 2 == 0 ? as_bits<V>(x) >> 16 : as_bits<V>(x) | as_bits<V>(load<V>(to)));
    }
    store<V>(to, x);
  });
}

template <class V>
void pack_column_tiles(const Rows& source, float* target) {
  pack_column_tiles_of_height<V>(source, words<V>(source.count), target);
}

}  // namespace foveal::cpu
