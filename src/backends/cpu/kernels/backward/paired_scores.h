// P and dS in bfloat16, for the backward's products on dot products or AMX. dK and dV sum over the rows and dQ over the
// keys, so dS is paired both ways.
#pragma once

#include "backends/cpu/kernels/prefill/panel_tile.h"

namespace foveal::cpu {

/// The left operand of dV or of dK.
enum Transposed : uint8_t { kP, kDs };

/// The word of BackwardGroup::row_pairs that has an even row.
template <class V>
FOVEAL_INLINE float* row_pairs(const BackwardGroup& group, Transposed which, int key, int row) {
  return group.row_pairs + (key + kOverrun) * kRowPairsStride + (which * kGroupPanels * kMaxPanelRows + row) / 2;
}

/// Where one vector of rows puts them.
template <class V>
class PairedScores {
 public:
  /// Its keys count from `key` of the block. It starts at `row` of the group, and the lanes from `rows` on are idle.
  /// `key_pairs` may be the tile from which dS is read.
  FOVEAL_INLINE PairedScores(const BackwardGroup& group, int key, int row, int rows, PanelTile<V> key_pairs)
      : p_(row_pairs<V>(group, kP, key, row)), ds_(row_pairs<V>(group, kDs, key, row)), key_pairs_(key_pairs) {
    const Float<V> used = lane_numbers<V>() < rows ? V::splat(1) : Float<V>{};
    using Halves = typename VectorOf<int16_t, 2 * V::kLanes>::Type;
    used_ = __builtin_bit_cast(Bits<V>, __builtin_bit_cast(Halves, V::round_both(used, used)) != 0);
  }

  /// For an even key and the next.
  FOVEAL_INLINE void put(int64_t key, const Float<V>* p, const Float<V>* ds) const {
    const Float<V> rounded_ds = V::round_both(ds[0], ds[1]);
    put_rows(p_, key, V::round_both(p[0], p[1]));
    put_rows(ds_, key, rounded_ds);
    key_pairs_.set(key / 2, V::interleave(rounded_ds));
  }

  /// Adds what the vector units' products run over: kOverrun keys of zeros at either end of the row pairs, and zeros in
  /// the key pairs as far as `end`.
  FOVEAL_INLINE void pad(int count, int end) const {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kOverrun; i += 2) {
      const int key = i - kOverrun + (i < kOverrun ? 0 : count);
      put_rows(p_, key, Float<V>{});
      put_rows(ds_, key, Float<V>{});
    }
    for (int word = (count + 1) / 2; 2 * word < end; ++word) key_pairs_.set(word, Float<V>{});
  }

 private:
  /// The products sum over the idle lanes too, and those may hold NaN.
  FOVEAL_INLINE void put_rows(float* pairs, int64_t key, Float<V> rounded) const {
    V::store_apart(pairs + key * kRowPairsStride, pairs + (key + 1) * kRowPairsStride,
                   as_float<V>(as_bits<V>(rounded) & used_));
  }

  float *p_, *ds_;
  PanelTile<V> key_pairs_;
  Bits<V> used_;
};

}  // namespace foveal::cpu
