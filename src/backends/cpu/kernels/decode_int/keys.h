// Q K^T for an int8 or int4 cache, as dot products of bytes. The codes are transposed, so that each lane has a key, and
// the quantised queries are broadcast four columns at a time.
#pragma once

#include "backends/cpu/kernels/decode_int/sections.h"

namespace foveal::cpu {

template <class V, int kFormat>
class IntegerKeys {
 public:
  /// See AttentionKernel. The queries are rotated already, and have their scale.
  static void pack_queries(const Rows& queries, float /*scale*/, float* /*staging*/, float* packed) {
    auto* target = reinterpret_cast<Query*>(packed);
    for (int column = 0; column < queries.columns; column += kSection) {
      for (int row = 0; row < queries.count; ++row, ++target) {
        const float* q = static_cast<const float*>(queries.base) + queries.offsets[row] + column;
        const int columns = min<V>(queries.columns - column, kSection);
        for (int part = 0; part * kPart < columns; ++part)
          pack_part(q + part * kPart, min<V>(columns - part * kPart, kPart), part, *target);
      }
    }
  }

  /// See FloatProducts.
  [[gnu::noinline]] static void multiply_qk(const StreamedRows<V> keys, const float* const* queries, int rows,
                                            float* scores) {
    const int64_t stride = score_stride<V>(keys.count);
    Keys::for_each(
        keys, [&](const Keys& section, RoundPrefetcher<V>& prefetcher) __attribute__((always_inline)) {
          Float<V> codes[kSection / kGroup * gpu::group_code_bytes(kFormat) / 4];
          for (int at = 0; at < section.code_bytes(); at += sizeof(Float<V>)) {
            prefetcher.step();
            V::template transpose_codes<kFormat>(section.rows, section.at + at, section.code_bytes() - at,
                                                 codes + at / 4);
          }
          Bits<V> last_words[4];
          const Bits<V>* words = section.scale_words(last_words);
          const Query* const q = reinterpret_cast<const Query*>(queries[section.head]) + section.index * rows;
          float* const target = scores + section.head * rows * stride + section.key;
          in_row_tiles<V>(
              rows, [&]<int kRows>(int row) __attribute__((always_inline)) {
                Float<V> sums[kRows];
                FOVEAL_UNROLL
                for (int r = 0; r < kRows; ++r)
                  sums[r] = section.index > 0 ? load<V>(target + (row + r) * stride) : Float<V>{};
                if constexpr (kInt4) {
                  for (int group = 0; group < section.groups; ++group) {
                    prefetcher.step();
                    add_nibbles(codes + 4 * group, words[group], q + row, group, sums);
                  }
                } else {
                  add_bytes(codes, section.groups, words[0], q + row, sums, prefetcher);
                }
                FOVEAL_UNROLL
                for (int r = 0; r < kRows; ++r) store<V>(target + (row + r) * stride, sums[r]);
              });
        });
  }

 private:
  using Keys = Section<V, kFormat>;
  static constexpr bool kInt4 = Keys::kInt4;
  /// The columns that share a scale, in the keys and so in the queries.
  static constexpr int kPart = kInt4 ? kGroup : kSection;
  /// The bytes of a quantised query. With these, its rounding error is small beside that of the keys.
  static constexpr int kDigits = kInt4 ? 1 : 2, kLargest = kInt4 ? 127 : 127 * 257;
  /// What the second digit makes of the unit. It is applied last, so that the unit of a tiny query does not underflow.
  static constexpr float kLastDigit = kInt4 ? 1 : 0x1p-8f;

  /// One section of one row.
  struct [[gnu::may_alias]] alignas(kCacheLine) Query {
    float peak_table[kInt4 ? kSection : 1];  ///< Each group's dot products with the rows of H
    int32_t digits[kDigits][kSection / 4];
    int32_t starts[kSection / kPart];  ///< Of the sums. They make up for reading the codes as unsigned.
    float units[kSection / kPart];
  };
  static_assert(sizeof(Query) <= kIntegerSectionFloats * sizeof(float));

  static void pack_part(const float* q, int columns, int part, Query& target) {
    Float<V> top{}, nan_or_zero{}, total{};
    for (int at = 0; at < columns; at += V::kLanes) {
      top = V::max(top, magnitude<V>(load<V>(q + at)));
      nan_or_zero += load<V>(q + at) * 0.0f;
    }
    top = lane_max<V>(top);
    for (int at = 0; at < columns; at += V::kLanes) {
      const Float<V> ratio = load<V>(q + at) / top;
      const Int<V> whole = V::nearest(magnitude<V>(ratio) <= 1 ? ratio * float{kLargest} : Float<V>{});
      total += __builtin_convertvector(whole, Float<V>);
      for (int digit = 0; digit < kDigits; ++digit)
        V::store_low_bytes(target.digits[digit] + (part * kPart + at) / 4,
                           digit + 1 < kDigits ? (whole + 128) >> 8 : whole);
    }
    target.starts[part] = static_cast<int32_t>(lane_sum<V>(total) * (kInt4 ? -7.5f : -128.0f));
    target.units[part] = top[0] * (1 / (kLargest * kLastDigit)) + lane_sum<V>(nan_or_zero);
    if constexpr (kInt4) {
      Group<V> x = {load<V>(q), load<V>(q + V::kLanes)};
      hadamard<V>(x);
      __builtin_memcpy(target.peak_table + part * kGroup, x, sizeof x);
    }
  }

  FOVEAL_INLINE static Float<V> real(Int<V> x) { return __builtin_convertvector(x, Float<V>); }

  /// One group of int4.
  template <int kRows>
  FOVEAL_INLINE static void add_nibbles(const Float<V>* codes, Bits<V> words, const Query* q, int group,
                                        Float<V> (&sums)[kRows]) {
    Int<V> dots[kRows];
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) dots[r] = Int<V>{} + q[r].starts[group];
    FOVEAL_UNROLL
    for (int word = 0; word < 8; ++word) {
      const Bits<V> nibbles = as_bits<V>(codes[word % 4]) >> word / 4 * 4 & 0x0f0f0f0fU;
      FOVEAL_UNROLL
      for (int r = 0; r < kRows; ++r) V::add_byte_dots(nibbles, q[r].digits[0][8 * group + word], dots[r]);
    }
    const Float<V> scales = Keys::scales(words), peaks = Keys::peaks(words);
    const Bits<V> columns = Keys::peak_columns(words);
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[r] = V::fma(V::look_up_floats(q[r].peak_table + group * kGroup, columns), peaks, sums[r]);
      sums[r] = V::fma(real(dots[r]), scales * q[r].units[group], sums[r]);
    }
  }

  /// A section of int8.
  template <int kRows>
  FOVEAL_INLINE static void add_bytes(const Float<V>* codes, int groups, Bits<V> words, const Query* q,
                                      Float<V> (&sums)[kRows], RoundPrefetcher<V>& prefetcher) {
    Int<V> high[kRows] = {}, low[kRows];
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) low[r] = Int<V>{} + q[r].starts[0];
    for (int64_t group = 0; group < groups; ++group) {
      if (group % 2 != 0) prefetcher.step();
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int64_t word = 8 * group + i;
        FOVEAL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          V::add_byte_dots(as_bits<V>(codes[word]), q[r].digits[0][word], high[r]);
          V::add_byte_dots(as_bits<V>(codes[word]), q[r].digits[kDigits - 1][word], low[r]);
        }
      }
    }
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r)
      sums[r] = V::fma(real(high[r] * 256 + low[r]) * kLastDigit, Keys::scales(words) * q[r].units[0], sums[r]);
  }
};

}  // namespace foveal::cpu
