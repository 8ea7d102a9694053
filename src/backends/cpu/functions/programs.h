// The programs that a call's attention kernels run. All threads share them.
#pragma once

#include "backends/cpu/functions/compile.h"
#include "problem/problem.h"

namespace foveal::cpu {

class Programs {
 public:
  /// The problem must have a variant. `listed` says that some of its rows are gathered, share a prefix or choose their
  /// keys.
  Programs(const AttentionProblem& problem, const Kernels& kernels, bool listed)
      : kernels_(kernels.functions),
        variant_(*problem.variant),
        group_(static_cast<int>(problem.heads / problem.kv_heads)),
        mask_across_rows_(variant_, variant_.mask, {kernels.lanes, group_, true}),
        score_across_rows_(variant_, variant_.score, {kernels.lanes, group_, true}),
        mask_across_keys_(variant_, variant_.mask, {kernels.lanes, group_, false}),
        score_across_keys_(variant_, variant_.score, {kernels.lanes, group_, false}),
        gradients_(variant_, variant_.score_gradients, {kernels.lanes, group_, true}, 1),
        listed_score_(variant_, listed ? variant_.score : variant::Function(), {kernels.lanes, group_, true, true}),
        listed_mask_(variant_, problem.chosen ? variant_.mask : variant::Function(),
                     {kernels.lanes, group_, true, true}),
        listed_gradients_(variant_, listed ? variant_.score_gradients : variant::Function(),
                          {kernels.lanes, group_, true, true}, 1) {}

  /// Takes one thread's scratch from the arena, for key blocks of up to this size.
  ScoreFunctions for_thread(Arena& arena, int64_t keys) const {
    ScoreFunctions functions{.kernels = &kernels_,
                             .across_rows = {mask_across_rows_.evaluator(arena), score_across_rows_.evaluator(arena)},
                             .across_keys = {mask_across_keys_.evaluator(arena), score_across_keys_.evaluator(arena)},
                             .listed_score = listed_score_.evaluator(arena),
                             .listed_mask = listed_mask_.evaluator(arena),
                             .gradients = gradients_.evaluator(arena),
                             .listed_gradients = listed_gradients_.evaluator(arena)};
    if (gradients_.uses_score()) arena.take(functions.old_scores, keys * kMaxLanes);
    return functions;
  }

 private:
  const FunctionKernels& kernels_;
  const variant::Variant& variant_;
  int group_;
  CompiledFunction mask_across_rows_, score_across_rows_, mask_across_keys_, score_across_keys_, gradients_;
  CompiledFunction listed_score_, listed_mask_, listed_gradients_;
};

}  // namespace foveal::cpu
