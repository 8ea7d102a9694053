// The state of an online softmax over some of the keys, and how such states combine.
#pragma once

#include <bit>
#include <cstdint>

#include "backends/cpu/common/addressing.h"
#include "backends/cpu/threads/scratch.h"

namespace foveal::cpu {

/// For each row: the largest score, the sum of P = exp(score - row max), and P V as a padded row.
struct SoftmaxState {
  float *row_max, *row_sum, *acc;
  bool shrunk = false;  ///< Whether each row of `acc` has been multiplied by shrink_for(its row sum)
};

/// A power of two that brings `sum` under 1/2. With P shrunk by it, P V cannot overflow, and rounds as it would have.
inline float shrink_for(float sum) {
  constexpr uint32_t kMantissaBits = 23, kBias = 127;
  const uint32_t exponent = (std::bit_cast<uint32_t>(sum) >> kMantissaBits) - kBias;
  return sum >= 1 ? std::bit_cast<float>((kBias - exponent - 2) << kMantissaBits) : 1;
}

/// Multiplies a row of P V by `factor`, and brings what exceeds the largest value of the output's dtype back to that.
void scale_and_clamp(float* acc, int64_t columns, float factor, DType output);

/// The largest output that the division by the row sum leaves finite.
float largest_output(DType dtype);

/// Combines the states of chunks, of splits or of merge_attention's parts. It adds in double precision, so that the
/// error does not grow with their number.
class Combiner {
 public:
  /// A row max times `exp_scale` is a true score.
  Combiner(int64_t columns, double exp_scale, DType output)
      : columns_(columns), exp_scale_(exp_scale), output_(output) {}

  void allocate(Arena& arena, int64_t rows);
  void clear(int64_t row);
  /// `acc` has been multiplied by `shrink`.
  void add(int64_t row, float row_max, float row_sum, const float* acc, float shrink);
  /// Rounds a row into row `index` of `target`, which is shrunk.
  void read(int64_t row, const SoftmaxState& target, int64_t index) const;

 private:
  int64_t columns_;
  double exp_scale_;
  DType output_;
  float* max_ = nullptr;
  double *sum_ = nullptr, *acc_ = nullptr;
};

}  // namespace foveal::cpu
