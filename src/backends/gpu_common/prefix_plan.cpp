#include "backends/gpu_common/prefix_plan.h"

#include <algorithm>

#include "base/numbers.h"
#include "problem/tiling.h"

namespace foveal::gpu {
namespace {

/// Fewer do not repay a tile of their own.
constexpr int kLeastKeys = 256;
/// With more sequences or heads, the lists could not be numbered in 32 bits.
constexpr int64_t kMostBatchHeads = int64_t{1} << 22;

abi::PrefixIndices layout_of(const Indices& indices) {
  const DType dtype = indices.wide ? DType::int64 : DType::int32;
  return {0, indices.stride * size_of(dtype), 0, indices ? static_cast<int>(dtype) : constants::kAbsent};
}

/// Each query that may share needs scratch memory, so a sequence that looks like the chunk of a prompt may not.
int64_t most_queries(const AttentionProblem& problem) {
  constexpr int64_t kUsual = 16, kMost = 64;
  return problem.packed() ? std::clamp(typical_rows(problem, 1), kUsual, kMost) : 1;
}

}  // namespace

bool may_share_prefixes(const AttentionProblem& problem) {
  return is_pass_of_few_queries(problem) && problem.paging->share_prefixes && problem.batch > 1 &&
         problem.batch <= kMostBatchHeads / problem.heads && typical_keys(problem) > kLeastKeys;
}

PrefixPlan plan_prefixes(const AttentionProblem& problem, const PrefixTiling& tiling) {
  const Paging& paging = *problem.paging;
  const int64_t batch = problem.batch, tokens = problem.packed() ? problem.seq_q : batch;
  const int64_t queries = std::min(most_queries(problem), problem.most_queries);
  const int64_t own_slots = std::min(tokens, batch * queries);
  // The later levels have room for a few queries of each sequence.
  constexpr int64_t kNestedQueries = 4;
  const int64_t members = own_slots + (abi::kPrefixLevels - 1) * std::min(own_slots, kNestedQueries * batch);
  const int64_t runs = ceil_div(batch, int64_t{abi::kPrefixRun}), places = std::max<int64_t>(tiling.places / runs, 1);
  const int64_t groups = abi::kPrefixLevels * (batch / 2), from_splits = runs * abi::kPrefixRounds * places;

  PrefixPlan plan;
  plan.most_tiles = groups + members * tiling.pack / tiling.tile_rows + from_splits;
  plan.most_slots = members + ceil_div(from_splits * tiling.tile_rows, int64_t{tiling.pack});
  plan.defines.add("TABLE", static_cast<int>(paging.table.dtype));
  constexpr int64_t kWordsInVector = 4;
  plan.scratch_words = kWordsInVector;
  const auto reserve = [&](int64_t count, size_t bytes) {
    const int64_t start = plan.scratch_words;
    plan.scratch_words += round_up(count * static_cast<int64_t>(bytes / sizeof(int)), kWordsInVector);
    return static_cast<int>(start);
  };
  const int entry = size_of(paging.table.dtype);
  plan.params = {.table = {0, paging.table.batch_stride * entry, paging.table.column_stride * entry,
                           static_cast<int>(paging.table.dtype)},
                 .seq_lens = layout_of(paging.seq_lens),
                 .cu_seqlens_q = layout_of(problem.cu_seqlens_q),
                 .batch = static_cast<int>(batch),
                 .tokens = static_cast<int>(tokens),
                 .most_keys = static_cast<int>(problem.seq_k),
                 .page = static_cast<int>(std::min(paging.page, kMaxLength)),
                 .most_queries = static_cast<int>(queries),
                 .window_left = static_cast<int>(problem.window_left),
                 .least_keys = round_up(kLeastKeys, tiling.key_step),
                 .key_step = tiling.key_step,
                 .pack = tiling.pack,
                 .tile_rows = tiling.tile_rows,
                 .places = static_cast<int>(places),
                 .side_by_side = tiling.side_by_side && runs == 1,
                 .pass_queries = static_cast<int>(problem.most_queries),
                 .most_own_slots = static_cast<int>(own_slots),
                 .most_members = static_cast<int>(members),
                 .links = reserve(batch, sizeof(abi::PrefixLink)),
                 .sequences = reserve(batch, sizeof(abi::PrefixSequence)),
                 .members = reserve(members, sizeof(abi::PrefixMember)),
                 .groups = reserve(groups, sizeof(abi::PrefixGroup)),
                 .tiles = reserve(plan.most_tiles, sizeof(abi::PrefixTile))};
  return plan;
}

}  // namespace foveal::gpu
