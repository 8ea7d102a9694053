// The online softmax of the decode kernel: a row at a time, with a key in each lane.
#pragma once

#include "backends/cpu/kernels/score_steps.h"

namespace foveal::cpu {

/// For the panel of one head, whose scores are padded rows.
template <class V>
class DecodeSoftmax {
 public:
  DecodeSoftmax(const Step& step, const VisibleKeys& visible)
      : step_(step), panel_(*step.panel), visible_(visible), stride_(score_stride<V>(visible.count)) {}

  /// Replaces Q K^T by P, and updates the row max and row sum. Gives the factor by which each row of the accumulator
  /// must be rescaled.
  void run(float* rescales) const {
    for (int row = 0; row < panel_.rows; ++row) rescales[row] = update(row);
    if (step_.params->dropout_threshold == 0 && step_.params->shrink == 1) return;
    for (int row = 0; row < panel_.rows; ++row) drop_and_shrink(row);
  }

 private:
  /// Replaces dot products by scores, and gives the highest of each lane.
  FOVEAL_INLINE Float<V> transform_and_mask(int row) const {
    const bool transform = step_.params->transform;
    const float score_scale = step_.params->score_scale;
    float* scores = step_.scores + row * stride_;
    const int count = visible_.count, first_key = step_.block->first_key + visible_.begin;
    Float<V> highest = V::splat(-kInfinity);
    int key = 0;
    if (!transform && visible_.bias == nullptr && panel_.first_key[row] <= first_key &&
        panel_.end_key[row] >= first_key + count) {
      for (; key + 2 * V::kLanes <= count; key += 2 * V::kLanes)
        highest = V::max(highest, V::max(load<V>(scores + key), load<V>(scores + key + V::kLanes)));
    }
    const Int<V> first = Int<V>{} + panel_.first_key[row];
    const int32_t* const listed = step_.listed.keys;
    const Int<V> end =
        Int<V>{} + min<V>(panel_.end_key[row], listed != nullptr ? listed[count - 1] + 1 : first_key + count);
    for (; key < count; key += V::kLanes) {
      const Int<V> keys = load<V>(step_.heads->key_indices + key);
      Float<V> score = load<V>(scores + key);
      if (transform) score *= score_scale;
      if (visible_.bias != nullptr)
        score = add_bias<V>(score, load<V>(visible_.bias + row * visible_.bias_stride + key));
      score = mask_outside<V>(score, keys, first, end);
      store<V>(scores + key, score);
      highest = V::max(highest, score);
    }
    return step_.functions != nullptr ? apply_functions(row) : highest;
  }

  float update(int row) const {
    float* scores = step_.scores + row * stride_;
    const int count = visible_.count;
    const Float<V> old_max = V::splat(panel_.row_max[row]);
    const Float<V> new_max = lane_max<V>(V::max(old_max, transform_and_mask(row)));
    panel_.row_max[row] = new_max[0];

    const auto exp = SoftmaxExp<V>::with_max(new_max);
    const float to_log2 = step_.params->exp_scale * kLog2E;
    Float<V> sum{};
    const auto exponentiate = [&]<int kCount>(float* at) __attribute__((always_inline)) {
      Float<V> p[kCount];
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) p[i] = exp.exponent(load<V>(at + i * V::kLanes), to_log2);
      exp2<V>(p);
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) store<V>(at + i * V::kLanes, p[i]), sum += p[i];
    };
    int key = 0;
    for (; key + 3 * V::kLanes < count; key += 4 * V::kLanes) exponentiate.template operator()<4>(scores + key);
    for (; key < count; key += V::kLanes) exponentiate.template operator()<1>(scores + key);
    const float rescale = exp(old_max, to_log2)[0];
    panel_.row_sum[row] = panel_.row_sum[row] * rescale + lane_sum<V>(sum);
    return rescale;
  }

  /// Applies the mask function and then the score function, and gives the highest new score of each lane.
  [[gnu::noinline]] Float<V> apply_functions(int row) const {
    ScoreFunctions& functions = *step_.functions;
    const int32_t first_head = panel_.origin.first_head;
    FunctionTile tile{.origin = {panel_.batch[row], first_head, panel_.query[row], panel_.head[row] - first_head},
                      .vectors = (visible_.count + V::kLanes - 1) / V::kLanes,
                      .first_key = step_.block->first_key + visible_.begin,
                      .keys = step_.heads->key_indices,
                      .key_count = visible_.count,
                      .scores = step_.scores + row * stride_,
                      .stride = V::kLanes};
    if (step_.masked_begin < step_.masked_end) functions.kernels->mask(functions.across_keys.mask, tile);
    if (functions.across_keys.score.program != nullptr) functions.kernels->modify(functions.across_keys.score, tile);
    Float<V> highest = V::splat(-kInfinity);
    for (int key = 0; key < visible_.count; key += V::kLanes) highest = V::max(highest, load<V>(tile.scores + key));
    return highest;
  }

  void drop_and_shrink(int row) const {
    float* p = step_.scores + row * stride_;
    for (int key = 0; key < visible_.count; key += V::kLanes) {
      auto dropout = DropoutMask<V>::across_keys(step_, row, load<V>(step_.heads->key_indices + key));
      store<V>(p + key, dropout.next() ? load<V>(p + key) * step_.params->shrink : Float<V>{});
    }
  }

  const Step& step_;
  Panel& panel_;
  VisibleKeys visible_;
  int64_t stride_;  // Of the scores' rows
};

}  // namespace foveal::cpu
