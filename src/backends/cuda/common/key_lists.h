// The lists of chosen keys that a kernel's tiles go through. kernels/chosen has the device's side.
#pragma once

#include "backends/cuda/common/kernels/chosen/params.h"
#include "backends/cuda/common/plan.h"
#include "backends/cuda/driver/call.h"

namespace foveal::cuda {

/// Adds the macros of kernels/chosen.
void use_key_lists(const AttentionProblem& problem, Plan& plan);

/// The most queries that have rows in one tile.
int64_t queries_in_tile(const AttentionProblem& problem, const Plan& plan);

/// The registers for the keys of a thread's `scores` scores, if the call's options need to know them.
int key_registers(const AttentionProblem& problem, int scores);

runtime::Defines key_list_defines(const AttentionProblem& problem, const Plan& plan);

/// Launches the kernel that makes them, for the tiles of `params`. A packed batch's must have been listed.
abi::KeyLists list_keys(Call& call, const AttentionProblem& problem, const Plan& plan,
                        const abi::AttentionParams& params);

}  // namespace foveal::cuda
