// A plan that is made once, and launched for many problems that differ only in their addresses.
#pragma once

#include <optional>
#include <string>

#include "backends/cuda/common/plan.h"
#include "foveal/runtime.h"

namespace foveal::cuda {

class KeptPlan {
 public:
  /// For a dense problem whose only options are a mask and the causal rule. Nothing if `attention` would do more for it
  /// than to launch a family's kernel, or if a setting has a say in the plan.
  static std::optional<KeptPlan> of(const AttentionProblem& problem);

  /// Gives false, having done nothing, if a setting now has a say in the plan or wants to hear its reasons.
  bool launch(const AttentionProblem& problem, const Context& context) const;

 private:
  Plan plan_;
  std::string description_;
};

}  // namespace foveal::cuda
