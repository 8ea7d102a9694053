// The online softmax of the 8-bit prefill kernel, which rounds P to unsigned bytes.
//
// Each row has a scale for each block, so weights far below the row max keep their precision. Within a block, what
// rounding takes from one key goes to a later one, so many small weights beside a large one keep their sum.
//
// That scale does not need the true row max. So the row max stays as it is until a block's weights grow too large,
// which spares most blocks the search for their max and the rescaling of the accumulator.
#pragma once

#include "backends/cpu/kernels/prefill/scores.h"
#include "backends/cpu/kernels/prefill_8bit/quantize.h"

namespace foveal::cpu {

/// The products leave their sums in the place of floats.
template <class V>
FOVEAL_INLINE Int<V> as_int(Float<V> sum) {
  return __builtin_bit_cast(Int<V>, sum);
}

/// The operands of P V for one panel.
template <class V>
struct PvProduct {
  const KvBlock* block;
  int begin;  ///< The key of P's first byte
  PanelTile<V> p;
  int depths[kPanelVectors];  ///< The words of P for each vector of rows. They never decrease.
  PrefetchStack* prefetch;
  PanelTile<V> acc;
  Float<V> scales[kPanelVectors];  ///< For each vector of rows, what one unit of the products of codes is worth
};

template <class V>
class ByteSoftmax : VectorScores<V> {
 public:
  using VectorScores<V>::VectorScores;

  /// Replaces Q K^T, which lacks the queries' terms, by the codes of P times the values' sizes, and updates the row
  /// max, the row sum and the accumulator. The words line up with those of V, so they start `lead` keys early. There
  /// must be room for that before the scores. Returns the scale for PvProduct.
  FOVEAL_INLINE Float<V> run(const Step& step, const float* value_sizes, bool finite, int lead) const {
    const RowTerms terms = prepare_scores(step);
    const Float<V> poison = finite ? Float<V>{} : nan_where_seen(value_sizes);
    const Float<V> row_max = load<V>(panel_.row_max + row_);
    // A slope of zero or infinity would make NaN of a hidden score or of the highest.
    const Float<V> slope = V::min(V::splat(0x1p127f), V::max(V::splat(0x1p-126f), terms.scale * to_log2()));
    Exponent exponent{.slope = slope, .bias = (terms.offset - row_max) * to_log2()};
    Float<V> weights[V::kDepth + kMaxByteKeys], share = V::splat(1);

    // The usual case. Rows that have seen no key have an infinite bias.
    Int<V> fits = magnitude<V>(exponent.bias) < kMaxBias;
    Totals totals{};
    if (V::lane_bits(fits) != 0) {
      totals = finite ? weigh<false, true>(exponent, value_sizes, weights + lead)
                      : weigh<true, false>(exponent, value_sizes, weights + lead);
      fits &= (totals.sum <= kMaxByteWeight) & (totals.largest < kInfinity);
    }
    if (V::lane_bits(~fits) != 0) {
      // The rows that fit stay as they were, so that no row depends on its neighbours.
      const Float<V> top = this->row_max(V::splat(-kInfinity));
      const Float<V> block_max = top == -kInfinity ? top : V::fma(top, terms.scale, terms.offset);
      share = raise_row_max(fits ? row_max : block_max, step.block->values.columns);
      exponent = {.shift = fits ? Float<V>{} : SoftmaxExp<V>::with_max(top).shift,
                  .slope = top == -kInfinity ? V::splat(1) : slope,
                  .bias = fits ? exponent.bias : Float<V>{}};
      totals = finite ? weigh<true, true>(exponent, value_sizes, weights + lead)
                      : weigh<true, false>(exponent, value_sizes, weights + lead);
    }
    store<V>(panel_.row_sum + row_, V::fma(totals.sum, share, load<V>(panel_.row_sum + row_)));
    round_weights(weights, kLargestWeight / V::max(V::splat(0x1p-119f), totals.largest), lead);
    return totals.largest * (params_.shrink / (kLargestWeight * kLargestCode)) * share + poison;
  }

 private:
  using Base = VectorScores<V>;
  using Base::count_, Base::kUnroll, Base::panel_, Base::params_, Base::row_, Base::s_;

  /// A code may be one more than this, by what earlier keys pass on.
  static constexpr float kLargestWeight = 253;
  /// Beyond this an exponent is the difference of two numbers that are too large for it to be accurate.
  static constexpr float kMaxBias = 0x1p12f;

  /// A score is what is stored, times `scale`, plus `offset`.
  struct RowTerms {
    Float<V> scale, offset;
  };

  /// P is 2 to the power of what is stored, less `shift`, times `slope`, plus `bias`.
  struct Exponent {
    Float<V> shift, slope, bias;
  };

