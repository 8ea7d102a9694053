// P V for an int4 cache, as bfloat16 dot products. The codes are exact in bfloat16, and their scales go into the
// weights. Integer weights would need the range of a whole block's scales before its first value is read.
#pragma once

#include "backends/cpu/kernels/decode_int/peaks.h"

namespace foveal::cpu {

template <class V>
class Int4Values {
 public:
  /// See FloatProducts.
  static void multiply_pv(const StreamedRows<V>& values, const float* p, int rows, float* pv) {
    const PeakTables<V> tables(values, rows, pv);
    with_columns<V>(values.columns, [&]<int kColumns>() { multiply<kColumns>(values, p, rows, pv, tables); });
    tables.add_to(pv);
  }

 private:
  using Values = CacheSection<V, gpu::kInt4Rows>;
  static constexpr int kPairs = V::kLanes / 2;

  /// A row that repeats past the last key has a weight of 0, and holds no infinity.
  template <int kColumns>
  [[gnu::noinline]] static void multiply(const StreamedRows<V> values, const float* p, int rows, float* pv,
                                         const PeakTables<V> tables) {
    const int64_t p_stride = score_stride<V>(values.count), dim = kColumns != 0 ? kColumns : values.columns;
    const auto add = [&](const Values& section, RoundPrefetcher<V>& prefetcher) __attribute__((always_inline)) {
      for (int row = 0; row < rows; row += kTileRows) {
        Bits<V> last_words[gpu::kSectionGroups];
        const Bits<V>* words = section.scale_words(last_words);
        const int64_t first_row = section.head * rows + row, column = section.index * kSection;
        const Target target{pv + first_row * dim + column, dim, tables.of(section, row)};
        Float<V> weights[kTileRows];
        FOVEAL_UNROLL
        for (int r = 0; r < kTileRows; ++r)
          weights[r] = load<V>(p + (first_row + (row + r < rows ? r : 0)) * p_stride + section.key);
        Scaled scaled;
        scale(weights, words, section.groups, scaled);
        const auto add_tile = [&]<int kRows>() __attribute__((always_inline)) {
          section.in_chunks([&]<int kGroups>(int group) __attribute__((always_inline)) {
            add_chunk<kRows, kGroups>(section, group, scaled, target, prefetcher);
          });
        };
        Values::with_rows(rows - row, add_tile);
      }
    };
    Values::for_each(values, static_cast<int>(dim), add);
  }

  /// What a tile needs of 16 keys, laid out for loading a word or an Entry at a time.
  struct alignas(kCacheLine) Scaled {
    float pairs[gpu::kSectionGroups][kTileRows][kPairs];  ///< P times each group's scale, as bfloat16
    TileWeights<V> weights;
    Peaks<V> peaks;
  };

  FOVEAL_INLINE static void scale(Float<V> (&weights)[kTileRows], const Bits<V>* words, int groups, Scaled& scaled) {
    for (int group = 0; group < groups; ++group) {
      const Float<V> scales = Values::scales(words[group]);
      FOVEAL_UNROLL
      for (int r = 0; r < kTileRows; r += 2)
        store<V>(scaled.pairs[group][r], V::round_both(weights[r] * scales, weights[r + 1] * scales));
      scaled.peaks.set(group, 0, words[group]);
    }
    scaled.weights.set(0, weights);
    asm("" : "+m"(scaled));  // Loads are cheaper than taking the vectors apart.
  }

  /// Where a tile's sums for one section go.
  struct Target {
    float* pv;
    int64_t stride;
    float* table;
  };

  /// Holds one or two groups of P V in registers through the 16 keys. The peaks are mostly loads and stores, which
  /// overlap with the dot products.
  template <int kRows, int kGroups>
  FOVEAL_INLINE static void add_chunk(const Values& section, int64_t group, const Scaled& scaled, const Target& target,
                                      RoundPrefetcher<V>& prefetcher) {
    constexpr int kWidth = kGroups * kGroup / V::kLanes, kGroupBytes = gpu::group_code_bytes(gpu::kInt4Rows);
    const auto pv_at = [&](int i) {
      return target.pv + i / kWidth * target.stride + group * kGroup + i % kWidth * V::kLanes;
    };
    Float<V> sums[kRows * kWidth];
    FOVEAL_UNROLL
    for (int i = 0; i < kRows * kWidth; ++i) sums[i] = load<V>(pv_at(i));
    const int64_t at = group * kGroupBytes;
    FOVEAL_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair % 4 == 0) prefetcher.step();
      Float<V> codes[kWidth];
      V::template pair_nibbles<kGroups>(section.codes(2 * pair) + at, section.codes(2 * pair + 1) + at, codes);
      FOVEAL_UNROLL
      for (int i = 0; i < kRows * kWidth; ++i) {
        const float weights = scaled.pairs[group + i % kWidth / 2][i / kWidth][pair];
        sums[i] = V::dot(V::splat(weights), codes[i % kWidth], sums[i]);
      }
      FOVEAL_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int key = 2 * pair + i / kGroups;
        scaled.peaks.scatter(group + i % kGroups, key, scaled.weights.of(key), target.table);
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kRows * kWidth; ++i) store<V>(pv_at(i), sums[i]);
  }
};

}  // namespace foveal::cpu
