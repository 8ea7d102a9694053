#include "backends/cuda/common/captured_gradients.h"

#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/plan.h"

namespace foveal::cuda {
namespace {

/// The number of elements, if they are few and fill the memory from `data` on. Otherwise 0.
int64_t small_size(const TensorView& view) {
  constexpr int64_t kMost = 8192;
  int64_t size = 1, last = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.strides[axis] < 0) return 0;
    size *= view.shape[axis];
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  return size <= kMost && last == size - 1 ? size : 0;
}

ClearProblem as_row(const foveal::Device& device, void* data, int64_t size) {
  return {device, {.data = data, .column_stride = 1}, 1, 1, 1, size};
}

}  // namespace

CapturedGradients::CapturedGradients(Call& call, const BackwardProblem& problem, abi::PassParams& params) {
  if (!has_captured_gradients(problem)) return;
  abi::GradientCopies* target = params.captured;
  for (const int tensor : problem.variant->differentiated) {
    const TensorView gradient = problem.variant->tensors[tensor].gradient.value_or(TensorView{});
    const int64_t size = has_many_scores(problem) ? small_size(gradient) : 0;
    if (size == 0) {
      *target++ = {static_cast<float*>(gradient.data), 0};
      continue;
    }
    const auto [found, is_new] =
        copies_.try_emplace(tensor, call, as_row(problem.device, gradient.data, size), abi::kGradientCopies);
    const Parts& copies = found->second;
    if (is_new) clear(call, as_row(problem.device, copies.first().data, abi::kGradientCopies * copies.stride()));
    *target++ = {static_cast<float*>(copies.first().data), static_cast<abi::u32>(copies.stride())};
  }
}

void CapturedGradients::sum(const Call& call) const {
  for (const auto& [tensor, copies] : copies_) copies.sum(call);
}

}  // namespace foveal::cuda
