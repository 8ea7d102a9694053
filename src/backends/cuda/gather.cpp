#include "backends/cuda/gather.h"

#include <algorithm>

#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/tiled_launch.h"

namespace foveal::cuda {
namespace {

constexpr int64_t kPage = abi::kGatheredPage, kColumns = kVectorBytes / 2;

/// Those that the scratch cache has. It is bounded by what the batch can need, and by the output's size.
int64_t count_pages(const AttentionProblem& problem, int64_t least_queries) {
  constexpr int64_t kOutputs = 32, kMostBytes = 256 << 20;
  const int64_t prompts = std::min(problem.batch, problem.seq_q / least_queries);
  const int64_t keys = std::min(problem.seq_k, problem.window_left + problem.seq_q + kPage);
  const int64_t out_bytes = 2 * problem.seq_q * problem.heads * problem.dim_v;
  const int64_t page_bytes =
      2 * kPage * problem.kv_heads * (round_up(problem.dim, kColumns) + round_up(problem.dim_v, kColumns));
  return std::min(prompts * ceil_div(keys, kPage), std::min(kOutputs * out_bytes, kMostBytes) / page_bytes);
}

/// The caches are [pages, kv_heads, kPage, columns]. Until they are allocated, q's address stands in for theirs.
AttentionProblem over_scratch(const AttentionProblem& problem, int64_t pages) {
  AttentionProblem gathered = problem;
  Paging& paging = *gathered.paging;
  const auto lay_out = [&](Strided& cache, CacheForm& form, int64_t columns) {
    const int64_t row = round_up(columns, kColumns);
    cache = {problem.q.data, problem.dtype, 0, row, kPage * row, 1};
    form = {problem.kv_heads * cache.head_stride, columns, 0, form.scale, form.scales};
  };
  lay_out(gathered.k, paging.k, problem.dim);
  lay_out(gathered.v, paging.v, problem.dim_v);
  paging.table = {.dtype = DType::int32, .batch_stride = ceil_div(problem.seq_k, kPage), .column_stride = 1};
  paging.blocks = pages;
  paging.page = kPage;
  return gathered;
}

/// Returns a word for each sequence, which is 1 if it was gathered and 0 if it is left. Any selection is of the
/// unmarked.
const int* gather_prompts(Call& call, const AttentionProblem& problem, GatherPlan& gather) {
  AttentionProblem& to = gather.gathered;
  Paging& paging = *to.paging;
  to.k.data = call.scratch<uint16_t>(paging.blocks * (paging.k.block_stride + paging.v.block_stride));
  to.v.data = static_cast<uint16_t*>(to.k.data) + paging.blocks * paging.k.block_stride;
  int* gathered = call.scratch<int>(problem.batch * (1 + paging.table.batch_stride));
  paging.table.data = gathered + problem.batch;
  const abi::GatherParams params = {.k = to_abi(problem.k, problem.paging->k),
                                    .v = to_abi(problem.v, problem.paging->v),
                                    .to_k = to_abi(to.k, paging.k),
                                    .to_v = to_abi(to.v, paging.v),
                                    .paging = to_abi(*problem.paging),
                                    .cu_seqlens_q = to_abi(problem.cu_seqlens_q),
                                    .faults = {call.fault_log(), call.fault_tag(problem.fault_tag)},
                                    .taken_already = problem.selection.marks,
                                    .gathered = gathered,
                                    .table = gathered + problem.batch,
                                    .table_columns = static_cast<int>(paging.table.batch_stride),
                                    .pages = static_cast<int>(paging.blocks),
                                    .batch = static_cast<int>(problem.batch),
                                    .seq_q = static_cast<int>(problem.seq_q),
                                    .seq_k = static_cast<int>(problem.seq_k),
                                    .kv_heads = static_cast<int>(problem.kv_heads),
                                    .dim = static_cast<int>(problem.dim),
                                    .dim_v = static_cast<int>(problem.dim_v),
                                    .window_left = static_cast<int>(problem.window_left),
                                    .least_queries = static_cast<int>(gather.takes_all ? 0 : gather.least_queries)};
  static const runtime::Source source = embedded_source("backends/cuda/common/kernels/gather.cu");
  const uint64_t ctas = uint64_t{abi::kGatherResidents} * call.limits().processors;
  call.launch(call.compile(source, gather.defines)->kernel("gather_prompts"), {{ctas}, {abi::kGatherThreads}}, params);
  return gathered;
}

}  // namespace

std::optional<GatherPlan> plan_gather(const AttentionProblem& problem, const Plan& plan, const runtime::Limits& limits,
                                      const Overrides& overrides) {
  // Whether a sequence fits depends on the others, and the two kernels round differently.
  if (!problem.paging || is_pass_of_few_queries(problem) || problem.deterministic) return std::nullopt;
  if (plan.rows_to_gather == 0 || overrides.tiles) return std::nullopt;
  const int64_t least_queries =
      std::max(ceil_div(plan.rows_to_gather * problem.kv_heads, problem.heads), kFewQueries + 1);
  const int64_t pages = count_pages(problem, least_queries);
  if (pages == 0) return std::nullopt;
  GatherPlan gather = {
      .gathered = over_scratch(problem, pages),
      .least_queries = least_queries,
      .takes_all = problem.batch == 1 && problem.selection.marks == nullptr && pages * kPage >= problem.seq_k};
  gather.attention = plan_attention(gather.gathered, limits, {.family = overrides.family, .quiet = true});
  if (gather.attention.rows_to_gather != 0) return std::nullopt;
  // fp8 is widened exactly, and so still needs its scales.
  if (is_float8(problem.k.dtype)) gather.attention.defines.add("WIDENED", 1);
  gather.defines.add("ELEMENT", static_cast<int>(problem.dtype));
  add_page_defines(problem, gather.defines);
  return gather;
}

void launch_gathered(Call& call, const AttentionProblem& problem, const Plan& plan, GatherPlan& gather) {
  const int* gathered = gather_prompts(call, problem, gather);
  if (!gather.takes_all) {
    gather.gathered.selection = {gathered, true};
    AttentionProblem rest = problem;
    rest.selection = {gathered, false};
    plan.family->forward.launch(call, rest, plan);
  }
  gather.attention.family->forward.launch(call, gather.gathered, gather.attention);
}

}  // namespace foveal::cuda
