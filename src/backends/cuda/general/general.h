// The general family: kernels on mma.sync and cp.async that take every problem, on sm_80 and later.
#pragma once

#include "backends/cuda/common/eight_bit.h"

namespace foveal::cuda::general {

Plan plan_forward(const Request& request);

Reason why_not_8bit(const Request& request);
EightBitPlan plan_8bit(const Request& request);
void launch_8bit(Call& call, const AttentionProblem& problem, const EightBitPlan& plan);

Pass plan_pass(const BackwardProblem& problem, const runtime::Limits& limits, Side side);
void launch_pass(Call& call, const BackwardProblem& problem, const Pass& pass, const abi::PassParams& params);

Pass plan_mask_gradient(const BackwardProblem& problem, const runtime::Limits& limits, Side side);
void launch_mask_gradient(Call& call, const BackwardProblem& problem, const Pass& pass, const abi::PassParams& common);

}  // namespace foveal::cuda::general
