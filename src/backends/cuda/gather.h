// Prefill from a cache that TMA cannot copy: one with tiny pages, in fp8 or integers, or in the split layout.
//
// Every tile of a long prompt would put the same keys together row by row, and widen them. So that is done once, into
// a scratch cache that the Hopper kernel reads at its full speed. The host does not know the lengths, so the scratch
// has a set size, and the device decides which sequences go there. The others are read where they are.
#pragma once

#include <optional>

#include "backends/cuda/driver/call.h"
#include "backends/cuda/families.h"

namespace foveal::cuda {

struct GatherPlan {
  AttentionProblem gathered;  ///< The pass over the scratch cache, which is yet to be allocated
  Plan attention;             ///< For that
  runtime::Defines defines;   ///< Of the kernel that gathers
  int64_t least_queries = 0;  ///< Of a sequence that repays it
  bool takes_all = false;     ///< Whether no sequence can be left over
};

/// `plan` is the one for reading the cache where it is. Empty if that is as fast.
std::optional<GatherPlan> plan_gather(const AttentionProblem& problem, const Plan& plan, const runtime::Limits& limits,
                                      const Overrides& overrides);

void launch_gathered(Call& call, const AttentionProblem& problem, const Plan& plan, GatherPlan& gather);

}  // namespace foveal::cuda
