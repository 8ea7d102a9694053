// The decode kernel's two products, for several heads at once, in the rounds of streams.h. The rows of S and P are
// score_stride apart and those of P V are padded, one head's after another's.
#pragma once

#include "backends/cpu/kernels/decode/streams.h"

namespace foveal::cpu {

/// One head's rows of P from some key on, and of P V. With kPaired, a word of P or of V is two keys' bfloat16.
template <class V, bool kPaired>
struct PvTile {
  const float* p;
  int64_t p_stride;
  float* pv;
  int64_t pv_stride;
  int rows;

  /// Adds the product with a few values, from `column` on. A round has too few keys to repay holding the sums in
  /// registers, so the values stay there while the rows go by.
  template <int kDepth, int kVectors>
  FOVEAL_INLINE void add(const Float<V> (&values)[kDepth][kVectors], int64_t column,
                         int columns = kVectors * V::kLanes) const {
    const float* weights = p;
    float* sums = pv + column;
    int left = rows;
    do {
      Float<V> row[kVectors];
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] = v * V::kLanes < columns ? load<V>(sums + v * V::kLanes) : Float<V>{};
      FOVEAL_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        const Float<V> weight = V::splat(weights[k]);
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (kPaired) {
            row[v] = V::dot(weight, values[k][v], row[v]);
          } else {
            row[v] = V::fma(weight, values[k][v], row[v]);
          }
        }
      }
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * V::kLanes < columns) store<V>(sums + v * V::kLanes, row[v]);
      }
      weights += p_stride;
      sums += pv_stride;
    } while (--left > 0);
  }

  FOVEAL_INLINE void next_head() {
    p += rows * p_stride;
    pv += rows * pv_stride;
  }
};

/// The products in float32, for any dtypes and strides.
template <class V>
class FloatProducts {
 public:
  /// `queries` has those of each head.
  static void multiply_qk(const StreamedRows<V>& keys, const float* const* queries, int rows, float* scores) {
    if (keys.integers != 0) return multiply_keys<uint8_t>(keys, queries, rows, scores);
    with_cache_elements<V>(keys, [&]<class T>(const T*) { multiply_keys<T>(keys, queries, rows, scores); });
  }

  /// Over one key block, summed from zero.
  static void multiply_pv(const StreamedRows<V>& values, const float* p, int rows, float* pv) {
    if (values.integers != 0) {
      clear<V>(pv, values.heads * rows * values.columns);
      return multiply_values<uint8_t>(values, values.count, p, rows, pv);
    }
    start_pv(values, p, rows, pv);
    with_cache_elements<V>(
        values, [&]<class T>(const T*) { multiply_values<T>(values, values.count & -kStreams, p, rows, pv); });
  }

  /// Starts P V with the keys that fill no round. A row that repeats to fill one would turn its infinities into NaN,
  /// even with a weight of 0. Integer rows have none.
  static void start_pv(const StreamedRows<V>& values, const float* p, int rows, float* pv) {
    const int64_t p_stride = score_stride<V>(values.count), stride = padded<V>(values.columns);
    clear<V>(pv, values.heads * rows * stride);
    with_cache_elements<V>(values, [&]<class T>(const T*) {
      Rows one = values;
      int64_t origin = 0;
      one.offsets = &origin, one.count = 1;
      for (int key = values.count & -kStreams; key < values.count; ++key) {
        for (int64_t head = 0; head < values.heads; ++head) {
          origin = head * values.head_stride;
          for_each_vector<V>(static_cast<const T*>(values.rows[key]), one, [=](int, int column, Float<V> x) {
            for (int64_t row = head * rows; row < (head + 1) * rows; ++row) {
              float* const sums = pv + row * stride + column;
              store<V>(sums, V::fma(V::splat(p[row * p_stride + key]), x, load<V>(sums)));
            }
          });
        }
      }
    });
  }

 private:
  /// One round of one head, whose first element has index `origin`.
  template <class T>
  struct Operand {
    const Round<V, T>& round;
    int64_t origin;
    const Rows& form;
    int columns, whole;

    /// The vector of row k at index `at`. Only the first `whole` columns are read as they lie.
    template <bool kWhole>
    FOVEAL_INLINE Float<V> read(int k, int64_t at) const {
      if constexpr (kWhole) return load<V>(round.rows[k] + at);
      return gather<V>(round.rows[k] + origin, static_cast<int>(at - origin), form);
    }
  };

  /// Calls function(operand, head) for the round from `key` on. With a T of uint8_t the rows are integers, and the
  /// operand is a copy in floats.
  template <class T, class Function>
  FOVEAL_INLINE static void for_each_operand(const StreamedRows<V>& rows, const Rows& form, int key,
                                             const Function& function) {
    const auto visit = [&](const Round<V, T>& round, int head, int64_t origin) __attribute__((always_inline)) {
      if constexpr (std::is_same_v<T, uint8_t>) {
        alignas(kCacheLine) float copy[kStreams][kMaxHeadColumns];
        dequantize(round, origin, form, copy);
        const Round<V, float> floats{{copy[0], copy[1], copy[2], copy[3]}, {copy[0], copy[0], copy[0], copy[0]}};
        function(Operand<float>{floats, 0, form, rows.columns, rows.columns}, head);
      } else {
        function(Operand<T>{round, origin, form, rows.columns, whole_columns<V>(rows)}, head);
      }
    };
    rows.template for_each_head<T>(key, visit);
  }

