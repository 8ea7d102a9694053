// Choosing the tiles and launches of the forward pass. These are pure functions, and need no GPU.
#pragma once

#include <optional>
#include <string>

#include "backends/metal/families/simdgroup/plan/launches.h"
#include "base/settings.h"

namespace foveal::metal::simdgroup {

struct ForwardPlan : Footprint, Schedule {
  Shape shape;
  runtime::Defines defines;
};

/// The dtype of Q, K and V in the forward's matrix products.
DType operand_dtype(const AttentionProblem& problem);

/// The smallest tile that has room for `rows`, or else the largest that fits. `most_row_tiles` is a power of two.
Shape choose_shape(const AttentionProblem& problem, const runtime::Limits& limits, int64_t rows, int most_row_tiles);

/// The same threads with two row tiles to a SIMD group, if the registers allow it, and otherwise `shape`.
Shape with_twice_the_rows(const AttentionProblem& problem, Shape shape);

/// `tiles` is FOVEAL_TILES. Throws std::invalid_argument if they do not fit, and std::runtime_error if no tiles fit the
/// limits.
Shape forward_shape(const AttentionProblem& problem, const runtime::Limits& limits, std::optional<Tiles> tiles);

/// Also throws std::invalid_argument if the problem is too large.
ForwardPlan plan_forward(const AttentionProblem& problem, const runtime::Limits& limits,
                         std::optional<Tiles> tiles = {});
ForwardPlan plan_forward(const AttentionProblem& problem, Shape shape);

/// As in "metal bfloat16 32x32".
std::string describe(const AttentionProblem& problem, const ForwardPlan& plan, const Launches& launches);

}  // namespace foveal::metal::simdgroup
