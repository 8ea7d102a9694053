// Plans for kernels/float_warp.cuh.
#include <algorithm>

#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/scores.h"
#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/decode/decode.h"

namespace foveal::cuda::decode {
namespace {

constexpr int kRows = 16, kMaxDim = 128;

bool can_load_vectors(const AttentionProblem& problem) {
  const int per_vector = kVectorBytes / size_of(problem.k.dtype);
  if (!inputs_are_aligned(problem) || problem.dim % per_vector != 0 || problem.dim_v % per_vector != 0) return false;
  if (!problem.paging) return true;
  const PageOrders orders = page_orders(problem);
  return orders.values != abi::kByElement &&
         (orders.keys == abi::kByRow || (orders.keys == abi::kByGroup && problem.paging->k.group == per_vector));
}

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
  return request.limits.architecture == 90 && padded(problem.dim) + padded(problem.dim_v) == 2 * kMaxDim &&
         typical_keys(problem) >= kLeastKeys && page_orders(problem).values == abi::kByRow &&
         problem.seq_q * heads_in_tile(problem) > kRows * problem.batch &&
         problem.seq_q <= kMostQueries * problem.batch;
}

Reason why_not(const Request& request) {
  const AttentionProblem& problem = request.problem;
  if (typical_rows(problem, heads_in_tile(problem)) > kRows || (!request.forced && may_be_speculative(request))) {
    return request.refuse("needs up to ", kRows, " query rows for each key head, but expects more");
  }
  if (size_of(problem.dtype) != 2) return request.refuse("needs 16-bit inputs, but q is ", problem.dtype);
  if (std::max(problem.dim, problem.dim_v) > kMaxDim) {
    return request.refuse("needs head sizes up to ", kMaxDim, ", but dim is ", problem.dim, " and dim_v is ",
                          problem.dim_v);
  }
  if (Reason reason = why_not_in_runs(request, run_of(problem))) return reason;
  if (!can_load_vectors(problem)) return request.refuse("needs q, k and v in whole, aligned vectors of 16 bytes");
  return std::nullopt;
}

Plan plan(const Request& request) {
  const AttentionProblem& problem = request.problem;
  const int run = run_of(problem);
  Plan plan{.defines = score_defines(problem),
            .tile_rows = kRows,
            .tile_keys = 4 * run * kWarps,
            .threads = 32 * kWarps,
            .shared_bytes = kWarps * result_bytes(kRows, problem.dim_v)};
  plan.resident = count_residents(plan, request.limits);
  divide_among_teams(request, plan);
  plan.defines.add("RUN", run);
  if (problem.paging) plan.defines.add("KEY_STEP", run);
  return plan;
}

}  // namespace

const WarpKind kFloatWarp = {why_not, plan};

}  // namespace foveal::cuda::decode
