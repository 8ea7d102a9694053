// From Q K^T to masked scores, with a query row in each lane. The forward and backward passes share this.
#pragma once

#include "backends/cpu/kernels/prefill/panel_tile.h"
#include "backends/cpu/kernels/score_steps.h"

namespace foveal::cpu {

/// How many of the visible keys a vector of rows needs. On the causal diagonal a panel's earlier vectors need fewer.
template <class V>
FOVEAL_INLINE int keys_of_vector(const Step& step, const VisibleKeys& visible, int vector) {
  const int end = step.panel->end_key[min<V>((vector + 1) * V::kLanes, step.panel->rows) - 1];
  return min<V>(max<V>(end - step.block->first_key - visible.begin, 0), visible.count);
}

/// The operands of a step's Q K^T.
template <class V>
FOVEAL_INLINE QkProduct qk_product(const Step& step, const VisibleKeys& visible) {
  const Panel& panel = *step.panel;
  QkProduct product{.queries = panel.queries,
                    .rows = panel.rows,
                    .keys = &step.block->keys,
                    .packed_keys = step.block->packed_keys,
                    .begin = visible.begin,
                    .prefetch = step.prefetch,
                    .scores = step.scores};
  for (int v = 0; v < kPanelVectors; ++v)
    product.counts[v] = min<V>((keys_of_vector<V>(step, visible, v) + kOverrun - 1) & -kOverrun, visible.count);
  return product;
}

/// The scores of the vector that starts at `row` of a step's panel, for the keys from `begin` to `end` of the sequence.
/// The first of them is at `scores`.
template <class V>
FOVEAL_INLINE FunctionTile function_tile(const Step& step, int row, int begin, int end, float* scores, int64_t stride) {
  FunctionTile tile{
      .origin = step.panel->origin, .vectors = end - begin, .first_key = begin, .scores = scores, .stride = stride};
  tile.origin.member += row;
  tile.keys = step.listed.keys;
  tile.lanes = {step.panel->batch + row, step.panel->head + row, step.panel->query + row};
  return tile;
}

/// Applies the mask function and then the score function, to a vector of rows and `count` keys.
template <class V>
[[gnu::noinline]] void apply_functions(const Step& step, int row, int first_key, int count) {
  ScoreFunctions& functions = *step.functions;
  const PanelTile<V> s{step.scores + row};
  const auto tile = [&](int begin, int end) {
    return function_tile<V>(step, row, begin, end, s.at(begin - first_key), kPanelRows<V>);
  };
  const int begin = max<V>(step.masked_begin, first_key), end = min<V>(step.masked_end, first_key + count);
  if (begin < end)
    functions.kernels->mask(step.listed.keys != nullptr ? functions.listed_mask : functions.across_rows.mask,
                            tile(begin, end));
  if (functions.across_rows.score.program == nullptr) return;
  for (int key = 0; functions.old_scores != nullptr && key < count; ++key) {
    store<V>(functions.old_scores + key * V::kLanes, s.get(key));
  }
  functions.kernels->modify(step.panel->listed ? functions.listed_score : functions.across_rows.score,
                            tile(first_key, first_key + count));
}

/// The scores of one vector of a panel's rows: a vector for each key.
template <class V>
class VectorScores {
 public:
  /// For the vector that starts at `row` of the panel, and the first `count` of the visible keys.
  VectorScores(const Step& step, const VisibleKeys& visible, int row, int count)
      : params_(*step.params),
        panel_(*step.panel),
        visible_(visible),
        s_{step.scores + row},
        row_(row),
        count_(count),
        first_key_(step.block->first_key + visible.begin) {}

 protected:
  /// The softmax takes this many keys at a time.
  static constexpr int kUnroll = 4;

