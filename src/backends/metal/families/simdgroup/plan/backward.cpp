#include "backends/metal/families/simdgroup/plan/backward.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include "backends/metal/common/binding.h"
#include "base/numbers.h"
#include "base/text.h"

namespace foveal::metal::simdgroup {
namespace {

/// A threadgroup's threads share one core's registers, so past 384 of them each gets fewer than it could address.
constexpr int kUncrowdedThreads = 384, kCrowdedFloats = 88;

/// That of the dK and dV kernel, which holds the most: K, V, dK, dV, P, dS and two fetched blocks.
Footprint footprint_of(const AttentionProblem& problem, Shape shape) {
  const int size = size_of(problem.dtype);
  const int slabs = shape.slabs(problem.dim) + shape.slabs(problem.dim_v);
  const int fetched = shape.fetched(problem.dim, 2) + shape.fetched(problem.dim_v, 2);
  const size_t stats = sizeof(float) * 4 * shape.block_rows;
  return {block_memory(problem, shape, problem.dtype) + stats,
          slabs * (size + 4) + shape.block_rows / 2 + fetched * size};
}

/// The estimated time of 8x8 scores, in units of a slab's four matrix operations. Each head slice pays for its slabs'
/// products and loads, for the arithmetic on the scores, and for its part of the block's barriers.
double cost_of(const AttentionProblem& problem, Shape shape) {
  const int slabs = shape.slabs(problem.dim) + shape.slabs(problem.dim_v);
  return shape.slices * (slabs * (1 + 0.5 / shape.row_tiles) + 1 + 20.0 / shape.block_rows);
}

Shape choose_shape(const AttentionProblem& problem, const runtime::Limits& limits) {
  std::optional<Shape> best;
  for (int row_tiles = kMostRowTiles; row_tiles >= 1; row_tiles /= 2) {
    for (int slices = 1; abi::kLanes * row_tiles * slices <= kMostThreads; ++slices) {
      for (int rows = kMostBlockRows; rows >= 8; rows /= 2) {
        const Shape shape = {row_tiles, slices, rows};
        if (best && cost_of(problem, shape) >= cost_of(problem, *best)) break;
        const Footprint footprint = footprint_of(problem, shape);
        if (shape.threads() > kUncrowdedThreads && footprint.live_floats > kCrowdedFloats) continue;
        if (has_good_occupancy(shape, footprint) && fits(shape, footprint, limits)) best = shape;
      }
    }
  }
  if (!best) refuse_limits("attention_backward", problem, limits);
  return *best;
}

/// grad_out is left out, since it can be copied.
bool rows_are_aligned(const BackwardProblem& problem, Shape shape) {
  const auto aligned = [&](const Strided& input, const Strided& gradient, int64_t dim) {
    return streams_as_quads(input, dim, shape) && has_whole_quads(gradient, dim);
  };
  // The copy's own rows must not lie too far apart.
  const Strided copy = {.dtype = problem.dtype, .row_stride = problem.heads * problem.dim_v, .column_stride = 1};
  if (!aligned(problem.q, problem.grad_q, problem.dim) || !streams_as_quads(copy, problem.dim_v, shape)) return false;
  return problem.seq_k == 0 ||
         (aligned(problem.k, problem.grad_k, problem.dim) && aligned(problem.v, problem.grad_v, problem.dim_v));
}

/// One compiled kernel serves the presets with and without dropout, at the price of a branch in each block.
void add_options(runtime::Defines& defines, const AttentionProblem& problem) {
  const bool has_options = problem.presets.has_slope() || problem.presets.is_positional() || problem.dropout;
  defines.add("DROPOUT", has_options ? abi::kAtRunTime : 0).add("CONTIGUOUS_MASK", 0);
}

Work key_work(const AttentionProblem& problem, Shape shape) {
  const int quads = shape.quads(problem.dim) + shape.quads(problem.dim_v);
  return {.operand = problem.dtype,
          .passes = problem.heads / problem.kv_heads,
          .product_quads = 2 * quads,
          .partial_quads = quads,
          .score_cost = function_cost(problem, shape)};
}

Schedule schedule_keys(const AttentionProblem& problem, Shape shape) {
  AttentionProblem transposed = problem;
  std::swap(transposed.seq_q, transposed.seq_k);
  transposed.heads = problem.kv_heads;
  transposed.chosen.reset();
  Schedule schedule = schedule_tiles(transposed, shape, key_work(problem, shape));
  if (problem.chosen) schedule.most_keys = 0;
  return schedule;
}

ListedSchedule schedule_listed(const BackwardProblem& problem, Shape shape, bool sums_mask) {
  AttentionProblem by_kv_head = problem;
  by_kv_head.heads = problem.kv_heads;
  Work work = key_work(problem, shape);
  if (sums_mask) work.score_cost += kAtomicCost;
  ListedSchedule listed = {.query_shape = {shape.block_rows / 8, shape.slices, shape.rows()}};
  listed.query_blocks = schedule_tiles(by_kv_head, listed.query_shape, work);
  listed.heads = count_batch_heads(by_kv_head, 1);
  listed.key_tiles = ceil_div(listed.query_blocks.most_keys, shape.rows());

  // Each key is read, and its sums are read and written.
  const double key_bytes = 4.0 * work.partial_quads * (size_of(problem.dtype) + 2 * sizeof(float));
  listed.tile_cost = kStartCost + shape.rows() * (listed.query_blocks.key_products + key_bytes * host::kByteCost);
  const int64_t most = launch_share(host::launch_budget(), listed.tile_cost);
  listed.key_tiles_per_launch = std::clamp<int64_t>(listed.key_tiles, 1, most);
  listed.heads_per_launch = std::min(most / listed.key_tiles_per_launch, listed.heads);

  // Where threadgroups would add to the same entries of the mask's gradient, they take turns.
  const Strided& gradient = problem.grad_mask;
  if (!sums_mask || !problem.deterministic) return listed;
  if (gradient.column_stride == 0 && problem.seq_k > 1) {
    throw std::invalid_argument(
        "attention_backward: on Metal, with indices and score_mod, the gradient of a mask that is the same for all "
        "keys "
        "is added in no fixed order, so it cannot be deterministic; expand the mask, or pass deterministic=False");
  }
  if ((gradient.batch_stride == 0 && problem.batch > 1) || (gradient.head_stride == 0 && problem.kv_heads > 1))
    listed.heads_per_launch = 1;
  return listed;
}

MaskSchedule schedule_mask(const BackwardProblem& problem, Shape shape, const Schedule& keys) {
  const int64_t key_tiles = keys.tiles_per_head;
  MaskSchedule mask = {.keys = keys};
  mask.keys.key_alignment = shape.block_rows;
  mask.keys.in_any_order = true;
  divide_axes(problem.grad_mask,
              {static_cast<uint32_t>(problem.batch), static_cast<uint32_t>(problem.heads),
               static_cast<uint32_t>(ceil_div(problem.seq_q, shape.block_rows))},
              mask.owned, mask.summed);
  if (problem.grad_mask.column_stride == 0) mask.summed_key_tiles = key_tiles;
  mask.owners = volume(mask.owned) * key_tiles / mask.summed_key_tiles;
  mask.steps = volume(mask.summed) * mask.summed_key_tiles;
  if (const int64_t tiles = std::max(mask.owners, mask.steps); tiles > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument(concat("attention_backward: on Metal the mask's gradient may have ",
                                       std::numeric_limits<int32_t>::max(), " tiles, but has ", tiles));
  }
  const int64_t columns = 4 * int64_t{shape.quads(problem.dim) + shape.quads(problem.dim_v)};
  // Each step also loads its keys, which doubles its cost. However small the head, latency sets a least cost.
  constexpr int64_t kLeastStepCost = 1 << 17;
  const int64_t step_cost =
      std::max((2 * columns + function_cost(problem, shape)) * shape.rows() * shape.block_rows, kLeastStepCost);
  mask.steps_per_launch = std::clamp<int64_t>(kGroupProducts / step_cost, 1, mask.steps);
  mask.owner_cost = 1.0 * mask.steps_per_launch * step_cost;
  return mask;
}

}  // namespace

void divide_axes(const Strided& gradient, abi::Axes sizes, abi::Axes& owned, abi::Axes& summed) {
  owned = {gradient.batch_stride != 0 ? sizes.batch : 1, gradient.head_stride != 0 ? sizes.heads : 1,
           gradient.row_stride != 0 ? sizes.rows : 1};
  summed = {sizes.batch / owned.batch, sizes.heads / owned.heads, sizes.rows / owned.rows};
}

BackwardPlan plan_backward(const BackwardProblem& problem, const runtime::Limits& limits,
                           std::optional<Tiles> forward_tiles) {
  constexpr int64_t kMostRows = std::numeric_limits<int32_t>::max();
  if ((problem.packed() ? 1 : problem.batch) * problem.heads > kMostRows / problem.seq_q) {
    throw std::invalid_argument(concat("attention_backward: a call on Metal may have ", kMostRows, " rows, but batch ",
                                       problem.batch, ", heads ", problem.heads, " and seq_q ", problem.seq_q,
                                       " make more"));
  }
  if (problem.deterministic && problem.variant != nullptr && !problem.variant->differentiated.empty()) {
    throw std::invalid_argument(
        "attention_backward: on Metal the gradient of a tensor that score_mod captures is added in no fixed order, so "
        "it cannot be deterministic; detach the tensor, or pass deterministic=False");
  }
  const Shape shape = choose_shape(problem, limits);
  const bool aligned = rows_are_aligned(problem, shape);
  BackwardPlan plan = {footprint_of(problem, shape), shape, tile_defines(problem, shape, problem.dtype, aligned)};
  add_options(plan.defines, problem);
  plan.recomputes_stats = shape.slices > 1 || forward_shape(problem, limits, forward_tiles).slices > 1 ||
                          operand_dtype(problem) != problem.dtype;
  plan.copies_grad_out = aligned && !streams_as_quads(problem.grad_out, problem.dim_v, shape);
  plan.queries = schedule_tiles(problem, shape,
                                {.operand = problem.dtype,
                                 .pack = packed_heads(problem),
                                 .product_quads = 2 * shape.quads(problem.dim) + shape.quads(problem.dim_v),
                                 .partial_quads = shape.quads(problem.dim) + 1,
                                 .score_cost = function_cost(problem, shape)});
  if (problem.seq_k > 0) plan.keys = schedule_keys(problem, shape);
  const bool has_score_function = problem.variant != nullptr && problem.variant->score;
  plan.tiles_sum_mask = problem.grad_mask.column_stride != 0 || (problem.grad_mask && has_score_function);
  if (problem.chosen) {
    plan.listed = schedule_listed(problem, shape, plan.tiles_sum_mask);
  } else if (plan.tiles_sum_mask) {
    plan.mask = schedule_mask(problem, shape, plan.keys);
  }
  return plan;
}

std::string describe(const BackwardProblem& problem, const BackwardPlan& plan, const Launches& queries,
                     const Launches& keys) {
  std::string text = describe(problem.dtype, plan.shape);
  if (problem.chosen) text.append(", chosen keys");
  append_count(text, plan.shape.slices, "head slices");
  append_count(text, queries.most_splits, "splits of the keys");
  append_count(text, keys.most_splits, "splits of the queries");
  append_count(text, std::max(queries.count, keys.count), "launches");
  return text.append(" backward");
}

}  // namespace foveal::metal::simdgroup
