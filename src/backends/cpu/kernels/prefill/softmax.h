// The online softmax of the prefill kernels. Each lane is a row, so the row max and row sum need no shuffles.
#pragma once

#include "backends/cpu/kernels/packing.h"
#include "backends/cpu/kernels/prefill/scores.h"

namespace foveal::cpu {

template <class V>
class PrefillSoftmax : VectorScores<V> {
 public:
  using VectorScores<V>::VectorScores;

  /// Replaces Q K^T by P, as words with pairs along the keys, and updates the row max and row sum. Returns the factor
  /// by which the accumulator must be rescaled.
  FOVEAL_INLINE Float<V> run(const Step& step) const {
    this->transform_and_mask(step);
    return params_.dropout_threshold != 0 || params_.shrink != 1 ? update<true>(step) : update<false>(step);
  }

 private:
  using Base = VectorScores<V>;
  using Base::count_, Base::first_key_, Base::kUnroll, Base::panel_, Base::params_, Base::row_, Base::s_;

  template <bool kDropsOrShrinks>
  FOVEAL_INLINE Float<V> update(const Step& step) const {
    const float to_log2 = params_.exp_scale * kLog2E, shrink = params_.shrink;
    const Float<V> old_max = load<V>(panel_.row_max + row_), new_max = this->row_max(old_max);
    const auto exp = SoftmaxExp<V>::with_max(new_max);
    auto dropout = DropoutMask<V>::across_rows(step, row_, first_key_);
    Float<V> sum{};
    for (int key = 0; key < count_; key += kUnroll) {
      Float<V> p[kUnroll];
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; ++i) p[i] = exp.exponent(s_.get(key + i), to_log2);
      exp2<V>(p);
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; i += 2) {
        sum += p[i] + p[i + 1];
        if constexpr (kDropsOrShrinks) {
          p[i] = dropout.next(Base::gap_after(step, key + i)) ? p[i] * shrink : Float<V>{};
          p[i + 1] = dropout.next(Base::gap_after(step, key + i + 1)) ? p[i + 1] * shrink : Float<V>{};
        }
        if constexpr (HasDot<V>) {
          s_.set((key + i) / 2, V::pair(p[i], p[i + 1]));
        } else {
          s_.set(key + i, p[i]);
          s_.set(key + i + 1, p[i + 1]);
        }
      }
    }
    const Float<V> rescale = exp(old_max, to_log2);
    store<V>(panel_.row_max + row_, new_max);
    store<V>(panel_.row_sum + row_, V::fma(load<V>(panel_.row_sum + row_), rescale, sum));
    return rescale;
  }
};

/// Runs PrefillSoftmax for each vector of a panel's rows.
template <class V>
[[gnu::noinline]] void online_softmax(const Step& step, const VisibleKeys& visible, const QkProduct& qk,
                                      Float<V>* rescales) {
  for (int v = 0; v * V::kLanes < qk.rows; ++v) {
    rescales[v] = PrefillSoftmax<V>(step, visible, v * V::kLanes, qk.counts[v]).run(step);
  }
}

}  // namespace foveal::cpu