  /// Replaces dot products by scores, and pads them with -inf to a multiple of kUnroll keys.
  FOVEAL_INLINE void transform_and_mask(const Step& step) const {
    if (panel_.key_factor != 1) scale(panel_.key_factor);
    if (params_.presets.score != nullptr)
      PresetInterpreter<V>::across_rows(*params_.presets.score, step, row_, first_key_, count_,
                                        {s_.data, kPanelRows<V>});
    if (params_.transform) scale(params_.score_scale);
    if (visible_.bias != nullptr) add_mask();
    if constexpr (HasDot<V>) {
      if (visible_.in_place) add_mask_in_pairs(step.mask, visible_.begin - step.begin);
    }
    if (step.listed.keys != nullptr) {
      if (step.listed.seen_by != nullptr) mask_by_bits(step.listed.seen_by);
    } else {
      // Only keys before the last row's first, or from the first row's end on, need masking. A full block has none.
      const int last_row = min<V>(row_ + V::kLanes, panel_.rows) - 1;
      mask_by_position(0, min<V>(panel_.first_key[last_row] - first_key_, count_));
      mask_by_position(max<V>(panel_.end_key[row_] - first_key_, 0), count_);
    }
    if (step.functions != nullptr) apply_functions<V>(step, row_, first_key_, count_);
    for (int key = count_; key % kUnroll != 0; ++key) s_.set(key, V::splat(-kInfinity));
  }

  FOVEAL_INLINE Float<V> row_max(Float<V> max) const {
    for (int key = 0; key < count_; key += kUnroll) {
      const Float<V> first_two = V::max(s_.get(key), s_.get(key + 1));
      max = V::max(max, V::max(first_two, V::max(s_.get(key + 2), s_.get(key + 3))));
    }
    return max;
  }

  /// How far the key after this one lies from it.
  FOVEAL_INLINE static uint32_t gap_after(const Step& step, int key) {
    const int32_t* keys = step.listed.keys;
    return keys != nullptr ? keys[key + 1] - keys[key] : 1;
  }

  const ScoreParams& params_;
  Panel& panel_;
  const VisibleKeys& visible_;
  PanelTile<V> s_;
  int row_, count_, first_key_;

 private:
  FOVEAL_INLINE void scale(float factor) const {
    for (int key = 0; key < count_; ++key) s_.set(key, s_.get(key) * factor);
  }

  FOVEAL_INLINE void add_mask() const {
    const int64_t stride = visible_.bias_stride;
    const float* rows = visible_.bias + row_ * stride;
    if (stride == 0) {
      for (int key = 0; key < count_; ++key) s_.set(key, add_bias<V>(s_.get(key), V::splat(rows[key])));
      return;
    }
    for (int key = 0; key < count_; key += V::kLanes) {
      Float<V> bias[V::kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) bias[i] = load<V>(rows + i * stride + key);
      V::transpose(bias);
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) s_.set(key + i, add_bias<V>(s_.get(key + i), bias[i]));
    }
  }

  /// For a mask of bfloat16, from `first` of its columns on.
  [[gnu::noinline]] void add_mask_in_pairs(const Rows& mask, int first) const {
    const PanelTile<V> s = s_;
    const BFloat* rows[V::kLanes];
    for (int i = 0; i < V::kLanes; ++i)
      rows[i] = static_cast<const BFloat*>(mask.base) + mask.offsets[min<V>(row_ + i, mask.count - 1)] + first;
    for (int key = 0, count = count_; key < count; key += 2 * V::kLanes) {
      Float<V> pairs[V::kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) pairs[i] = V::load_pairs(rows[i] + key, count - key);
      V::transpose(pairs);
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i) {
        const int even = key + 2 * i;
        if (even >= count) break;
        s.set(even, add_bias<V>(s.get(even), low_of_pairs<V>(pairs[i])));
        s.set(even + 1, add_bias<V>(s.get(even + 1), high_of_pairs<V>(pairs[i])));
      }
    }
  }

  FOVEAL_INLINE void mask_by_bits(const int32_t* seen_by) const {
    const Int<V> own = load<V>(panel_.row_bit + row_);
    const PanelTile<V> s = s_;
    for (int key = 0, count = count_; key < count; ++key) {
      s.set(key, (own & seen_by[key]) != 0 ? s.get(key) : V::splat(-kInfinity));
    }
  }

  FOVEAL_INLINE void mask_by_position(int begin, int end) const {
    if (begin >= end) return;
    const Int<V> first_key = load<V>(panel_.first_key + row_), end_key = load<V>(panel_.end_key + row_);
    Int<V> keys = Int<V>{} + (first_key_ + begin);
    for (int key = begin; key < end; ++key, keys += 1) {
      s_.set(key, mask_outside<V>(s_.get(key), keys, first_key, end_key));
    }
  }
};

}  // namespace foveal::cpu
