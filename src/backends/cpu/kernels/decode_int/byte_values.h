// P V of byte_products.h. The weights are P times the values' scales, rounded with a unit for each row and tile of
// keys. The codes of four keys are interleaved, so that each lane has a column.
#pragma once

#include "backends/cpu/kernels/decode_int/peaks.h"

namespace foveal::cpu {

template <class V, int kFormat>
class ByteValues {
 public:
  /// See FloatProducts.
  static void multiply_pv(const StreamedRows<V>& values, const float* p, int rows, float* pv) {
    const int64_t floats = int64_t{values.heads} * rows * values.columns;
    if constexpr (kInt4) {
      const PeakTables<V> tables(values, rows, pv);
      multiply(values, p, rows, pv, &tables);
      restore_order(pv, floats);
      tables.add_to(pv);
    } else {
      clear<V>(pv, floats);
      multiply(values, p, rows, pv, nullptr);
      restore_order(pv, floats);
    }
  }

 private:
  using Values = CacheSection<V, kFormat>;
  static constexpr bool kInt4 = kFormat == gpu::kInt4Rows;
  static constexpr int kVectors = kTileKeys / V::kLanes, kQuads = kTileKeys / 4, kVectorBytes = 4 * V::kLanes;
  static constexpr int kScales = kInt4 ? gpu::kSectionGroups : 1;  ///< In a section
  static constexpr float kLargestWeight = kInt4 ? 254 : 127 * 256 + 127;
  /// Taken from weights of a byte where the dot product wants them signed
  static constexpr int kWeightBias = kInt4 && !V::kMixedSigns ? 127 : 0;

  /// A tile's scales, without their signs. A negative one negates its codes instead.
  struct Scales {
    Float<V> sizes[kScales][kVectors];
    int32_t flips[kScales][kTileKeys];
  };

  /// A set for each row and scale. The words of each four keys begin at the first of them.
  struct alignas(kCacheLine) Weights {
    uint32_t words[kMaxDecodeRows * kScales][kTileKeys];
    /// What a weight of 1 stands for, and what makes weights of P times the scales
    float units[kMaxDecodeRows * kScales + V::kLanes], factors[kMaxDecodeRows * kScales + V::kLanes];
  };

  /// One head's rows of P, from a tile's first key on.
  struct TileOfP {
    const float* p;
    int64_t stride;
    int rows, keys;

    /// The last row repeats. The softmax has not written the vectors past the last key.
    FOVEAL_INLINE Float<V> get(int row, int vector) const {
      const int key = vector * V::kLanes;
      return key == 0 || key < keys ? load<V>(p + min<V>(row, rows - 1) * stride + key) : Float<V>{};
    }
  };

  /// A row that repeats past the last key has a weight of 0, and holds no infinity.
  [[gnu::noinline]] static void multiply(const StreamedRows<V> values, const float* p, int rows, float* pv,
                                         const PeakTables<V>* tables) {
    const int64_t p_stride = score_stride<V>(values.count), dim = values.columns;
    const auto add = [&](const Values& section, RoundPrefetcher<V>& prefetcher) __attribute__((always_inline)) {
      const TileOfP tile{p + section.head * rows * p_stride + section.key, p_stride, rows, values.count - section.key};
      Scales scales;
      Peaks<V> peaks;
      read_scales(section, scales, peaks);
      Weights weights;
      for (int first = 0; first < rows * kScales; first += 4) choose_units(tile, scales, first, weights);
      if constexpr (kInt4) {
        for (int row = 0; row < rows; row += kTileRows)
          add_peaks(tile, row, peaks, section.groups, tables->of(section, row));
      }
      for (int row = 0; row < rows; ++row) round_weights(tile, scales, row, weights);
      float* const sums = pv + section.head * rows * dim + section.index * kSection;
      for (int column = 0; column < section.groups * kGroup; column += kVectorBytes) {
        prefetcher.step();
        add_columns(section, column, scales, weights, {sums + column, dim, rows});
      }
    };
    Values::for_each(values, values.columns, add);
  }

  FOVEAL_INLINE static void read_scales(const Values& section, Scales& scales, Peaks<V>& peaks) {
    FOVEAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Bits<V> last_words[4];
      const Bits<V>* words = section.scale_words(last_words, v * V::kLanes);
      FOVEAL_UNROLL
      for (int group = 0; group < kScales; ++group) {
        const Bits<V> word = group == 0 || group < section.groups ? words[group] : Bits<V>{};
        scales.sizes[group][v] = magnitude<V>(Values::scales(word));
        if constexpr (kInt4) {
          store<V>(scales.flips[group] + v * V::kLanes, __builtin_bit_cast(Int<V>, word) >> 31);
          peaks.set(group, v * V::kLanes, word);
        }
      }
    }
    asm("" : "+m"(scales), "+m"(peaks));  // Loads are cheaper than taking the vectors apart.
  }

