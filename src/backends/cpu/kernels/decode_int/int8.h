// The decode kernel's two products for an int8 cache, in the rounds of decode/streams.h. problem/integer_rows.h has the
// format, and simd/avx512_vnni.cpp what this asks of V.
#pragma once

#include "backends/cpu/kernels/decode_int/queries.h"
#include "backends/cpu/kernels/decode_int/sections.h"

namespace foveal::cpu {

/// See FloatProducts.
template <class V>
class Int8Products {
 public:
  /// The queries are rotated already, and have their scale.
  static void pack_queries(const Rows& queries, float /*scale*/, float* /*staging*/, float* packed) {
    auto* target = reinterpret_cast<Queries*>(packed);
    for (int first = 0; first < queries.count; first += kTileRows) {
      for (int column = 0; column < queries.columns; column += kSection, ++target) {
        *target = {};
        for (int row = first; row < min<V>(first + kTileRows, queries.count); ++row) {
          pack_section(static_cast<const float*>(queries.base) + queries.offsets[row] + column,
                       min<V>(queries.columns - column, kSection), row - first, *target);
        }
      }
    }
  }

  static void multiply_qk(const StreamedRows<V>& keys, const float* const* queries, int rows, float* scores) {
    with_columns<V>(keys.columns, [&]<int kColumns>() { multiply_keys<kColumns>(keys, queries, rows, scores); });
  }

  /// The codes are exact in bfloat16, and their scales go into the weights. A row that repeats to fill the last round
  /// has a weight of 0, and holds no infinity.
  static void multiply_pv(const StreamedRows<V>& values, const float* p, int rows, float* pv) {
    clear<V>(pv, int64_t{values.heads} * rows * values.columns);
    with_columns<V>(values.columns, [&]<int kColumns>() { multiply_values<kColumns>(values, p, rows, pv); });
  }

 private:
  static constexpr int kChunk = V::kDotColumns;

  /// One section of the rows of a round.
  struct Section {
    const Round<V, int8_t>& round;
    int64_t at;
    int first_column, columns;

    /// Of the chunk from `column` on, and of the scale if that is the last.
    FOVEAL_INLINE void prefetch(int column) const {
      FOVEAL_UNROLL
      for (int k = 0; k < kStreams; ++k) round.template prefetch<kChunk>(k, at + column);
      FOVEAL_UNROLL
      for (int k = 0; k < kStreams; ++k) {
        if (column + kChunk == columns) round.template prefetch<1>(k, at + columns);
      }
    }

    /// Lane l has that of key l % 4.
    FOVEAL_INLINE Float<V> scales() const { return V::repeat_words(round.rows, at + columns); }
  };

  template <class Function>
  FOVEAL_INLINE static void for_each_section(const Round<V, int8_t>& round, int64_t at, int dim,
                                             const Function& function) {
    int column = 0;
    for (; column + kSection <= dim; column += kSection, at += gpu::section_bytes(gpu::kInt8Rows, gpu::kSectionGroups))
      function(Section{round, at, column, kSection});
    if (column < dim) function(Section{round, at, column, dim - column});
  }

  /// One section of a tile of rows, in 16 bits: a high and a low digit of a byte each.
  ///
  /// Lane 4 i + r of a key's sum is for row r and quarter i of each chunk. It meets that quarter's four words of codes
  /// in turn, word r ^ j with digits[chunk][j], so that only the quarters remain to be added up.
  struct [[gnu::may_alias]] Queries {
    int32_t digits[kSection / kChunk][4][2][V::kLanes];
    int32_t starts[V::kLanes];  ///< By row and then by key, like the next
    float units[V::kLanes];     ///< Of the high digit. That of the low one could underflow.
  };
  static_assert(sizeof(Queries) <= kTileRows * kIntegerSectionFloats * sizeof(float));

  static void pack_section(const float* q, int columns, int row, Queries& target) {
    QueryQuantizer<V, 127 * 256 + 127> quantizer(q, columns);
    for (int column = 0; column < columns; column += V::kLanes) {
      const Int<V> whole = quantizer.round(load<V>(q + column));
      int32_t words[2][4];
      V::store_low_bytes(words[0], (whole + 128) >> 8);
      V::store_low_bytes(words[1], whole);
      const int lane = column % kChunk / V::kLanes * kTileRows + row;
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) target.digits[column / kChunk][i / 2 ^ row][i % 2][lane] = words[i % 2][i / 2];
    }
    for (int k = 0; k < kStreams; ++k) {
      target.starts[row * kStreams + k] = quantizer.start(128);
      target.units[row * kStreams + k] = quantizer.value_of(256);
    }
  }

