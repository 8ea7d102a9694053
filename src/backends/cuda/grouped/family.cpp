// The grouped family: a forward kernel on wgmma, whose tile has the query heads of a group as its rows.
#include <algorithm>
#include <bit>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/family.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/kernels/split_kv/params.h"
#include "backends/cuda/common/key_lists.h"
#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/scores.h"
#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/common/tensor_map.h"
#include "backends/cuda/common/tiled_launch.h"
#include "base/numbers.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

constexpr int kCtaRows = 64, kCluster = 2, kBlock = 64, kPanel = 64, kMaxDimV = 512;

int padded(int64_t dim) { return round_up(static_cast<int>(dim), kPanel); }

bool is_wide(const AttentionProblem& problem) { return padded(problem.dim) + padded(problem.dim_v) > 512; }

bool can_copy_rows(const AttentionProblem& problem) {
  const int per_vector = kVectorBytes / size_of(problem.k.dtype);
  if (!inputs_are_aligned(problem) || problem.dim % per_vector != 0 || problem.dim_v % per_vector != 0) return false;
  if (!problem.paging) return true;
  const PageOrders orders = page_orders(problem);
  return orders.keys == abi::kByRow && orders.values == abi::kByRow;
}

/// The keys in one TMA box, which cannot cross a page.
int box_rows(const AttentionProblem& problem) {
  return problem.paging ? 1 << std::countr_zero(static_cast<uint64_t>(problem.paging->page | kBlock)) : kBlock;
}

bool can_multicast(const AttentionProblem& problem) {
  constexpr int kSwizzledRows = 8;
  return !problem.chosen && can_map(problem.k, problem.dim) && can_map(problem.v, problem.dim_v) &&
         box_rows(problem) >= kSwizzledRows && (!problem.paging || problem.paging->blocks > 0);
}

/// Whether the queries make enough tiles without splitting their keys.
bool is_prefill(const AttentionProblem& problem, const runtime::Limits& limits) {
  if (is_pass_of_few_queries(problem) || (!problem.paging && is_decoding(problem))) return false;
  if (problem.paging && problem.deterministic) return true;
  return 2 * count_batch_heads(problem, 1) * problem.seq_q > int64_t{kCtaRows} * limits.processors;
}

/// The query heads in a tile. A group that needs several tiles is divided by heads if that makes no more of them,
/// since stream-K gives such tiles to CTAs that read the same keys at the same time, and so share them in L2.
int64_t choose_pack(const AttentionProblem& problem) {
  const int64_t group = heads_in_tile(problem), queries = typical_rows(problem, 1);
  if (problem.chosen) return group % kCtaRows == 0 ? kCtaRows : group;  // Such tiles of a query have one list.
  if (!is_pass_of_few_queries(problem)) return group;
  const int64_t tiles = ceil_div(group * queries, kCtaRows);
  int64_t ways = std::min(group, tiles);
  while (group % ways != 0 || ways * ceil_div(group / ways * queries, kCtaRows) > tiles) --ways;
  return group / ways;
}

/// Whether stream-K's neighbouring CTAs read the same wide keys, and so can load them together.
bool can_cluster_lines(const AttentionProblem& problem, const Plan& plan) {
  const bool same_keys = problem.heads / problem.kv_heads / plan.pack % kCluster == 0 && !has_mask_function(problem);
  return plan.stream_k_ctas > 0 && same_keys && !problem.paging->share_prefixes && is_wide(problem) &&
         can_multicast(problem);
}

bool is_clustered(const AttentionProblem& problem, const Plan& plan) {
  return plan.tile_rows > kCtaRows || can_cluster_lines(problem, plan);
}

/// A CTA fills its SM and always computes 64 rows, which narrow heads repay only with many keys.
Reason why_slower(const Request& request) {
  constexpr int64_t kFewKeys = 512;
  const AttentionProblem& problem = request.problem;
  const int columns = padded(problem.dim) + padded(problem.dim_v);
  if (is_wide(problem)) return std::nullopt;
  if (columns < 256) return request.refuse("is slower at dim ", problem.dim, " and dim_v ", problem.dim_v);
  if (is_prefill(problem, request.limits) && !has_many_short_rows(problem, request.limits)) return std::nullopt;
  if (has_many_tiles(problem, request.limits) && typical_keys(problem) < kFewKeys && !problem.deterministic) {
    return request.refuse("is slower for many tiles of narrow heads with ", typical_keys(problem), " keys");
  }
  return std::nullopt;
}

Reason why_not(const Request& request) {
  const AttentionProblem& problem = request.problem;
  const int architecture = request.limits.architecture;
  if (architecture != 90) return request.refuse("needs sm_90, but the device is sm_", architecture);
  if (request.tiles) return request.refuse("has tiles of its own, but FOVEAL_TILES is set");
  if (size_of(problem.dtype) != 2) return request.refuse("needs 16-bit inputs, but q is ", problem.dtype);
  if (problem.mask || problem.dropout) return request.refuse("takes no ", problem.mask ? "mask" : "dropout");
  if (problem.dim_v > kMaxDimV) return request.refuse("needs dim_v up to ", kMaxDimV, ", but it is ", problem.dim_v);
  if (problem.has_integer_cache()) return request.refuse("reads no ", name_of(problem.key_format()), " cache");
  if (problem.seq_k == 0) return request.refuse("needs keys, but there are none");
  if (!can_copy_rows(problem)) return request.refuse("needs rows of whole, aligned vectors of 16 bytes in q, k and v");
  return request.forced ? std::nullopt : why_slower(request);
}

