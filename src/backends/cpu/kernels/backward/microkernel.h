// The GEMM microkernel that accumulates dQ, dK and dV. Lanes run along the columns of K, Q or dO, and the other
// operand, dS or P, is broadcast from its panel tile, as it lies or transposed.
#pragma once

#include "backends/cpu/kernels/prefill/microkernel.h"

namespace foveal::cpu {

/// A matrix from pack_column_tiles, whose rows are words. With `rows` of 1, it is padded rows.
struct ColumnTiles {
  const float* data;
  int64_t rows;
  int columns;
};

/// Says which row of an accumulator a product's row goes to: here, the same one.
template <class V>
struct SameRow {
  FOVEAL_INLINE int operator()(int row) const { return row; }
};

/// kRows by kVectors of a gradient, in registers.
template <class V, int kRows, int kVectors>
class GradientTile {
 public:
  /// The tile's first vector is at `column` of b.
  FOVEAL_INLINE GradientTile(const ColumnTiles& b, int column)
      : first_(b.data + (column & -kMaxLanes) * b.rows + column % kMaxLanes), height_(b.rows) {}

  /// Adds to each row r the sum over begin <= k < end of a(r, k - begin) times row k of b.
  FOVEAL_INLINE void multiply(BroadcastTile a, int64_t begin, int64_t end) {
    const float* const stop = first_ + end * kMaxLanes;
    for (const float* from = first_ + begin * kMaxLanes; from < stop; from += kMaxLanes, a.words += a.k_stride) {
      add_outer_product(a, from);
    }
  }

  /// Adds to each row r the sum over k < count of a(r, k) times row listed[k] of b, whose rows are `stride` apart.
  FOVEAL_INLINE void multiply_listed(BroadcastTile a, const int32_t* listed, int count, int64_t stride) {
    for (const int32_t* const end = listed + count; listed < end; ++listed, a.words += a.k_stride) {
      add_outer_product(a, first_ + *listed * stride);
    }
  }

  /// The tile goes to the rows from `first_row` on. `acc` starts at its column.
  template <class Target>
  FOVEAL_INLINE void add_to(float* acc, const Target& row_at, int first_row, int64_t stride) const {
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* row = acc + row_at(first_row + r) * stride;
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) store<V>(row + v * V::kLanes, load<V>(row + v * V::kLanes) + sums_[r][v]);
    }
  }

 private:
  FOVEAL_INLINE void add_outer_product(BroadcastTile a, const float* from) {
    Float<V> row[kVectors];
    FOVEAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      row[v] = load<V>(from + (v * V::kLanes & -kMaxLanes) * height_ + v * V::kLanes % kMaxLanes);
    }
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Float<V> word = V::splat(a.words[r * a.stride]);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[r][v] = multiply_add<V>(word, row[v], sums_[r][v]);
    }
  }

  const float* first_;
  int64_t height_;
  Float<V> sums_[kRows][kVectors] = {};
};

/// Adds a product with b to the padded rows of `acc` from `begin` to `end`, and to as many as three more. For each
/// GradientTile, multiply(tile, first row, rows) supplies the other operand, and skips what is masked.
template <class V, int kVectors = V::kRegisters / 8, class Multiply, class Target = SameRow<V>>
FOVEAL_INLINE void accumulate_product(const ColumnTiles& b, float* acc, int begin, int end, const Multiply& multiply,
                                      Target row_at = {}, int column = 0) {
  constexpr int kColumns = kVectors * V::kLanes, kTall = 6, kShort = 4;
  const int64_t stride = padded<V>(b.columns);
  const auto add = [&]<int kRows>(int row) __attribute__((always_inline)) {
    GradientTile<V, kRows, kVectors> tile(b, column);
    multiply(tile, row, kRows);
    tile.add_to(acc + column, row_at, row, stride);
  };
  for (; column < b.columns && column + kColumns <= stride; column += kColumns) {
    int row = begin;
    // Two short tiles cover 7 or 8 rows with less waste.
    for (; end - row > 2 * kShort || (end - row > kShort && end - row <= kTall); row += kTall) {
      add.template operator()<kTall>(row);
    }
    for (; row < end; row += kShort) add.template operator()<kShort>(row);
  }
  if constexpr (kColumns > kMaxLanes) accumulate_product<V, kVectors / 2>(b, acc, begin, end, multiply, row_at, column);
}

}  // namespace foveal::cpu
