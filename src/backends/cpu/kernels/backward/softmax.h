// The backward pass through the softmax, dropout, the score function, the mask and the presets, for one vector of a
// panel's rows.
#pragma once

#include "backends/cpu/kernels/backward/paired_scores.h"
#include "backends/cpu/kernels/prefill/scores.h"

namespace foveal::cpu {

template <class V>
class SoftmaxBackward : VectorScores<V> {
 public:
  SoftmaxBackward(const BackwardStep& step, const VisibleKeys& visible, int row, int count)
      : VectorScores<V>(step, visible, row, count), step_(step), ds_{step.grad_scores + row} {}

  /// Replaces Q K^T by P after dropout, and dP by dS. Both get kOverrun keys of zeros at either end, for the products
  /// to run over. `slopes` is scratch for a vector a key.
  FOVEAL_INLINE void run(float* slopes) const {
    const PresetProgram* const slope = params_.presets.slope;
    if (slope != nullptr)
      PresetInterpreter<V>::across_rows(*slope, step_, row_, first_key_, count_, {slopes, V::kLanes});
    this->transform_and_mask(step_);
    const auto keep = [s = s_, ds = ds_](int64_t key, const Float<V>* p, const Float<V>* gradients) {
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        s.set(key + i, p[i]);
        ds.set(key + i, gradients[i]);
      }
    };
    params_.dropout_threshold != 0 ? find_p_and_ds<true, false>(keep) : find_p_and_ds<false, false>(keep);
    if (has_function_gradients()) backpropagate_score_function();
    if (step_.grad_mask != nullptr) accumulate_grad_mask();
    for (int key = 0; slope != nullptr && key < count_; ++key) {
      ds_.set(key, ds_.get(key) * load<V>(slopes + key * V::kLanes));
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kOverrun; ++i) {
      clear_key(-1 - i);
      clear_key(count_ + i);
    }
  }

  /// The same, but P and dS go to `pairs`: straight from the registers, unless more is to be done with dS.
  FOVEAL_INLINE void run(float* slopes, const PairedScores<V> pairs) const {
    if (params_.presets.slope != nullptr || params_.dropout_threshold != 0 || has_function_gradients() ||
        step_.grad_mask != nullptr) {
      run(slopes);
      for (int key = 0; key < count_; key += 2) {
        const Float<V> p[] = {s_.get(key), s_.get(key + 1)}, ds[] = {ds_.get(key), ds_.get(key + 1)};
        pairs.put(key, p, ds);
      }
      return;
    }
    this->transform_and_mask(step_);
    ds_.set(count_, Float<V>{});  // It may share a word with the last key, and a P of 0 would not stop a NaN.
    find_p_and_ds<false, true>([=](int64_t key, const Float<V>* p, const Float<V>* ds) {
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; i += 2) pairs.put(key + i, p + i, ds + i);
    });
  }

 private:
  using Base = VectorScores<V>;
  using Base::count_, Base::first_key_, Base::kUnroll, Base::panel_, Base::params_, Base::row_, Base::s_,
      Base::visible_;

  FOVEAL_INLINE bool has_function_gradients() const {
    return step_.functions != nullptr && step_.functions->gradients.program != nullptr;
  }

  FOVEAL_INLINE void clear_key(int key) const {
    s_.set(key, Float<V>{});
    ds_.set(key, Float<V>{});
  }

  /// P = exp((S - row max) - log sum), and dS = P (dP - delta). keep(key, P, dS) takes kUnroll keys of each. With
  /// kForBfloat16 they are only as accurate as rounding them to that needs.
  template <bool kDropout, bool kForBfloat16, class Keep>
  FOVEAL_INLINE void find_p_and_ds(const Keep& keep) const {
    const RowStats& stats = *step_.stats;
    const Float<V> row_max = load<V>(stats.row_max + row_), delta = load<V>(stats.delta + row_);
    const Float<V> shift = load<V>(stats.log_sum + row_) * -kLog2E, zero{};
    const float exp_scale = params_.exp_scale, keep_scale = params_.keep_scale;
    auto dropout = DropoutMask<V>::across_rows(step_, row_, first_key_);
    const PanelTile<V> s = s_, ds = ds_;
    for (int64_t key = 0, count = count_; key < count; key += kUnroll) {
      Float<V> p[kUnroll], gradients[kUnroll];
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        // The score is rounded before the subtraction, as the row max was, so the highest gives exactly 0.
        p[i] = V::fma(s.get(key + i) * exp_scale - row_max, V::splat(kLog2E), shift);
        // Another instruction set or back end may have run the forward pass, and rounded differently.
        p[i] = V::min(zero, p[i]);
      }
      if constexpr (kForBfloat16) {
        exp2_above_floor<V, kBfloat16Exp2AboveFloor>(p);
      } else {
        exp2<V>(p);
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        const Int<V> kept = kDropout ? dropout.next(Base::gap_after(step_, static_cast<int>(key) + i)) : Int<V>{};
        Float<V> dp = ds.get(key + i);
        if constexpr (kDropout) dp = kept ? dp * keep_scale : zero;
        gradients[i] = p[i] * (dp - delta);
        if constexpr (kDropout) p[i] = kept ? p[i] : zero;
      }
      keep(key, p, gradients);
    }
  }

  FOVEAL_INLINE void backpropagate_score_function() const {
    ScoreFunctions& functions = *step_.functions;
    functions.kernels->backpropagate(
        panel_.listed ? functions.listed_gradients : functions.gradients,
        function_tile<V>(step_, row_, first_key_, first_key_ + count_, functions.old_scores, V::kLanes),
        {.grad_scores = ds_.data, .stride = kPanelRows<V>, .rows = panel_.rows - row_, .captured = functions.captured});
  }

  /// The mask's accumulator is [row][key], so dS is transposed.
  FOVEAL_INLINE void accumulate_grad_mask() const {
    const int rows = min<V>(V::kLanes, panel_.rows - row_);
    if (const int32_t* const keys = step_.listed.keys) {
      for (int i = 0; i < rows; ++i) {
        float* acc = step_.grad_mask + step_.grad_mask_offsets[row_ + i];
        for (int key = 0; key < count_; ++key) acc[keys[key] - keys[0]] += ds_.at(key)[i];
      }
      return;
    }
    for (int key = 0; key < count_; key += V::kLanes) {
      Float<V> tile[V::kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) tile[i] = key + i < count_ ? ds_.get(key + i) : Float<V>{};
      V::transpose(tile);
      for (int i = 0; i < rows; ++i) {
        float* acc = step_.grad_mask + step_.grad_mask_offsets[row_ + i] + visible_.begin + key;
        store<V>(acc, load<V>(acc) + tile[i]);
      }
    }
  }

  const BackwardStep& step_;
  PanelTile<V> ds_;  // dP, and then dS
};

}  // namespace foveal::cpu
