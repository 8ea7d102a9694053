// Each sequence's family and key blocks, for both passes.
#include "backends/cpu/common/tiling.h"

#include <stdexcept>

#include "base/text.h"

namespace foveal::cpu {
namespace {

SequencePlan with_keys_and_family(const AttentionProblem& problem, const Isa& isa, SequencePlan plan) {
  const Sequence& sequence = plan.sequence;
  plan.first_key = sequence.first_key(problem, 0);
  plan.end_key = std::max(plan.first_key, sequence.end_key(problem, sequence.queries - 1));
  plan.family = &choose_family(problem, isa, plan.workload());
  plan.family_plan = plan.family->plan(problem, isa);
  return plan;
}

}  // namespace

Reach SequencePlan::reach_of(const AttentionProblem& problem, int64_t kv_head, Range some_rows) const {
  if (shared != nullptr) {
    const ListedRow& first = shared->rows[some_rows.begin];
    return {{shared->members[first.sequence].first_key(problem, first.query), end_key}};
  }
  const int64_t group = problem.heads / problem.kv_heads;
  Range queries{some_rows.begin / group, ceil_div(some_rows.end, group)};
  if (gathered() && !some_rows.empty()) {
    const auto listed = std::span(key_list(kv_head).rows).subspan(some_rows.begin, some_rows.size());
    const auto [first, last] = std::ranges::minmax(listed, {}, &ListedRow::query);
    queries = {first.query, last.query + 1};
  }
  const std::span<const BlockList> blocks = lists.blocks;
  return {keys_by_position(problem, sequence, queries),
          blocks.empty() ? QueryBlocks() : QueryBlocks(blocks[blocks.size() > 1 ? kv_head : 0], queries)};
}

SequencePlan plan_sequence(const AttentionProblem& problem, const Sequence& sequence, const Isa& isa,
                           SequenceLists lists) {
  const int64_t rows = sequence.queries * (problem.heads / problem.kv_heads);
  const ChosenTiles chosen = problem.chosen ? choose_tiles(problem, sequence, isa) : ChosenTiles{};
  return with_keys_and_family(problem, isa, {.sequence = sequence, .rows = rows, .lists = lists, .chosen = chosen});
}

SequencePlan plan_prefix(const AttentionProblem& problem, const SharedPrefix& prefix, const Isa& isa) {
  return with_keys_and_family(problem, isa,
                              {.sequence = prefix.members.front(), .rows = std::ssize(prefix.rows), .shared = &prefix});
}

int even_block_keys(const SequencePlan& plan, int max_keys) {
  if (plan.gathered()) max_keys *= 2;  // Each vector of rows takes only some of a block's keys.
  const int64_t keys = std::max<int64_t>(plan.end_key - plan.first_key, 1);
  return static_cast<int>(round_up(ceil_div(keys, ceil_div(keys, max_keys)), kMaxLanes));
}

void check_tiles(Tiles tiles, int lanes) {
  if (tiles.queries % lanes != 0 || tiles.keys % kMaxLanes != 0) {
    throw std::invalid_argument(concat("FOVEAL_TILES must have a multiple of ", lanes, " queries and of ", kMaxLanes,
                                       " keys for this CPU kernel, but is ", tiles.queries, "x", tiles.keys));
  }
}

int64_t grain_for(double total_cost, double max_cost, int threads) {
  constexpr double kGrainsPerThread = 128;
  return std::max<int64_t>(1, static_cast<int64_t>(total_cost / std::max(max_cost, 1.0) / threads / kGrainsPerThread));
}

}  // namespace foveal::cpu
