// Q K^T of byte_products.h. The codes are transposed, so that each lane has a key, and the queries are broadcast.
#pragma once

#include "backends/cpu/kernels/decode_int/peaks.h"
#include "backends/cpu/kernels/decode_int/queries.h"

namespace foveal::cpu {

/// See FloatProducts.
template <class V, int kFormat>
class ByteKeys {
 public:
  /// The queries are rotated already, and have their scale.
  static void pack_queries(const Rows& queries, float /*scale*/, float* /*staging*/, float* packed) {
    auto* target = reinterpret_cast<Queries*>(packed);
    for (int column = 0; column < queries.columns; column += kSection) {
      for (int first = 0; first < queries.count; first += kTileRows, ++target) {
        *target = {};
        for (int row = first; row < min<V>(first + kTileRows, queries.count); ++row) {
          pack(static_cast<const float*>(queries.base) + queries.offsets[row] + column,
               min<V>(queries.columns - column, kSection), row - first, *target);
        }
      }
    }
  }

  [[gnu::noinline]] static void multiply_qk(const StreamedRows<V> keys, const float* const* queries, int rows,
                                            float* scores) {
    const int64_t stride = score_stride<V>(keys.count), tiles = (rows + kTileRows - 1) / kTileRows;
    const auto multiply = [&](const Keys& section, RoundPrefetcher<V>& prefetcher) __attribute__((always_inline)) {
      Tile tile;
      transpose(section, prefetcher, tile);
      const Queries* q = reinterpret_cast<const Queries*>(queries[section.head]) + section.index * tiles;
      for (int row = 0; row < rows; row += kTileRows, ++q) {
        const Target target{scores + (section.head * rows + row) * stride + section.key, stride, section.index > 0};
        Keys::with_rows(rows - row, [&]<int kRows>() { multiply_tile<kRows>(tile, *q, target); });
      }
    };
    Keys::for_each(keys, keys.columns, multiply);
  }

 private:
  using Keys = CacheSection<V, kFormat>;
  static constexpr bool kInt4 = kFormat == gpu::kInt4Rows;
  static constexpr int kVectors = kTileKeys / V::kLanes, kGroupWords = gpu::group_code_bytes(kFormat) / 4;

  /// One section of a tile of rows. Against int8 a row has one unit, and against int4 one for each group.
  struct [[gnu::may_alias]] alignas(kCacheLine) Queries {
    float peak_table[kInt4 ? kSection : 1][kTileRows];  ///< The dot products with the rows of H
    uint32_t words[kSection / 4][kTileRows][kInt4 ? 1 : 2];
    int32_t starts[gpu::kSectionGroups][kTileRows];
    float units[gpu::kSectionGroups][kTileRows];
  };
  static_assert(sizeof(Queries) <= kTileRows * kIntegerSectionFloats * sizeof(float));

  /// One section of a tile of keys, with a key in each lane.
  struct Tile {
    Bits<V> codes[gpu::kSectionGroups * kGroupWords][kVectors];
    Float<V> scales[gpu::kSectionGroups][kVectors];
    Peaks<V> peaks;
    int groups;
  };

  /// Where a tile's scores go.
  struct Target {
    float* scores;
    int64_t stride;
    bool adds;  ///< To those of earlier sections

    FOVEAL_INLINE void put(int row, int vector, Float<V> x) const {
      float* const at = scores + row * stride + vector * V::kLanes;
      store<V>(at, adds ? x + load<V>(at) : x);
    }
  };

  static void pack(const float* q, int columns, int row, Queries& target) {
    const int run = kInt4 ? kGroup : columns;
    for (int first = 0; first < columns; first += run) {
      QueryQuantizer<V, kInt4 ? 127 : 127 * 256 + 127> quantizer(q + first, run);
      for (int column = first; column < first + run; column += V::kLanes) {
        const Int<V> whole = quantizer.round(load<V>(q + column));
        const Bits<V> words = kInt4 ? V::low_bytes(whole) : V::wide_words(whole);
        FOVEAL_UNROLL
        for (int lane = 0; lane < V::kLanes; ++lane) {
          if (lane % 4 < (kInt4 ? 1 : 2)) target.words[(column + lane) / 4][row][lane % 4] = words[lane];
        }
      }
      target.units[first / kGroup][row] = quantizer.value_of(1);
      if constexpr (kInt4) {
        target.starts[first / kGroup][row] = V::start_small(quantizer.start(7.5f));
        Group<V> x;
        __builtin_memcpy(x, q + first, sizeof x);
        hadamard<V>(x);
        for (int i = 0; i < kGroup; ++i) target.peak_table[first + i][row] = x[i / V::kLanes][i % V::kLanes];
      }
    }
  }

