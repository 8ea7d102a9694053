// The decode kernel's two products as bfloat16 dot products, for a bfloat16 or fp8 cache with contiguous rows.
#pragma once

#include "backends/cpu/kernels/decode/products.h"

namespace foveal::cpu {

/// Rounds P to bfloat16, in place.
template <class V>
FOVEAL_INLINE void pair_weights(float* p, int64_t count) {
  for (int64_t at = 0; at < count; at += V::kLanes) V::store_pairs(p + at / 2, load<V>(p + at));
}

/// See FloatProducts. simd/avx512_vbmi.h has what this asks of V.
template <class V>
class DotProducts {
 public:
  /// Each kTileRows of the queries become as many rows of words, where lane l of row j is that of query (l ^ j) % 4.
  /// Their sums then take half the shuffles to add up. The columns go by chunks, with all the rows of one together.
  static void pack_queries(const Rows& queries, float scale, float* staging, float* packed) {
    const int64_t words = query_words(queries.columns), rows = (queries.count + kTileRows - 1) & -kTileRows;
    clear<V>(staging, rows * words);
    for_each_vector<V>(queries, [=](int row, int column, Float<V> x) {
      V::store_pairs(staging + row * words + column / 2, x * scale);
    });
    for (const float* tile = staging; tile < staging + rows * words; tile += kTileRows * words) {
      for (int64_t word = 0; word < words; word += V::kLanes) {
        for (int j = 0; j < kTileRows; ++j, packed += V::kLanes) {
          Float<V> mixed{};
          FOVEAL_UNROLL
          for (int row = 0; row < kTileRows; ++row) {
            mixed = ((lane_numbers<V>() ^ j) & (kTileRows - 1)) == row ? load<V>(tile + row * words + word) : mixed;
          }
          store<V>(packed, mixed);
        }
      }
    }
  }

  static void multiply_qk(const StreamedRows<V>& keys, const float* const* queries, int rows, float* scores) {
    with_form(keys, [&]<class T, int kColumns>() { multiply_keys<T, kColumns>(keys, queries, rows, scores); });
  }

  /// Leaves P as pairs of bfloat16.
  static void multiply_pv(const StreamedRows<V>& values, float* p, int rows, float* pv) {
    FloatProducts<V>::start_pv(values, p, rows, pv);
    pair_weights<V>(p, values.heads * rows * score_stride<V>(values.count));
    with_form(values, [&]<class T, int kColumns>() {
      // With many rows the arithmetic takes the time, and two rounds at once load and store the sums half as often.
      const int paired = rows > 2 * kTileRows ? values.count & -(2 * kStreams) : 0;
      if (paired > 0) multiply_values<T, 0, 2 * kStreams>(values, 0, paired, p, rows, pv);
      multiply_values<T, kColumns, kStreams>(values, paired, values.count & -kStreams, p, rows, pv);
    });
  }

 private:
  static constexpr int kChunk = V::kDotColumns, kTileRows = 4;

  static constexpr int64_t query_words(int columns) { return ((columns + kChunk - 1) & -kChunk) / 2; }

  /// Calls function<the type of an element, kColumns>().
  template <class Function>
  FOVEAL_INLINE static void with_form(const Rows& rows, const Function& function) {
    with_columns<V>(rows.columns, [&]<int kColumns>() {
      if (rows.dtype == DType::float8_e4m3) return function.template operator()<E4m3, kColumns>();
      if (rows.dtype == DType::float8_e5m2) return function.template operator()<E5m2, kColumns>();
      function.template operator()<BFloat, kColumns>();
    });
  }

  template <class T, int kColumns>
  [[gnu::noinline]] static void multiply_keys(const StreamedRows<V> keys, const float* const* queries, int rows,
                                              float* scores) {
    const int dim = kColumns != 0 ? kColumns : keys.columns;
    const int64_t stride = score_stride<V>(keys.count);
    for (int key = 0; key < keys.count; key += kStreams) {
      float* target = scores + key;
      keys.template for_each_head<T>(
          key, [&](const auto& round, int head, int64_t origin) __attribute__((always_inline)) {
            const float* q = queries[head];
            for (int left = rows; left > 0; left -= kTileRows) {
              Float<V> sums[kStreams][kTileRows] = {};
              multiply_tile(round, origin, dim, q, sums);
              V::store_mixed_sums(sums, left, target, stride);
              target += min<V>(left, kTileRows) * stride;
            }
          });
    }
  }

  /// One round of one head. Moves `q` on to the next tile of rows.
  template <class T>
  FOVEAL_INLINE static void multiply_tile(const Round<V, T>& round, int64_t at, int dim, const float*& q,
                                          Float<V> (&sums)[kStreams][kTileRows]) {
    const auto add = [&](int columns) __attribute__((always_inline)) {
      Float<V> words[kStreams][2];
      FOVEAL_UNROLL
      for (int k = 0; k < kStreams; ++k) {
        round.template prefetch<kChunk>(k, at);
        V::pair_columns(round.rows[k] + at, columns, words[k]);
      }
      FOVEAL_UNROLL
      for (int i = 0; i < 2 * kTileRows; ++i, q += V::kLanes) {
        const Float<V> query = in_register<V>(load<V>(q));
        FOVEAL_UNROLL
        for (int k = 0; k < kStreams; ++k) {
          sums[k][i % kTileRows] = V::dot(query, words[k][i / kTileRows], sums[k][i % kTileRows]);
        }
      }
    };
    for (int left = dim / kChunk; left > 0; --left, at += kChunk) add(kChunk);
    if (dim % kChunk != 0) add(dim % kChunk);
  }

  template <class T, int kColumns, int kKeys>
  [[gnu::noinline]] static void multiply_values(const StreamedRows<V> values, int begin, int end, const float* p,
                                                int rows, float* pv) {
    const int dim = kColumns != 0 ? kColumns : values.columns;
    for (int key = begin; key < end; key += kKeys) {
      PvTile<V, true> tile{p + key / 2, score_stride<V>(values.count) / 2, pv, padded<V>(dim), rows};
      values.template for_each_head<T, kKeys>(
          key, [&](const auto& round, int /*head*/, int64_t origin) __attribute__((always_inline)) {
            const auto add = [&](int64_t column, int columns) __attribute__((always_inline)) {
              const int64_t at = origin + column;
              Float<V> words[kKeys / 2][kChunk / V::kLanes];
              FOVEAL_UNROLL
              for (int k = 0; k < kKeys; k += 2) {
                round.template prefetch<kChunk>(k, at);
                round.template prefetch<kChunk>(k + 1, at);
                V::pair_rows(round.rows[k] + at, round.rows[k + 1] + at, columns, words[k / 2]);
              }
              tile.add(words, column, columns);
            };
            for (int64_t column = 0; column + kChunk <= dim; column += kChunk) add(column, kChunk);
            if (dim % kChunk != 0) add(dim & -kChunk, dim % kChunk);
            tile.next_head();
          });
    }
  }
};

}  // namespace foveal::cpu
