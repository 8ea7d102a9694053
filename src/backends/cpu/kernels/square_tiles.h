// Transposing small squares of elements of any size, in registers.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace foveal::cpu {

/// The narrowest vector, and a group of a split cache's keys
constexpr int kPieceBytes = 16;

/// kSide by kSide elements, or kTiles such squares side by side. A vector has a row of each.
template <class V, class T, int kSide, int kTiles>
struct SquareTiles {
  using Row = typename VectorOf<T, kSide * kTiles>::Type;

  /// Interleaves the elements of both within each square, from kFirst on.
  template <int kFirst, int... kLane>
  FOVEAL_INLINE static Row zip(Row a, Row b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return Row{(kLane % 2 == 0 ? a : b)[kLane / kSide * kSide + kFirst + kLane % kSide / 2]...};
  }

  FOVEAL_INLINE void transpose() {
    constexpr auto kLanes = std::make_integer_sequence<int, kSide * kTiles>();
    FOVEAL_UNROLL
    for (int distance = 1; distance < kSide; distance *= 2) {
      const SquareTiles before = *this;
      FOVEAL_UNROLL
      for (int i = 0; i < kSide / 2; ++i) {
        rows[2 * i] = zip<0>(before.rows[i], before.rows[i + kSide / 2], kLanes);
        rows[2 * i + 1] = zip<kSide / 2>(before.rows[i], before.rows[i + kSide / 2], kLanes);
      }
    }
  }

  Row rows[kSide];
};

}  // namespace foveal::cpu