/// Sets the plan's shared memory, and gives the stages that it has room for. See Shared in kernels/layout.cuh.
int fit_stages(const AttentionProblem& problem, const runtime::Limits& limits, Plan& plan) {
  constexpr size_t kRelay = size_t{kBlock / 16 + 1} * 128 * 16, kMessages = 1024, kStreamK = 5 << 10, kMostStages = 4;
  const size_t dim = padded(problem.dim);
  const size_t stage = 2 * (dim + (values_are_keys(problem) ? 0 : padded(problem.dim_v))) * plan.tile_keys;
  const size_t fixed = 2 * std::min<size_t>(dim, kMaxDimV) * kCtaRows + kRelay + kMessages;
  const size_t stages = std::min(kMostStages, (limits.group_memory - kStreamK - fixed) / stage);
  plan.shared_bytes = fixed + stages * stage;
  return static_cast<int>(stages);
}

Plan plan_forward(const Request& request) {
  static const runtime::Source source = embedded_source("backends/cuda/grouped/kernels/attention.cu");
  const AttentionProblem& problem = request.problem;
  const int dim = padded(problem.dim), dim_v = padded(problem.dim_v);
  const bool prefill = is_prefill(problem, request.limits);
  Plan plan{.source = &source,
            .defines = score_defines(problem),
            .tile_rows = prefill && can_multicast(problem) ? kCluster * kCtaRows : kCtaRows,
            .tile_keys = kBlock,
            .threads = 128 * (is_float8(problem.k.dtype) ? 4 : 3),
            .pack = choose_pack(problem),
            .chunk_columns = dim_v};
  const int stages = fit_stages(problem, request.limits, plan);
  if (!prefill) split_keys(problem, request.limits, plan);
  const bool clustered = is_clustered(problem, plan);
  if (problem.chosen) use_key_lists(problem, plan);
  if (has_mask_function(problem) && !problem.chosen) use_block_mask(plan);
  if (!can_map_for_stores(problem.out, problem.dim_v)) plan.defines.add("STRIDED_OUTPUT", 1);
  if (problem.paging) plan.defines.add("PAGED", 1).add("KEY_STEP", clustered ? box_rows(problem) : 1);
  plan.defines.add("STORED", static_cast<int>(problem.k.dtype))
      .add("DIM", dim)
      .add("DIM_V", dim_v)
      .add("PADDED", dim != problem.dim || dim_v != problem.dim_v)
      .add("VALUES_IN_KEYS", values_are_keys(problem))
      .add("BLOCK_M", plan.tile_rows)
      .add("BLOCK_N", plan.tile_keys)
      .add("CLUSTER", clustered ? kCluster : 1)
      .add("STAGES", stages)
      .add("SHARED_BYTES", static_cast<int>(plan.shared_bytes));
  return plan;
}

void launch_cluster_kernel(Call& call, const AttentionProblem& problem, const Plan& plan, const runtime::Launch& launch,
                           const abi::SplitKvParams& params) {
  launch_with_functions(call, problem, call.compile(*plan.source, plan.defines)->kernel("attention"), launch, params,
                        make_tensor_map(problem.k, problem.dim, box_rows(problem)),
                        make_tensor_map(problem.v, problem.dim_v, box_rows(problem)));
}

void launch_clustered_lines(Call& call, const AttentionProblem& problem, const Plan& plan) {
  StreamKLaunch stream_k(call, problem, plan);
  runtime::Launch launch =
      launch_of(plan, {static_cast<uint64_t>(count_lines(problem, plan)), static_cast<uint64_t>(plan.stream_k_ctas)});
  launch.overlaps = problem.packed();  // with the launch that lists the tiles
  launch_cluster_kernel(call, problem, plan, launch, stream_k.params());
  stream_k.combine();
}

void launch_whole_tiles(Call& call, const AttentionProblem& problem, const Plan& plan) {
  abi::SplitKvParams params = {make_params(call, problem, plan), 1, 1};
  list_packed_tiles(call, problem, plan, params);
  params.block_mask = build_block_mask(call, problem, plan, params, Reader::forward, plan.tile_rows);
  launch_cluster_kernel(call, problem, plan, launch_of(plan, {kCluster * count_tiles(params)}), params);
}

void launch_forward(Call& call, const AttentionProblem& problem, const Plan& plan) {
  if (!is_clustered(problem, plan)) return launch_split_kv(call, problem, plan);
  (plan.stream_k_ctas > 0 ? launch_clustered_lines : launch_whole_tiles)(call, problem, plan);
}

}  // namespace

extern const Family kGroupedFamily = {
    .name = "grouped", .forced_by = "grouped", .forward = {why_not, plan_forward, launch_forward}};

}  // namespace foveal::cuda
