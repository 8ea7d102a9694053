#include "backends/metal/families/simdgroup/plan/shared_tiles.h"

#include <algorithm>
#include <cmath>

#include "base/numbers.h"

namespace foveal::metal::simdgroup {

std::optional<SharedPlan> plan_shared_tiles(const AttentionProblem& problem, runtime::Limits limits) {
  if (!gpu::may_share_prefixes(problem)) return std::nullopt;
  // The groups are not known here, so the tile is the one for a group of the whole batch.
  const int64_t pack = packed_heads(problem), tokens = problem.packed() ? problem.seq_q : problem.batch;
  limits.max_threads = std::min(limits.max_threads, kMostThreads);
  Shape shape =
      choose_shape(problem, limits, std::max(tokens * pack, int64_t{8} * kMostRowTiles), kMostThreads / abi::kLanes);
  if (shape.rows() < tokens * pack) shape = with_twice_the_rows(problem, shape);
  if (shape.rows() <= pack) return std::nullopt;

  // kBusyGroups counts threadgroups of the usual size.
  const int64_t head_groups = problem.heads / pack, busy = kBusyGroups * kMostRowTiles * abi::kLanes / shape.threads();
  SharedPlan plan = {plan_forward(problem, shape),
                     gpu::plan_prefixes(problem, {.pack = static_cast<int>(pack),
                                                  .tile_rows = shape.rows(),
                                                  .places = static_cast<int>(ceil_div(busy, head_groups)),
                                                  .key_step = 8})};
  plan.tiles.tiles_per_head = plan.lists.most_tiles;
  plan.tiles.tiles = plan.lists.most_tiles * head_groups;
  plan.tiles.in_any_order = true;
  plan.slot_bytes = plan.lists.most_slots * problem.heads * (ceil_div(problem.dim_v, 4) + 1) * 4 * sizeof(float);
  return plan;
}

SharedLaunches cut_shared_tiles(const AttentionProblem& problem, const Schedule& tiles, double cost, double budget) {
  const int64_t for_accuracy = ceil_div(tiles.most_keys, accurate_keys(operand_dtype(problem)));
  const auto brief = static_cast<int64_t>(budget / kBusyGroups / tiles.key_products);
  return {std::max(static_cast<int64_t>(std::ceil(cost / budget)), for_accuracy),
          std::clamp<int64_t>(brief, tiles.block_rows, tiles.longest_split)};
}

}  // namespace foveal::metal::simdgroup