  /// For four sets of weights from `first` on, since their maxima cost as much as one.
  FOVEAL_INLINE static void choose_units(const TileOfP& tile, const Scales& scales, int first, Weights& weights) {
    // By their bits, so that the NaN of a scale is the largest of all.
    const auto larger = [](Float<V> a, Float<V> b) {
      const auto x = __builtin_bit_cast(Int<V>, a), y = __builtin_bit_cast(Int<V>, b);
      return __builtin_bit_cast(Float<V>, x > y ? x : y);
    };
    Float<V> tops[4];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Float<V> x = tile.get(first / kScales + i / kScales, v) * scales.sizes[i % kScales][v];
        tops[i] = v == 0 ? x : larger(tops[i], x);
      }
    }
    V::transpose_within_quarters(tops);
    Float<V> top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    if constexpr (V::kLanes > 4) top = larger(top, swap_lanes<V, 4>(top));
    top = larger(top, V::splat(kLargestWeight * 0x1p-124f));
    // The codes of int4 are read doubled.
    store<V>(weights.units + first, top * ((kInt4 ? 0.5f : 1) / kLargestWeight));
    store<V>(weights.factors + first, kLargestWeight / top);
  }

  FOVEAL_INLINE static void round_weights(const TileOfP& tile, const Scales& scales, int row, Weights& weights) {
    FOVEAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Float<V> p = tile.get(row, v);
      FOVEAL_UNROLL
      for (int scale = 0; scale < kScales; ++scale) {
        const int set = row * kScales + scale;
        // The addition leaves the nearest integer in the low bits.
        const Float<V> rounded =
            V::fma(p * scales.sizes[scale][v], V::splat(weights.factors[set]), V::splat(0x1.8p23f - kWeightBias));
        const auto whole = __builtin_bit_cast(Int<V>, rounded);
        store<V>(weights.words[set] + v * V::kLanes, kInt4 ? V::low_bytes(whole) : V::wide_words(whole));
      }
    }
  }

  FOVEAL_INLINE static void add_peaks(const TileOfP& tile, int row, const Peaks<V>& peaks, int groups, float* table) {
    TileWeights<V> weights;
    FOVEAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Float<V> by_row[kTileRows];
      FOVEAL_UNROLL
      for (int r = 0; r < kTileRows; ++r) by_row[r] = tile.get(row + r, v);
      weights.set(v * V::kLanes, by_row);
    }
    asm("" : "+m"(weights));
    for (int group = 0; group < groups; ++group) {
      FOVEAL_UNROLL
      for (int key = 0; key < kTileKeys; ++key) peaks.scatter(group, key, weights.of(key), table);
    }
  }

  /// Some columns of one head's P V.
  struct Target {
    float* sums;
    int64_t stride;
    int rows;
  };

  /// For kVectorBytes columns of the section.
  FOVEAL_INLINE static void add_columns(const Values& section, int column, const Scales& scales, const Weights& weights,
                                        const Target& target) {
    const int scale = kInt4 ? column / kGroup : 0;
    Bits<V> codes[kQuads][4];
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; ++key) {
      Bits<V>& x = codes[key / 4][key % 4];
      if constexpr (kInt4) {
        x = V::levels(section.codes(key) + scale * (kGroup / 2), scales.flips[scale][key],
                      column % kGroup / kVectorBytes);
      } else {
        __builtin_memcpy(&x, section.codes(key) + column, sizeof x);
      }
      if (key % 4 == 3) V::interleave_bytes(codes[key / 4]);
    }
    // As many vectors of columns as leave their codes in half of the registers while the rows go by
    constexpr int kWidth = V::kRegisters / 2 / kQuads / (kInt4 ? 1 : 2);
    FOVEAL_UNROLL
    for (int first = 0; first < 4; first += kWidth) {
      const uint32_t* words = weights.words[scale];
      const float* unit = weights.units + scale;
      float* sums = target.sums + first * V::kLanes;
      int left = target.rows;
      do {
        FOVEAL_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          float* const at = sums + v * V::kLanes;
          store<V>(at, V::fma(real<V>(dot(codes, first + v, words)), V::splat(*unit), load<V>(at)));
        }
        words += kScales * kTileKeys, unit += kScales, sums += target.stride;
      } while (--left > 0);
    }
  }

  FOVEAL_INLINE static Int<V> dot(const Bits<V> (&codes)[kQuads][4], int vector, const uint32_t* words) {
    Int<V> first{}, second{};
    FOVEAL_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const Bits<V> x = codes[quad][vector];
      if constexpr (kInt4) {
        first = V::dot_small(Bits<V>{} + words[4 * quad], x, first);
        if constexpr (kWeightBias != 0) second = V::dot_small(Bits<V>{} + 0x01010101U * kWeightBias, x, second);
      } else {
        first = V::dot_wide(V::template wide_codes<0>(x), Bits<V>{} + words[4 * quad], first);
        second = V::dot_wide(V::template wide_codes<1>(x), Bits<V>{} + words[4 * quad + 1], second);
      }
    }
    return kInt4 ? V::finish_small(first + second) : V::join_wide(first, second);
  }

  /// Interleaving leaves each 16 columns in the same quarters of four vectors.
  static void restore_order(float* pv, int64_t floats) {
    for (float* at = pv; V::kLanes > 4 && at < pv + floats; at += kVectorBytes) {
      Float<V> x[4];
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) x[i] = V::load_pieces(at + i % 2 * 2 * V::kLanes + i / 2 * 4, V::kLanes);
      __builtin_memcpy(at, x, sizeof x);
    }
  }
  static_assert(V::kLanes <= 8);
};

}  // namespace foveal::cpu
