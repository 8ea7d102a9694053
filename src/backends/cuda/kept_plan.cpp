#include "backends/cuda/kept_plan.h"

#include "backends/cuda/families.h"
#include "base/log.h"

namespace foveal::cuda {
namespace {

bool is_overridden() { return !setting("FOVEAL_CUDA_FAMILY").empty() || !setting("FOVEAL_TILES").empty(); }

}  // namespace

std::optional<KeptPlan> KeptPlan::of(const AttentionProblem& problem) {
  if (problem.precision != Precision::full || is_overridden()) return std::nullopt;
  KeptPlan kept;
  kept.plan_ = plan_attention(problem, Gpu::at(problem.device.index).device().limits(), {.quiet = true});
  kept.description_ = describe(problem, kept.plan_);
  return kept;
}

bool KeptPlan::launch(const AttentionProblem& problem, const Context& context) const {
  if (is_overridden() || logging()) return false;
  Call call(problem.device.index, context);
  note_kernel(description_);
  plan_.family->forward.launch(call, problem, plan_);
  return true;
}

}  // namespace foveal::cuda
