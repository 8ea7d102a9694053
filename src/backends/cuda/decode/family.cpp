#include <algorithm>
#include <utility>

#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/kernels/split_kv/params.h"
#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/decode/decode.h"

namespace foveal::cuda {
namespace decode {

Reason why_not_in_runs(const Request& request, int run) {
  const auto& paging = request.problem.paging;
  if (!paging || paging->page % run == 0) return std::nullopt;
  return request.refuse("needs pages of a multiple of ", run, " slots, but they have ", paging->page);
}

void divide_among_teams(const Request& request, Plan& plan, int lines) {
  plan.pack = heads_in_tile(request.problem);
  split_keys(request.problem, request.limits, plan);
  if (plan.stream_k_ctas == 0) return;
  const int64_t columns = count_lines(request.problem, plan) / lines, sms = request.limits.processors;
  if (4 * (sms / columns * columns) < 3 * sms) return;  // Too many SMs would have none.
  plan.lines = lines;
  plan.teams = std::exchange(plan.resident, 1) / lines;
  plan.threads *= plan.teams * lines;
  plan.shared_bytes *= plan.teams * lines;
  split_keys(request.problem, request.limits, plan);
}

size_t result_bytes(int rows, int64_t dim_v) { return sizeof(float) * rows * (padded(dim_v) + abi::kPartialExtra); }

namespace {

const WarpKind& warp_for(const AttentionProblem& problem) {
  return problem.has_integer_cache() ? kIntegerWarp : kFloatWarp;
}

Reason why_not(const Request& request) {
  const AttentionProblem& problem = request.problem;
  if (problem.chosen) return request.refuse("takes no chosen keys");
  if (request.tiles) return request.refuse("has tiles of one size, but FOVEAL_TILES is set");
  if (has_many_short_rows(problem, request.limits))
    return request.refuse("is slower for many rows of ", mean_keys(problem), " keys");
  if (Reason reason = warp_for(problem).why_not(request)) return reason;
  if (problem.mask || problem.dropout) return request.refuse("takes no ", problem.mask ? "mask" : "dropout");
  if (has_mask_function(problem)) return request.refuse("skips no blocks, so it leaves mask_mod to others");
  return std::nullopt;
}

/// In a small call, a second launch to combine the splits would be much of the time.
void combine_in_cluster(const Request& request, Plan& plan) {
  const AttentionProblem& problem = request.problem;
  if (request.limits.architecture != 90 || problem.deterministic || plan.splits == 1) return;
  const int64_t splits = std::min<int64_t>(plan.splits, abi::kMostClusterSplits);
  const bool stays_short = splits == plan.splits || typical_keys(problem) <= 2 * splits * plan.tile_keys;
  // Clusters do not pack the SMs tightly, so a fuller grid could take a second wave.
  const int64_t tiles = count_batch_heads(problem, plan.pack) * tiles_per_head(problem, plan.pack, plan.tile_rows);
  if (!stays_short || tiles * splits > request.limits.processors) return;
  plan.splits = splits;
  plan.combines_in_cluster = true;
}

Plan plan_forward(const Request& request) {
  static const runtime::Source source = embedded_source("backends/cuda/decode/kernels/attention.cu");
  const AttentionProblem& problem = request.problem;
  Plan plan = warp_for(problem).plan(request);
  plan.source = &source;
  plan.chunk_columns = padded(problem.dim_v);
  combine_in_cluster(request, plan);
  if (problem.paging)
    plan.defines.add("PAGED", 1)
        .add("STREAM_K", plan.stream_k_ctas > 0)
        .add("TEAMS", plan.teams * plan.lines)
        .add("LINES", plan.lines);
  add_format_defines(problem, plan.defines);
  const PageOrders orders = problem.paging ? page_orders(problem) : PageOrders{abi::kByRow, abi::kByRow};
  plan.defines.add("KEY_ORDER", orders.keys)
      .add("VALUE_ORDER", orders.values)
      .add("DIM", padded(problem.dim))
      .add("DIM_V", plan.chunk_columns)
      .add("WARPS", plan.threads / (32 * plan.teams * plan.lines))
      .add("BLOCK_M", plan.tile_rows)
      .add("BLOCK_N", plan.tile_keys)
      .add("SHARED_BYTES", static_cast<int>(plan.shared_bytes));
  return plan;
}

}  // namespace
}  // namespace decode

// It runs on every GPU, so FOVEAL_CUDA_FAMILY=general allows it.
extern const Family kDecodeFamily = {
    .name = "decode", .forced_by = "general", .forward = {decode::why_not, decode::plan_forward, launch_split_kv}};

}  // namespace foveal::cuda
