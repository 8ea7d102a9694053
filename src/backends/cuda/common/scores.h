// How a problem's score options specialise a kernel of any family. kernels/scores.cuh describes the macros.
#pragma once

#include "problem/problem.h"
#include "runtime/source.h"

namespace foveal::cuda {

/// The dtypes and the score options.
runtime::Defines score_defines(const AttentionProblem& problem);

/// Whether a kernel holds a visible score as q . k itself, and leaves the scale to the softmax.
bool scores_are_products(const AttentionProblem& problem);

/// What the scores that a kernel holds must be multiplied by to be true scores.
float score_unit(const AttentionProblem& problem);

/// The registers that a thread needs for the mask of `scores` scores.
int mask_registers(const AttentionProblem& problem, int scores);

}  // namespace foveal::cuda
