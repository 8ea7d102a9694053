// Attention on the CPU: chooses the instruction set, makes the plan, and runs its work tiles on the threads.
#include "backends/cpu/backend.h"

#include <algorithm>
#include <memory>

#include "backends/cpu/backward/worker.h"
#include "backends/cpu/common/score_params.h"
#include "backends/cpu/forward/worker.h"
#include "backends/cpu/isa/amx_config.h"
#include "backends/cpu/threads/float_mode.h"
#include "backends/cpu/threads/parallel.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/text.h"

namespace foveal::cpu {
namespace {

/// Records a plan as in "cpu avx2 float32 576x128 decode prefill split", and logs why other families were passed over.
/// The text is built without streams, which would take longer than a small call does.
template <class Plan>
void note_plan(const Isa& isa, const Plan& plan, std::string_view suffix) {
  std::string text;
  text.reserve(96);
  text.append("cpu ").append(isa.name).append(" ").append(name_of(plan.problem.dtype)).append(" ");
  text.append(std::to_string(plan.tiles.queries)).append("x").append(std::to_string(plan.tiles.keys));
  for (const Family* family : families()) {
    const auto sequence = std::find_if(plan.sequences.begin(), plan.sequences.end(), [&](const SequencePlan& each) {
      return each.family == family && each.rows > 0;
    });
    if (sequence == plan.sequences.end()) continue;
    text.append(" ").append(family->name);
    if (family != families().front() && logging()) log_passed_over(plan.problem, isa, sequence->workload());
  }
  if (plan.problem.chosen) text.append(" chosen");
  if (plan.split()) text.append(" split");
  note_kernel(text.append(suffix));
}

template <class Plan>
bool needs_amx(const Plan& plan) {
  return std::any_of(plan.sequences.begin(), plan.sequences.end(),
                     [](const SequencePlan& each) { return each.family_plan.needs_amx; });
}

template <class Plan>
std::unique_ptr<const Programs> programs_of(const Plan& plan, const Isa& isa) {
  if (plan.problem.variant == nullptr) return nullptr;
  const bool listed = std::ranges::any_of(plan.sequences, &SequencePlan::listed);
  return std::make_unique<const Programs>(plan.problem, *isa.kernels, listed);
}

}  // namespace

void attention(const AttentionProblem& problem) {
  const FloatMode mode;
  const Isa& isa = isa_for_attention(problem.dtype, problem.precision);
  const BlockLists lists(problem, isa, num_threads());
  const ForwardPlan plan = plan_forward(problem, isa, num_threads(), forced_tiles(), lists);
  note_plan(isa, plan, !problem.paging ? "" : plan.prefixes.empty() ? " paged" : " shared paged");

  const bool amx = needs_amx(plan);
  const ScoreParams params = score_params(problem);
  const auto programs = programs_of(plan, isa);
  const Epilogue epilogue(plan, *isa.kernels, params.exp_scale);
  RoundedBlocks rounded(plan);
  epilogue.prefault_output();
  in_parallel({plan.work_tiles, plan.threads, plan.grain}, [&](TaskQueue& queue) {
    const AmxConfig config(amx);
    ForwardWorker(plan, *isa.kernels, params, programs.get(), epilogue, rounded, queue).drain();
  });
  epilogue.combine_splits();
}

void attention_backward(const BackwardProblem& problem) {
  const FloatMode mode;
  const Isa& isa = isa_for_attention(problem.dtype, problem.precision);
  const BlockLists lists(problem, isa, num_threads());
  const BackwardPlan plan = plan_backward(problem, isa, num_threads(), forced_tiles(), lists);
  note_plan(isa, plan, " backward");

  const bool amx = needs_amx(plan);
  const ScoreParams params = score_params(problem);
  const auto programs = programs_of(plan, isa);
  const BackwardEpilogue epilogue(plan, *isa.kernels);
  const RowGradients row_gradients(problem);
  epilogue.prefault_gradients();
  in_parallel({std::ssize(plan.work_tiles), plan.threads, plan.grain}, [&](TaskQueue& queue) {
    const AmxConfig config(amx);
    BackwardWorker(plan, *isa.kernels, params, programs.get(), epilogue, row_gradients, queue).drain();
  });
  row_gradients.finish();
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : available_isas()) names.emplace_back(isa.name);
  return names;
}

}  // namespace foveal::cpu
