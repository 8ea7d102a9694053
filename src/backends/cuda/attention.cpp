#include <stdexcept>

#include "backends/cuda/backend.h"
#include "backends/cuda/common/rotation.h"
#include "backends/cuda/common/round_to_half.h"
#include "backends/cuda/common/score_tables.h"
#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/families.h"
#include "backends/cuda/gather.h"
#include "backends/cuda/precompile.h"
#include "backends/cuda/sharing.h"
#include "base/log.h"

namespace foveal::cuda {
namespace {

void attend(Call& call, const AttentionProblem& problem);

/// Launches `plan`, or a faster form of it. Returns what the log calls that.
std::string launch_pass(Call& call, const AttentionProblem& pass, const Plan& plan, const Overrides& overrides) {
  if (std::optional<GatherPlan> gather = plan_gather(pass, plan, call.limits(), overrides)) {
    launch_gathered(call, pass, plan, *gather);
    return describe(gather->gathered, gather->attention) + ", gathered";
  }
  if (const std::optional<SharingPlan> sharing = plan_sharing(pass, plan, call.limits(), overrides)) {
    launch_sharing(call, pass, *sharing);
    return describe(pass, plan) + describe(*sharing);
  }
  plan.family->forward.launch(call, pass, plan);
  return describe(pass, plan);
}

/// Likewise. Sequences that the device finds unfit for 8 bits get the `usual` plan.
std::string launch_8bit(Call& call, AttentionProblem pass, EightBitPlan& plan, const Plan& usual,
                        const Overrides& overrides) {
  if (!plan.device_decides) {
    plan.family->eight_bit.launch(call, pass, plan);
    return describe(pass, plan) + " 8bit";
  }
  place_sequences(call, pass, plan);
  const abi::Placement& placement = plan.placement;
  // One of the two usually has nothing to do, and beside the other its launches cost little.
  pass.selection = {placement.marks, true, &placement.totals->tile_limits[1]};
  call.enter_branch();
  plan.family->eight_bit.launch(call, pass, plan);
  call.leave_branch();
  pass.selection = {placement.marks, false, &placement.totals->tile_limits[0]};
  launch_pass(call, pass, usual, overrides);
  return describe(pass, plan) + " 8bit where faster";
}

/// `whole` is the caller's problem.
void run_pass(Call& call, const AttentionProblem& whole, const AttentionProblem& pass, bool rotates = false) {
  const Overrides overrides = {setting("FOVEAL_CUDA_FAMILY"), forced_tiles(), /*quiet=*/call.is_rehearsal()};
  Plan plan = plan_attention(pass, call.limits(), overrides);
  if (rotates) rotate_in_kernel(pass, plan);
  if (is_new_configuration(call, pass, plan)) precompile(call, whole, attend);
  std::optional<EightBitPlan> eight_bit;
  if (pass.precision == Precision::eight_bit) eight_bit = plan_8bit(pass, plan, call.limits(), overrides);
  const std::string kernel =
      eight_bit ? launch_8bit(call, pass, *eight_bit, plan, overrides) : launch_pass(call, pass, plan, overrides);
  if (!call.is_rehearsal()) note_kernel(kernel);
}

void run_passes(Call& call, const AttentionProblem& whole, const AttentionProblem& problem, bool rotates = false) {
  // With chosen keys, a prompt's tiles are much like a decode's, so one pass takes them all.
  if (problem.chosen && (problem.deterministic || problem.seq_q > kFewQueries)) return run_pass(call, whole, problem);
  // Decodes are bound by memory and a prefill by arithmetic, so the two passes of a mixed batch run at the same time.
  // So do those of mostly short sequences, where the second often has nothing to do.
  const auto run = [&](const AttentionProblem& pass) {
    if (runs_beside_prefill(pass, call.limits()) || (pass.packed() && has_many_short_rows(pass, call.limits())))
      call.enter_branch();
    run_pass(call, whole, pass, rotates);
    call.leave_branch();
  };
  repays_short_pass(problem, call.limits()) ? for_short_and_long(problem, kFewQueries, run)
                                            : for_each_pass(problem, kFewQueries, run);
  call.join();
}

void attend(Call& call, const AttentionProblem& problem) {
  if (should_round_to_half(problem)) return run_pass(call, problem, round_to_half(call, problem));
  if (!problem.has_integer_cache()) return run_passes(call, problem, problem);
  if (can_rotate_in_kernel(problem, call.limits())) return run_passes(call, problem, problem, /*rotates=*/true);
  const AttentionProblem rotated = rotate_queries(call, problem);
  run_passes(call, problem, rotated);
  restore_output(call, problem, rotated);
}

}  // namespace

void attention(const AttentionProblem& given, const Context& context) {
  Call call(given.device.index, context);
  AttentionProblem problem = given;
  problem.score_tables = fill_score_tables(call, problem);
  attend(call, problem);
}

}  // namespace foveal::cuda
