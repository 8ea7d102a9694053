// The Hopper family: warp-specialised kernels on wgmma and TMA, for sm_90.
#pragma once

#include "backends/cuda/common/eight_bit.h"
#include "backends/cuda/hopper/kernels/params.h"

namespace foveal::cuda::hopper {

/// The registers that a consumer's products may take. See common/kernels/sm90/wgmma.cuh.
constexpr int operand_registers(int groups) { return (groups == 2 ? 232 : groups == 3 ? 160 : 112) - 28; }

/// Whether k and v are caches that TMA cannot copy. It cannot widen fp8, nor start within the eight rows of a swizzle.
inline bool copies_rows(const AttentionProblem& problem) {
  return problem.paging && (is_float8(problem.k.dtype) || problem.paging->page % 8 != 0);
}

/// Launches kernels/schedule.cu, for an attention kernel of `ctas` CTAs. The result is empty if `params` has no block
/// mask, or if the call is too small to gain.
abi::Schedule make_schedule(Call& call, const AttentionProblem& problem, const Plan& plan, abi::HopperParams params,
                            uint64_t ctas);

/// Whether the forward may divide a tile's keys among CTAs. The host must know the lengths, and no block mask may.
bool may_split(const AttentionProblem& problem);

/// How the forward divides a call.
struct Division {
  int groups, block;
  int64_t splits = 1;
};

/// Roughly, in microseconds on an H100. It serves to compare divisions of one dense call.
double estimate_forward(const AttentionProblem& problem, const runtime::Limits& limits, Division division);

Plan plan_forward(const Request& request);
void launch_forward(Call& call, const AttentionProblem& problem, const Plan& plan);

Reason why_not_8bit(const Request& request);
EightBitPlan plan_8bit(const Request& request);
void launch_8bit(Call& call, const AttentionProblem& problem, const EightBitPlan& plan);

Pass plan_pass(const BackwardProblem& problem, const runtime::Limits& limits, Side side);
void launch_pass(Call& call, const BackwardProblem& problem, const Pass& pass, const abi::PassParams& common);

}  // namespace foveal::cuda::hopper
