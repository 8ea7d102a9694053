// The problems that the Hopper family takes.
#include <algorithm>

#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/tensor_map.h"
#include "backends/cuda/hopper/hopper.h"

namespace foveal::cuda {
namespace {

constexpr int kMaxDim = 256;

Reason why_not_pages(const Request& request) {
  const AttentionProblem& problem = request.problem;
  const Paging& paging = *problem.paging;
  if (problem.has_integer_cache()) return request.refuse("reads no ", name_of(problem.key_format()), " cache");
  if (paging.blocks == 0) return request.refuse("needs pages, but the caches have none");
  if (const PageOrders orders = page_orders(problem); orders.keys != abi::kByRow || orders.values != abi::kByRow) {
    return request.refuse("needs caches with contiguous rows that start on 16 bytes, as the flash layout has");
  }
  return std::nullopt;
}

/// What keeps either pass from running at all.
Reason why_not(const Request& request) {
  const AttentionProblem& problem = request.problem;
  const int architecture = request.limits.architecture;
  if (problem.chosen) return request.refuse("takes no chosen keys");
  if (architecture != 90) return request.refuse("needs sm_90, but the device is sm_", architecture);
  if (problem.dtype == DType::float32) return request.refuse("needs 16-bit inputs, but q is float32");
  if (std::max(problem.dim, problem.dim_v) > kMaxDim) {
    return request.refuse("needs head sizes up to ", kMaxDim, ", but dim is ", problem.dim, " and dim_v is ",
                          problem.dim_v);
  }
  if (problem.seq_k == 0) return request.refuse("needs keys, but there are none");
  if (Reason reason = problem.paging ? why_not_pages(request) : std::nullopt) return reason;
  const char* unmappable = !can_map(problem.q, problem.dim)     ? "q"
                           : hopper::copies_rows(problem)       ? nullptr
                           : !can_map(problem.k, problem.dim)   ? "k"
                           : !can_map(problem.v, problem.dim_v) ? "v"
                                                                : nullptr;
  if (unmappable == nullptr) return std::nullopt;
  return request.refuse("needs contiguous rows that start on 16 bytes and run forwards, unlike ", unmappable);
}

/// Whether split-KV in another family is faster. Those pack the query heads of a group, and have tiles of fewer rows.
bool has_too_few_rows(const AttentionProblem& problem, const runtime::Limits& limits) {
  constexpr int64_t kWide = 256;
  const int64_t columns = problem.dim + problem.dim_v;
  if (!is_decoding(problem)) return false;
  return problem.heads > problem.kv_heads || problem.seq_q <= kGroupRows / 2 || columns > kWide ||
         !hopper::may_split(problem) || (has_many_short_rows(problem, limits) && columns <= kNarrowColumns);
}

Reason why_not_forward(const Request& request) {
  constexpr int64_t kLongRow = 8192;
  const AttentionProblem& problem = request.problem;
  if (is_pass_of_few_queries(problem)) {
    return request.refuse("leaves a paged batch's sequences of up to ", kFewQueries, " queries to split-KV");
  }
  if (Reason reason = why_not(request); reason || request.forced) return reason;
  if (problem.packed() && has_many_short_rows(problem, request.limits)) {
    return request.refuse("leaves a packed batch's sequences of up to ", kFewQueries, " queries to small CTAs");
  }
  if (!problem.paging && has_too_few_rows(problem, request.limits)) {
    return request.refuse("is slower than split-KV for few queries, and there are ", problem.seq_q);
  }
  const int64_t tiles = count_batch_heads(problem, 1) * tiles_per_head(problem, 1, 2 * kFewQueries);
  const bool only_others_split = !hopper::may_split(problem) && !(problem.paging && problem.deterministic);
  if (only_others_split && 4 * tiles <= request.limits.processors && typical_keys(problem) >= kLongRow) {
    return request.refuse("is slower than split-KV for ", tiles, " tiles of ", typical_keys(problem), " keys");
  }
  return std::nullopt;
}

Reason why_not_backward(const Request& request) {
  const AttentionProblem& problem = request.problem;
  if (Reason reason = why_not(request); reason || request.forced) return reason;
  if (problem.seq_k > kShortKeys || !allows_all_keys(problem)) return std::nullopt;
  return request.refuse("is slower than one fused launch for ", problem.seq_k, " keys");
}

}  // namespace

extern const Family kHopperFamily = {.name = "hopper",
                                     .forced_by = "hopper",
                                     .forward = {why_not_forward, hopper::plan_forward, hopper::launch_forward},
                                     .eight_bit = {hopper::why_not_8bit, hopper::plan_8bit, hopper::launch_8bit},
                                     .backward = {why_not_backward, hopper::plan_pass, hopper::launch_pass}};

}  // namespace foveal::cuda
