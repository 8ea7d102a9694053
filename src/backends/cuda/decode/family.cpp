// The decode family: a forward kernel for tiles of up to 16 rows, which loads keys and values straight into registers.
#include <algorithm>
#include <string>
#include <utility>

#include "backends/cuda/common/family.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/kernels/split_kv/params.h"
#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/scores.h"
#include "backends/cuda/common/split_kv.h"
#include "base/numbers.h"

namespace foveal::cuda {
namespace {

constexpr int kRows = 16, kWarps = 4, kMaxDim = 128;

bool can_load_vectors(const AttentionProblem& problem) {
  const int per_vector = kVectorBytes / size_of(problem.k.dtype);
  if (!inputs_are_aligned(problem) || problem.dim % per_vector != 0 || problem.dim_v % per_vector != 0) return false;
  if (!problem.paging) return true;
  const PageOrders orders = page_orders(problem);
  return orders.values != abi::kByElement &&
         (orders.keys == abi::kByRow || (orders.keys == abi::kByGroup && problem.paging->k.group == per_vector));
}

int padded(int64_t dim) { return round_up(static_cast<int>(dim), 64); }

/// The neighbouring keys that a lane takes at a time. Its registers hold 64 words of keys and values.
int run_of(const AttentionProblem& problem) {
  return (padded(problem.dim) + padded(problem.dim_v)) * size_of(problem.k.dtype) > 2 * kMaxDim ? 4 : 8;
}

/// Whether a batch that does not divide evenly may well have several queries in each sequence, and the grouped family
/// would take it at the memory's speed even if it has not.
bool may_be_speculative(const Request& request) {
  constexpr int64_t kMostQueries = 8, kLeastKeys = 512;
  const AttentionProblem& problem = request.problem;
  if (!is_pass_of_few_queries(problem) || !problem.packed() || problem.deterministic) return false;
  if (problem.has_integer_cache()) return false;
  return request.limits.architecture == 90 && padded(problem.dim) + padded(problem.dim_v) == 2 * kMaxDim &&
         typical_keys(problem) >= kLeastKeys && page_orders(problem).values == abi::kByRow &&
         problem.seq_q * heads_in_tile(problem) > kRows * problem.batch &&
         problem.seq_q <= kMostQueries * problem.batch;
}

Reason why_not(const Request& request) {
  const AttentionProblem& problem = request.problem;
  if (problem.chosen) return request.refuse("takes no chosen keys");
  if (request.tiles) return request.refuse("has tiles of one size, but FOVEAL_TILES is set");
  if (typical_rows(problem, heads_in_tile(problem)) > kRows || (!request.forced && may_be_speculative(request))) {
    return request.refuse("needs up to ", kRows, " query rows for each key head, but expects more");
  }
  if (size_of(problem.dtype) != 2) return request.refuse("needs 16-bit inputs, but q is ", problem.dtype);
  if (problem.mask || problem.dropout) return request.refuse("takes no ", problem.mask ? "mask" : "dropout");
  if (has_mask_function(problem)) return request.refuse("skips no blocks, so it leaves mask_mod to others");
  if (std::max(problem.dim, problem.dim_v) > kMaxDim) {
    return request.refuse("needs head sizes up to ", kMaxDim, ", but dim is ", problem.dim, " and dim_v is ",
                          problem.dim_v);
  }
  const int run = run_of(problem);
  if (problem.paging && problem.paging->page % run != 0) {
    return request.refuse("needs pages of a multiple of ", run, " slots, but they have ", problem.paging->page);
  }
  if (!can_load_vectors(problem)) return request.refuse("needs q, k and v in whole, aligned vectors of 16 bytes");
  return std::nullopt;
}

/// Makes an SM's CTAs the teams of one. The CTAs that take no keys then leave whole SMs to a kernel beside this one.
void fill_each_sm(const Request& request, Plan& plan) {
  const int64_t lines = count_lines(request.problem, plan), sms = request.limits.processors;
  if (4 * (sms / lines * lines) < 3 * sms) return;  // Too many SMs would have none.
  plan.teams = std::exchange(plan.resident, 1);
  plan.threads *= plan.teams;
  plan.shared_bytes *= plan.teams;
  split_keys(request.problem, request.limits, plan);
}

/// In a small call, a second launch to combine the splits would be much of the time.
void combine_in_cluster(const Request& request, Plan& plan) {
  const AttentionProblem& problem = request.problem;
  if (request.limits.architecture != 90 || problem.deterministic || plan.splits == 1) return;
  const int64_t splits = std::min<int64_t>(plan.splits, abi::kMostClusterSplits);
  const bool stays_short = splits == plan.splits || typical_keys(problem) <= 2 * splits * plan.tile_keys;
  // Clusters do not pack the SMs tightly, so a fuller grid could take a second wave.
  const int64_t tiles = count_batch_heads(problem, plan.pack) * tiles_per_head(problem, plan.pack, kRows);
  if (!stays_short || tiles * splits > request.limits.processors) return;
  plan.splits = splits;
  plan.combines_in_cluster = true;
}

Plan plan_forward(const Request& request) {
  static const runtime::Source source = embedded_source("backends/cuda/decode/kernels/attention.cu");
  const AttentionProblem& problem = request.problem;
  const int dim = padded(problem.dim), dim_v = padded(problem.dim_v), run = run_of(problem);
  const PageOrders orders = problem.paging ? page_orders(problem) : PageOrders{abi::kByRow, abi::kByRow};
  Plan plan{.source = &source,
            .defines = score_defines(problem),
            .tile_rows = kRows,
            .tile_keys = 4 * run * kWarps,
            .threads = 32 * kWarps,
            .shared_bytes = sizeof(float) * kWarps * kRows * (dim_v + abi::kPartialExtra),
            .pack = heads_in_tile(problem),
            .chunk_columns = dim_v};
  plan.resident = count_residents(plan, request.limits);
  split_keys(problem, request.limits, plan);
  if (plan.stream_k_ctas > 0) fill_each_sm(request, plan);
  combine_in_cluster(request, plan);
  if (problem.paging) {
    plan.defines.add("PAGED", 1).add("KEY_STEP", run).add("STREAM_K", plan.stream_k_ctas > 0).add("TEAMS", plan.teams);
  }
  add_format_defines(problem, plan.defines);
  if (problem.has_integer_cache()) {
    plan.defines.add("KEY_ROW_STRIDE", std::to_string(problem.k.row_stride))
        .add("VALUE_ROW_STRIDE", std::to_string(problem.v.row_stride))
        .add("PAGE_SIZE", static_cast<int>(problem.paging->page))
        .add("KEY_COLUMNS", static_cast<int>(problem.dim))
        .add("VALUE_COLUMNS", static_cast<int>(problem.dim_v));
  }
  plan.defines.add("KEY_ORDER", orders.keys)
      .add("VALUE_ORDER", orders.values)
      .add("DIM", dim)
      .add("DIM_V", dim_v)
      .add("WARPS", kWarps)
      .add("RUN", run)
      .add("BLOCK_M", kRows)
      .add("BLOCK_N", plan.tile_keys)
      .add("SHARED_BYTES", static_cast<int>(plan.shared_bytes));
  return plan;
}

}  // namespace

// It runs on every GPU, so FOVEAL_CUDA_FAMILY=general allows it.
extern const Family kDecodeFamily = {
    .name = "decode", .forced_by = "general", .forward = {why_not, plan_forward, launch_split_kv}};

}  // namespace foveal::cuda