  FOVEAL_INLINE static void transpose(const Keys& section, RoundPrefetcher<V>& prefetcher, Tile& tile) {
    tile.groups = section.groups;
    for (int v = 0; v < kVectors; ++v) {
      const void* rows[V::kLanes];
      __builtin_memcpy(rows, section.rows + v * V::kLanes, sizeof rows);
      for (int step = 0; step < V::kLanes / kStreams; ++step) prefetcher.step();
      for (int word = 0; word < section.groups * kGroupWords; word += 4) {
        Bits<V> words[4];
        V::gather_words(rows, section.at + 4 * word, words);
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) tile.codes[word + i][v] = words[i];
      }
      Bits<V> last_words[4];
      const Bits<V>* words = section.scale_words(last_words, v * V::kLanes);
      for (int group = 0; group < (kInt4 ? section.groups : 1); ++group) {
        tile.scales[group][v] = Keys::scales(words[group]);
        if constexpr (kInt4) tile.peaks.set(group, v * V::kLanes, words[group]);
      }
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void multiply_tile(const Tile& tile, const Queries& q, const Target target) {
    // As many vectors of keys as leave registers for two sums each
    constexpr int kWidth = kRows <= 2 || V::kRegisters >= 32 ? 2 : 1;
    for (int first = 0; first < kVectors; first += kWidth) {
      Float<V> sums[kWidth][kTileRows];
      if constexpr (kInt4) {
        FOVEAL_UNROLL
        for (int v = 0; v < kWidth; ++v) sum_peaks(tile, (first + v) * V::kLanes, q, sums[v]);
        for (int group = 0; group < tile.groups; ++group) add_int4<kRows>(tile, group, first, q, sums);
      } else {
        multiply_int8<kRows>(tile, first, q, sums);
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kWidth * kRows; ++i) target.put(i % kRows, first + i / kRows, sums[i / kRows][i % kRows]);
    }
  }

  template <int kRows, int kWidth>
  FOVEAL_INLINE static void multiply_int8(const Tile& tile, int first, const Queries& q,
                                          Float<V> (&sums)[kWidth][kTileRows]) {
    Int<V> dots[2][kWidth * kRows] = {};
    const auto add = [&]<int kPart>(int word) __attribute__((always_inline)) {
      FOVEAL_UNROLL
      for (int i = 0; i < kWidth * kRows; ++i) {
        const Bits<V> codes = V::template wide_codes<kPart>(tile.codes[word][first + i / kRows]);
        dots[kPart][i] = V::dot_wide(codes, Bits<V>{} + q.words[word][i % kRows][kPart], dots[kPart][i]);
      }
    };
    for (int word = 0, end = tile.groups * kGroupWords; word < end; word += 2) {
      add.template operator()<0>(word), add.template operator()<1>(word);
      add.template operator()<0>(word + 1), add.template operator()<1>(word + 1);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kWidth * kRows; ++i) {
      const int v = i / kRows, row = i % kRows;
      sums[v][row] = real<V>(V::join_wide(dots[0][i], dots[1][i])) * (tile.scales[0][first + v] * q.units[0][row]);
    }
  }

  FOVEAL_INLINE static void sum_peaks(const Tile& tile, int first_key, const Queries& q, Float<V> (&sums)[kTileRows]) {
    Entry entries[V::kLanes] = {};
    for (int group = 0; group < tile.groups; ++group) {
      FOVEAL_UNROLL
      for (int k = 0; k < V::kLanes; ++k) tile.peaks.gather(group, first_key + k, q.peak_table[0], entries[k]);
    }
    float numbers[V::kLanes * kTileRows];
    FOVEAL_UNROLL
    for (int k = 0; k < V::kLanes; ++k) __builtin_memcpy(numbers + k * kTileRows, &entries[k], sizeof(Entry));
    load_by_row<V>(numbers, sums);
  }

  template <int kRows, int kWidth>
  FOVEAL_INLINE static void add_int4(const Tile& tile, int group, int first, const Queries& q,
                                     Float<V> (&sums)[kWidth][kTileRows]) {
    Int<V> dots[kWidth * kRows];
    FOVEAL_UNROLL
    for (int i = 0; i < kWidth * kRows; ++i) dots[i] = Int<V>{} + q.starts[group][i % kRows];
    FOVEAL_UNROLL
    for (int word = 0; word < kGroup / 4; ++word) {
      FOVEAL_UNROLL
      for (int i = 0; i < kWidth * kRows; ++i) {
        const Bits<V> codes = tile.codes[group * kGroupWords + word % 4][first + i / kRows];
        dots[i] = V::dot_small(codes >> word / 4 * 4 & 0x0f0f0f0fU,
                               Bits<V>{} + q.words[group * kGroup / 4 + word][i % kRows][0], dots[i]);
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kWidth * kRows; ++i) {
      const int v = i / kRows, row = i % kRows;
      const Float<V> unit = tile.scales[group][first + v] * q.units[group][row];
      sums[v][row] = V::fma(real<V>(V::finish_small(dots[i])), unit, sums[v][row]);
    }
  }
};

}  // namespace foveal::cpu
