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

/// For a product that sums over the columns: padded rows, times `scale`, with pairs along the columns.
template <class V>
void pack_rows(const Rows& source, float scale, float* target) {
  if constexpr (HasDot<V>) {
    const int64_t stride = padded<V>(source.columns);
    if (scale == 1 && source.dtype == DType::bfloat16 && source.column_stride == 1 && source.columns % 2 == 0) {
      for (int row = 0; row < source.count; ++row) {
        const BFloat* from = static_cast<const BFloat*>(source.base) + source.offsets[row];
        __builtin_memcpy(target + row * stride, from, source.columns * sizeof(BFloat));
      }
      return;
    }
    for_each_vector<V>(source, [=](int row, int column, Float<V> x) {
      V::store_pairs(target + row * stride + column / 2, x * scale);
    });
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
    const uint32_t kept = alone ? 0 : ~0U;
    for (int column = 0; column < source.columns; column += kMaxLanes) {
      const Bits<V> low = as_bits<V>(load<V>(first + column)) >> 16, high = as_bits<V>(load<V>(second + column));
      store<V>(target + column * height, as_float<V>(low | (high & kept)));
    }
  }
}

/// For a product that sums over the rows: tiles of kMaxLanes columns by `height` words, one after another, with pairs
/// along the rows. The product then reads memory in order.
template <class V>
FOVEAL_INLINE void pack_column_tiles_of_height(const Rows& source, int64_t height, float* target) {
  if constexpr (HasDot<V>) {
    if (source.dtype == DType::bfloat16 && whole_columns<V>(source) == source.columns)
      return pair_column_tiles<V>(source, height, target);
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
