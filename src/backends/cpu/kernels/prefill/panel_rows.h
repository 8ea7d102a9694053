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
  static void pack_queries(const Rows& queries, float scale, float* staging, float* packed) {
    const bool whole = queries.column_stride == 1 && queries.columns % kColumns == 0;
    const int direct = whole ? queries.count & -V::kLanes : 0;
    with_elements<V>(queries, [&](const auto* base) {
      for (int row = 0; row < direct; row += V::kLanes)
        pack_vector(base, queries.offsets + row, queries.columns, scale, {packed + row});
    });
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
  /// Those in a vector of words
  static constexpr int kColumns = V::kLanes * kElementsPerWord<V>;

  template <class T>
  FOVEAL_INLINE static void pack_vector(const T* base, const int64_t* offsets, int columns, float scale,
                                        PanelTile<V> target) {
    for (int column = 0; column < columns; column += kColumns) {
      Float<V> tile[V::kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) {
        const T* source = base + offsets[i] + column;
        tile[i] = load<V>(source) * scale;
        if constexpr (HasDot<V>) tile[i] = V::round_both(tile[i], load<V>(source + V::kLanes) * scale);
      }
      V::transpose(tile);
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) target.set(words<V>(column) + i, tile[i]);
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
