// Choosing the tiles and launches of the backward pass. These are pure functions, and need no GPU.
#pragma once

#include "backends/metal/families/simdgroup/plan/forward.h"
#include "base/numbers.h"

namespace foveal::metal::simdgroup {

/// The launches of kernels/mask_gradient.metal. An owner is a threadgroup, and a step is one block that it sums.
struct MaskSchedule {
  Schedule keys;  ///< Its tiles
  abi::Axes owned{}, summed{};
  int64_t owners = 0;            ///< None unless BackwardPlan::tiles_sum_mask
  int64_t summed_key_tiles = 1;  ///< See MaskParams.
  int64_t steps = 0, steps_per_launch = 0;
  double owner_cost = 0;  ///< In one launch
};

/// The launches of kernels/listed_key_gradients.h. Each has one block of queries, of some batch rows and KV heads, and
/// some of the tiles of keys that their lists may have.
struct ListedSchedule {
  Shape query_shape;  ///< Its rows are a block's queries.
  Schedule query_blocks;
  int64_t heads = 0, heads_per_launch = 1;  ///< KV heads, of all batch rows
  int64_t key_tiles = 0, key_tiles_per_launch = 1;
  double tile_cost = 0;

  int64_t launches() const {
    return query_blocks.tiles_per_head * ceil_div(heads, heads_per_launch) * ceil_div(key_tiles, key_tiles_per_launch);
  }
};

/// All its kernels have one shape, so that they compute the same scores to the last bit.
struct BackwardPlan : Footprint {
  Shape shape;
  runtime::Defines defines;
  /// Set if the forward may have rounded its scores differently. Beside a huge row max, one ulp of a score is a huge
  /// factor in P, so the dQ kernel then runs the online softmax again, and the later kernels use its row max and sum.
  bool recomputes_stats = false;
  bool copies_grad_out = false;
  Schedule queries, keys;       ///< The second has no tiles if there are no keys.
  bool tiles_sum_mask = false;  ///< Whether there is a mask's gradient that needs the scores
  MaskSchedule mask;            ///< Never with chosen keys
  ListedSchedule listed;        ///< Only with them. Nothing then streams past the tiles of `keys`.
};

/// `forward_tiles` is FOVEAL_TILES, which does not bind the backward. Throws as plan_forward does.
BackwardPlan plan_backward(const BackwardProblem& problem, const runtime::Limits& limits,
                           std::optional<Tiles> forward_tiles = {});

/// As in "metal bfloat16 32x32 backward".
std::string describe(const BackwardProblem& problem, const BackwardPlan& plan, const Launches& queries,
                     const Launches& keys);

inline int64_t volume(abi::Axes axes) { return int64_t{axes.batch} * axes.heads * axes.rows; }

/// Assigns each axis of `sizes` to `owned` if `gradient` has entries along it, and to `summed` if it is broadcast.
void divide_axes(const Strided& gradient, abi::Axes sizes, abi::Axes& owned, abi::Axes& summed);

}  // namespace foveal::metal::simdgroup
