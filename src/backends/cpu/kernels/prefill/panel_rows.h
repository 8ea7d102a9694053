// Between rows and panel tiles: packing the queries, and unpacking the accumulator. Short sequences spend much of their
// time here, so the usual rows are transposed straight from and to the caller's tensors, which hides the wait for
// those.
#pragma once

#include "backends/cpu/kernels/packing.h"
#include "backends/cpu/kernels/prefill/panel_tile.h"

namespace foveal::cpu {

/// See AttentionKernel.
template <class V>
class PanelRows {
 public:
  /// With dot products, zeros fill the last vector of words.
  static void pack_queries(const Rows& queries, float scale, float* staging, float* packed) {
    const int direct = pack_directly(queries, scale, packed);
    Rows rest = queries;
    rest.offsets += direct, rest.count -= direct;
    if (rest.count == 0) return;
    const int64_t stride = padded<V>(rest.columns);
    pack_rows<V>(rest, scale, staging);
    clear<V>(staging + rest.count * stride, (-rest.count & (V::kLanes - 1)) * stride);
    transpose<V>(staging, stride, rest.count, words<V>(rest.columns), packed + direct, kPanelRows<V>);
  }

  static float* unpack_acc(const Panel& panel, int columns, float* staging) {
    transpose<V>(panel.acc, kPanelRows<V>, columns, panel.rows, staging, padded<V>(columns));
    return staging;
  }

  static bool write_acc(const Panel& panel, const float* factors, const Rows& target) {
    bool finite = true;
    with_elements<V>(target, [&](auto* base) {
      for (int row = 0; row < target.count; row += V::kLanes) {
        finite &= write_vector({panel.acc + row}, load<V>(factors + row), base, target.offsets + row,
                               target.count - row, target.columns);
      }
    });
    return finite;
  }

 private:
  /// Returns how many rows it packed.
  static int pack_directly(const Rows queries, float scale, float* packed) {
    if constexpr (HasDot<V>) {
      if (!holds_pairs<V>(queries)) return 0;
      const auto* const base = static_cast<const BFloat*>(queries.base);
      pack_vectors(queries, queries.count, packed, [=](int row, int word) {
        if (row >= queries.count) return Float<V>{};
        const Float<V> pairs = V::load_pairs(base + queries.offsets[row] + 2 * word, queries.columns - 2 * word);
        // The scale is a power of two, so nothing needs rounding.
        const Float<V> low = low_of_pairs<V>(pairs) * scale, high = high_of_pairs<V>(pairs) * scale;
        return as_float<V>(as_bits<V>(low) >> 16 | as_bits<V>(high));
      });
      return queries.count;
    } else {
      const int rows = whole_columns<V>(queries) == queries.columns ? queries.count & -V::kLanes : 0;
      with_elements<V>(queries, [&](const auto* base) {
        pack_vectors(queries, rows, packed,
                     [=](int row, int word) { return load<V>(base + queries.offsets[row] + word) * scale; });
      });
      return rows;
    }
  }

  /// read(row, word) gives a vector of a row's words.
  template <class Read>
  FOVEAL_INLINE static void pack_vectors(const Rows& queries, int rows, float* packed, const Read& read) {
    for (int row = 0; row < rows; row += V::kLanes) {
      const PanelTile<V> target{packed + row};
      for (int word = 0; word < words<V>(queries.columns); word += V::kLanes) {
        Float<V> tile[V::kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < V::kLanes; ++i) tile[i] = read(row + i, word);
        V::transpose(tile);
        FOVEAL_UNROLL
        for (int i = 0; i < V::kLanes; ++i) target.set(word + i, tile[i]);
      }
    }
  }

  template <class T>
  FOVEAL_INLINE static bool write_vector(ConstPanelTile<V> acc, Float<V> factors, T* base, const int64_t* offsets,
                                         int rows, int columns) {
    FiniteCheck<V> check;
    for (int column = 0; column < columns; column += V::kLanes) {
      Float<V> tile[V::kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) {
        check.see(acc.get(column + i));
        tile[i] = acc.get(column + i) * factors;
      }
      V::transpose(tile);
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) {
        if (i >= rows) break;
        store<V>(base + offsets[i] + column, tile[i]);
      }
    }
    return check.passed(rows);
  }
};

}  // namespace foveal::cpu
