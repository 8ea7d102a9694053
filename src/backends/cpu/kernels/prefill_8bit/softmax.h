// The online softmax of the 8-bit prefill kernel, which rounds P to unsigned bytes.
//
// Each row has a scale for each block, so weights far below the row max keep their precision. Within a block, what
// rounding takes from one key goes to a later one, so many small weights beside a large one keep their sum.
#pragma once

#include "backends/cpu/kernels/prefill/scores.h"
#include "backends/cpu/kernels/prefill_8bit/quantize.h"

namespace foveal::cpu {

/// acc = acc * rescale + (the product of the codes of P and V) * scale
template <class V>
struct AccUpdate {
  Float<V> rescale, scale;
};

template <class V>
class ByteSoftmax : VectorScores<V> {
 public:
  using VectorScores<V>::VectorScores;

  /// Replaces Q K^T by the codes of P times the values' sizes, and updates the row max and row sum. The words line up
  /// with those of V, so they start `lead` keys early. There must be room for that before the scores.
  FOVEAL_INLINE AccUpdate<V> run(const Step& step, const float* value_sizes, bool finite, int lead) const {
    this->transform_and_mask(step);
    const float to_log2 = params_.exp_scale * kLog2E;
    const Float<V> poison = finite ? Float<V>{} : nan_where_seen(value_sizes);
    const Float<V> block_max = this->row_max(V::splat(-kInfinity));
    const auto exp = SoftmaxExp<V>::with_max(block_max);
    const Weights weights = finite ? weigh<true>(exp, to_log2, value_sizes) : weigh<false>(exp, to_log2, value_sizes);
    round_weights(kLargestWeight / V::max(V::splat(0x1p-119f), weights.largest), lead);

    const Float<V> old_max = load<V>(panel_.row_max + row_), new_max = V::max(old_max, block_max);
    const auto to_new = SoftmaxExp<V>::with_max(new_max);
    const Float<V> rescale = to_new(old_max, to_log2), share = to_new(block_max, to_log2);
    store<V>(panel_.row_max + row_, new_max);
    store<V>(panel_.row_sum + row_, V::fma(load<V>(panel_.row_sum + row_), rescale, weights.sum * share));
    return {rescale, weights.largest * (params_.shrink / (kLargestWeight * kLargestCode)) * share + poison};
  }

 private:
  using Base = VectorScores<V>;
  using Base::count_, Base::kUnroll, Base::panel_, Base::params_, Base::row_, Base::s_;

  /// A code may be one more than this, by what earlier keys pass on.
  static constexpr float kLargestWeight = 253;

  struct Weights {
    Float<V> sum, largest;  ///< The sum of P, and the largest product of P and a value's size
  };

  /// NaN in the rows that see a value that is not finite, and else zero.
  [[gnu::noinline]] Float<V> nan_where_seen(const float* value_sizes) const {
    Float<V> poison{};
    for (int key = 0; key < count_; ++key)
      poison += s_.get(key) == -kInfinity ? Float<V>{} : V::splat(value_sizes[key] * 0);
    return poison;
  }

  template <bool kFinite>
  FOVEAL_INLINE Weights weigh(SoftmaxExp<V> exp, float to_log2, const float* value_sizes) const {
    const PanelTile<V> s = s_;
    Weights weights{};
    for (int key = 0, count = count_; key < count; key += kUnroll) {
      Float<V> p[kUnroll];
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; ++i) p[i] = exp.exponent(s.get(key + i), to_log2);
      exp2<V, kRoughExp2>(p);
      // In pairs, so that the sum is the same wherever the step begins.
      weights.sum = weights.sum + (p[0] + p[1]) + (p[2] + p[3]);
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        const float size = value_sizes[key + i];
        s.set(key + i, p[i] *= kFinite || size < kInfinity ? size : 0);
      }
      weights.largest = V::max(weights.largest, V::max(V::max(p[0], p[1]), V::max(p[2], p[3])));
    }
    return weights;
  }

  /// Each byte of a word has a running sum, which is rounded. A code is the step that its rounded sum takes.
  FOVEAL_INLINE void round_weights(Float<V> to_codes, int lead) const {
    const PanelTile<V> s = s_.from(-lead);
    const int count = count_ + lead;
    for (int key = 0; key < lead; ++key) s.set(key, Float<V>{});
    for (int key = count; key % kBytesPerWord != 0; ++key) s.set(key, Float<V>{});
    // They start evenly apart, so that equal weights do not round them all the same way.
    Float<V> sums[kBytesPerWord];
    FOVEAL_UNROLL
    for (int i = 0; i < kBytesPerWord; ++i) {
      sums[i] = V::splat(static_cast<float>((this->first_key_ - lead + i) % kBytesPerWord) * 0.25f - 0.375f);
    }
    Bits<V> last{};
    for (int key = 0, word = 0; key < count; key += kBytesPerWord, ++word) {
      Float<V> rounded[kBytesPerWord];
      FOVEAL_UNROLL
      for (int i = 0; i < kBytesPerWord; ++i) {
        sums[i] = V::fma(s.get(key + i), to_codes, sums[i]);
        rounded[i] = sums[i] + kToInteger;
      }
      const Bits<V> joined = join_bytes<V>(rounded);
      s.set(word, as_float<V>(joined - last));
      last = joined;
    }
  }
};

}  // namespace foveal::cpu
