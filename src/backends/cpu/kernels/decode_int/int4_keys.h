// Q K^T for an int4 cache, on AVX-512. The codes are transposed, so that each lane has a key, and the
// queries are broadcast four columns at a time. They have 8 bits, whose error is small beside that of the keys.
#pragma once

#include "backends/cpu/kernels/decode_int/queries.h"
#include "backends/cpu/kernels/decode_int/sections.h"

namespace foveal::cpu {

/// See FloatProducts.
template <class V>
class Int4Keys {
 public:
  /// The queries are rotated already, and have their scale.
  static void pack_queries(const Rows& queries, float /*scale*/, float* /*staging*/, float* packed) {
    for (int row = 0; row < queries.count; ++row) {
      for (int column = 0; column < queries.columns; column += kGroup) {
        pack_group(static_cast<const float*>(queries.base) + queries.offsets[row] + column, column % kSection / kGroup,
                   reinterpret_cast<Query*>(packed)[column / kSection * queries.count + row]);
      }
    }
  }

  static void multiply_qk(const StreamedRows<V>& keys, const float* const* queries, int rows, float* scores) {
    with_columns<V>(keys.columns, [&]<int kColumns>() { multiply<kColumns>(keys, queries, rows, scores); });
  }

 private:
  using Keys = CacheSection<V, gpu::kInt4Rows>;

  /// One section of one row.
  struct [[gnu::may_alias]] alignas(kCacheLine) Query {
    float peak_table[gpu::kSectionGroups][kGroup];  ///< The dot products with the rows of H
    int32_t words[gpu::kSectionGroups][kGroup / 4];
    int32_t starts[gpu::kSectionGroups];
    float units[gpu::kSectionGroups];
  };
  static_assert(sizeof(Query) <= kIntegerSectionFloats * sizeof(float));

  static void pack_group(const float* q, int group, Query& target) {
    QueryQuantizer<V, 127> quantizer(q, kGroup);
    Group<V> x = {load<V>(q), load<V>(q + V::kLanes)};
    V::store_low_bytes(target.words[group], quantizer.round(x[0]));
    V::store_low_bytes(target.words[group] + V::kLanes / 4, quantizer.round(x[1]));
    target.starts[group] = quantizer.start(7.5f);
    target.units[group] = quantizer.value_of(1);
    hadamard<V>(x);
    __builtin_memcpy(target.peak_table[group], x, sizeof x);
  }

  template <int kColumns>
  [[gnu::noinline]] static void multiply(const StreamedRows<V> keys, const float* const* queries, int rows,
                                         float* scores) {
    const int64_t stride = score_stride<V>(keys.count);
    const auto multiply_section = [&](const Keys& section, RoundPrefetcher<V>& prefetcher)
        __attribute__((always_inline)) {
      const Query* const q = reinterpret_cast<const Query*>(queries[section.head]) + section.index * rows;
      float* const target = scores + section.head * rows * stride + section.key;
      const auto multiply_tile = [&]<int kRows>(int row) __attribute__((always_inline)) {
        Float<V> sums[kRows];
        FOVEAL_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r] = section.index > 0 ? load<V>(target + (row + r) * stride) : Float<V>{};
        Bits<V> last_words[gpu::kSectionGroups];
        const Bits<V>* words = section.scale_words(last_words);
        section.in_chunks([&]<int kGroups>(int first) __attribute__((always_inline)) {
          Bits<V> codes[4 * kGroups];
          V::gather_words(section.rows, section.at + gpu::codes_at(gpu::kInt4Rows, first), codes);
          FOVEAL_UNROLL
          for (int i = 0; i < kGroups; ++i) {
            prefetcher.step();
            add_group(codes + 4 * i, words[first + i], q + row, first + i, sums);
          }
        });
        FOVEAL_UNROLL
        for (int r = 0; r < kRows; ++r) store<V>(target + (row + r) * stride, sums[r]);
      };
      for (int row = 0; row < rows; row += kTileRows)
        Keys::with_rows(
            rows - row, [&]<int kRows>()
                            __attribute__((always_inline)) { multiply_tile.template operator()<kRows>(row); });
    };
    Keys::for_each(keys, kColumns != 0 ? kColumns : keys.columns, multiply_section);
  }

  template <int kRows>
  FOVEAL_INLINE static void add_group(const Bits<V>* codes, Bits<V> words, const Query* q, int group,
                                      Float<V> (&sums)[kRows]) {
    Int<V> dots[kRows];
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) dots[r] = Int<V>{} + q[r].starts[group];
    FOVEAL_UNROLL
    for (int word = 0; word < kGroup / 4; ++word) {
      const Bits<V> nibbles = codes[word % 4] >> word / 4 * 4 & 0x0f0f0f0fU;
      FOVEAL_UNROLL
      for (int r = 0; r < kRows; ++r) V::add_byte_dots(nibbles, q[r].words[group][word], dots[r]);
    }
    const Float<V> scales = Keys::scales(words), peaks = Keys::peaks(words);
    const Bits<V> columns = Keys::peak_columns(words);
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[r] = V::fma(V::look_up_floats(q[r].peak_table[group], columns), peaks, sums[r]);
      sums[r] = V::fma(real<V>(dots[r]), scales * q[r].units[group], sums[r]);
    }
  }
};

}  // namespace foveal::cpu
