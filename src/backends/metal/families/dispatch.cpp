// Attention's entry points, which plan and launch the family that the list chooses.
#include <stdexcept>

#include "backends/metal/backend.h"
#include "backends/metal/families/family.h"
#include "problem/tiling.h"

namespace foveal::metal {

void attention(const AttentionProblem& problem, runtime::Device& device) {
  const auto state = DeviceState::of(device, problem.device);
  // A paged batch runs in two parts: the sequences that decode, with up to this many queries, and those that prefill.
  constexpr int64_t kMostDecodeQueries = 16;
  for_each_pass(problem, kMostDecodeQueries, [&](const AttentionProblem& part) {
    log_passed_over(part, Pass::forward, device);
    choose_family(part, Pass::forward, device).plan_forward(part, *state)->launch();
  });
}

void attention_backward(const BackwardProblem& problem, runtime::Device& device) {
  const auto state = DeviceState::of(device, problem.device);
  log_passed_over(problem, Pass::backward, device);
  choose_family(problem, Pass::backward, device).plan_backward(problem, *state)->launch();
}

}  // namespace foveal::metal
