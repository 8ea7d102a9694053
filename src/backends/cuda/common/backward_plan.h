// What a family decides for a backward pass, and the helpers that its plan uses. These need no GPU.
#pragma once

#include <array>
#include <optional>

#include "backends/cuda/common/plan.h"

namespace foveal::cuda {

/// Whose rows a pass holds. See PassParams.
enum class Side : uint8_t { queries, keys };

/// Its `tile_rows` are its own, and its `tile_keys` are the streamed rows of a block.
struct Pass : Plan {
  Side side = Side::queries;
  bool adds_dq = false;
  bool all_keys = false;  ///< Whether a tile has all its sequence's keys. It then stores dQ, and needs no statistics.
  bool paired = false;    ///< Whether its threads are two rows, of which one sums dK and the other dV
  /// Whether each query head of a group has work tiles of its own, which add to dK and dV atomically
  bool heads_apart = false;
  bool takes_addends = false;  ///< See kernels/backward/addends.cuh.
  bool partial = false;        ///< Whether its results go through float32 scratch
};

struct BackwardPlan {
  Pass keys;                    ///< With chosen keys the only pass, which is over queries
  std::optional<Pass> queries;  ///< Unless the pass over keys adds up dQ too
  std::optional<Pass> mask;     ///< If the mask's gradient is wanted
};

/// The problem as a pass sees it, with its own rows for queries and its own heads for heads. Its arrays, but for the
/// mask, are as they were.
AttentionProblem view_from(Side side, const AttentionProblem& problem);

/// Whether the pass over keys may add up dQ, and so be the only one.
bool allows_one_pass(const BackwardProblem& problem);

/// Whether one tile may have all of a sequence's keys, if they are few enough. See general/kernels/backward.cu.
bool allows_all_keys(const AttentionProblem& problem);

/// Whether a pass may start while the launch before it ends. It reads a block mask as a constant, and so too soon.
inline bool may_overlap(const Pass& pass) { return !pass.block_mask; }

/// For a packed batch, the most that there can be.
int64_t tiles_per_head(const AttentionProblem& view, const Pass& pass);

/// The two arrays of a side's rows: q and dO, or k and v.
inline std::array<const Strided*, 2> operands_of(Side side, const BackwardProblem& problem) {
  if (side == Side::keys) return {&problem.k, &problem.v};
  return {&problem.q, &problem.grad_out};
}

inline Side other(Side side) { return side == Side::keys ? Side::queries : Side::keys; }

/// The problem as this pass sees it.
AttentionProblem view_of(const Pass& pass, const AttentionProblem& problem);

/// Sets `splits` and `partial`, once the tiles are chosen. `can_store` tells which results the kernel can store in
/// place.
void place_results(const BackwardProblem& problem, const runtime::Limits& limits, Pass& pass,
                   bool (*can_store)(const Strided& array, int64_t columns));

/// Gives a family's pass over keys or queries its block mask, and the latter the captured tensors' gradients.
void complete_pass(const BackwardProblem& problem, Pass& pass);

/// The macros that every family's passes take.
runtime::Defines pass_defines(const AttentionProblem& view, const Pass& pass);

}  // namespace foveal::cuda
