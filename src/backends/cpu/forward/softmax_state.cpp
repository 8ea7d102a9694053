// Combining states of the online softmax.
#include "backends/cpu/forward/softmax_state.h"

#include <algorithm>
#include <cmath>

namespace foveal::cpu {
namespace {

/// The largest mean that the division by the row sum leaves finite, and the relative error that a mean may have.
struct Range {
  double largest;
  float error;
};

Range range_of(DType dtype) {
  switch (dtype) {
    case DType::float16: return {0x1.ffcp15, 0x1p-9f};
    case DType::bfloat16: return {0x1.fep127, 0x1p-7f};
    default: return {0x1.fffff8p127, 0x1p-14f};
  }
}

}  // namespace

void scale_and_clamp(float* acc, int64_t columns, float factor, DType output) {
  const float most = largest_output(output);
  std::transform(acc, acc + columns, acc, [=](float x) { return std::clamp(x * factor, -most, most); });
}

float largest_output(DType dtype) { return static_cast<float>(range_of(dtype).largest); }

void Combiner::allocate(Arena& arena, int64_t rows) {
  arena.take(max_, rows);
  arena.take(sum_, rows);
  arena.take(acc_, rows * columns_);
}

void Combiner::clear(int64_t row) {
  max_[row] = -INFINITY;
  sum_[row] = 0;
  std::fill_n(acc_ + row * columns_, columns_, 0.0);
}

void Combiner::add(int64_t row, float row_max, float row_sum, const float* acc, float shrink) {
  if (row_sum == 0) return;  // It saw no key.
  // If either max is NaN, so is one of the two factors.
  const double gap = (static_cast<double>(row_max) - max_[row]) * exp_scale_;
  const double rescale_old = gap > 0 ? std::exp(-gap) : 1, rescale_new = gap > 0 ? 1 : std::exp(gap);
  if (gap > 0) max_[row] = row_max;
  sum_[row] = sum_[row] * rescale_old + row_sum * rescale_new;
  double* total = acc_ + row * columns_;
  const double rescale_acc = rescale_new / shrink;
  for (int64_t column = 0; column < columns_; ++column) {
    total[column] = total[column] * rescale_old + acc[column] * rescale_acc;
  }
}

void Combiner::read(int64_t row, const SoftmaxState& target, int64_t index) const {
  target.row_max[index] = max_[row];
  target.row_sum[index] = static_cast<float>(sum_[row]);
  const double* total = acc_ + row * columns_;
  const double shrink = shrink_for(target.row_sum[index]);
  const Range range = range_of(output_);
  const auto most = static_cast<float>(range.largest * shrink * target.row_sum[index]);
  float* acc = target.acc + index * padded_columns(columns_);
  int too_large = 0;
  for (int64_t column = 0; column < columns_; ++column) {
    acc[column] = static_cast<float>(total[column] * shrink);
    too_large |= static_cast<int>(std::abs(acc[column]) > most);
  }
  if (too_large == 0) return;
  // A mean of finite values is finite, though rounding can take it a little past the largest of the output's dtype.
  std::transform(acc, acc + columns_, acc,
                 [&](float x) { return std::abs(x) - most <= most * range.error ? std::clamp(x, -most, most) : x; });
}

}  // namespace foveal::cpu