  struct Totals {
    Float<V> sum, largest;  ///< The sum of P, and the largest product of P and a value's size
  };

  FOVEAL_INLINE float to_log2() const { return params_.exp_scale * kLog2E; }

  /// Makes the row max at least `score`, and returns the weight of that score.
  FOVEAL_INLINE Float<V> raise_row_max(Float<V> score, int columns) const {
    const Float<V> old_max = load<V>(panel_.row_max + row_), new_max = V::max(old_max, score);
    const auto exp = SoftmaxExp<V>::with_max(new_max);
    const Float<V> rescale = exp(old_max, to_log2());
    store<V>(panel_.row_max + row_, new_max);
    store<V>(panel_.row_sum + row_, load<V>(panel_.row_sum + row_) * rescale);
    const PanelTile<V> acc{panel_.acc + row_};
    for (int column = 0; column < columns; ++column) acc.set(column, acc.get(column) * rescale);
    return exp(score, to_log2());
  }

  /// Masks the scores. The queries' terms go into the exponent, where they cost nothing, unless the call changes its
  /// scores and so needs the true ones.
  FOVEAL_INLINE RowTerms prepare_scores(const Step& step) const {
    using Queries = QuantizedQueries<V>;
    const auto q = ConstPanelTile<V>{panel_.queries + row_}.from(Queries::depth(step.block->keys.columns));
    RowTerms terms{q.get(Queries::kScale), q.get(Queries::kCentreDot)};
    if (params_.transform || params_.presets.score != nullptr ||
        (step.functions != nullptr && step.functions->across_rows.score.program != nullptr)) {
      const PanelTile<V> s = s_;
      for (int key = 0, count = count_; key < count; ++key) s.set(key, V::fma(s.get(key), terms.scale, terms.offset));
      terms = {V::splat(1), Float<V>{}};
    }
    this->transform_and_mask(step);
    return terms;
  }

  /// NaN in the rows that see a value that is not finite, and else zero.
  [[gnu::noinline]] Float<V> nan_where_seen(const float* value_sizes) const {
    Float<V> poison{};
    for (int key = 0; key < count_; ++key)
      poison += s_.get(key) == -kInfinity ? Float<V>{} : V::splat(value_sizes[key] * 0);
    return poison;
  }

  /// Fills in `weights`: P times the values' sizes.
  template <bool kShifts, bool kFinite>
  FOVEAL_INLINE Totals weigh(Exponent exponent, const float* value_sizes, Float<V>* weights) const {
    const PanelTile<V> s = s_;
    Totals totals{};
    for (int key = 0, count = count_; key < count; key += kUnroll) {
      Float<V> p[kUnroll];
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        p[i] = V::fma(kShifts ? s.get(key + i) - exponent.shift : s.get(key + i), exponent.slope, exponent.bias);
      }
      rough_exp2<V>(p);
      // In pairs, so that the sum is the same wherever the step begins.
      totals.sum = totals.sum + (p[0] + p[1]) + (p[2] + p[3]);
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        const float size = value_sizes[key + i];
        weights[key + i] = p[i] *= kFinite || size < kInfinity ? size : 0;
      }
      totals.largest = V::max(totals.largest, V::max(V::max(p[0], p[1]), V::max(p[2], p[3])));
    }
    return totals;
  }

  /// Each byte of a word has a running sum, and a code is the step that the sum's whole part takes. The sums start at
  /// 2^15, where the second byte of a float is the low byte of its whole part.
  FOVEAL_INLINE void round_weights(Float<V>* weights, Float<V> to_codes, int lead) const {
    using Bytes = typename VectorOf<uint8_t, sizeof(Float<V>)>::Type;
    const PanelTile<V> s = s_.from(-lead);
    const int count = count_ + lead;
    for (int key = 0; key < lead; ++key) weights[key] = Float<V>{};
    for (int key = count; key % kBytesPerWord != 0; ++key) weights[key] = Float<V>{};
    // They start evenly apart, so that equal weights do not round them all the same way.
    Float<V> sums[kBytesPerWord];
    FOVEAL_UNROLL
    for (int i = 0; i < kBytesPerWord; ++i) {
      sums[i] = V::splat(0x1p15f + 0.125f + static_cast<float>((this->first_key_ - lead + i) % kBytesPerWord) * 0.25f);
    }
    Bytes last{};
    for (int key = 0, word = 0; key < count; key += kBytesPerWord, ++word) {
      FOVEAL_UNROLL
      for (int i = 0; i < kBytesPerWord; ++i) sums[i] = V::fma(weights[key + i], to_codes, sums[i]);
      const auto joined = __builtin_bit_cast(Bytes, V::second_bytes(sums));
      s.set(word, __builtin_bit_cast(Float<V>, joined - last));
      last = joined;
    }
  }
};

}  // namespace foveal::cpu
