// Q K^T for one vector of rows and any keys of a block.
//
// With a row in each lane, every multiply-add would need a load of its own. So two columns of a key are broadcast at a
// time, against two vectors that each have those columns of half the rows.
#pragma once

#include <utility>

#include "backends/cpu/kernels/prefill/attend.h"

namespace foveal::cpu {

template <class V>
class GatheredQk {
 public:
  /// See AttentionKernel.
  static void pack_queries(const Rows& queries, float scale, float* staging, float* packed) {
    PanelRows<V>::pack_queries(queries, scale, staging, packed);
    for (int row = 0; row < queries.count; row += V::kLanes) {
      const PanelTile<V> q{packed + row};
      for (int column = 0; column < queries.columns; column += 2) {
        const Float<V> even = q.get(column), odd = q.get(column + 1);
        q.set(column, zip<0>(even, odd, kLaneNumbers));
        q.set(column + 1, zip<V::kLanes / 2>(even, odd, kLaneNumbers));
      }
    }
  }

  /// Index i of s gets the scores of the padded row keys(i), up to `count` and fewer than kOverrun more. A lane that is
  /// not among keys.lanes(i, 1) may get 0.
  template <class Keys>
  [[gnu::noinline]] static void multiply(ConstPanelTile<V> q, const float* packed_keys, int dim, Keys keys, int count,
                                         PanelTile<V> s, PrefetchStack& prefetch) {
    constexpr int kKeys = V::kRegisters / 4;
    const int64_t stride = padded<V>(dim);
    Prefetcher<V> prefetcher(prefetch);
    const auto multiply_from = [&]<int kCount>(int key) __attribute__((always_inline)) {
      prefetcher.advance(dim * kCount / (kOverrun * kPanelVectors));
      const float* starts[kCount];
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) starts[i] = packed_keys + keys(key + i) * stride;
      constexpr uint32_t kLowLanes = (1U << V::kLanes / 2) - 1;
      const uint32_t lanes = keys.lanes(key, kCount);
      if ((lanes & kLowLanes) == 0) return multiply_tile<false, true>(q, starts, dim, s.from(key));
      if (lanes <= kLowLanes) return multiply_tile<true, false>(q, starts, dim, s.from(key));
      multiply_tile<true, true>(q, starts, dim, s.from(key));
    };
    int key = 0;
    for (; count - key > 4; key += kKeys) multiply_from.template operator()<kKeys>(key);
    if (key < count) multiply_from.template operator()<4>(key);
  }

 private:
  static constexpr auto kLaneNumbers = std::make_integer_sequence<int, V::kLanes>();

  template <bool kLow, bool kHigh, int kKeys>
  FOVEAL_INLINE static void multiply_tile(ConstPanelTile<V> q, const float* const (&keys)[kKeys], int dim,
                                          PanelTile<V> s) {
    Float<V> low[kKeys] = {}, high[kKeys] = {};
    for (int64_t column = 0; column < dim; column += 2) {
      const Float<V> low_rows = q.get(column), high_rows = q.get(column + 1);
      FOVEAL_UNROLL
      for (int i = 0; i < kKeys; ++i) {
        uint64_t columns = 0;
        __builtin_memcpy(&columns, keys[i] + column, sizeof columns);
        const auto pair = __builtin_bit_cast(Float<V>, typename VectorOf<uint64_t, V::kLanes / 2>::Type{} + columns);
        if constexpr (kLow) low[i] = V::fma(pair, low_rows, low[i]);
        if constexpr (kHigh) high[i] = V::fma(pair, high_rows, high[i]);
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kKeys; ++i) s.set(i, add_neighbours(low[i], high[i], kLaneNumbers));
  }

  /// Interleaves the lanes of both, from kFirst on.
  template <int kFirst, int... kLane>
  FOVEAL_INLINE static Float<V> zip(Float<V> a, Float<V> b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return Float<V>{(kLane % 2 == 0 ? a : b)[kFirst + kLane / 2]...};
  }

  template <int... kLane>
  FOVEAL_INLINE static Float<V> add_neighbours(Float<V> a, Float<V> b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return Float<V>{(2 * kLane < V::kLanes ? a : b)[2 * kLane % V::kLanes]...} +
           Float<V>{(2 * kLane < V::kLanes ? a : b)[2 * kLane % V::kLanes + 1]...};
  }
};

}  // namespace foveal::cpu
