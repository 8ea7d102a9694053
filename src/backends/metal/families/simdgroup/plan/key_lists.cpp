#include "backends/metal/families/simdgroup/plan/key_lists.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/numbers.h"
#include "base/text.h"

namespace foveal::metal::simdgroup {
namespace {

constexpr int64_t kMostTableBytes = int64_t{1} << 26;
constexpr int64_t kEntriesPerThread = 8;
/// An entry's time is that of moving so many bytes: each of its scattered accesses to the table takes a cache line.
constexpr double kEntryBytes = 512;

/// The most queries with a row in one tile. A tile may start part of the way through a query's rows.
int64_t queries_in_tile(int64_t pack, int64_t rows) { return ceil_div(pack - std::gcd(pack, rows) + rows, pack); }

int64_t entries_in_tile(const AttentionProblem& problem, int64_t pack, int rows) {
  return std::min(queries_in_tile(pack, rows), problem.seq_q) * problem.chosen->count;
}

}  // namespace

int64_t most_listed_keys(const AttentionProblem& problem, int64_t pack, int rows) {
  const int64_t block = std::clamp<int64_t>(problem.seq_k, 1, problem.chosen->block);
  const int64_t in_window = (problem.window_left + problem.window_right + rows) / block + 2;
  return block * std::min({entries_in_tile(problem, pack, rows), ceil_div(problem.seq_k, block), in_window});
}

ListPlan plan_lists(const AttentionProblem& problem, const abi::AttentionParams& params, int rows, double budget) {
  const ChosenKeys& chosen = *problem.chosen;
  if (chosen.count > kMostChosenEntries) {
    throw std::invalid_argument(concat("attention: on Metal a query may have ", kMostChosenEntries,
                                       " entries in indices, but has ", chosen.count,
                                       "; choose blocks of keys, with index_block"));
  }
  const int64_t pack = params.pack, entries = entries_in_tile(problem, pack, rows);
  const uint32_t tiles_each = pack % rows == 0 ? params.pack / rows : 1;
  ListPlan plan = {.layout = {.block = static_cast<uint32_t>(chosen.block),
                              .pitch = static_cast<uint32_t>(entries + 1),
                              .heads = static_cast<uint32_t>(chosen.differ_by_head() ? problem.kv_heads : 1),
                              .per_head = ceil_div(params.tiles_per_head, tiles_each),
                              .tiles_each = tiles_each}};
  plan.lists = (problem.packed() ? 1 : problem.batch) * plan.layout.heads * plan.layout.per_head;

  // The threads settle the order of a list, so in a paged call their number must not depend on the batch.
  const int64_t simd_groups = ceil_div(queries_in_tile(pack, rows) * chosen.count, kEntriesPerThread * abi::kLanes);
  plan.threads = static_cast<int>(std::clamp<int64_t>(abi::kLanes * simd_groups, abi::kLanes, abi::kMostListThreads));
  plan.list_cost = kStartCost + entries * kEntryBytes * host::kByteCost;
  const int64_t room = kMostTableBytes / (int64_t{plan.layout.pitch} * abi::kSlotsPerEntry * abi::kListWordBytes);
  plan.lists_per_launch = std::min({plan.lists, launch_share(budget, plan.list_cost), std::max<int64_t>(room, 1)});
  return plan;
}

}  // namespace foveal::metal::simdgroup
