// Choosing a kernel family for a problem, and planning with it. This needs no GPU.
#pragma once

#include "backends/cuda/common/eight_bit.h"

namespace foveal::cuda {

/// FOVEAL_CUDA_FAMILY and FOVEAL_TILES.
struct Overrides {
  std::string_view family;
  std::optional<Tiles> tiles;
  bool quiet = false;  ///< Keeps the reasons out of the log
};

/// These take the first family of the list that has no reason to refuse, and log the reasons of those before it. They
/// throw std::invalid_argument if an override does not fit.
Plan plan_attention(const AttentionProblem& problem, const runtime::Limits& limits, const Overrides& overrides = {});
BackwardPlan plan_backward(const BackwardProblem& problem, const runtime::Limits& limits, std::string_view family = {});

/// For a call that allows 8 bits, and whose plan in 16 is `usual`. If no family takes it, the log says why.
std::optional<EightBitPlan> plan_8bit(const AttentionProblem& problem, const Plan& usual, const runtime::Limits& limits,
                                      const Overrides& overrides = {});

/// As in "cuda hopper bfloat16 128x128", and "cuda hopper bfloat16 128x64 backward".
std::string describe(const AttentionProblem& problem, const Plan& plan);
std::string describe(const BackwardProblem& problem, const BackwardPlan& plan);

}  // namespace foveal::cuda
