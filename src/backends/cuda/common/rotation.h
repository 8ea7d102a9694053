// Attention over an int8 or int4 cache runs in the basis in which the cache is stored. See problem/integer_rows.h.
#pragma once

#include "backends/cuda/common/plan.h"
#include "backends/cuda/driver/call.h"
#include "problem/problem.h"

namespace foveal::cuda {

/// Whether the whole call is a pass of the decode family, whose kernel can rotate q and restore the output itself.
bool can_rotate_in_kernel(const AttentionProblem& problem, const runtime::Limits& limits);
/// Makes that family's plan do so. The two functions below are then not needed.
void rotate_in_kernel(const AttentionProblem& problem, Plan& plan);

/// Launches the rotation of q, and gives the problem that a family can take. Its q and its output are bfloat16 in
/// scratch memory, and its head sizes are multiples of 32.
AttentionProblem rotate_queries(Call& call, const AttentionProblem& problem);

/// Launches the way back, from that problem's output to the caller's.
void restore_output(Call& call, const AttentionProblem& problem, const AttentionProblem& rotated);

}  // namespace foveal::cuda