  template <int kColumns>
  [[gnu::noinline]] static void multiply_keys(const StreamedRows<V> keys, const float* const* queries, int rows,
                                              float* scores) {
    const int dim = kColumns != 0 ? kColumns : keys.columns;
    const int64_t stride = score_stride<V>(keys.count);
    for (int key = 0; key < keys.count; key += kStreams) {
      float* target = scores + key;
      const auto multiply_head = [&](const auto& round, int head, int64_t origin) __attribute__((always_inline)) {
        const auto* q = reinterpret_cast<const Queries*>(queries[head]);
        int left = rows;
        do {
          Float<V> sums{};
          const auto add = [&](const Section& section) __attribute__((always_inline)) {
            add_keys(section, *q++, sums);
          };
          for_each_section(round, origin, dim, add);
          V::store_quarters(sums, left, target, stride);
          target += min<V>(left, kTileRows) * stride;
        } while ((left -= kTileRows) > 0);
      };
      keys.template for_each_head<int8_t>(key, multiply_head);
    }
  }

  /// `sums` goes by row and then by key.
  FOVEAL_INLINE static void add_keys(const Section& section, const Queries& q, Float<V>& sums) {
    Int<V> high[kStreams] = {}, low[kStreams] = {};
    FOVEAL_UNROLL
    for (int column = 0; column < kSection; column += kChunk) {
      if (column >= section.columns) break;
      section.prefetch(column);
      Float<V> codes[kStreams];
      FOVEAL_UNROLL
      for (int k = 0; k < kStreams; ++k)
        codes[k] = V::load_unsigned(section.round.rows[k] + section.at + column, section.columns - column);
      const auto add = [&]<int kWord>() __attribute__((always_inline)) {
        const auto& digits = q.digits[column / kChunk][kWord];
        const Int<V> high_digits = load<V>(digits[0]), low_digits = load<V>(digits[1]);
        FOVEAL_UNROLL
        for (int k = 0; k < kStreams; ++k) {
          const Bits<V> words = as_bits<V>(swap_lanes<V, kWord>(codes[k]));
          V::add_byte_dots(words, high_digits, high[k]);
          V::add_byte_dots(words, low_digits, low[k]);
        }
      };
      add.template operator()<0>(), add.template operator()<1>(), add.template operator()<2>(),
          add.template operator()<3>();
    }
    FOVEAL_UNROLL
    for (int k = 0; k < kStreams; ++k) low[k] += high[k] * 256;
    const Float<V> dots = real<V>(V::add_quarters(low) + load<V>(q.starts));
    sums = V::fma(dots * 0x1p-8f, section.scales() * load<V>(q.units), sums);
  }

  template <int kColumns>
  [[gnu::noinline]] static void multiply_values(const StreamedRows<V> values, const float* p, int rows, float* pv) {
    const int dim = kColumns != 0 ? kColumns : values.columns;
    const int64_t p_stride = score_stride<V>(values.count);
    for (int key = 0; key < values.count; key += kStreams) {
      const float* weights = p + key;
      float* sums = pv;
      const auto add = [&](const Section& section) __attribute__((always_inline)) {
        add_values(section, weights, p_stride, rows, sums + section.first_column, dim);
      };
      const auto add_head = [&](const auto& round, int /*head*/, int64_t origin) __attribute__((always_inline)) {
        for_each_section(round, origin, dim, add);
        weights += rows * p_stride;
        sums += int64_t{rows} * dim;
      };
      values.template for_each_head<int8_t>(key, add_head);
    }
  }

  /// The codes stay in registers while the rows go by.
  FOVEAL_INLINE static void add_values(const Section& section, const float* p, int64_t p_stride, int rows, float* pv,
                                       int64_t stride) {
    constexpr int kVectors = kSection / V::kLanes, kPairs = kStreams / 2;
    const Float<V> scales = section.scales();
    Float<V> codes[kSection / kChunk][kPairs][kChunk / V::kLanes];
    FOVEAL_UNROLL
    for (int column = 0; column < kSection; column += kChunk) {
      if (column < section.columns) section.prefetch(column);
      const auto at = [&](int k) { return section.round.rows[k] + section.at + column; };
      FOVEAL_UNROLL
      for (int k = 0; k < kStreams; k += 2)
        V::pair_rows(at(k), at(k + 1), section.columns - column, codes[column / kChunk][k / 2]);
    }
    do {
      Float<V> pairs[kPairs];
      V::pair_weights(p, scales, pairs);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * V::kLanes >= section.columns) break;
        Float<V> sum = load<V>(pv + v * V::kLanes);
        FOVEAL_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) sum = V::dot(pairs[pair], codes[v / 4][pair][v % 4], sum);
        store<V>(pv + v * V::kLanes, sum);
      }
      p += p_stride;
      pv += stride;
    } while (--rows > 0);
  }
};

}  // namespace foveal::cpu
