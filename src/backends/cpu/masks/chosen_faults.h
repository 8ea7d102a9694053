// The faults of a call's functions, at the keys that its queries have chosen.
#pragma once

#include "backends/cpu/kernels/interface.h"
#include "problem/problem.h"

namespace foveal::cpu {

/// Throws std::out_of_range if a function has a fault at a chosen key that the call's other rules leave visible.
void check_chosen_faults(const AttentionProblem& problem, const Kernels& kernels, int threads);

}  // namespace foveal::cpu
