// Quantising queries for the integer decode kernel, whose Q K^T is made of dot products of bytes.
#pragma once

#include "backends/cpu/kernels/integer_rows.h"

namespace foveal::cpu {

/// Turns some columns of a query into whole numbers of at most kLargest.
template <class V, int kLargest>
class QueryQuantizer {
 public:
  QueryQuantizer(const float* q, int columns) {
    Float<V> nan_or_zero{};
    for (int at = 0; at < columns; at += V::kLanes) {
      top_ = V::max(top_, magnitude<V>(load<V>(q + at)));
      nan_or_zero += load<V>(q + at) * 0.0f;
    }
    top_ = lane_max<V>(top_) + lane_sum<V>(nan_or_zero);
  }

  FOVEAL_INLINE Int<V> round(Float<V> x) {
    const Float<V> ratio = x / top_;
    const Int<V> whole = V::nearest(magnitude<V>(ratio) <= 1 ? ratio * float{kLargest} : Float<V>{});
    total_ += real<V>(whole);
    return whole;
  }

  /// What `count` stands for. It is NaN unless all the columns are finite.
  float value_of(float count) const { return top_[0] * (count / kLargest); }

  /// Where a sum starts, to make up for codes that are read `excess` too high. For after the last call of round().
  int32_t start(float excess) const { return static_cast<int32_t>(lane_sum<V>(total_) * -excess); }

 private:
  Float<V> top_{}, total_{};
};

}  // namespace foveal::cpu