  [[gnu::noinline]] static void dequantize(const Round<V, uint8_t>& round, int64_t origin, const Rows& form,
                                           float (&copy)[kStreams][kMaxHeadColumns]) {
    const int bytes = bytes_in_row<V>(form);
    for (int k = 0; k < kStreams; ++k) {
      for (int at = 0; at < bytes; at += kCacheLine) round.template prefetch<1>(k, origin + at);
      IntegerRows<V>::for_each_vector(form.integers, round.rows[k] + origin, form.columns,
                                      [to = copy[k]](int column, Float<V> x) { store<V>(to + column, x); });
    }
  }

  template <class T>
  [[gnu::noinline]] static void multiply_keys(const StreamedRows<V> keys, const float* const* queries, int rows,
                                              float* scores) {
    const int64_t stride = score_stride<V>(keys.count), query_stride = padded<V>(keys.columns);
    const Rows form = keys;
    for (int key = 0; key < keys.count; key += kStreams) {
      float* target = scores + key;
      const auto multiply_head = [&](const auto& operand, int head) __attribute__((always_inline)) {
        const auto multiply_rows = [&]<int kRows>(int row) __attribute__((always_inline)) {
          multiply_tile<kRows>(operand, queries[head] + row * query_stride, target, stride);
          target += kRows * stride;
        };
        in_row_groups<V, 4>(0, rows, multiply_rows);
      };
      for_each_operand<T>(keys, form, key, multiply_head);
    }
  }

  template <int kRows, class T>
  FOVEAL_INLINE static void multiply_tile(const Operand<T>& keys, const float* queries, float* scores, int64_t stride) {
    // With few registers a round is taken a few keys at a time, not a few rows, so that each key is widened once.
    constexpr int kKeys = min<V>(kStreams, V::kRegisters / 2 / kRows);
    // An iteration prefetches once, so it takes a cache line if that is not too many vectors.
    constexpr int kStepVectors = min<V>(kCacheLine / sizeof(T) / V::kLanes, 4), kStep = kStepVectors * V::kLanes;
    const int64_t query_stride = padded<V>(keys.columns);
    Float<V> sums[kRows][kStreams] = {};
    FOVEAL_UNROLL
    for (int first = 0; first < kStreams; first += kKeys) {
      const float* q = queries;
      int64_t at = keys.origin;
      const auto add = [&]<bool kWhole>() __attribute__((always_inline)) {
        Float<V> x[kKeys];
        FOVEAL_UNROLL
        for (int k = 0; k < kKeys; ++k) x[k] = keys.template read<kWhole>(first + k, at);
        FOVEAL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Float<V> query = in_register<V>(load<V>(q + r * query_stride));
          FOVEAL_UNROLL
          for (int k = 0; k < kKeys; ++k) sums[r][first + k] = V::fma(query, x[k], sums[r][first + k]);
        }
        at += V::kLanes, q += V::kLanes;
      };
      while (at + kStep <= keys.origin + keys.whole) {
        FOVEAL_UNROLL
        for (int k = 0; k < kKeys; ++k) keys.round.template prefetch<kStep>(first + k, at);
        FOVEAL_UNROLL
        for (int v = 0; v < kStepVectors; ++v) add.template operator()<true>();
      }
      while (at < keys.origin + keys.whole) add.template operator()<true>();
      while (__builtin_expect(at < keys.origin + keys.columns, 0)) add.template operator()<false>();
    }
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) V::sum4(sums[r], scores + r * stride);
  }

  template <class T>
  [[gnu::noinline]] static void multiply_values(const StreamedRows<V> values, int end, const float* p, int rows,
                                                float* pv) {
    const Rows form = values;
    for (int key = 0; key < end; key += kStreams) {
      PvTile<V, false> tile{p + key, score_stride<V>(values.count), pv, padded<V>(values.columns), rows};
      const auto add_head = [&](const auto& operand, int /*head*/) __attribute__((always_inline)) {
        add_round(operand, tile);
        tile.next_head();
      };
      for_each_operand<T>(values, form, key, add_head);
    }
  }

  template <class T>
  FOVEAL_INLINE static void add_round(const Operand<T>& values, const PvTile<V, false>& tile) {
    constexpr int kMostVectors = V::kRegisters / 2 / kStreams;
    int64_t column = 0;
    const auto add = [&]<bool kWhole, int kVectors>() __attribute__((always_inline)) {
      const int64_t at = values.origin + column;
      Float<V> x[kStreams][kVectors];
      FOVEAL_UNROLL
      for (int k = 0; k < kStreams; ++k) {
        if constexpr (kWhole) values.round.template prefetch<kVectors * V::kLanes>(k, at);
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v) x[k][v] = values.template read<kWhole>(k, at + v * V::kLanes);
      }
      tile.add(x, column);
      column += kVectors * V::kLanes;
    };
    while (column + kMostVectors * V::kLanes <= values.whole) add.template operator()<true, kMostVectors>();
    while (column < values.whole) add.template operator()<true, 1>();
    while (__builtin_expect(column < values.columns, 0)) add.template operator()<false, 1>();
  }
};

}  // namespace foveal::cpu
