#include "backends/cuda/common/scores.h"

#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/kernels/params.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

/// What a score's last step multiplies it by, or 0 if that step is another.
float multiplier(const AttentionProblem& problem) {
  return problem.presets ? problem.presets.factor().value_or(0) : problem.scale;
}

bool needs_true_scores(const AttentionProblem& problem) {
  // The softmax can only apply a factor that keeps the scores' order and neither overflows nor underflows.
  const bool moderate = multiplier(problem) > 1e-30F && multiplier(problem) < 1e30F;
  return !moderate || has_score_function(problem);
}

void add_preset_defines(const variant::Presets& presets, runtime::Defines& defines) {
  const int traits = abi::kHasPresets | (presets.has_slope() ? abi::kPresetsHaveSlope : 0) |
                     (presets.is_positional() ? abi::kPresetsArePositional : 0);
  defines.add("PRESETS", traits).add("PRESET_FUNCTION", presets.function->source);
}

bool has_same_rows(const AttentionProblem& problem) {
  const Strided& mask = problem.mask;
  return mask && mask.row_stride == 0 && mask.head_stride == 0 && mask.column_stride != 0 && !problem.chosen;
}

int mask_layout(const AttentionProblem& problem) {
  const Strided& mask = problem.mask;
  if (mask && mask.column_stride == 0 && problem.seq_k > 0 && !problem.chosen) return abi::kMaskByRow;
  if (!mask || mask.column_stride != 1) return abi::kMaskStrided;
  const bool paired = rows_are_aligned(mask, problem.seq_k, 2 * size_of(mask.dtype)) && problem.seq_k % 2 == 0 &&
                      !problem.key_start && !problem.chosen;
  return paired ? abi::kMaskPaired : abi::kMaskContiguous;
}

}  // namespace

runtime::Defines score_defines(const AttentionProblem& problem) {
  runtime::Defines defines;
  defines.add("ELEMENT", static_cast<int>(problem.dtype))
      .add("OUTPUT", static_cast<int>(problem.out.dtype))
      .add("WINDOW", problem.window_left < kUnbounded)
      .add("MASK", problem.mask ? static_cast<int>(problem.mask.dtype) : constants::kAbsent)
      .add("MASK_LAYOUT", mask_layout(problem) + (has_same_rows(problem) ? abi::kMaskSameRows : 0))
      .add("DROPOUT", static_cast<bool>(problem.dropout))
      .add("TRUE_SCORES", needs_true_scores(problem));
  if (problem.presets) add_preset_defines(problem.presets, defines);
  if (problem.variant != nullptr) add_function_defines(*problem.variant, defines);
  if (problem.score_tables) defines.add("SCORE_TABLES", abi::kReadsTables);
  return defines;
}

bool scores_are_products(const AttentionProblem& problem) { return !problem.presets && !needs_true_scores(problem); }

float score_unit(const AttentionProblem& problem) { return needs_true_scores(problem) ? 1 : multiplier(problem); }

int mask_registers(const AttentionProblem& problem, int scores) {
  if (!problem.mask) return 0;
  if (mask_layout(problem) == abi::kMaskByRow) return 2;
  constexpr int kAddresses = 8;
  const bool shared = mask_layout(problem) == abi::kMaskPaired && problem.mask.dtype != DType::float32;
  return (kAddresses + (shared ? scores / 2 : scores)) / (has_same_rows(problem) ? 2 : 1);
}

}  // namespace foveal::cuda
