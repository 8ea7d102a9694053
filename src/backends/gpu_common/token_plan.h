// How a GPU's lanes share a call's tokens. This is a pure function, and needs no GPU.
#pragma once

#include "problem/token_problem.h"
#include "runtime/source.h"

namespace foveal::gpu {

/// See TokenParams and kernels/head_units.h.
struct TokenPlan {
  runtime::Defines defines;
  int width = 1, lane_shift = 0, rounds = 1, heads_per_task = 1;
  int64_t tasks = 0;
};

/// A problem that writes integers has only those streams, and gets a plan for kernels/integer_tokens.h.
TokenPlan plan_tokens(const TokenProblem& problem, bool backward);

/// Whether the view's rows can be moved in aligned vectors of `width` elements.
bool can_vectorize(const TensorView& view, int width);

}  // namespace foveal::gpu
